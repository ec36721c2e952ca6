"""An exception at each bytecode of a gated call in turn."""

import asyncio
import gc
import threading
import types

import pytest

from pyobserver import EventLedgerObserver, GateDecisionContext, read_ledger
from pyobserver.streams import tap
from pyobserver.tools import (
    Allow,
    CancellationToken,
    ToolCall,
    ToolContext,
    ToolGate,
    add_action_observer,
)
from tests.host.test_handles import Untouchable, UntouchableDict
from tests.host.test_interrupts import assert_each_start_has_its_end, witnessed
from tests.interrupting import every_point
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
CALL = ToolCall("c", "t", {"x": [1]})


def verdicts(told):
    return [ctx.verdict for ctx in told if type(ctx) is GateDecisionContext]


@pytest.mark.parametrize("ends_its_turn", [False, True])
def test_a_call_has_one_last_decision_and_one_result_for_everyone(ends_its_turn):
    def tool(ctx, x):
        ran.append(verdicts(audited))
        if ends_its_turn:
            turn.end()

    announced = []
    observer = types.SimpleNamespace(on_decision=lambda decision, _: announced.append(decision))
    with add_action_observer(observer) as handle:
        for interruption in every_point():
            (host, told), audited, ran = witnessed(), [], []
            ledger = types.SimpleNamespace(on_gate_decision=audited.append, flush=int)
            gate, ctx = ToolGate(lambda _: Allow(), audit=ledger), ToolContext("s")
            announced.clear()
            with host.run() as run, run.turn() as turn, interruption:
                # A trace function that raises in an `except` can leave its exception current.
                # A generator has a current exception of its own, so later tests do not see that.
                next(gate.run(tool, CALL, one, turn=turn) for one in [ctx])
            assert handle.flush(20)
            assert_each_start_has_its_end(told)
            assert verdicts(told) == verdicts(audited) == verdicts(announced), interruption
            last = [one for one in verdicts(told) if one != "allowed"]
            assert len(last) == sum(ctx.kind == "tool.call" for ctx in told), interruption
            assert ran in ([], [["allowed"]])


def test_an_abandoned_call_is_audited_outside_the_collector():
    async def tool(ctx, x):
        await asyncio.Future()

    def audit(decision):
        with lock:
            audited.append(decision)

    lock, audited = threading.Lock(), []
    gate = ToolGate(
        lambda _: Allow(), audit=types.SimpleNamespace(on_gate_decision=audit, flush=int)
    )
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    gc.disable()
    try:
        loop.create_task(gate.arun(tool, CALL, ToolContext("s")))  # noqa: RUF006 - to abandon it
        loop.run_until_complete(asyncio.sleep(0.01))
        with lock:
            gc.collect()
        loop.run_until_complete(asyncio.sleep(0.01))
    finally:
        gc.enable()
        loop.close()
    wait_until(lambda: verdicts(audited) == ["allowed", "stopped"])


@pytest.mark.parametrize("make", [Untouchable, lambda: UntouchableDict(a=1)])
def test_no_input_or_output_raises_out_of_the_gate(make, host):
    gate, ctx = ToolGate(lambda _: Allow()), ToolContext("s", host=host, max_output_chars=1000)
    payload = make()
    assert gate.run(lambda _: None, ToolCall("c", "t", payload), ctx).is_error
    assert gate.run(lambda _, x: x, ToolCall("c", "t", {"x": payload}), ctx).output is payload


def test_a_handler_that_ends_the_run_has_the_last_word():
    def is_reporting(frame):
        return frame.f_code.co_filename.endswith(("gated_call.py", "report.py"))

    for interruption in every_point(lambda: run.end(), within=is_reporting):
        (host, told), audited = witnessed(), []
        ledger = types.SimpleNamespace(on_gate_decision=audited.append, flush=int)
        gate = ToolGate(lambda _: Allow(), audit=ledger)
        with host.run() as run, run.turn() as turn, interruption:
            gate.run(lambda _, x: x, CALL, ToolContext("s"), turn=turn)
        assert verdicts(told) == verdicts(audited), interruption
        assert verdicts(told) in (["stopped"], ["allowed", "stopped"], ["allowed", "executed"])
        if told[2].kind == "tool.call":
            kinds = [ctx.kind for ctx in told[-3:]]
            assert kinds == ["tool.result", "turn.end", "run.end"], interruption


def test_a_run_that_ends_inside_a_callback_leaves_each_decision_once(host, tmp_path):
    host.register(types.SimpleNamespace(on_gate_decision=lambda _: run.end()))
    with EventLedgerObserver(tmp_path) as ledger:
        host.register(ledger)
        with host.run() as run:
            gate = ToolGate(lambda _: Allow(), audit=ledger)
            gate.run(lambda _, x: x, CALL, ToolContext("s"), turn=run.turn())
    assert verdicts(seen.event for seen in read_ledger(tmp_path)) == ["allowed", "stopped"]


def test_the_collector_cancels_a_token_and_leaves_its_callbacks_to_another_thread():
    class Abandoned:
        def __del__(self):
            token.cancel()

    token, callers, cycle = CancellationToken(), [], Abandoned()
    cycle.itself = cycle
    with token.on_cancel(lambda: callers.append(threading.current_thread())):
        del cycle
        gc.collect()
        assert token.cancelled
        wait_until(lambda: callers)
    assert threading.current_thread() not in callers


def test_a_payloads_own_cancelled_error_does_not_reach_the_run(host, tmp_path):
    class Cancelled:
        def __repr__(self, *_):
            raise asyncio.CancelledError

        __deepcopy__ = __repr__

    payload, gate = Cancelled(), ToolGate(lambda _: Allow())
    with EventLedgerObserver(tmp_path) as ledger:
        host.register(ledger)
        with host.run() as run, run.turn() as turn:
            call, ctx = ToolCall("c", "t", {"x": payload}), ToolContext("s", max_output_chars=99)
            assert gate.run(lambda _, x: x, call, ctx, turn=turn).output is payload
            assert len(list(tap([{"error": {"detail": payload}}], turn))) == 1
            turn.end(ValueError(payload))
    rows = {seen.kind: seen.event for seen in read_ledger(tmp_path)}
    assert rows["tool.result"].output == "<Cancelled>"
    assert rows["turn.end"].error == "ValueError: <its message could not be made>"
