"""Folds the events of one run into its record in `trajectory.jsonl`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pyobserver.events import contexts
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.convert import to_json_value
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.timestamps import format_time
from pyobserver.events.values import ToolCall
from pyobserver.ledger.trajectories.calls import Stage, Step, joined_calls
from pyobserver.ledger.trajectories.redaction import RunRedaction

RECORD_VERSION = 1

Record = dict[str, Any]

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_RUN_START = ("session_id", "parent_run_id", "metadata")
_TURN_END = ("success", "error", "stop_reason", "duration_ms")
_RESPONSE = ("text", "thinking", "stop_reason", "model")
_CALL_STEPS: dict[type, tuple[Stage, tuple[str, ...]]] = {
    contexts.ToolCallReceivedContext: ("received", ("input",)),
    contexts.ToolPreContext: ("started", ("input",)),
    contexts.GateDecisionContext: ("decided", ("verdict", "reason", "rule", "actor")),
    contexts.ToolPostContext: ("finished", ("output", "is_error", "duration_ms")),
}

RECORDED = frozenset(
    {
        *_CALL_STEPS,
        contexts.TextDeltaContext,
        contexts.ThinkingDeltaContext,
        contexts.AttemptResetContext,
        contexts.TurnStartContext,
        contexts.TurnEndContext,
        contexts.UsageContext,
        contexts.ResponseContext,
    }
)
"""What `RunRecord.add` takes."""


def _copied(event: object, names: Iterable[str]) -> Record:
    """All None without an event."""
    return {name: to_json_value(getattr(event, name, None)) for name in names}


def _summed(usages: list[Record]) -> Record:
    """A count that no model call reported stays None."""
    known = {name: [one[name] for one in usages if type(one[name]) is int] for name in _COUNTS}
    return {name: sum(counts) if counts else None for name, counts in known.items()}


class _Streamed:
    """Deltas of one kind. They are redacted as one, since a secret may be split over them."""

    def __init__(self, first: ObservedEvent) -> None:
        self._first = first
        self.deltas: list[str] = []

    def joined(self, redaction: RunRedaction) -> Any:
        event: Any = self._first.event
        return redaction.event(self._first, event.__replace__(delta="".join(self.deltas))).delta


class _Turn:
    def __init__(self) -> None:
        self.query = ""
        self.end = _copied(None, _TURN_END)
        self.streamed: dict[str, _Streamed] = {}
        self.responses: list[Record] = []
        self.usages: list[Record] = []

    def stream(self, name: str, seen: ObservedEvent, delta: str) -> None:
        streamed = self.streamed.get(name) or self.streamed.setdefault(name, _Streamed(seen))
        streamed.deltas.append(delta)

    def finish(self, index: int, calls: list[Record], redaction: RunRedaction) -> Record:
        responses = list(self.responses)
        if self.streamed:
            texts = {name: one.joined(redaction) for name, one in dict(self.streamed).items()}
            responses.append({"text": "", "thinking": "", "stop_reason": None, "model": ""} | texts)
        record = {"turn": index, "query": self.query, "responses": responses}
        return record | {"tool_calls": calls, "usage": _summed(self.usages)} | self.end


class RunRecord:
    """`first` is the first event that was seen of the run. Its start may come later, or never."""

    def __init__(self, first: ObservedEvent, missed: int, redaction: RunRedaction) -> None:
        self.producer = first.producer
        self.has_start = False
        self.events = 0
        self._missed_before = missed
        self._redaction = redaction
        self._head: Record = {"v": RECORD_VERSION, "run_id": first.run_id}
        self._head |= dict.fromkeys((*_RUN_START, "started_at"))
        self._turns: dict[int | None, _Turn] = {}
        self._steps: dict[str, list[Step]] = {}

    def start(self, seen: ObservedEvent) -> None:
        self.producer, self.has_start = seen.producer, True
        self._head |= self._shown(seen, ("run_id", *_RUN_START))
        self._head["started_at"] = format_time(seen.time_ns)

    def _shown(self, seen: ObservedEvent | None, names: Iterable[str]) -> Record:
        return _copied(None if seen is None else self._redaction.event(seen, seen.event), names)

    def add(self, seen: ObservedEvent) -> None:
        self.events += 1
        turn = self._turns.get(seen.turn) or self._turns.setdefault(seen.turn, _Turn())
        event: Any = seen.event
        match event:
            case contexts.TextDeltaContext():
                turn.stream("text", seen, event.delta)
            case contexts.ThinkingDeltaContext():
                turn.stream("thinking", seen, event.delta)
            case contexts.AttemptResetContext():
                turn.streamed = {}
            case contexts.TurnStartContext():
                turn.query = self._shown(seen, ["query"])["query"]
            case contexts.TurnEndContext():
                turn.end = self._shown(seen, _TURN_END)
            case contexts.UsageContext():
                turn.usages.append(self._shown(seen, _COUNTS))
            case contexts.ResponseContext():
                response = self._redaction.event(seen, event)
                turn.streamed = {}
                turn.responses.append(_copied(response, _RESPONSE))
                for asked, shown in zip(event.tool_calls, response.tool_calls, strict=False):
                    if isinstance(asked, ToolCall) and isinstance(shown, ToolCall):
                        fields = _copied(shown, ("call_id", "name", "input"))
                        fields["tool"] = fields.pop("name")
                        self._step(seen, "asked", asked.call_id, asked.name, fields)
            case _:
                stage, names = _CALL_STEPS[type(event)]
                fields = self._shown(seen, ("call_id", "tool", *names))
                self._step(seen, stage, event.call_id, event.tool, fields)

    def _step(
        self, seen: ObservedEvent, stage: Stage, call_id: str, tool: str, shown: Record
    ) -> None:
        verdict = str(getattr(seen.event, "verdict", ""))
        step = Step(seen.time_ns, stage, seen.turn, str(call_id), str(tool), verdict, shown)
        self._steps.setdefault(seen.producer, []).append(step)

    def finish(self, end: ObservedEvent | None, missed: int) -> Record:
        """The record, redacted. Without an `end`, the run is given up as lost."""
        everything = dict(self._turns)
        turns = {index: turn for index, turn in everything.items() if index is not None}
        calls: dict[int | None, list[Record]] = {}
        for call in joined_calls(self._steps):
            calls.setdefault(call.turn, []).append(call.entry)
        record = {
            **self._head,
            "ended_at": None if end is None else format_time(end.time_ns),
            "outcome": _outcome(None if end is None else end.event),
            **self._shown(end, ("error", "stop_reason", "duration_ms", "total_turns")),
            "usage": _summed([one for turn in everything.values() for one in turn.usages]),
            "missed": missed - self._missed_before,
            "turns": [
                turns[index].finish(index, calls.get(index, []), self._redaction)
                for index in sorted(turns)
            ],
            "tool_calls": calls.get(None, []),
        }
        return self._redaction.record(record)


def _outcome(end: LoopEvent | None) -> str:
    if not isinstance(end, contexts.RunEndContext):
        return "lost"
    return (
        "success" if end.success else "cancelled" if end.stop_reason == "cancelled" else "failure"
    )
