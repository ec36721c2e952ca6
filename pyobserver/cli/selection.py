"""Chooses events by `--session`, `--since` and `--until`."""

from __future__ import annotations

import argparse
import collections
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pyobserver import GateDecisionContext, ObservedEvent, ProducerLostContext, RunStartContext
from pyobserver.runs import MAX_OPEN_RUNS

_NEVER_NS = (1 << 63) - 1


class Selection:
    """An event's session is named in its run's start, so `admits` must be given every start."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.is_narrow = (args.session, args.since, args.until) != (None, None, None)
        self.since_ns = 0 if args.since is None else _within_range(args.since)
        # A row's time is in microseconds, so `--until` includes the whole of its microsecond.
        self.until_ns = _NEVER_NS if args.until is None else _within_range(args.until + 999)
        self.passed_over = 0
        """The sum of `missed` over the events that `choose` left out."""
        self._session: str | None = args.session
        self._producers_by_run: collections.OrderedDict[str, str] = collections.OrderedDict()

    def is_in_time(self, time_ns: Any) -> Any:
        """Whether a time is within the limits. Given an array of times, it returns an array."""
        return (time_ns >= self.since_ns) & (time_ns <= self.until_ns)

    def admits(self, seen: ObservedEvent) -> bool:
        return (self._session is None or self._is_of_session(seen)) and self.is_in_time(
            seen.time_ns
        )

    def _is_of_session(self, seen: ObservedEvent) -> bool:
        event, runs = seen.event, self._producers_by_run
        if type(event) is RunStartContext:
            runs.pop(seen.run_id, None)
            if event.session_id == self._session:
                runs[seen.run_id] = seen.producer
                # A run may still emit after its end, so runs are forgotten by how long they have
                # been silent.
                if len(runs) > MAX_OPEN_RUNS:
                    runs.popitem(last=False)
        elif type(event) is GateDecisionContext and event.session_id == self._session:
            return True
        elif type(event) is ProducerLostContext:
            return seen.producer in runs.values()
        if is_known := seen.run_id in runs:
            runs.move_to_end(seen.run_id)
        return is_known

    def choose(
        self, events: Iterable[ObservedEvent | None], kinds: Collection[str] | None
    ) -> Iterator[ObservedEvent | None]:
        for seen in events:
            if seen is None:
                yield None
            elif self.admits(seen) and (not kinds or seen.kind in kinds or not seen.seq):
                yield seen
            elif seen.missed and self.is_in_time(seen.time_ns):
                self.passed_over += seen.missed
                yield None


def _within_range(time_ns: int) -> int:
    return max(-1, min(time_ns, _NEVER_NS))
