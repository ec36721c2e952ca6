"""The observer that writes one record for each run to `trajectory.jsonl`."""

from __future__ import annotations

import contextlib
import os
from array import array

from pyobserver.events import contexts, jsontext
from pyobserver.events.observed import ObservedEvent
from pyobserver.ledger.names import TRAJECTORY_FILE
from pyobserver.ledger.trajectories.record import RECORDED, RunRecord
from pyobserver.ledger.trajectories.redaction import RunRedaction
from pyobserver.ledger.writing.encoding import Redact, check_redact
from pyobserver.ledger.writing.sink import Sink
from pyobserver.ledger.writing.writer import FileObserver

# Behind a hub or a queue the end of a run can be lost, and its record must not stay for ever.
_MAX_OPEN_RUNS = 100_000
_MAX_EARLY_EVENTS = 100_000
_REMEMBERED_ENDS = 1024
_NO_START = "neither the start nor the end of their run came"


class _RecentEnds:
    """When the latest runs ended, by the hashes of their ids, in a space that never grows."""

    def __init__(self) -> None:
        self._hashes = array("q", bytes(8 * _REMEMBERED_ENDS))
        self._times = array("q", self._hashes)
        self._next = 0

    def add(self, end: ObservedEvent) -> None:
        slot = self._next = (self._next - 1) % _REMEMBERED_ENDS
        self._hashes[slot], self._times[slot] = hash(end.run_id), end.time_ns

    def time_ns(self, run_id: str) -> int | None:
        # From `_next` on stand the newest, and an id may have been used again.
        for first in (self._next, 0):
            with contextlib.suppress(ValueError):
                return self._times[self._hashes.index(hash(run_id), first)]
        return None


class TrajectoryObserver(FileObserver):
    """Appends a record of each run to `trajectory.jsonl` in `directory`, when the run ends.

    It holds what it needs of each open run, and nothing of one that has ended. The file is shared
    and written as that of an `EventLedgerObserver` is. `redact(row) -> row` sees the rows that a
    record is made of, and then the record.
    """

    def __init__(self, directory: str | os.PathLike[str], *, redact: Redact | None = None) -> None:
        self._redact = check_redact(redact)
        self._runs: dict[str, RunRecord] = {}
        # A hub merges producers in no order, so a child's events may come before the run's start.
        self._early: dict[str, RunRecord] = {}
        self._early_events = 0
        self._ends = _RecentEnds()
        self._missed = self._unrecorded = 0
        self._pid = os.getpid()
        self._sink = Sink(directory, TRAJECTORY_FILE)

    @property
    def unrecorded(self) -> int:
        """How many events are in no record, as their run had ended or its start never came."""
        return self._unrecorded

    def on_event(self, seen: ObservedEvent, /) -> None:
        kind, run_id = type(seen.event), seen.run_id
        if kind in RECORDED:
            if (run := self._runs.get(run_id)) is not None:
                run.add(seen)
            elif run_id:
                self._add_stray(seen)
        elif kind is contexts.RunStartContext:
            if (run := self._runs.get(run_id)) is not None and run.has_start:
                self._give_up(run_id)
            self._open(seen).start(seen)
        elif kind is contexts.RunEndContext:
            run = self._runs.pop(run_id, None) or self._take_early(run_id) or self._new(seen)
            self._ends.add(seen)
            self._write(run, seen)
        elif kind is contexts.ProducerLostContext:
            for run_id, run in list(self._runs.items()):
                if run.producer == seen.producer:
                    self._give_up(run_id)

    def _add_stray(self, seen: ObservedEvent) -> None:
        ended_ns = None if seen.run_id in self._early else self._ends.time_ns(seen.run_id)
        is_turn_start = type(seen.event) is contexts.TurnStartContext
        if is_turn_start and (ended_ns is None or ended_ns < seen.time_ns):
            self._open(seen).add(seen)
        elif ended_ns is not None:
            self._leave_out(1, "they came after the end of their run")
        else:
            run = self._early.get(seen.run_id) or self._new(seen)
            self._early.setdefault(seen.run_id, run).add(seen)
            self._early_events += 1
            if self._early_events > _MAX_EARLY_EVENTS:
                oldest = self._take_early(next(iter(self._early), ""))
                self._leave_out(oldest.events if oldest else 0, _NO_START)

    def _new(self, seen: ObservedEvent) -> RunRecord:
        return RunRecord(seen, self._missed, RunRedaction(self._redact, self._sink.warn))

    def _take_early(self, run_id: str) -> RunRecord | None:
        if (run := self._early.pop(run_id, None)) is not None:
            self._early_events -= run.events
        return run

    def _open(self, seen: ObservedEvent) -> RunRecord:
        if len(self._runs) >= _MAX_OPEN_RUNS and seen.run_id not in self._runs:
            self._give_up(next(iter(self._runs)))
        return self._runs.setdefault(seen.run_id, self._take_early(seen.run_id) or self._new(seen))

    def _give_up(self, run_id: str) -> None:
        if (run := self._runs.pop(run_id, None)) is not None:
            self._write(run, None)

    def _write(self, run: RunRecord, end: ObservedEvent | None) -> None:
        self._sink.append(jsontext.dumps(run.finish(end, self._missed)) + b"\n")

    def _leave_out(self, count: int, cause: str) -> None:
        if count:
            self._unrecorded += count
            message = f"{self.path} lacks {self._unrecorded} events so far: {cause}"
            self._sink.warn(message, cause)

    def on_missed(self, count: int, /) -> None:
        self._missed += count

    def reset(self) -> None:
        """Forget the runs that are open."""
        runs = [*self._runs.values(), *self._early.values()]
        self._runs, self._early, self._early_events = {}, {}, 0
        self._leave_out(sum(run.events for run in runs if not run.has_start), _NO_START)

    def close(self) -> None:
        """Write what waits and let go of the file. A run that is still open gets no record."""
        # The runs that a forked child has inherited are still its parent's to record.
        if self._runs and self._pid == os.getpid():
            message = f"{self.path} lacks {len(self._runs)} runs that were open when it was closed"
            self._sink.warn(message, "open runs")
        self.reset()
        super().close()
