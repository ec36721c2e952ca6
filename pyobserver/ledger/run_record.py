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

RECORD_VERSION = 1

Record = dict[str, Any]

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_TURN_END = ("success", "error", "stop_reason", "duration_ms")
_RESPONSE = ("text", "thinking", "stop_reason", "model")


def _copied(event: object, names: Iterable[str]) -> Record:
    """All None without an event."""
    return {name: to_json_value(getattr(event, name, None)) for name in names}


def _summed(usages: list[Record]) -> Record:
    """A count that no model call reported stays None."""
    known = {name: [one[name] for one in usages if type(one[name]) is int] for name in _COUNTS}
    return {name: sum(counts) if counts else None for name, counts in known.items()}


class _Turn:
    def __init__(self) -> None:
        self.query = ""
        self.end = _copied(None, _TURN_END)
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.responses: list[Record] = []
        self.usages: list[Record] = []
        self.calls: list[Record] = []
        self._latest_calls: dict[str, Record] = {}

    def call(self, call_id: str, tool: str, *, begins: bool = False) -> Record:
        """The entry of a call. An id that begins again after its result is another attempt."""
        call_id = str(call_id)
        call = self._latest_calls.get(call_id)
        if call is None or (begins and call["finished"]):
            call = {"call_id": call_id, "tool": to_json_value(tool), "input": None}
            call |= {"verdict": None, "decisions": [], "finished": False}
            call |= _copied(None, ("output", "is_error", "duration_ms"))
            self.calls.append(call)
            self._latest_calls[call_id] = call
        return call

    def announce(self, call_id: str, tool: str, tool_input: Any) -> None:
        call = self.call(call_id, tool, begins=True)
        if tool_input is not None:
            call["input"] = to_json_value(tool_input)

    def forget_deltas(self) -> None:
        self.text, self.thinking = [], []

    def finish(self, index: int) -> Record:
        responses = list(self.responses)
        if self.text or self.thinking:
            streamed = {"text": "".join(self.text), "thinking": "".join(self.thinking)}
            responses.append(streamed | {"stop_reason": None, "model": ""})
        record = {"turn": index, "query": self.query, "responses": responses}
        return record | {"tool_calls": self.calls, "usage": _summed(self.usages)} | self.end


class RunRecord:
    """`first` is the run's start or, if that was not seen, the first event that was."""

    def __init__(self, first: ObservedEvent, missed: int) -> None:
        start = first.event if type(first.event) is contexts.RunStartContext else None
        self.producer = first.producer
        self._missed_before = missed
        self._head = {"v": RECORD_VERSION, "run_id": first.run_id}
        self._head |= _copied(start, ("session_id", "parent_run_id", "metadata"))
        self._head["started_at"] = None if start is None else format_time(first.time_ns)
        self._turns: dict[int | None, _Turn] = {}

    def _turn(self, index: int | None) -> _Turn:
        return self._turns.get(index) or self._turns.setdefault(index, _Turn())

    def add(self, event: LoopEvent) -> None:
        match event:
            case contexts.TextDeltaContext():
                self._turn(event.turn).text.append(event.delta)
            case contexts.ThinkingDeltaContext():
                self._turn(event.turn).thinking.append(event.delta)
            case contexts.AttemptResetContext():
                self._turn(event.turn).forget_deltas()
            case contexts.TurnStartContext():
                self._turn(event.turn).query = to_json_value(event.query)
            case contexts.TurnEndContext():
                self._turn(event.turn).end = _copied(event, _TURN_END)
            case contexts.UsageContext():
                self._turn(event.turn).usages.append(_copied(event, _COUNTS))
            case contexts.ResponseContext():
                turn = self._turn(event.turn)
                turn.forget_deltas()
                turn.responses.append(_copied(event, _RESPONSE))
                for asked in event.tool_calls:
                    if isinstance(asked, ToolCall):
                        turn.announce(asked.call_id, asked.name, asked.input)
            case contexts.ToolCallReceivedContext() | contexts.ToolPreContext():
                self._turn(event.turn).announce(event.call_id, event.tool, event.input)
            case contexts.GateDecisionContext():
                call = self._turn(event.turn).call(event.call_id, event.tool)
                decision = _copied(event, ("verdict", "reason", "rule", "actor"))
                call["decisions"].append(decision)
                call["verdict"] = decision["verdict"]
            case contexts.ToolPostContext():
                call = self._turn(event.turn).call(event.call_id, event.tool)
                call |= _copied(event, ("output", "is_error", "duration_ms")) | {"finished": True}

    def finish(self, end: ObservedEvent | None, missed: int) -> Record:
        """Without an `end`, the run is given up as lost."""
        everything = dict(self._turns)
        turns = {index: turn for index, turn in everything.items() if index is not None}
        event = None if end is None else end.event
        return {
            **self._head,
            "ended_at": None if end is None else format_time(end.time_ns),
            "outcome": _outcome(event),
            **_copied(event, ("error", "stop_reason", "duration_ms", "total_turns")),
            "usage": _summed([one for turn in everything.values() for one in turn.usages]),
            "missed": missed - self._missed_before,
            "turns": [turns[index].finish(index) for index in sorted(turns)],
            "tool_calls": everything.get(None, _Turn()).calls,
        }


def _outcome(end: LoopEvent | None) -> str:
    if not isinstance(end, contexts.RunEndContext):
        return "lost"
    return (
        "success" if end.success else "cancelled" if end.stop_reason == "cancelled" else "failure"
    )
