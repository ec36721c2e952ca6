"""Joins the events of a run's tool calls, so that its record has each call once, as `audit` has."""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Stage = Literal["asked", "received", "started", "decided", "finished"]

_MAX_WITH_ONE_ID = 64
_ENDINGS = ("executed", "failed", "stopped")
_LAST_WORDS = ("denied", "rejected", "policy_failed", *_ENDINGS)


class Step(NamedTuple):
    """One event of a call. `shown` is what the record gets; the rest is from before redaction."""

    time_ns: int
    stage: Stage
    turn: int | None
    call_id: str
    tool: str
    verdict: str
    shown: dict[str, Any]


@dataclass
class Call:
    turn: int | None
    tool: str
    entry: dict[str, Any]
    stages: set[Stage] = field(default_factory=set)
    verdict: str = ""

    @property
    def is_over(self) -> bool:
        return "finished" in self.stages or self.verdict in _LAST_WORDS

    def fits(self, step: Step) -> bool:
        if self.turn != step.turn and None not in (self.turn, step.turn):
            # Ids repeat across turns, but a tool in the background may end in a later one.
            is_running = "started" in self.stages and "finished" not in self.stages
            return step.stage == "finished" and is_running and self.tool == step.tool
        if step.stage == "finished":
            return "finished" not in self.stages
        if step.stage == "started":
            return not (self.is_over or "started" in self.stages)
        if step.stage == "decided":
            is_epilogue = step.verdict in _ENDINGS and self.verdict not in _LAST_WORDS
            return not (self.is_over and self.verdict) or is_epilogue
        if self.tool != step.tool:
            return False
        is_waiting = not (self.is_over or "started" in self.stages)
        is_same = step.shown["input"] in (None, self.entry["input"])
        if step.stage in self.stages:
            return is_waiting and is_same and bool(step.call_id)
        return not self.is_over or self.entry["input"] is None or is_same

    def take(self, step: Step) -> None:
        self.stages.add(step.stage)
        self.turn = step.turn if self.turn is None else self.turn
        own = {name: step.shown[name] for name in step.shown if name not in ("call_id", "tool")}
        if step.stage == "decided":
            self.verdict, self.entry["verdict"] = step.verdict, own["verdict"]
            self.entry["decisions"].append(own)
        elif step.stage == "finished":
            self.entry |= own | {"finished": True}
        elif own["input"] is not None:
            self.entry |= own


def joined_calls(steps_by_producer: dict[str, list[Step]]) -> list[Call]:
    """A hub keeps each producer's order, but none between them, so their clocks decide."""
    calls: list[Call] = []
    by_id: dict[str, list[Call]] = {}
    for step in heapq.merge(*steps_by_producer.values(), key=lambda step: step.time_ns):
        namesakes = by_id.setdefault(step.call_id or step.tool, [])
        if (call := _best(namesakes, step)) is None:
            call = Call(step.turn, step.tool, _blank_entry(step))
            calls.append(call)
            namesakes.append(call)
            del namesakes[:-_MAX_WITH_ONE_ID]
        call.take(step)
    return calls


def _best(namesakes: list[Call], step: Step) -> Call | None:
    in_turn = [call for call in namesakes if call.turn == step.turn]
    others = [call for call in reversed(namesakes) if call.turn != step.turn]
    fitting = (call for call in in_turn + others if call.fits(step))
    return min(fitting, key=lambda call: (call.is_over, call.tool != step.tool), default=None)


def _blank_entry(step: Step) -> dict[str, Any]:
    entry = {"call_id": str(step.shown["call_id"]), "tool": step.shown["tool"], "input": None}
    entry |= {"verdict": None, "decisions": [], "finished": False}
    return entry | dict.fromkeys(("output", "is_error", "duration_ms"))
