"""What a RunFeed remembers: the events of each run, within one budget of bytes."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Iterable, Mapping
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
from pyobserver.feed.backlog import Backlog
from pyobserver.feed.sessions import Sessions
from pyobserver.hub.tapes import Sorter, Tape
from pyobserver.runs import RunState
from pyobserver.runs.hooked import HookedTracker

if TYPE_CHECKING:
    import asyncio

# The bytes that the objects take beside their text, as tracemalloc measured them.
_DELTA_BYTES = 160
_BOUNDARY_BYTES = 400
_CONTAINER_BYTES = 100
_ITEM_BYTES = 24
_NUMBER_BYTES = 80
_RUN_BYTES = 2200
_REMEMBERED_IDS = 10_000
# Evicting a little more than needed keeps the cost for each event constant.
_LOW_WATER = 0.9
_BOUNDARIES = frozenset({RunStartContext, RunEndContext, ProducerLostContext})
_READ_EVENTS = 2048
# A stalled listener holds on to its batch, outside the feed's budget.
_READ_BYTES = 1 << 20


def with_missed(seen: ObservedEvent, missed: int) -> ObservedEvent:
    return ObservedEvent(seen.event, seen.producer, seen.seq, seen.time_ns, missed, seen.truncated)


def _size_of(seen: ObservedEvent) -> int:
    event = seen.event
    if type(event) is TextDeltaContext or type(event) is ThinkingDeltaContext:
        tokens = len(getattr(event, "token_ids", ())) + len(getattr(event, "logprobs", ()))
        return _DELTA_BYTES + sys.getsizeof(event.delta) + _NUMBER_BYTES * tokens
    # Every run has a start and an end, so these are sized without the cost of making a row.
    if type(event) is RunStartContext and event.metadata is None:
        return _BOUNDARY_BYTES + sum(map(sys.getsizeof, (event.session_id, event.parent_run_id)))
    if type(event) is RunEndContext:
        return _BOUNDARY_BYTES + sum(map(sys.getsizeof, (event.error, event.stop_reason)))
    row = seen.to_json()
    containers = row.count("{") + row.count("[")
    return sys.getsizeof(row) + _CONTAINER_BYTES * containers + _ITEM_BYTES * row.count(",")


class RunHistory:
    """One run. A position counts from its first event, whether or not that is still held."""

    def __init__(self, state: RunState) -> None:
        self.state, self.id, self.producer = state, state.id, state.producer
        self.tape = Tape(state.id)
        self.has_start = False
        self.first = 0
        # The evicted events, and the losses that they told of.
        self.missed = 0
        self.evicted_seq: dict[str, int] = {}
        # For each of its producers, how many lost events this run's events have told of.
        self.told: dict[str, int] = {}
        self.ended = False
        self.ended_at = 0.0
        self.listeners = 0
        self.waiters: set[asyncio.Future[None]] = set()

    @property
    def bytes(self) -> int:
        return self.tape.bytes

    @property
    def last_seq(self) -> int:
        """Of the newest event from the run's own producer."""
        return self.tape.last_seq

    @property
    def end(self) -> int:
        return self.first + len(self.tape)

    @property
    def is_whole(self) -> bool:
        return self.has_start and not self.first

    def collect_told(self) -> None:
        """Add to `told` what the events that are still undecoded tell of."""
        if (producer := self.tape.producer) is not None:
            self.told[producer] += self.tape.told
            self.tape.told = 0

    def read(self, position: int, max_events: int | None = None) -> tuple[list[ObservedEvent], int]:
        """Some events from there on, and their count with any that proved to be damaged."""
        return self.tape.read(position - self.first, max_events or _READ_EVENTS, _READ_BYTES)

    def evicted_after(self, places: Mapping[str, int]) -> int:
        """An upper bound, since some of the seqs in between belong to other runs."""
        return sum(max(seq - places.get(who, 0), 0) for who, seq in self.evicted_seq.items())

    def evict(self, wanted_bytes: int) -> int:
        """Drop the oldest events, never the newest. Returns the bytes freed."""
        tape, count, size = self.tape, len(self.tape), self.tape.bytes
        self.missed += tape.drop(wanted_bytes, self.evicted_seq)
        self.first += count - len(tape)
        return size - tape.bytes


class History:
    """Files events under their runs. `changed` collects the runs whose listeners need waking."""

    def __init__(self, max_bytes: int, keep_s: float, backlog: Backlog | None = None) -> None:
        self.max_bytes, self.keep_s = max_bytes, keep_s
        self.bytes = self.listeners = 0
        self.open: dict[str, RunHistory] = {}
        self.changed: set[RunHistory] = set()
        self._ended: collections.OrderedDict[str, RunHistory] = collections.OrderedDict()
        self._forgotten: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._missed_by_producer: dict[str, int] = {}
        self._throttle = Throttle()
        self.sessions = Sessions()
        self.tracker = HookedTracker(self._end_lost, recall_end=self._ended_ns, keep=None)
        self.missed = 0
        """The losses that events have told of."""
        self.sorter = Sorter(backlog.copies) if backlog else Sorter()
        """It files the events of runs that nobody listens to, without decoding them."""
        self.passed: list[ObservedEvent] | None = None
        """If a list, it gets the events that are added, with the ends made for lost runs."""
        self.backlog = backlog
        """It gets those events while `passed` is None."""
        self.replaced: list[RunHistory] = []
        """The runs whose id the latest batch has given to another."""

    def find(self, run_id: str) -> RunHistory | None:
        return self.open.get(run_id) or self._ended.get(run_id)

    def held(self) -> list[RunHistory]:
        return [*self.open.values(), *self._ended.values()]

    def has_forgotten(self, run_id: str) -> bool:
        return hash(run_id) in self._forgotten

    def add(self, batch: Iterable[ObservedEvent]) -> None:
        losses = self._missed_by_producer
        for seen in batch:
            event, producer = seen.event, seen.producer
            if seen.missed:
                self.missed += seen.missed
                losses[producer] = losses.get(producer, 0) + seen.missed
                self.sorter.tell_loss(producer, seen.missed)
            run = self.open.get(event.run_id)
            if run is None or seen.missed or type(event) in _BOUNDARIES:
                if type(event) is ProducerLostContext:
                    self._pass(seen, _size_of(seen))
                    self.tracker.add(seen)
                    continue
                run = self._place(seen)
            self._pass(seen, size := _size_of(seen))
            if run:
                self._append(run, seen, size)

    def _pass(self, seen: ObservedEvent, size: int) -> None:
        if self.passed is not None:
            self.passed.append(seen)
        elif self.backlog is not None:
            self.backlog.add(seen, size)

    def listen(self, run: RunHistory) -> None:
        run.listeners += 1
        self.listeners += 1
        self.sorter.release(run.tape)
        run.collect_told()

    def leave(self, run: RunHistory) -> None:
        run.listeners -= 1
        self.listeners -= 1
        # A run adopted from a journal may have ended before the feed began, so no end would come.
        if not (run.listeners or run.end) and self.open.get(run.id) is run:
            self._forget(run)

    def adopt(self, first: ObservedEvent, last_seq: int) -> RunHistory | None:
        """Hold a run that a journal shows to be open, so that its producer's end will end it."""
        run = self.find(first.run_id)
        awaits_start = run and not run.ended and run.state.started_ns is None
        if run and not (awaits_start and first.time_ns <= run.state.first_ns):
            return run
        if (run is None or type(first.event) is RunStartContext) and (run := self._place(first)):
            run.tape.last_seq = max(run.last_seq, last_seq)
            run.told.setdefault(first.producer, self._missed_by_producer.get(first.producer, 0))
        return run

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
            self.bytes += _RUN_BYTES + 2 * len(state.id)
        # Another producer's events in this run may have been read before its start.
        run.producer = state.producer
        self.sorter.release(run.tape)
        self.sessions.add(seen)
        return run

    def _ended_ns(self, run_id: str) -> int | None:
        run = self._ended.get(run_id)
        return None if run is None else run.state.ended_ns or run.state.first_ns

    def _end_lost(self, state: RunState) -> None:
        if state.ended_ns is None and (run := self.open.get(state.id)):
            event = RunEndContext(False, error=state.error, stop_reason="lost", run_id=run.id)
            now = time.time_ns()
            # Within the run it follows the last event, so that resuming after it repeats nothing.
            seen = ObservedEvent(event, run.producer, run.last_seq + 1, now)
            self._append(run, seen, size := _size_of(seen))
            # Its seq is 0, as nobody sent it.
            self._pass(ObservedEvent(event, run.producer, 0, now), size)

    def _append(self, run: RunHistory, seen: ObservedEvent, size: int) -> None:
        producer, tape = seen.producer, run.tape
        if tape.told:
            run.collect_told()
        # Only the producer's next event tells of a loss, but any of its runs may have lost events.
        total = self._missed_by_producer.get(producer, 0)
        if (told := run.told.get(producer)) != total:
            if told is None:
                told = total if type(seen.event) is RunStartContext else total - seen.missed
            run.told[producer] = total
            if total - told != seen.missed:
                seen = with_missed(seen, total - told)
        self.bytes += tape.append(seen, size)
        self.changed.add(run)
        if producer == run.producer:
            tape.last_seq = seen.seq
            if not run.listeners:
                self.sorter.expect(tape, producer)
        if type(seen.event) is RunStartContext:
            run.has_start = True
        elif type(seen.event) is RunEndContext:
            run.ended, run.ended_at = True, time.monotonic()
            self._ended[run.id] = self.open.pop(run.id)
            self.sorter.release(run.tape)

    def expire(self) -> None:
        """Forget the runs that ended `keep_s` ago, but for those that somebody still reads."""
        now, due = time.monotonic(), []
        for run in self._ended.values():
            if now - run.ended_at < self.keep_s:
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
        if self.backlog:
            self.backlog.trim()
        if self.bytes <= self.max_bytes:
            return
        goal, half = int(self.max_bytes * _LOW_WATER), self.max_bytes // 2
        for run in self.held():
            if run.bytes > half:
                self.bytes -= run.evict(min(run.bytes - half, self.bytes - goal))
        while self._ended and self.bytes > goal:
            self._forget(next(iter(self._ended.values())))
        if self.bytes <= goal:
            return
        for run in sorted(self.open.values(), key=lambda run: -run.bytes):
            self.bytes -= run.evict(self.bytes - goal)
        # An open run keeps its place while there is any room, since more of it is to come.
        for run in sorted(self.open.values(), key=lambda run: run.tape.added_at):
            if self.bytes > goal and not run.listeners:
                self._forget(run)

    def _forget(self, run: RunHistory, *, evict: bool = True) -> None:
        del (self._ended if run.ended else self.open)[run.id]
        self.sorter.release(run.tape)
        self.tracker.forget(run.state)
        self.bytes -= run.bytes + _RUN_BYTES + 2 * len(run.id)
        if evict and run.listeners:
            run.evict(run.bytes)
        self._forgotten[hash(run.id)] = None
        if len(self._forgotten) > _REMEMBERED_IDS:
            self._forgotten.popitem(last=False)
