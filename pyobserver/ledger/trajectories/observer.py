"""The observer that writes one record for each run to `trajectory.jsonl`."""

from __future__ import annotations

import os

from pyobserver.events import contexts, jsontext
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.ledger.names import TRAJECTORY_FILE
from pyobserver.ledger.trajectories.redaction import RunRedaction
from pyobserver.ledger.writing.encoding import Redact, check_redact
from pyobserver.ledger.writing.sink import Sink
from pyobserver.ledger.writing.writer import FileObserver
from pyobserver.runs.record import record_of
from pyobserver.runs.state import RunState
from pyobserver.runs.tracker import FOLDED, RunTracker

# Behind a hub or a queue the end of a run can be lost, and its record must not stay for ever.
_MAX_OPEN_RUNS = 100_000
_MAX_EARLY_EVENTS = 100_000
_NO_START = "neither the start nor the end of their run came"


class TrajectoryObserver(FileObserver):
    """Appends a record of each run to `trajectory.jsonl` in `directory`, when the run ends.

    It holds what it needs of each open run, and nothing of one that has ended. The file is shared
    and written as that of an `EventLedgerObserver` is. `redact(row) -> row` sees the rows that a
    record is made of, and then the record.
    """

    def __init__(self, directory: str | os.PathLike[str], *, redact: Redact | None = None) -> None:
        self._redact = check_redact(redact)
        self._runs = RunTracker(self._write, max_open=_MAX_OPEN_RUNS)
        if redact is not None:
            self._runs._show = lambda run, seen: self._redaction(run).event(seen, seen.event)
        # The events of each run that has shown neither its start nor that of a turn.
        self._early: dict[RunState, int] = {}
        self._joined_late: set[RunState] = set()
        self._early_events = self._unrecorded = 0
        self._pid = os.getpid()
        self._sink = Sink(directory, TRAJECTORY_FILE)

    @property
    def unrecorded(self) -> int:
        """How many events are in no record, as their run had ended or its start never came."""
        return self._unrecorded

    def on_event(self, seen: ObservedEvent, /) -> None:
        # A record has no requests, so they are neither copied nor redacted.
        if type(seen.event) is contexts.RequestContext and not seen.missed:
            return
        run, _ = self._runs.add(seen)
        if run is None:
            if seen.run_id and type(seen.event) in FOLDED:
                self._leave_out(1, "they came after the end of their run")
        elif run.started_ns is None or self._early:
            self._count_early(run, type(seen.event))

    def _count_early(self, run: RunState, kind: type) -> None:
        if kind is contexts.TurnStartContext and run.started_ns is None:
            self._joined_late.add(run)
        if run.started_ns is not None or run.outcome != "running" or run in self._joined_late:
            self._early_events -= self._early.pop(run, 0)
        elif kind in FOLDED:
            self._early[run] = self._early.get(run, 0) + 1
            self._early_events += 1
            if self._early_events > _MAX_EARLY_EVENTS:
                self._drop_early(next(iter(self._early)))

    def _drop_early(self, run: RunState) -> None:
        self._runs.open.pop(run.id, None)
        self._early_events -= (count := self._early.pop(run, 0))
        self._leave_out(count, _NO_START)

    def _redaction(self, run: RunState) -> RunRedaction:
        redaction: RunRedaction = run.note or RunRedaction(self._redact, self._sink.warn)
        run.note = redaction
        return redaction

    def _write(self, run: RunState) -> None:
        self._early_events -= self._early.pop(run, 0)
        self._joined_late.discard(run)
        redaction = self._redaction(run)
        record = redaction.record(record_of(run, redaction.deltas))
        self._sink.append(jsontext.dumps(record) + b"\n")

    def _leave_out(self, count: int, cause: str) -> None:
        if count:
            self._unrecorded += count
            message = f"{self.path} lacks {self._unrecorded} events so far: {cause}"
            self._sink.warn(message, cause)

    def on_missed(self, count: int, /) -> None:
        self._runs.on_missed(count)

    def on_producer_end(self, producer: str, /) -> None:
        self._runs.on_producer_end(producer)

    def find_missed_ends(self, reader: EventReader) -> None:
        """As that of a `RunTracker`."""
        self._runs.find_missed_ends(reader)

    def reset(self) -> None:
        """Forget the runs that are open."""
        for run in list(self._early):
            self._drop_early(run)
        self._joined_late.clear()
        self._runs.reset()

    def close(self) -> None:
        """Write what waits and let go of the file. A run that is still open gets no record."""
        # The runs that a forked child has inherited are still its parent's to record.
        if (count := len(self._runs.open) - len(self._early)) and self._pid == os.getpid():
            message = f"{self.path} lacks {count} runs that were open when it was closed"
            self._sink.warn(message, "open runs")
        self.reset()
        super().close()
