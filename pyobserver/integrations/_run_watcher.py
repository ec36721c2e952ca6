"""The base of observers that keep something for each run and emit what they conclude."""

from __future__ import annotations

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

from pyobserver import EventKind, EventObserver, LoopEvent, ObservedEvent, ObserverHost
from pyobserver.integrations._common import checked_host

State = TypeVar("State")

# Every watcher must ask for these. A producer that dies ends its runs with no `run.end`.
ENDINGS = (EventKind.RUN_END, EventKind.PRODUCER_LOST)
# Behind a hub, the end of a run can be missed.
MAX_OPEN_RUNS = 100_000


class RunWatcher(EventObserver, Generic[State]):
    _shares_state = True

    def __init__(self, host: ObserverHost) -> None:
        self._host = checked_host(host)
        self._runs: OrderedDict[str, State] = OrderedDict()
        self._producers: dict[str, str] = {}  # by run
        # Reentrant, since the garbage collector can end a dropped stream's run at any point.
        self._lock = threading.RLock()

    def _new_state(self, seen: ObservedEvent) -> State:
        raise NotImplementedError

    def _conclude(self, state: State, seen: ObservedEvent) -> Iterable[LoopEvent]:
        raise NotImplementedError

    def on_event(self, seen: ObservedEvent, /) -> None:
        with self._lock:
            if seen.kind == EventKind.RUN_END:
                self._forget(seen.run_id)
                return
            if seen.kind == EventKind.PRODUCER_LOST:
                for run_id, producer in list(self._producers.items()):
                    if producer == seen.producer:
                        self._forget(run_id)
                return
            state = self._runs.get(seen.run_id)
            if state is None or seen.kind == EventKind.RUN_START:
                state = self._runs[seen.run_id] = self._new_state(seen)
                self._producers[seen.run_id] = seen.producer
                if len(self._runs) > MAX_OPEN_RUNS:
                    self._forget(next(iter(self._runs)))
        with self._lock if self._shares_state else contextlib.nullcontext():
            conclusions = list(self._conclude(state, seen))
        for conclusion in conclusions:
            self._host.emit(conclusion)

    def _forget(self, run_id: str) -> None:
        self._runs.pop(run_id, None)
        self._producers.pop(run_id, None)

    def reset(self) -> None:
        with self._lock:
            self._runs.clear()
            self._producers.clear()


def check_whole_number(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_fraction(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value!r}")
