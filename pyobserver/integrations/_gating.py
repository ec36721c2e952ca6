"""What every adapter does with a gate."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence

from pyobserver import ToolCall, to_json_value
from pyobserver.tools import Answer, Question, ToolGate
from pyobserver.tools.framework_call import FrameworkCall


def checked_gate(gate: object) -> ToolGate | None:
    if gate is not None and not isinstance(gate, ToolGate):
        raise TypeError(f"gate must be a ToolGate(policy), not {type(gate).__name__}")
    return gate


def question_id(gate: ToolGate, place: int, call: ToolCall) -> str:
    """An id for a gate's question about one call and input. It is the same in every process."""
    subject = [place, gate.surface, call.call_id, call.name, call.input]
    try:
        text = json.dumps(subject, sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        text = json.dumps(to_json_value(subject), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def question_ids(gates: Sequence[ToolGate], call: ToolCall, first_place: int = 0) -> list[str]:
    return [question_id(gate, place, call) for place, gate in enumerate(gates, first_place)]


async def refusal_of(
    gated: FrameworkCall,
    gates: Sequence[ToolGate],
    call: ToolCall | None = None,
    pause: Callable[[str, Question], None] | None = None,
    answers: Mapping[str, Answer] | None = None,
    first_place: int = 0,
) -> str | None:
    """The text for the model of the first gate that refuses. A cancelled run raises instead.

    `answers` are by the id of their question, which `pause` is given too. `first_place` counts the
    gates that come before these.
    """
    ids = question_ids(gates, call or gated.call, first_place)
    for gate, asked in zip(gates, ids, strict=True):
        ask = functools.partial(pause, asked) if pause else None
        await gated.ajudge(gate, call, pause=ask, answer=(answers or {}).get(asked))
        if not gated.may_run:
            raise_if_cancelled(gated)
            return gated.refusal
    return None


async def record_no(gated: FrameworkCall, gate: ToolGate, no: Answer) -> str | None:
    """Record a rejection at `gate`, even if the question was the tool's own and not a gate's."""
    await gated.ajudge(gate, answer=no)
    raise_if_cancelled(gated)
    return gated.refusal


def raise_if_cancelled(gated: FrameworkCall) -> None:
    if gated.run is not None:
        gated.run.cancel_token.raise_if_cancelled()
