"""An exception at each bytecode of a gated call in turn."""

import asyncio
import gc
import threading
import types

import pytest

from pyobserver import GateDecisionContext
from pyobserver.tools import Allow, ToolCall, ToolContext, ToolGate, add_action_observer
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
