"""An observer for tests."""

from __future__ import annotations

from typing import TypeVar

from pyobserver.events.contexts import AttemptResetContext, LoopEvent, TextDeltaContext
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.payload import snapshot
from pyobserver.host.observers import EventObserver

__all__ = ["EventLog"]

_Event = TypeVar("_Event", bound=LoopEvent)


class EventLog(EventObserver):
    """Keeps every event, with a copy of its payload, in `events`.

    `missed` counts the events that did not get here. The list grows until `reset`.
    """

    def __init__(self) -> None:
        self.events: list[ObservedEvent] = []
        self.missed = 0

    def on_event(self, seen: ObservedEvent, /) -> None:
        if (copy := snapshot(seen.event)) is not seen.event:
            seen = seen.__replace__(event=copy)
        self.events.append(seen)

    def on_missed(self, count: int, /) -> None:
        self.missed += count

    def reset(self) -> None:
        self.events.clear()
        self.missed = 0

    @property
    def kinds(self) -> list[str]:
        """The kind of each event, in order."""
        return [seen.kind for seen in self.events]

    def of(self, context_type: type[_Event]) -> list[_Event]:
        """The contexts of one type, in order."""
        return [seen.event for seen in self.events if isinstance(seen.event, context_type)]

    @property
    def text(self) -> str:
        """The text deltas joined, without those that an `attempt.reset` voided."""
        kept, voided = [], set()
        for seen in reversed(self.events):
            if isinstance(seen.event, AttemptResetContext):
                voided.add((seen.run_id, seen.turn))
            elif (
                isinstance(seen.event, TextDeltaContext) and (seen.run_id, seen.turn) not in voided
            ):
                kept.append(seen.event.delta)
        return "".join(reversed(kept))
