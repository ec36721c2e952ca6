"""A run as its record in `trajectory.jsonl`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pyobserver.events.timestamps import format_time
from pyobserver.runs.calls import FINISHED, CallState
from pyobserver.runs.turns import Show, TurnState

if TYPE_CHECKING:
    from pyobserver.events.contexts import GateDecisionContext
    from pyobserver.runs.state import RunState

RECORD_VERSION = 1

Record = dict[str, Any]


def _fields(state: object, *names: str) -> Record:
    return {name: getattr(state, name) for name in names}


def record_of(run: RunState, show: Show) -> Record:
    return {
        "v": RECORD_VERSION,
        "run_id": run.id if run._shown_id is None else run._shown_id,
        **_fields(run, "session_id", "parent_run_id", "metadata"),
        "started_at": None if run.started_ns is None else format_time(run.started_ns),
        "ended_at": None if run.ended_ns is None else format_time(run.ended_ns),
        **_fields(run, "outcome", "error", "stop_reason"),
        "duration_ms": run._reported_ms,
        "total_turns": run.total_turns,
        "usage": run.usage.to_record(),
        "missed": run.missed,
        "turns": [_turn(turn, show) for turn in run.turns],
        "tool_calls": [_call(call) for call in run.calls if call.turn is None],
    }


def full_record(run: RunState) -> Record:
    """With the keys that are worked out on reading."""
    record = record_of(run, lambda first, text: text) | _fields(run, "cost", "unpriced_calls")
    calls = [call for call in run.calls if call.turn is None]
    entries, earlier = list(record["tool_calls"]), None
    for turn, entry in zip(run.turns, record["turns"], strict=True):
        entry |= _fields(turn, "text", "thinking", "model", "failed_attempts", "first_token_ms")
        entry |= _fields(turn, "cost", "unpriced_calls") | {"request": None}
        if request := turn._request_since(earlier):
            earlier = turn
            parts = _fields(request, "model", "system", "messages", "tools", "params", "kept")
            entry["request"] = parts | {"incomplete": turn.request_is_incomplete}
        calls += turn.calls
        entries += entry["tool_calls"]
    for call, entry in zip(calls, entries, strict=True):
        entry["outcome"] = call.outcome
    return record


def _turn(turn: TurnState, show: Show) -> Record:
    return {
        "turn": turn.index,
        "query": turn.query,
        "responses": turn._replies_shown(show),
        "tool_calls": [_call(call) for call in turn.calls],
        "usage": turn.usage.to_record(),
        **_fields(turn, "success", "error"),
        "stop_reason": turn._end_reason,
        "duration_ms": turn._reported_ms,
    }


def _decision(decision: GateDecisionContext) -> Record:
    record = _fields(decision, "verdict", "reason", "rule", "actor")
    return record | _fields(decision, "decided_by") if decision.decided_by else record


def _call(call: CallState) -> Record:
    decisions = [_decision(one) for one in call.decisions]
    return {
        **_fields(call, "call_id", "tool", "input"),
        "verdict": decisions[-1]["verdict"] if decisions else None,
        "decisions": decisions,
        "finished": bool(call._stages & FINISHED),
        **_fields(call, "output", "is_error"),
        "duration_ms": call._reported_ms,
    }
