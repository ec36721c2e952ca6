"""The base of observers that keep something for each run and emit what they conclude."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Generic, TypeVar

from pyobserver import (
    EventKind,
    EventObserver,
    EventReader,
    LoopEvent,
    ObservedEvent,
    ObserverHost,
)
from pyobserver.integrations._common import checked_host
from pyobserver.runs import MAX_OPEN_RUNS, CallState, RunState, RunTracker

State = TypeVar("State")

# Every watcher must ask for these. A turn's start can show a new run whose start went unseen.
BOUNDARIES = (EventKind.RUN_START, EventKind.TURN_START, EventKind.RUN_END, EventKind.PRODUCER_LOST)


class RunWatcher(EventObserver, Generic[State]):
    """A subclass keeps a `State` for each open run, which is stored as the run's `note`."""

    _shares_state = True
    # Once a run is open, only these kinds go to the tracker, which saves time on the others.
    _folded = frozenset(BOUNDARIES) - {EventKind.TURN_START}

    def __init__(self, host: ObserverHost) -> None:
        self._host = checked_host(host)
        self._tracker = RunTracker(_drop_note, keep=None, history=False, max_open=MAX_OPEN_RUNS)
        self._runs = self._tracker.open
        # Reentrant, since the garbage collector can end a dropped stream's run at any point.
        self._lock = threading.RLock()

    def _new_state(self, run: RunState, seen: ObservedEvent) -> State:
        raise NotImplementedError

    def _conclude(
        self, state: State, seen: ObservedEvent, call: CallState | None
    ) -> Iterable[LoopEvent]:
        raise NotImplementedError

    def on_event(self, seen: ObservedEvent, /) -> None:
        kind, part = seen.kind, None
        with self._lock:
            if kind in self._folded or (run := self._runs.get(seen.run_id)) is None:
                run, part = self._tracker.add(seen)
                if run is None or kind == EventKind.RUN_END:
                    # The tracker reports no end for events outside a run, so drop their state here.
                    _drop_note(run)
                    return
            else:
                self._tracker.touch(run)
            if (state := run.note) is None or kind == EventKind.RUN_START:
                state = run.note = self._new_state(run, seen)
        call = part if isinstance(part, CallState) else None
        with self._lock if self._shares_state else contextlib.nullcontext():
            conclusions = list(self._conclude(state, seen, call))
        for conclusion in conclusions:
            self._host.emit(conclusion)

    def on_producer_end(self, producer: str, /) -> None:
        with self._lock:
            self._tracker.on_producer_end(producer)

    def find_missed_ends(self, reader: EventReader) -> None:
        """After a loss, forget the runs that have ended unseen, as `RunTracker` does."""
        with self._lock:
            self._tracker.find_missed_ends(reader)

    def reset(self) -> None:
        with self._lock:
            self._tracker.reset()


def _drop_note(run: RunState | None) -> None:
    if run is not None:
        run.note = None


def check_whole_number(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_fraction(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
