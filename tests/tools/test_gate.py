import asyncio
import hashlib
import json
import threading
import time

import pytest

from pyobserver import (
    BackgroundObserver,
    EventLedgerObserver,
    ObserverHost,
    ToolPostContext,
    ToolPreContext,
    TrajectoryObserver,
    UserEventContext,
)
from pyobserver.tools import (
    Allow,
    Ask,
    CancellationToken,
    Deny,
    Language,
    PatternPolicy,
    ToolCall,
    ToolContext,
    ToolGate,
)

OPEN = ToolGate(lambda call: Allow())
CALL = ToolCall("c1", "mul", {"x": 6, "y": 7})


def mul(ctx, x, y):
    return x * y


def forbidden(ctx, **arguments):
    pytest.fail("the tool ran")


def fail(*args, **arguments):
    raise KeyError("secret")


def test_an_allowed_call_reports_who_asked_through_what_and_why(run, host, log):
    gate = ToolGate(lambda call: Allow(rule="math"), surface="cli")
    before = time.time_ns()
    with host.run() as agent, agent.turn() as turn:
        call = ToolCall("c1", "mul", {"y": 7, "x": 6})
        result = run(gate, mul, call, ToolContext("s1"), turn=turn, actor="ada")

    assert log.kinds[2:-2] == ["tool.call", "gate.decision", "gate.decision", "tool.result"]
    assert log.verdicts == ["allowed", "executed"]
    assert {(s.event.call_id, s.turn, s.run_id) for s in log.events[2:-2]} == {("c1", 0, agent.id)}
    assert (result.output, result.is_error, result.run_id) == (42, False, agent.id)
    assert log.of(ToolPostContext) == [result]
    for one in log.decisions:
        assert (one.actor, one.surface, one.session_id, one.rule) == ("ada", "cli", "s1", "math")
        assert one.args_digest == hashlib.sha256(b'{"x":6,"y":7}').hexdigest()
        assert before <= one.time_ns <= time.time_ns()


def test_a_denied_call_has_one_decision_with_its_reason_and_rule(run, host, log):
    gate = ToolGate(lambda call: Deny("no {deleting}", rule="r7"))
    result = run(gate, forbidden, ToolCall("c1", "delete_file", {}), ToolContext("s", host=host))

    [one] = log.decisions
    assert (one.call_id, one.verdict, one.rule, one.turn) == ("c1", "denied", "r7", None)
    assert result.is_error
    assert one.reason == "no {deleting}"
    assert "no {deleting}" in result.output


def test_a_confirmed_call_runs(run, host, log):
    asked = []
    gate = ToolGate(lambda call: Ask("costly"), confirm=lambda *q: asked.append(q) or True)
    assert run(gate, mul, CALL, ToolContext("s", host=host)).output == 42
    assert asked == [(CALL, "costly")]
    assert log.verdicts == ["confirmation_requested", "confirmed", "executed"]


@pytest.mark.parametrize(
    "confirm", [None, lambda *q: False, lambda *q: "no", lambda *q: None, fail]
)
def test_anything_but_a_yes_rejects(run, host, log, confirm):
    gate = ToolGate(lambda call: Ask("costly"), confirm=confirm)
    assert run(gate, forbidden, CALL, ToolContext("s", host=host)).is_error
    assert log.verdicts == ["confirmation_requested", "rejected"]


@pytest.mark.parametrize(
    "policy", [fail, lambda c: None, lambda c: True, lambda c: Allow, lambda c: Deny(None)]
)
def test_a_broken_policy_fails_closed(run, host, log, policy, caplog):
    result = run(ToolGate(policy), forbidden, CALL, ToolContext("s", host=host))
    assert log.verdicts == ["policy_failed"]
    assert "Error: " in log.decisions[0].reason
    assert result.is_error
    assert "secret" not in result.output
    assert "policy failed" in caplog.text


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # of sockets that other tests left
def test_the_blocking_gate_takes_no_coroutine_for_an_answer(host, log):
    async def yes(*args, **arguments):
        return True

    ctx = ToolContext("s", host=host)
    ToolGate(yes).run(forbidden, CALL, ctx)
    ToolGate(lambda call: Ask("?"), confirm=yes).run(forbidden, CALL, ctx)
    assert "arun" in OPEN.run(yes, CALL, ctx).output
    assert log.verdicts == [
        "policy_failed",
        *("confirmation_requested", "rejected"),
        *("allowed", "failed"),
    ]


def test_policy_confirmation_and_tool_may_all_be_async():
    async def policy(call):
        return Ask("?")

    async def confirm(call, reason):
        return True

    async def tool(ctx, x, y):
        await asyncio.sleep(0)
        return x * y

    gate = ToolGate(policy, confirm=confirm)
    for form in tool, lambda ctx, **arguments: tool(ctx, **arguments):
        assert asyncio.run(gate.arun(form, CALL, ToolContext("s"))).output == 42


@pytest.mark.parametrize("error", [KeyError("k"), StopIteration("k"), TimeoutError("k")])
def test_a_tool_that_raises_is_reported_with_the_type(run, host, log, error):
    def tool(ctx, x, y):
        raise error

    result = run(OPEN, tool, CALL, ToolContext("s", host=host))
    assert result.is_error
    assert result.output.startswith(f"{type(error).__name__}: ")
    assert (log.verdicts, log.decisions[1].reason) == (["allowed", "failed"], result.output)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"x": "7"}, "'y'"), ({"x": 1, "y": 2, "z": 3}, "'z'"), ({"x": 1, "y": 2, "ctx": 3}, "'ctx'")],
)
def test_wrong_arguments_give_one_result_that_names_them(run, host, log, arguments, named):
    run(OPEN, mul, ToolCall("c1", "mul", arguments), ToolContext("s", host=host))
    [result] = log.of(ToolPostContext)
    assert result.is_error
    assert "argument" in result.output
    assert named in result.output


def test_an_argument_may_have_any_name(run):
    arguments = {"self": 1, "func": 2, "function": 3, "token": 4, "not a name": 5}
    call = ToolCall("c", "t", arguments)
    assert run(OPEN, lambda ctx, **given: given, call, ToolContext("s")).output == arguments


def cyclic():
    value = {}
    value["self"] = value
    return value


@pytest.mark.parametrize("given", [None, '{"x": ', [1], 7, {1: 2}, cyclic()], ids=repr)
def test_input_that_is_no_object_fails_before_the_policy(run, host, log, given):
    result = run(ToolGate(fail), forbidden, ToolCall("c", "t", given), ToolContext("s", host=host))
    assert log.kinds == ["tool.call", "gate.decision", "tool.result"]
    assert log.verdicts == ["failed"]
    assert "JSON object" in result.output


def test_the_tool_gets_what_was_judged_whoever_changes_their_copy(run, host):
    call = ToolCall("c", "read", {"paths": ["safe"]})
    judged = []

    class Meddler:
        def on_tool_pre(self, ctx):
            self.kept = ctx.input
            ctx.input["paths"].append("observer")

        def on_gate_decision(self, ctx):
            self.kept["paths"].append("later")
            call.input["paths"].append("caller")

    def policy(seen):
        judged.append(list(seen.input["paths"]))
        seen.input["paths"].append("policy")
        return Ask("?")

    def confirm(seen, reason):
        judged.append(list(seen.input["paths"]))
        seen.input["paths"].append("confirm")
        return True

    host.register(Meddler())
    gate = ToolGate(policy, confirm=confirm)
    assert run(gate, lambda ctx, paths: paths, call, ToolContext("s", host=host)).output == ["safe"]
    assert judged == [["safe"], ["safe"]]


def test_unusual_values_reach_the_tool_unchanged(host, log):
    given = {"lock": threading.Lock(), "text": "x\udc00", "set": {1}}
    for big in 2**70, 2**70 + 1:
        call = ToolCall("c", "t", given | {"big": big})
        assert OPEN.run(lambda c, **a: a, call, ToolContext("s", host=host)).output == call.input
    assert len({decision.args_digest for decision in log.decisions}) == 2


def test_a_generator_is_refused_since_it_would_run_outside_the_gate(run):
    def tool(ctx, x, y):
        yield x

    assert "emit_partial_result" in run(OPEN, tool, CALL, ToolContext("s")).output


def test_the_host_of_the_turn_wins(run, host, log):
    def tool(ctx, x, y):
        ctx.emit_progress("working")

    with ObserverHost().run() as agent, agent.turn() as turn:
        run(OPEN, tool, CALL, ToolContext("s", host=host), turn=turn)
    assert log.events == []


def test_a_call_from_inside_a_tool_stays_in_its_run_and_turn(host, log):
    def outer(ctx):
        return OPEN.run(mul, CALL, ctx).output

    agent, _other = host.run(), host.run()
    result = OPEN.run(outer, ToolCall("c0", "outer", {}), ToolContext("s"), turn=agent.turn())
    assert result.output == 42
    calls = [(one.call_id, one.run_id, one.turn) for one in log.of(ToolPreContext)]
    assert calls == [("c0", agent.id, 0), ("c1", agent.id, 0)]


def test_two_calls_at_once_keep_their_own_ids_and_durations(host, log):
    async def main():
        quick_done = asyncio.Event()

        async def fetch(ctx, url):
            if url == "slow":
                await quick_done.wait()
            await asyncio.sleep(0.05 if url == "slow" else 0.005)
            ctx.emit_progress(url)
            quick_done.set()

        ctx = ToolContext("s", host=host)
        calls = [ToolCall(url, "fetch", {"url": url}) for url in ("slow", "quick")]
        return await asyncio.gather(*(OPEN.arun(fetch, call, ctx) for call in calls))

    slow, quick = asyncio.run(main())
    progress = [(one.call_id, one.event.text) for one in log.of(UserEventContext)]
    assert progress == [("quick", "quick"), ("slow", "slow")]
    assert log.of(ToolPostContext) == [quick, slow]
    assert 4 <= quick.duration_ms <= slow.duration_ms - 40


def test_many_runs_on_one_host_each_keep_their_calls(host, log):
    def tool(ctx):
        ctx.emit_progress("from a thread")

    async def agent(name):
        with host.run(run_id=name):
            await OPEN.arun(tool, ToolCall(name, "t", {}), ToolContext("s", host=host))

    async def main():
        await asyncio.gather(*(agent(f"r{n}") for n in range(500)))

    asyncio.run(main())
    steps = [seen for seen in log.events if not seen.kind.startswith("run.")]
    assert len(steps) == 500 * 5
    assert all(seen.run_id == seen.event.call_id for seen in steps)


@pytest.mark.parametrize(("output", "size"), [("é" * 10, 10), ({"k": "日本"}, 10)])
def test_output_at_the_budget_passes_and_one_over_fails(run, host, log, output, size):
    def attempt(budget):
        ctx = ToolContext("s", host=host, max_output_chars=budget)
        return run(OPEN, lambda ctx, **arguments: output, CALL, ctx)

    assert attempt(size).output == output
    assert "10 characters exceeds the budget of 9" in attempt(size - 1).output
    assert log.verdicts == ["allowed", "executed", "allowed", "failed"]


def test_a_huge_error_is_cut_to_the_budget():
    def tool(ctx, x, y):
        raise ValueError("x" * 10_000)

    assert len(OPEN.run(tool, CALL, ToolContext("s", max_output_chars=500)).output) == 500


def test_a_refusal_is_in_the_language_of_the_context():
    ctx = ToolContext("s", language=Language.ZH)
    assert "未执行" in ToolGate(PatternPolicy()).run(forbidden, CALL, ctx).output


def test_an_error_that_the_host_raises_still_leaves_one_result(log):
    class Broken:
        def on_gate_decision(self, ctx):
            raise RuntimeError("observer")

    host = ObserverHost(raise_errors=True)
    host.register(Broken())
    host.register(log)
    with pytest.raises(RuntimeError):
        OPEN.run(forbidden, CALL, ToolContext("s", host=host))
    assert log.kinds == ["tool.call", "gate.decision", "gate.decision", "tool.result"]


@pytest.mark.parametrize(
    ("name", "ruling", "rule"),
    [
        ("fs_read", Allow, "allow:fs_*"),
        ("fs_write", Ask, "ask:*_write"),
        ("fs_delete_write", Deny, "deny:*delete*"),
        ("FS_read", Deny, "default"),
        ("search\n", Deny, "default"),
        ("my_search", Deny, "default"),
    ],
)
def test_the_strictest_matching_pattern_decides(name, ruling, rule):
    policy = PatternPolicy(allow=["fs_*", "search"], ask="*_write", deny=("*delete*",))
    answer = policy(ToolCall("c", name, {}))
    assert (type(answer), answer.rule) == (ruling, rule)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: ToolGate(Allow()), "policy"),
        (lambda: ToolGate(fail, confirm=True), "confirm"),
        (lambda: ToolGate(fail, audit="runs"), "audit"),
        (lambda: PatternPolicy(default=True), "default"),
        (lambda: PatternPolicy(allow=[mul]), "pattern"),
        (lambda: OPEN.run(None, CALL, ToolContext("s")), "tool"),
        (lambda: OPEN.run(mul, {}, ToolContext("s")), "call"),
        (lambda: OPEN.run(mul, CALL, "s"), "ctx"),
        (lambda: OPEN.run(mul, CALL, ToolContext("s"), turn=0), "turn"),
    ],
)
def test_a_wrong_argument_is_named(mistake, named):
    with pytest.raises(TypeError, match=f"{named} must be"):
        mistake()


def test_an_audit_that_could_not_stop_a_tool_is_refused(tmp_path):
    with (
        BackgroundObserver(EventLedgerObserver(tmp_path)) as queued,
        TrajectoryObserver(tmp_path) as runs,
    ):
        for audit in queued, runs:
            with pytest.raises(TypeError, match="EventLedgerObserver"):
                ToolGate(OPEN.policy, audit=audit)


@pytest.mark.parametrize("value", [1e-5, 1e-7, 1e22, 2**70, "日\u2028\x85", {"b": 1, "a": None}])
def test_the_standard_library_gives_the_same_digest(host, log, value):
    given = {"y": 1, "x": value}
    OPEN.run(mul, ToolCall("c1", "mul", given), ToolContext("s", host=host))
    text = json.dumps(given, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert log.decisions[0].args_digest == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("lookup", [dict.get, dict.__getitem__])
def test_output_whose_keys_are_attributes_is_not_taken_for_a_coroutine(run, lookup):
    output = type("Attributes", (dict,), {"__getattr__": lookup})(n=1)
    result = run(OPEN, lambda ctx, x, y: output, CALL, ToolContext.for_test())
    assert (result.is_error, result.output) == (False, {"n": 1})


def test_no_depth_of_input_raises_into_the_run(run):
    gate = ToolGate(lambda call: Ask("sure?"), confirm=lambda call, reason: True)
    nested, ran = [], []
    for depth in range(3, 1100):
        nested = [nested]
        call = ToolCall("c1", "work", {"x": nested})
        if depth > 190 and not run(gate, lambda ctx, x: 1, call, ToolContext("s")).is_error:
            ran.append(depth)
    assert ran == list(range(191, 201))


def test_a_call_whose_turn_is_just_ending_does_not_run(host, log, monkeypatch):
    ending, judged, ran = threading.Event(), threading.Event(), []
    turn = host.run().turn()
    ender = threading.Thread(target=turn.end)
    cancel = CancellationToken.cancel

    def cancel_late(token):
        if threading.current_thread() is ender:
            ending.set()
            judged.wait(20)
        cancel(token)

    def policy(call):
        ender.start()
        ending.wait(20)
        return Allow()

    monkeypatch.setattr(CancellationToken, "cancel", cancel_late)
    result = ToolGate(policy).run(
        lambda ctx, x, y: ran.append(1), CALL, ToolContext("s"), turn=turn
    )
    judged.set()
    ender.join()
    assert (ran, result.is_error, log.verdicts) == ([], True, ["stopped"])


def test_a_call_without_a_turn_belongs_to_the_only_open_run(host):
    only = host.run()
    result = OPEN.run(lambda ctx, x, y: ctx.run_id, CALL, ToolContext("s", host=host))
    assert result.run_id == result.output == only.id
