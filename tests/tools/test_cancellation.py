import asyncio
import threading
import weakref

import pytest

from pyobserver import ToolPostContext
from pyobserver.tools import (
    Allow,
    Ask,
    CancellationToken,
    ToolCall,
    ToolCancelled,
    ToolContext,
    ToolGate,
)

OPEN = ToolGate(lambda call: Allow())
CALL = ToolCall("c1", "work", {})


def forbidden(ctx):
    pytest.fail("the tool ran")


def test_cancelling_reaches_descendants_and_no_ancestor():
    root = CancellationToken()
    child, sibling = root.child(), root.child()
    grandchild = child.child()
    child.cancel()
    assert [t.cancelled for t in (root, sibling, child, grandchild)] == [False, False, True, True]
    assert child.child().cancelled
    root.raise_if_cancelled()
    with pytest.raises(ToolCancelled):
        grandchild.raise_if_cancelled()


def test_a_token_keeps_no_child_alive():
    root = CancellationToken()
    child = root.child()
    assert not child.wait(0.001)
    reference = weakref.ref(child)
    del child
    assert reference() is None


@pytest.mark.parametrize(
    "wait", [CancellationToken.wait, lambda token, s: asyncio.run(token.wait_async(s))]
)
def test_a_waiter_wakes_when_another_thread_cancels_an_ancestor(wait):
    root = CancellationToken()
    assert wait(root, 0.001) is False
    threading.Timer(0.02, root.cancel).start()
    assert wait(root.child().child(), None) is True


def test_a_callback_is_called_once_and_only_inside_its_with(caplog):
    root, calls = CancellationToken(), []
    token = root.child()
    with token.on_cancel(lambda: calls.append("left")):
        pass
    with token.on_cancel(lambda: 1 / 0), token.on_cancel(lambda: calls.append("inside")):
        token.cancel()
        root.cancel()
    with token.on_cancel(lambda: calls.append("late")):
        assert calls == ["inside", "late"]
    assert "ZeroDivisionError" in caplog.text


def test_a_call_cancelled_beforehand_is_not_even_judged(run, host, log):
    ctx = ToolContext("s", host=host)
    ctx.cancel_token.cancel()
    assert "before it ran" in run(OPEN, forbidden, CALL, ctx).output
    assert log.verdicts == ["stopped"]


def test_a_yes_that_comes_after_cancellation_runs_nothing(run, host, log):
    ctx = ToolContext("s", host=host)
    gate = ToolGate(lambda call: Ask("?"), confirm=lambda *q: ctx.cancel_token.cancel() or True)
    assert run(gate, forbidden, CALL, ctx).is_error
    assert log.verdicts == ["confirmation_requested", "stopped"]


def test_an_observer_of_the_decision_can_still_stop_the_call(run, host, log):
    ctx = ToolContext("s", host=host)

    class Veto:
        def on_gate_decision(self, decision):
            ctx.cancel_token.cancel()

    host.register(Veto())
    run(OPEN, forbidden, CALL, ctx)
    assert log.verdicts == ["allowed", "stopped"]


@pytest.mark.parametrize("ending", [CancellationToken.raise_if_cancelled, lambda token: "part"])
def test_a_sync_tool_that_heeds_its_token_is_stopped(run, host, log, ending):
    ctx = ToolContext("s", host=host)

    def tool(bound):
        threading.Timer(0.01, ctx.cancel_token.cancel).start()
        assert bound.cancel_token.wait(20)
        return ending(bound.cancel_token)

    assert "while it ran" in run(OPEN, tool, CALL, ctx).output
    assert log.verdicts == ["allowed", "stopped"]


def test_cancelling_one_call_leaves_the_session_alone(run):
    ctx = ToolContext("s")
    assert run(OPEN, lambda bound: bound.cancel_token.cancel(), CALL, ctx).is_error
    assert not ctx.cancel_token.cancelled


def test_the_token_ends_an_async_tool_that_ignores_it(host, log):
    ctx = ToolContext("s", host=host)

    async def tool(bound):
        threading.Timer(0.01, ctx.cancel_token.cancel).start()
        try:
            await asyncio.sleep(3600)
        finally:
            bound.emit_progress("cleaned up")

    assert asyncio.run(OPEN.arun(tool, CALL, ctx)).is_error
    assert log.kinds[-3:] == ["user.event", "gate.decision", "tool.result"]
    assert log.verdicts == ["allowed", "stopped"]


@pytest.mark.parametrize("style", ["async", "swallowing", "sync"])
def test_cancelling_the_task_is_reported_and_passes_on(host, log, style):
    tokens = []

    async def waits(ctx):
        tokens.append(ctx.cancel_token)
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            if style == "async":
                raise

    def blocks(ctx):
        tokens.append(ctx.cancel_token)
        ctx.cancel_token.wait(20)

    async def main():
        tool = blocks if style == "sync" else waits
        task = asyncio.create_task(OPEN.arun(tool, CALL, ToolContext("s", host=host)))
        while not tokens:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert tokens[0].cancelled
    assert log.verdicts == ["allowed", "stopped"]
    assert [result.is_error for result in log.of(ToolPostContext)] == [True]


def test_a_prompt_that_nobody_answers_holds_up_neither_loop_nor_exit(host, log, release):
    ctx = ToolContext("s", host=host)
    gate = ToolGate(lambda call: Ask("?"), confirm=lambda *question: release.wait())

    async def main():
        asyncio.get_running_loop().call_later(0.01, ctx.cancel_token.cancel)
        await gate.arun(forbidden, CALL, ctx)

    asyncio.run(main())
    assert log.verdicts == ["confirmation_requested", "stopped"]


def test_ctrl_c_is_reported_and_passes_on(host, log):
    def tool(ctx):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        OPEN.run(tool, CALL, ToolContext("s", host=host))
    assert (log.decisions[-1].verdict, log.decisions[-1].reason) == ("stopped", "interrupted")
    assert log.kinds[-1] == "tool.result"


def test_a_turn_that_ends_first_stops_the_call(run, host, log):
    turn, cancelled = host.run().turn(), []

    def tool(ctx):
        turn.end()
        cancelled.append(ctx.cancel_token.cancelled)

    result = run(OPEN, tool, CALL, ToolContext("s"), turn=turn)
    assert log.kinds[-3:] == ["gate.decision", "tool.result", "turn.end"]
    assert log.verdicts == ["allowed", "stopped"]
    assert log.of(ToolPostContext) == [result]
    assert cancelled == [True]
    assert result.stop_reason == "unfinished"


def test_a_call_whose_run_pauses_is_interrupted(run, host):
    turn = host.run().turn()

    def pause(ctx):
        turn.run.end(stop_reason="interrupted")

    result = run(OPEN, pause, CALL, ToolContext("s"), turn=turn)
    assert (result.stop_reason, result.is_error) == ("interrupted", False)


def test_a_subclass_may_decide_when_it_is_cancelled():
    class Overdue(CancellationToken):
        cancelled = True

    with pytest.raises(ToolCancelled, match=r"the call was cancelled$"):
        Overdue().raise_if_cancelled()
