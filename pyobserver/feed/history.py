"""What a RunFeed remembers: the events of each run, within one budget of bytes."""

from __future__ import annotations

import collections
import sys
import time
from typing import TYPE_CHECKING

from pyobserver._log import Throttle
from pyobserver.events.contexts import (
    ProducerLostContext,
    RunEndContext,
    RunStartContext,
    TextDeltaContext,
    ThinkingDeltaContext,
)
from pyobserver.events.observed import ObservedEvent
from pyobserver.feed.sessions import Sessions
from pyobserver.runs import RunState
from pyobserver.runs.hooked import HookedTracker

if TYPE_CHECKING:
    import asyncio

# What the objects take beside their text, by tracemalloc.
_DELTA_BYTES = 200
_CONTAINER_BYTES = 100
_ITEM_BYTES = 24
_RUN_BYTES = 1500
_REMEMBERED_IDS = 10_000
# Evicting a little more than needed keeps the cost for each event constant.
_LOW_WATER = 0.9
_BOUNDARIES = frozenset({RunStartContext, RunEndContext, ProducerLostContext})


def with_missed(seen: ObservedEvent, missed: int) -> ObservedEvent:
    return ObservedEvent(seen.event, seen.producer, seen.seq, seen.time_ns, missed, seen.truncated)


def _size_of(seen: ObservedEvent) -> int:
    event = seen.event
    if type(event) is TextDeltaContext or type(event) is ThinkingDeltaContext:
        return _DELTA_BYTES + sys.getsizeof(event.delta)
    row = seen.to_json()
    containers = row.count("{") + row.count("[")
    return sys.getsizeof(row) + _CONTAINER_BYTES * containers + _ITEM_BYTES * row.count(",")


class RunHistory:
    """One run. A position counts from its first event, whether or not that is still held."""

    def __init__(self, state: RunState) -> None:
        self.state, self.id, self.producer = state, state.id, state.producer
        self.events: list[ObservedEvent] = []
        self.sizes: list[int] = []
        self.bytes = 0
        self.first = 0
        # The evicted events, and the losses that they told of.
        self.missed = 0
        self.evicted_seq: dict[str, int] = {}
        self.last_seq = 0
        # For each of its producers, how much of that one's loss this run has been told.
        self.told: dict[str, int] = {}
        self.ended = False
        self.active_at = time.monotonic()
        self.listeners = 0
        self.waiters: set[asyncio.Future[None]] = set()

    @property
    def has_start(self) -> bool:
        return self.state.started_ns is not None

    @property
    def end(self) -> int:
        return self.first + len(self.events)

    def evict(self, wanted_bytes: int) -> int:
        """Drop the oldest events, never the newest. Returns the bytes freed."""
        count = freed = 0
        while freed < wanted_bytes and count < len(self.events) - 1:
            seen = self.events[count]
            self.evicted_seq[seen.producer] = seen.seq
            self.missed += 1 + seen.missed
            freed += self.sizes[count]
            count += 1
        del self.events[:count], self.sizes[:count]
        self.first += count
        self.bytes -= freed
        return freed


class History:
    """Files events under their runs. `changed` collects the runs whose listeners need waking."""

    def __init__(self, max_bytes: int, keep_s: float) -> None:
        self.max_bytes, self.keep_s = max_bytes, keep_s
        self.bytes = 0
        self.open: dict[str, RunHistory] = {}
        self.changed: set[RunHistory] = set()
        self._ended: collections.OrderedDict[str, RunHistory] = collections.OrderedDict()
        self._forgotten: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._missed_by_producer: dict[str, int] = {}
        self._throttle = Throttle()
        self.sessions = Sessions()
        self.tracker = HookedTracker(self._end_lost, recall_end=self._ended_ns, keep=None)
        self.passed: list[ObservedEvent] = []
        """The events that were added, with the ends that were made for lost runs."""
        self.replaced: list[RunHistory] = []
        """The runs whose id the latest batch has given to another."""

    def find(self, run_id: str) -> RunHistory | None:
        return self.open.get(run_id) or self._ended.get(run_id)

    def has_forgotten(self, run_id: str) -> bool:
        return hash(run_id) in self._forgotten

    def add(self, batch: list[ObservedEvent]) -> None:
        losses, passed, self.replaced = self._missed_by_producer, self.passed, []
        for seen in batch:
            event, producer = seen.event, seen.producer
            if seen.missed:
                losses[producer] = losses.get(producer, 0) + seen.missed
            run = self.open.get(event.run_id)
            if run is None or seen.missed or type(event) in _BOUNDARIES:
                if type(event) is ProducerLostContext:
                    passed.append(seen)
                    self.tracker.add(seen)
                    continue
                run = self._place(seen)
            passed.append(seen)
            if run:
                self._append(run, seen)

    def _place(self, seen: ObservedEvent) -> RunHistory | None:
        """The tracker is asked only where a run may begin or end."""
        if (state := self.tracker.add(seen)[0]) is None:
            if seen.run_id:
                message = "the feed read a %s event after the end of its run %r, and left it out"
                self._throttle.warning("late", message, seen.kind, seen.run_id)
            return None
        if (run := self.open.get(state.id)) is None:
            if earlier := self._ended.get(state.id):
                self._forget(earlier, evict=False)
                self.replaced.append(earlier)
            run = self.open[state.id] = RunHistory(state)
            self.bytes += _RUN_BYTES + len(state.id)
        # Another producer's events in this run may have been read before its start.
        run.producer = state.producer
        if type(seen.event) is RunStartContext:
            self.sessions.add(state)
        return run

    def _ended_ns(self, run_id: str) -> int | None:
        run = self._ended.get(run_id)
        return None if run is None else run.state.ended_ns or run.state.first_ns

    def _end_lost(self, state: RunState) -> None:
        if state.ended_ns is None and (run := self.open.get(state.id)):
            event = RunEndContext(False, error=state.error, stop_reason="lost", run_id=run.id)
            now = time.time_ns()
            # Within the run it follows the last event, so that resuming after it repeats nothing.
            self._append(run, ObservedEvent(event, run.producer, run.last_seq + 1, now))
            # Its seq is 0, as nobody sent it.
            self.passed.append(ObservedEvent(event, run.producer, 0, now))

    def _append(self, run: RunHistory, seen: ObservedEvent) -> None:
        producer = seen.producer
        # A loss rides on its producer's next event, of whichever run, and any may have suffered.
        total = self._missed_by_producer.get(producer, 0)
        if (told := run.told.get(producer)) != total:
            if told is None:
                told = total if type(seen.event) is RunStartContext else total - seen.missed
            run.told[producer] = total
            if total - told != seen.missed:
                seen = with_missed(seen, total - told)
        size = _size_of(seen)
        run.events.append(seen)
        run.sizes.append(size)
        run.bytes += size
        self.bytes += size
        if producer == run.producer:
            run.last_seq = seen.seq
        if run not in self.changed:
            run.active_at = time.monotonic()
            self.changed.add(run)
        if type(seen.event) is RunEndContext:
            run.ended = True
            self._ended[run.id] = self.open.pop(run.id)

    def expire(self) -> None:
        """Forget the runs that ended `keep_s` ago, but for those that somebody still reads."""
        now, due = time.monotonic(), []
        for run in self._ended.values():
            if now - run.active_at < self.keep_s:
                break
            if not run.listeners:
                due.append(run)
        for run in due:
            self._forget(run)
        if len(self._missed_by_producer) > _REMEMBERED_IDS + len(self.open):
            wanted = {producer for run in self.open.values() for producer in run.told}
            for producer in self._missed_by_producer.keys() - wanted:
                del self._missed_by_producer[producer]

    def trim(self) -> None:
        """Get within the budget, and cost as few runs as possible their beginning."""
        if self.bytes <= self.max_bytes:
            return
        goal, half = int(self.max_bytes * _LOW_WATER), self.max_bytes // 2
        for run in (*self.open.values(), *self._ended.values()):
            if run.bytes > half:
                self.bytes -= run.evict(min(run.bytes - half, self.bytes - goal))
        while self._ended and self.bytes > goal:
            self._forget(next(iter(self._ended.values())))
        if self.bytes <= goal:
            return
        for run in sorted(self.open.values(), key=lambda run: -run.bytes):
            self.bytes -= run.evict(self.bytes - goal)
        # An open run keeps its place while there is any room, since more of it is to come.
        for run in sorted(self.open.values(), key=lambda run: run.active_at):
            if self.bytes > goal and not run.listeners:
                self._forget(run)

    def _forget(self, run: RunHistory, *, evict: bool = True) -> None:
        del (self._ended if run.ended else self.open)[run.id]
        self.tracker.forget(run.state)
        self.bytes -= run.bytes + _RUN_BYTES + len(run.id)
        if evict and run.listeners:
            run.evict(run.bytes)
        self._forgotten[hash(run.id)] = None
        if len(self._forgotten) > _REMEMBERED_IDS:
            self._forgotten.popitem(last=False)
