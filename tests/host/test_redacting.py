"""A host with a Redactor: what its observers get, and when."""

import contextlib
import dataclasses
import gc
import json
import logging
import os
import random
import threading
import types
import weakref
from collections import defaultdict

import pytest

import pyobserver as po
from pyobserver import _core
from pyobserver.events.table import KINDS
from pyobserver.streams import StreamError, read_sse
from pyobserver.testing import EventLog
from tests.host.test_held_events import WHOLE, Stuck, collect_a_run
from tests.interrupting import every_point, timeouts
from tests.ledger.helpers import one_of_each_kind
from tests.support import require, run_python, shared

R = "[redacted]"
BODY = "aB3dE6gH" * 5
KEY = "sk-" + BODY
PEM = "PRIVATE KEY-----"
REDACTOR = po.Redactor(values=["hunter2", "пароль🙂"], patterns=[r"ACCT-\d{6}"], pii=True)
SECRETS = [
    *(KEY, "hunter2", "пароль🙂", "ACCT-424242", "ada@example.com", "4111 1111 1111 1111"),
    *(f"password={BODY}", f"eyJ{BODY * 20}.{BODY}.{BODY}", f"postgres://ann:{BODY}@db"),
    *(f"{{'api_keys': [b'{BODY}', {{'a': '{BODY}'}}]}}", f"Cookie: sid={BODY}\n"),
    f"-----BEGIN {PEM}\n{BODY * 30}\n-----END {PEM}",
]
TELLTALES = ["aB3dE6", "hunter2", "пароль", "ACCT-424242", "ada@", "1111 1111"]
HARMLESS = [
    "the",
    "sk",
    "sk-learn",
    "hunter",
    "ACCT-42",
    "4111 12",
    "pass",
    "é一🙂",
    "\ud800",
    "\n",
]


@pytest.fixture(autouse=True)
def forget_unended_texts():
    """Some tests leave text held, which pytest's own exit would warn of."""
    yield
    _core.take_lost_characters()


def watched(redactor=REDACTOR, **options):
    host, log = po.ObserverHost(redact=redactor, **options), EventLog()
    host.register(log)
    return host, log


def leaks(text):
    return [one for one in TELLTALES if one in text or json.dumps(one)[1:-1] in text]


def joined(events):
    """Each text that came in pieces, without the attempts that were voided."""
    texts = defaultdict(str)
    for seen in events:
        match seen.event:
            case po.TextDeltaContext(delta=piece) | po.ThinkingDeltaContext(delta=piece):
                texts[seen.run_id, seen.turn, seen.kind] += piece
            case po.UserEventContext(event=po.PartialResult(call_id, piece)):
                texts[seen.run_id, seen.turn, call_id] += piece
            case po.AttemptResetContext():
                texts.pop((seen.run_id, seen.turn, "text.delta"), None)
                texts.pop((seen.run_id, seen.turn, "thinking.delta"), None)
    return {key: text for key, text in texts.items() if text}


def agent(host, rng, wholes):
    """One run, which yields after each piece so that others can come between."""

    def sentence():
        return " ".join(rng.choice(rng.choice([SECRETS, HARMLESS])) for _ in range(5))

    def pieces(kind, whole):
        wholes[run.id, turn.index, kind] = whole
        cuts = sorted(rng.choices(range(len(whole)), k=rng.choice([0, 3, 30, len(whole)])))
        return [(kind, whole[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    def send(kind, piece):
        if kind == "thinking.delta":
            turn.thinking(piece)
        elif kind != "text.delta":
            turn.emit(po.UserEventContext(po.PartialResult(kind, piece, True), turn=turn.index))
        elif (way := rng.randrange(4)) == 0:
            turn.text(piece)
        elif way == 1:
            turn.token(piece, 7, -0.5)
        elif way == 2:
            host.text_batch([turn], [piece], token_ids=[7])
        else:
            turn.emit(po.TextDeltaContext(turn.index, piece, token_ids=[7]))

    def stream(*kinds, is_whole=True):
        queues = [pieces(kind, sentence()) for kind in kinds]
        while queues := [one for one in queues if one and (is_whole or rng.random() < 0.95)]:
            yield send(*rng.choice(queues).pop(0))

    run = host.run(session_id=sentence(), metadata={"note": sentence()})
    for _ in range(2):
        turn = run.turn(sentence())
        while rng.random() < 0.4:
            yield from stream("text.delta", "thinking.delta", is_whole=False)
            turn.emit(po.AttemptResetContext(turn.index))
        yield from stream("text.delta", "thinking.delta")
        if rng.random() < 0.5:
            turn.emit(po.ResponseContext(turn.index, sentence()))
        calls = [turn.tool("sh", [sentence()], call_id=one) for one in ("c1", "c2")]
        yield from stream("c1", "c2")
        calls[0].result({sentence(): 1})
        turn.end(RuntimeError(sentence()))
    run.end()


@pytest.mark.parametrize("seed", range(6))
def test_however_texts_are_cut_and_mixed_nothing_that_watches_gets_a_secret(seed, tmp_path, caplog):
    sdk = require("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, in_memory_span_exporter

    from pyobserver.integrations.otel import OpenTelemetryObserver

    class Clumsy:
        def on_turn_end(self, ctx):
            raise ValueError(ctx.error) from KeyError(KEY)

    provider, spans = sdk.TracerProvider(), in_memory_span_exporter.InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    rng, wholes, queued = random.Random(seed), {}, EventLog()
    host, log = watched()
    with (
        po.EventHub(name="chat", journal=tmp_path / "journal") as hub,
        hub.subscribe() as subscription,
        po.EventLedgerObserver(tmp_path) as ledger,
        po.TrajectoryObserver(tmp_path) as trajectory,
        contextlib.closing(po.BackgroundObserver(queued, max_queue=10**6)) as queue,
    ):
        otel = OpenTelemetryObserver(tracer_provider=provider, content=True)
        for observer in (hub, ledger, trajectory, queue, otel, Clumsy()):
            host.register(observer)
        agents = [agent(host, rng, wholes) for _ in range(4)]
        while agents:
            if next(one := rng.choice(agents), "done") == "done":
                agents.remove(one)
        assert queue.flush(30)
        ring = list(iter(subscription.try_recv, None))
    expected = {key: REDACTOR.text(whole) for key, whole in wholes.items()}
    files = po.read_ledger(tmp_path), po.read_events(tmp_path / "journal")
    for events in map(list, (log.events, queued.events, ring, *files)):
        assert joined(events) == expected
        assert not leaks(" ".join([*expected.values(), *(seen.to_json() for seen in events)]))
    assert not any(ctx.token_ids or ctx.logprobs for ctx in log.of(po.TextDeltaContext))
    traced = " ".join(span.to_json() for span in spans.get_finished_spans())
    for text in (traced, trajectory.path.read_text(), caplog.text):
        assert R in text
        assert not leaks(text)


@pytest.mark.parametrize("pii", [False, True])
def test_real_replies_come_out_unchanged(pii):
    host, log = watched(po.Redactor(pii=pii))
    plain, truth = watched(None)
    for path in sorted(shared("streams").glob("*/*.sse")):
        for one in (host, plain):
            with one.run(run_id=str(path)) as run, contextlib.suppress(StreamError):
                read_sse([path.read_bytes()], run.turn())
    assert len(joined(truth.events)) > 100
    assert joined(log.events) == joined(truth.events)

    def replies(log):
        said = log.of(po.ResponseContext)
        return [(one.text, one.thinking, [call.input for call in one.tool_calls]) for one in said]

    assert replies(log) == replies(truth)


def test_partial_results_of_two_calls_do_not_mix_though_their_inner_ids_are_alike():
    host, log = watched()
    for call_id, piece, is_partial in ("A", "hun", True), ("B", "ok ", True), ("A", "ter2", False):
        inner = po.SubAgent("worker", po.PartialResult("call_0", piece, is_partial))
        host.emit(po.UserEventContext(inner, call_id=call_id, run_id="r"))
    got = [(one.call_id, one.event.event.content) for one in log.of(po.UserEventContext)]
    assert [pair for pair in got if pair[1]] == [("B", "ok "), ("A", R)]


def test_fields_leave_the_names_of_tools_and_events():
    redactor = po.Redactor(fields=["name", "tool"])
    (host, log), (plain, truth) = watched(redactor), watched(None)
    for one in host, plain:
        one.emit(po.ResponseContext(0, "", tool_calls=[po.ToolCall("c", "find", {"name": "Ann"})]))
        one.emit(po.CustomContext("my.event", {"name": "Ann"}))
        one.emit(po.ToolPreContext(0, "c", "find"))
    rows = [json.loads(seen.to_json()) for seen in truth.events]
    expected = json.loads(json.dumps([row["data"] for row in rows]).replace("Ann", R))
    assert [json.loads(seen.to_json())["data"] for seen in log.events] == expected
    assert [redactor(row)["data"] for row in rows] == expected


def test_only_what_may_become_a_match_is_held():
    host, log = watched(po.Redactor())
    turn = host.run().turn()
    steps = [("Hello", "Hello"), (" s", " "), ("ky ", "sky "), ("token=", "token="), ("x", "")]
    for delta, passed in [*steps, ("y", R), ("z" * 2000, ""), (" ok", " ok")]:
        before = log.text
        turn.text(delta)
        assert log.text == before + passed


def test_no_more_than_the_limit_is_ever_held():
    host, log = watched(po.Redactor(patterns=["<a*>"]))
    turn = host.run().turn()
    for delta in "<" + "a" * 510:
        turn.text(delta)
    assert log.text == ""
    turn.text("a")
    assert log.text == R


@pytest.mark.parametrize(
    "end",
    [
        *(po.StreamContext(0), po.StreamFailureContext(0, "E"), po.ResponseContext(0, "")),
        *(po.TurnEndContext(0, True), po.RunEndContext(True)),
    ],
    ids=lambda end: end.kind,
)
def test_held_text_goes_before_its_end_even_if_nobody_wants_that(end):
    host, log = watched()
    alone, told = po.ObserverHost(redact=REDACTOR), []
    alone.register(types.SimpleNamespace(on_text_delta=told.append))
    for one in (host, alone):
        for event in (po.TextDeltaContext(0, "hunter"), po.TurnEndContext(1, True), end):
            one.emit(event)
    assert log.kinds == ["turn.end", "text.delta", end.kind]
    assert told == [po.TextDeltaContext(0, "hunter")]


def test_partial_results_of_sub_agents_are_kept_apart_and_the_last_stays_the_last():
    def piece(agent_id, content, is_partial=True):
        return po.UserEventContext(
            po.SubAgent(agent_id, po.PartialResult("c", content, is_partial))
        )

    host, log = watched()
    for event in (piece("a", "hunt"), piece("b", "hunt"), piece("a", "er2", False)):
        host.emit(event)
    host.emit(po.ToolPostContext(None, "c", "sh"))
    assert log.of(po.UserEventContext) == [piece("a", R, False), piece("b", "hunt")]
    assert log.kinds[-1] == "tool.result"


def test_an_observer_that_joins_in_the_middle_of_a_secret_gets_none_of_it():
    host, log = po.ObserverHost(redact=REDACTOR), EventLog()
    with host.run() as run, run.turn() as turn:
        turn.text(KEY[:10])
        host.register(log)
        turn.text(KEY[10:])
    assert log.text == R


def with_secret_everywhere(row):
    def value(field):
        if field.name == "event":
            return po.SubAgent(KEY, po.Structured(KEY, {KEY: [KEY]}))
        if field.name == "tool_calls":
            return [po.ToolCall("id-hunter2", KEY, KEY)]
        if field.name in ("run_id", "parent_run_id", "call_id"):
            return "id-hunter2"
        if field.name == "envelope":
            return {"data": KEY, "more": KEY}
        if field.name in ("kind", "verdict"):
            return "newer"
        if field.name in ("token_ids", "logprobs", "messages", "tools"):
            return [KEY] if field.name in ("messages", "tools") else ()
        return 0 if str(field.type).startswith(("int", "float", "bool")) else f"{KEY} "

    return row.context(**{field.name: value(field) for field in row.fields})


@pytest.mark.parametrize("row", KINDS.values(), ids=lambda row: row.callback)
def test_every_field_but_the_ids_is_redacted(row):
    host, log = watched()
    host.emit(event := with_secret_everywhere(row))
    (seen,) = log.events
    assert repr(seen.event) == repr(event).replace(KEY, R)
    assert (seen.run_id, host.errors) == ("id-hunter2", 0)


def test_events_without_a_secret_are_as_they_were():
    (host, log), (plain, truth) = watched(po.Redactor()), watched(None)
    for seen in one_of_each_kind():
        event = seen.event
        if isinstance(event, po.GateDecisionContext):
            event = event.__replace__(args_digest="")
        host.emit(event)
        plain.emit(event)
    assert [seen.event for seen in log.events] == [seen.event for seen in truth.events]


def test_the_applications_objects_are_not_touched_and_not_passed_on():
    form = dataclasses.make_dataclass("Form", ["user", "password"])("ann", "x")
    host, log = watched(po.Redactor(fields=["user"]))
    host.emit(po.CustomContext("login", form))
    assert log.of(po.CustomContext)[0].data == {"user": R, "password": R}
    assert dataclasses.astuple(form) == ("ann", "x")


@pytest.mark.parametrize("row", KINDS.values(), ids=lambda row: row.callback)
def test_when_redaction_fails_the_event_comes_without_its_texts(row, monkeypatch, caplog):
    def fail(self, event):
        raise ValueError(repr(event))

    monkeypatch.setattr("pyobserver.redaction.events.EventRedaction._copy", fail)
    host, log = watched(po.Redactor(), raise_errors=True)
    host.emit(with_secret_everywhere(row))
    (seen,) = log.events
    assert po.ObservedEvent.from_json(seen.to_json()).run_id == "id-hunter2"
    assert BODY not in seen.to_json() + caplog.text
    assert host.errors == ("withheld" in caplog.text) == ("delta" not in row.callback)


def test_errors_and_order_are_those_of_any_host():
    class Echo:
        def on_text_delta(self, ctx):
            host.emit(po.CustomContext("echo", KEY))
            raise KeyError("mine")

    host, log = po.ObserverHost(redact=REDACTOR, raise_errors=True), EventLog()
    host.register(echo := Echo())
    host.register(log)
    with pytest.raises(KeyError, match="mine"):
        host.emit(po.TextDeltaContext(0, "a "))
    host.unregister(echo)
    host.emit(po.TextDeltaContext(0, "b "))
    assert (log.kinds, host.errors) == (["text.delta", "custom", "text.delta"], 1)
    assert log.of(po.CustomContext)[0].data == R


def test_only_a_redactor_will_do():
    with pytest.raises(TypeError, match="must be a Redactor, not a function"):
        po.ObserverHost(redact=po.redact_secrets)


@pytest.mark.parametrize("is_timeout", [False, True])
def test_an_interruption_reaches_the_loop_and_costs_no_event(is_timeout):
    def work(turn):
        turn.emit(po.UserEventContext(po.PartialResult("c", "hunt", True), turn=0))
        turn.end(KeyError(KEY))

    with timeouts() as time_out:
        for interruption in every_point(*[time_out] * is_timeout, step=3):
            host, told = po.ObserverHost(redact=REDACTOR), []
            host.register(types.SimpleNamespace(on_user_event=told.append, on_turn_end=told.append))
            turn = host.run().turn()
            with contextlib.suppress(TimeoutError), interruption, turn:
                work(turn)
                assert interruption.where is None, "an exception was swallowed"
            assert [ctx.kind for ctx in told] == ["user.event", "turn.end"], interruption
            assert told[0].event.content == "hunt"
            assert not leaks(repr(told))
            assert host.errors == 0


def test_a_finalisers_events_wait_and_are_redacted():
    class Dying:
        def __del__(self):
            turn.text("er2 and hunt")
            turn.end()

    host, log = watched()
    turn, dying = host.run().turn(), Dying()
    turn.text("hunt")
    dying.cycle = dying
    del dying
    gc.collect()
    host.emit(po.CustomContext("next", None))
    assert (log.text, log.kinds[-2:]) == (f"{R} and hunt", ["turn.end", "custom"])


def test_an_observer_that_is_stuck_on_a_finalisers_event_keeps_it_from_no_other():
    host, before = watched()
    with Stuck() as stuck:
        host.register(stuck)
        host.register(after := EventLog())
        collect_a_run(host)
        assert stuck.has_entered.wait(10)
        host.emit(po.CustomContext("later", None))
        assert before.kinds == after.kinds == [*WHOLE, "custom"]


def test_threads_share_a_host_while_its_states_are_made_anew():
    def reply(seed):
        text = "".join(random.Random(seed).choices("abc ", [20, 20, 2, 1], k=80_000))
        with host.run() as run, run.turn() as turn:
            wholes[run.id, 0, "text.delta"] = text
            for start in range(0, len(text), 50):
                turn.text(text[start : start + 50])

    redactor, wholes = po.Redactor(patterns=["a[ab]{20}c"]), {}
    host, log = watched(redactor)
    threads = [threading.Thread(target=reply, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert joined(log.events) == {key: redactor.text(text) for key, text in wholes.items()}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_of_a_fork_forgets_held_text():
    done = run_python("""
        import os
        from pyobserver import ObserverHost, Redactor
        from pyobserver.testing import EventLog

        host, log = ObserverHost(redact=Redactor(["hunter2"])), EventLog()
        host.register(log)
        with host.run() as run, run.turn() as turn:
            turn.text("hunt")
            if pid := os.fork():
                os.waitpid(pid, 0)
        print("parent" if pid else "child", log.text)
    """)
    assert done.stdout.split() == ["child", "parent", "hunt"]


@pytest.mark.parametrize(
    ("then", "lost"),
    [
        ("", ["4"]),
        ("turn.text('er2 ')", []),
        ("turn.end()", []),
        ("turn.emit(AttemptResetContext(0))", []),
        ("del host, turn; gc.collect()", ["4"]),
        ("host.emit(TextDeltaContext(0, 'hu', run_id='other'))", ["6"]),
        ("pid = os.fork(); pid and os.waitpid(pid, 0)", ["4"]),
    ],
)
def test_held_text_that_nothing_ends_is_counted_at_exit(then, lost):
    done = run_python(f"""
        import gc, logging, os, sys
        from pyobserver import AttemptResetContext, ObserverHost, Redactor, TextDeltaContext

        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        host = ObserverHost(redact=Redactor(["hunter2"], secrets=False))
        turn = host.run().turn()
        turn.text("a hunt")
        {then}
    """)
    assert [line.partition(" characters")[0] for line in done.stdout.splitlines()] == lost


def test_log_lines_are_redacted_while_the_host_exists(caplog):
    redactor, logger = po.Redactor(["once"]), logging.getLogger("pyobserver")
    host = po.ObserverHost(redact=redactor)
    logger.warning("said %s", "once")
    del host
    logger.warning("said %s", "once")
    assert caplog.messages == [redactor.text("said once"), "said once"]


def test_a_host_in_a_cycle_with_its_observer_is_collected():
    host, log = watched(redactor := po.Redactor())
    log.host, references = host, [weakref.ref(host), weakref.ref(redactor)]
    host.emit(po.UserEventContext(po.PartialResult("c", "sk-", True)))
    del host, log, redactor
    gc.collect()
    assert [reference() for reference in references] == [None, None]
