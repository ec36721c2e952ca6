import asyncio
import dataclasses
import time

import pytest

from pyobserver import GateDecisionContext
from pyobserver.control import RemoteConfirm
from pyobserver.tools import ToolCall, ToolContext, ToolGate
from tests.control.helpers import CALL, POLICY, deploy, gated, waiting


def decisions(log):
    return [(one.verdict, one.decided_by, one.reason) for one in log.of(GateDecisionContext)[1:]]


def test_an_approved_call_runs_and_its_decision_says_who_and_why(hub, host, log, control, pool):
    turn, before_ns = host.run().turn(), time.time_ns()
    result = pool.submit(gated, hub, turn)
    [ask] = waiting(control)
    assert (ask.run_id, ask.call_id, ask.tool) == (turn.run.id, "c1", "deploy")
    assert (ask.input, ask.reason) == (CALL.input, "this tool needs confirmation")
    assert before_ns <= ask.deadline_ns - 300 * 10**9 <= time.time_ns()
    assert control.approve(ask.id, by="ada", reason="looks right") is True
    assert control.reject(ask.id, by="bob") is False
    assert result.result().output == "ran"
    assert decisions(log) == [("confirmed", "ada", "looks right"), ("executed", "", "")]


def test_an_id_is_good_for_one_question(hub, host, log, control, pool):
    turn = host.run().turn()
    result = pool.submit(gated, hub, turn)
    [first] = waiting(control)
    assert control.reject(first.id, by="ada", reason="use {staging}")
    assert result.result().output.endswith("did not run: use {staging}")
    assert decisions(log) == [("rejected", "ada", "use {staging}")]
    pool.submit(gated, hub, turn, timeout=None)
    [second] = waiting(control)
    assert not control.approve(first.id, by="ada")
    assert control.pending() == [second]
    assert second.deadline_ns is None


def test_a_question_is_pending_by_the_time_its_request_is_seen(hub, host, control):
    class Approver:
        def on_gate_decision(self, decision):
            if decision.verdict == "confirmation_requested":
                [ask] = control.pending()
                assert control.approve(ask.id, by="ada")

    host.register(Approver())
    assert gated(hub, host.run().turn()).output == "ran"


def test_a_subclass_decides_what_is_listed(hub, host, control, pool):
    class Explaining(RemoteConfirm):
        def ask(self, question):
            return super().ask(dataclasses.replace(question, reason="it ships"))

    gate = ToolGate(POLICY, confirm=Explaining(hub))
    pool.submit(gate.run, deploy, CALL, ToolContext("s"))
    assert waiting(control)[0].reason == "it ships"


def test_a_timeout_is_a_rejection(hub, host, log):
    assert gated(hub, host.run().turn(), timeout=0.01).is_error
    assert decisions(log) == [("rejected", "", "timeout: nobody answered in 0.01 s")]


def test_closing_the_hub_rejects_what_waits_and_what_comes(hub, host, log, control, pool):
    turn = host.run().turn()
    result = pool.submit(gated, hub, turn)
    [ask] = waiting(control)
    hub.close()
    assert "the hub was closed" in result.result().output
    assert not control.approve(ask.id, by="ada")
    assert "the hub was closed" in gated(hub, turn).output
    assert decisions(log)[-1][0] == "rejected"


@pytest.mark.parametrize("how", ["cancel", "end"])
def test_a_question_goes_with_its_run(hub, host, log, control, pool, how):
    run = host.run()
    result = pool.submit(gated, hub, run.turn())
    [ask] = waiting(control)
    control.cancel(run.id) if how == "cancel" else run.end()
    assert not control.approve(ask.id, by="ada")
    assert control.pending() == []
    assert result.result().is_error
    assert [verdict for verdict, _, _ in decisions(log)] == ["stopped"]


def test_a_large_or_odd_input_is_listed_whole(hub, host, control, pool):
    given = {"text": "é\n" * 1_000_000, "big": 2**70, "half": "\ud800", "set": {1}}
    pool.submit(gated, hub, host.run().turn(), ToolCall("c1", "deploy", given))
    [ask] = waiting(control)
    assert ask.input == given | {"set": [1]}
    assert asyncio.run(control.apending()) == [ask]


def test_one_event_loop_can_ask_and_answer(hub, host, control):
    gate, turn = ToolGate(POLICY, confirm=RemoteConfirm(hub)), host.run().turn()

    async def main():
        calls = [ToolCall(call_id, "deploy", {}) for call_id in "abc"]
        tasks = [
            asyncio.create_task(gate.arun(deploy, call, ToolContext("s"), turn=turn))
            for call in calls
        ]
        while len(ids := {ask.call_id: ask.id for ask in await control.apending()}) < 3:
            await asyncio.sleep(0.005)
        assert await control.aapprove(ids["a"], by="ada")
        assert await control.areject(ids["b"], by="ada")
        tasks[2].cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert not await control.aapprove(ids["c"], by="ada")
        return results

    approved, rejected, cancelled = asyncio.run(main())
    assert (approved.output, rejected.is_error) == ("ran", True)
    assert isinstance(cancelled, asyncio.CancelledError)
