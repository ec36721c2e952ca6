import collections
import json
import threading

import pytest

import pyobserver as po
from pyobserver.runs import Prices, RunTracker, folding, read_runs
from tests.cli.helpers import stamped, write_ledger
from tests.support import wait_until

START, END = po.RunStartContext(run_id="r"), po.RunEndContext(True)


def in_run(*events, **options):
    events = (e if isinstance(e, int) else e.__replace__(run_id="r") for e in events)
    return stamped(*events, **options)


def fold(events, **options):
    runs = []
    po.deliver(events, tracker := RunTracker(runs.append, **options), raise_errors=True)
    [run] = [*runs, *tracker.open.values()]
    return run


def start(call_id="c", turn=0):
    return po.ToolPreContext(turn, call_id, "t")


def gate(verdict, call_id="c"):
    return po.GateDecisionContext(0, call_id, "t", verdict)


def result(output=None, call_id="c", turn=0, **fields):
    return po.ToolPostContext(turn, call_id, "t", output=output, **fields)


PAUSE = po.RunEndContext(True, stop_reason="interrupted")
MADE_UP = result(is_error=True, stop_reason="unfinished")


@pytest.mark.parametrize(
    ("events", "outcomes"),
    [
        ([start(), gate("stopped"), result(is_error=True)], ["stopped"]),
        ([start(), MADE_UP], ["unfinished"]),
        ([start(), MADE_UP, result()], ["ok"]),
        ([start(), result(is_error=True, stop_reason="interrupted"), PAUSE], ["waiting"]),
        ([start(), gate("confirmation_requested"), PAUSE], ["waiting"]),
        ([start(), result(), result(is_error=True), gate("executed")], ["ok"]),
        ([start(), result(is_error=True), start(), result()], ["error", "ok"]),
        ([gate("allowed"), gate("allowed"), gate("failed")], ["error", "running"]),
        (
            [start(), gate("allowed"), start(), gate("denied"), result(is_error=True)],
            ["running", "refused"],
        ),
    ],
)
def test_outcomes_of_calls(events, outcomes):
    assert [call.outcome for call in fold(in_run(START, *events)).calls] == outcomes


@pytest.mark.parametrize("call_id", ["", "shared"])
def test_many_calls_that_no_id_tells_apart_pair_up_in_order(call_id):
    numbers, events = range(300), [START]
    for turn in range(3):
        events += [po.ToolCallReceivedContext(turn, call_id, "t", input=n) for n in numbers]
        if turn:
            events += [start(call_id, turn)] * len(numbers)
            events += [result(n, call_id, turn) for n in numbers]
    never_run, *others = fold(in_run(*events)).turns
    assert [call.outcome for call in never_run.calls] == ["requested"] * len(numbers)
    for turn in others:
        assert [(call.input, call.output) for call in turn.calls] == [(n, n) for n in numbers]


def test_a_turn_has_its_latest_attempt_and_the_errors_of_the_others():
    failed = (
        po.StreamFailureContext(0, "Busy: later"),
        po.ResponseContext(0, "v", stop_reason="error"),
    )
    events = [po.TurnStartContext(0, query="q"), po.TextDeltaContext(0, "v"), *failed]
    events += [100, po.AttemptResetContext(0), 130, po.ThinkingDeltaContext(0, "hm")]
    events += [po.TextDeltaContext(0, "a"), po.TextDeltaContext(0, "b")]
    [turn] = fold(in_run(START, *events)).turns
    assert (turn.query, turn.text, turn.thinking) == ("q", "ab", "hm")
    assert (turn.failed_attempts, turn.first_token_ms) == (["Busy: later"], 30)


def test_without_keep_no_text_is_held_and_without_history_no_old_call(monkeypatch):
    monkeypatch.setattr(folding, "_KEPT_CALLS", 5)
    quick = [event for n in range(100) for event in (start(str(n)), result("secret", str(n)))]
    events = in_run(START, po.TextDeltaContext(0, "secret"), start("slow"), *quick)
    assert "secret" not in fold(events, keep=None).to_json()
    calls = fold(events + in_run(result("at last", "slow")), history=False).calls
    assert (len(calls) < 20, calls[0].output) == (True, "at last")


def test_its_json_is_the_trajectorys_record_with_more_keys(tmp_path):
    events = in_run(START, po.TextDeltaContext(0, "a"), start(), result(1), END)
    with po.TrajectoryObserver(tmp_path) as trajectory:
        po.deliver(events, trajectory)

    def within(part, whole):
        if isinstance(part, dict):
            return all(within(value, whole[key]) for key, value in part.items())
        if isinstance(part, list):
            return all(within(*pair) for pair in zip(part, whole, strict=True))
        return part == whole

    record = json.loads(fold(events).to_json())
    assert within(json.loads(trajectory.path.read_text()), record)
    assert (record["cost"], record["turns"][0]["tool_calls"][0]["outcome"]) == (None, "ok")


REQUESTS = [
    po.RequestContext(0, system="s", tools=["t"], messages=["a", "b"]),
    po.RequestContext(1, messages=["c"], kept=2),
    po.RequestContext(2, messages=["d"], kept=1, system="new"),
    po.RequestContext(3, messages=["e"], kept=2),
    po.RequestContext(4, messages=["z"], system="s", tools=[]),
]


def test_a_request_is_whole_again():
    turns = fold(in_run(START, *REQUESTS)).turns
    assert [("".join(t.request.messages), t.request.system, t.request.tools) for t in turns] == [
        *(("ab", "s", ["t"]), ("abc", "s", ["t"]), ("ad", "new", ["t"])),
        *(("ade", "new", ["t"]), ("z", "s", [])),
    ]
    assert not any(turn.request.kept or turn.request_is_incomplete for turn in turns)


def test_its_json_has_each_message_once():
    # The second turn asks twice, and a record has only its latest request.
    again = po.RequestContext(1, messages=["x"], kept=3)
    record = json.loads(fold(in_run(START, *REQUESTS[:2], again, *REQUESTS[2:])).to_json())
    requests = [turn["request"] for turn in record["turns"]]
    assert [(r["kept"], "".join(r["messages"]), r["system"], r["tools"]) for r in requests] == [
        *((0, "ab", "s", ["t"]), (2, "cx", None, None), (1, "d", "new", None)),
        *((2, "e", None, None), (0, "z", "s", [])),
    ]


def test_a_request_that_builds_on_a_missed_one_is_incomplete():
    events = in_run(START, *REQUESTS)
    events[3:5] = [events[4].__replace__(missed=1)]
    *_, broken, fresh = fold(events).turns
    assert (broken.request, broken.request_is_incomplete) == (REQUESTS[3], True)
    assert not fresh.request_is_incomplete


ASK, DELTA, BILL = (
    po.RequestContext(0),
    po.TextDeltaContext(0, "a"),
    po.UsageContext(0, 1, 1, cost=1),
)
FAIL, RETRY = po.StreamFailureContext(0, "Busy: later"), po.AttemptResetContext(0)
REPLY, TURN_END = po.ResponseContext(0, "a"), po.TurnEndContext(0, True)


@pytest.mark.parametrize("history", [True, False])
@pytest.mark.parametrize(
    ("events", "unpriced"),
    [
        ([ASK, DELTA], 0),
        ([TURN_END, END], 0),
        ([ASK, TURN_END], 1),
        ([ASK, DELTA, TURN_END, END], 1),
        ([DELTA, po.ProducerLostContext(1)], 1),
        ([DELTA, FAIL, po.ResponseContext(0, "a", stop_reason="error"), END], 1),
        ([DELTA, FAIL, REPLY, BILL, END], 0),
        ([DELTA, FAIL, RETRY, REPLY, BILL, END], 1),
        ([DELTA, RETRY, DELTA, END], 2),
        ([ASK, FAIL, RETRY, ASK, DELTA, po.StreamContext(0), REPLY, BILL, END], 0),
        ([DELTA, BILL, DELTA, END], 0),
    ],
)
def test_a_model_call_without_usage_is_unpriced(events, unpriced, history):
    assert fold(in_run(START, *events), history=history).unpriced_calls == unpriced


def test_without_history_the_totals_cover_every_turn(monkeypatch, tmp_path):
    monkeypatch.setattr(folding, "_MAX_TURNS", 3)
    (path := tmp_path / "prices.json").write_text('{"m": {"input_mtok": 1e6, "output_mtok": 0}}')
    turn = BILL, po.UsageContext(0, 2, 1, model="m"), REPLY, REPLY, REPLY
    events = in_run(START, *(one.__replace__(turn=n) for n in range(10) for one in turn))
    for prices, cost, unpriced in (None, 10, 20), (Prices(path), 30, 10):
        run = fold(events, history=False, prices=prices)
        assert (len(run.turns), run.usage.input_tokens) == (3, 30)
        assert (run.cost, run.unpriced_calls) == (cost, unpriced)


def test_a_duration_that_nobody_reported_comes_from_the_events():
    events = [po.TurnStartContext(0), start(), 5, result(), result(call_id="no start")]
    events += [start("timed"), result(call_id="timed", duration_ms=70), 11, TURN_END, 20, END]
    run = fold(in_run(START, *events))
    assert (run.duration_ms, run.turns[0].duration_ms) == (20, 10)
    assert [call.duration_ms for call in run.calls] == [3, None, 70]


def test_a_producers_end_looks_at_its_own_runs_only():
    class Unlisted(collections.OrderedDict):
        __iter__ = values = items = None

    tracker = RunTracker((ended := []).append)
    tracker.open = Unlisted()
    for name in "abc":
        po.deliver(stamped(po.RunStartContext(run_id=name), producer=name), tracker)
    tracker.forget(tracker.open["c"])
    for name in "bc":
        tracker.on_producer_end(name)
    assert ([run.id for run in ended], list(tracker._runs_by_producer)) == (["b"], ["a"])


def test_a_childs_early_events_outlast_the_childs_close():
    runs, [early] = [], in_run(5, po.UsageContext(0, 7, 1), producer="child")
    tracker = RunTracker(runs.append)
    tracker.on_event(early)
    tracker.on_producer_end("child")
    po.deliver(in_run(START, END), tracker)
    assert [(run.outcome, run.usage.input_tokens) for run in runs] == [("success", 7)]


def test_deliver_tells_of_a_clean_close_while_it_waits():
    host, runs = po.ObserverHost(), []
    with po.attach("chat", follow=True) as reader:
        thread = threading.Thread(target=po.deliver, args=(reader, RunTracker(runs.append)))
        thread.start()
        with po.EventHub(name="chat") as hub:
            host.register(hub)
            host.run().turn().tool("t", {})
        wait_until(lambda: runs)
    thread.join()
    assert [(run.outcome, run.calls[0].outcome) for run in runs] == [("lost", "unfinished")]


def test_deliver_ends_the_run_whose_end_was_missed_and_no_silent_one():
    host, runs = po.ObserverHost(), []
    with po.EventHub(8) as hub, hub.subscribe() as reader:
        host.register(hub)
        tracker = RunTracker(runs.append)
        _, unseen = host.run(run_id="silent"), host.run(run_id="unseen")
        po.deliver(reader.recv_batch(), tracker)
        unseen.end()
        for _ in range(20):
            host.emit(po.CustomContext("noise", None, run_id="silent"))
        thread = threading.Thread(target=po.deliver, args=(reader, tracker))
        thread.start()
        wait_until(lambda: runs)
        assert ([run.id for run in runs], list(tracker.open)) == (["unseen"], ["silent"])
    thread.join()


@pytest.mark.parametrize("store", ["ledger", "journal"])
def test_read_runs_knows_whether_the_writer_is_gone(store, tmp_path):
    host = po.ObserverHost()
    writer = (
        po.EventLedgerObserver(tmp_path) if store == "ledger" else po.EventHub(journal=tmp_path)
    )
    with writer:
        host.register(writer)
        host.run(run_id="open")
        host.run(run_id="ended").end()
        writer.flush()
        found = [(run.id, run.outcome) for run in read_runs(tmp_path)]
        assert found == [("ended", "success"), ("open", "running")]
    assert [run.outcome for run in read_runs(tmp_path, run_id="open")] == ["lost"]


@pytest.mark.parametrize(
    ("filters", "wanted"),
    [
        ({}, "abc"),
        ({"session_id": "s"}, "ac"),
        ({"outcome": "failure"}, "b"),
        ({"outcome": ["failure", "running"]}, "bc"),
        ({"since": 1_798_189_201}, "bc"),
        ({"until": 1_798_189_201}, "ab"),
        ({"search": "STRASSE"}, "a"),
        ({"search": "needle"}, "c"),
        ({"run_id": "b"}, "b"),
    ],
)
def test_read_runs_filters(filters, wanted, tmp_path):
    events = [po.RunStartContext(session_id="s", run_id="a"), 1000, po.RunStartContext(run_id="b")]
    events += [po.TextDeltaContext(0, part, run_id="a") for part in ("Stra", "ße")]
    events += [po.RunEndContext(True, run_id="a"), po.RunEndContext(False, run_id="b")]
    events += [po.RunStartContext(session_id="s", run_id="c")]
    events += [result({"deep": ["x" * 9999 + "needle"]}).__replace__(run_id="c")]
    path = write_ledger(tmp_path, stamped(*events))
    assert "".join(run.id for run in read_runs(path, **filters)) == wanted


def test_read_runs_refuses_a_bad_filter_at_the_call(tmp_path):
    with pytest.raises(ValueError, match="failure, cancelled"):
        read_runs(tmp_path, outcome="failed")
    with pytest.raises(TypeError, match="until must be"):
        read_runs(tmp_path, until="today")


def test_a_start_is_fingerprinted_only_to_choose_among_requests(monkeypatch):
    taken, fingerprint = [], folding.calls.fingerprint
    monkeypatch.setattr(folding.calls, "fingerprint", lambda x: taken.append(x) or fingerprint(x))
    asked = [po.ToolCallReceivedContext(0, "c", "t", input=given) for given in "ab"]
    starts = [po.ToolPreContext(0, "c", "t", input=given) for given in "bz"]
    run = fold(in_run(START, *asked, starts[0], result("first"), starts[1], result("second"), END))
    assert [(call.input, call.output) for call in run.calls] == [("z", "second"), ("b", "first")]
    assert taken == ["a", "b", "b"]


def test_a_later_request_does_not_take_over_a_finished_call_of_its_id():
    events = [
        po.RunStartContext(run_id="r"),
        po.ToolPreContext(None, "c0", "rm", input={"path": "a"}, run_id="r"),
        po.ToolPostContext(None, "c0", "rm", output="removed a", run_id="r"),
        po.ToolCallReceivedContext(0, "c0", "rm", input={"path": "b"}, run_id="r"),
    ]
    tracker = RunTracker()
    for seq, event in enumerate(events, 1):
        tracker.on_event(po.ObservedEvent(event, "p", seq, seq))
    calls = [(call.input["path"], call.outcome) for call in tracker.open["r"].calls]
    assert calls == [("a", "ok"), ("b", "requested")]
