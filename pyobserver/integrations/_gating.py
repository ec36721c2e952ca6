"""What every adapter does with a gate."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from pyobserver import ToolCall
from pyobserver.tools import Answer, FrameworkCall, Question, ToolGate


def checked_gate(gate: object) -> ToolGate | None:
    if gate is not None and not isinstance(gate, ToolGate):
        raise TypeError(f"gate must be a ToolGate(policy), not {type(gate).__name__}")
    return gate


async def refusal_of(
    gated: FrameworkCall,
    gates: Iterable[ToolGate],
    call: ToolCall | None = None,
    pause: Callable[[Question], Answer | None] | None = None,
    answer: Answer | None = None,
) -> str | None:
    """The text for the model of the first gate that refuses. A cancelled run raises instead."""
    for gate in gates:
        await gated.ajudge(gate, call, pause=pause, answer=answer)
        if not gated.may_run:
            raise_if_cancelled(gated)
            return gated.refusal
    return None


def raise_if_cancelled(gated: FrameworkCall) -> None:
    if gated.run is not None:
        gated.run.cancel_token.raise_if_cancelled()
