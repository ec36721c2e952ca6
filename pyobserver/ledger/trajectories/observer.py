"""The observer that writes one record for each run to `trajectory.jsonl`."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

from pyobserver.events import contexts, jsontext
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.ledger.names import TRAJECTORY_FILE
from pyobserver.ledger.trajectories.redaction import RunRedaction
from pyobserver.ledger.writing.encoding import Redact, check_redact
from pyobserver.ledger.writing.record_sink import RecordSink
from pyobserver.ledger.writing.writer import FileObserver
from pyobserver.runs.hooked import HookedTracker
from pyobserver.runs.record import record_of
from pyobserver.runs.state import RunState
from pyobserver.runs.tracker import FOLDED, MAX_OPEN_RUNS

_MAX_EARLY_EVENTS = 100_000
_NO_START = "neither the start nor the end of their run came"


class TrajectoryObserver(FileObserver):
    """Appends a record of each run to `trajectory.jsonl` in `directory`, when the run ends.

    It keeps in memory what it needs of each open run, and nothing of a run that has ended. The file
    is shared and written like that of an `EventLedgerObserver`. `redact(row) -> row` sees the rows
    that a record is made of, and then the record. A run that is still open at `close` gets no
    record.
    """

    _sink: RecordSink

    def __init__(self, directory: str | os.PathLike[str], *, redact: Redact | None = None) -> None:
        self._redact = check_redact(redact)
        show = None if redact is None else self._redacted
        self._runs = HookedTracker(
            self._write, on_open=self._number, show=show, max_open=MAX_OPEN_RUNS
        )
        # How many events each run has had, for the runs of which no `run.start` or `turn.start`
        # came yet.
        self._early: dict[RunState, int] = {}
        self._joined_late: set[RunState] = set()
        self._early_events = self._unrecorded = 0
        self._pid = os.getpid()
        # The runs whose records are still to come, each with the number of its record.
        self._due: dict[RunState, int] = {}
        self._count = itertools.count(1)
        self._was_tried_again = False
        self._sink = RecordSink(directory, TRAJECTORY_FILE)
        self._in_turn = functools.partial(self._sink.steps.run, self._step)

    @property
    def unrecorded(self) -> int:
        """How many events are in no record, as their run had ended or its start never came."""
        return self._unrecorded

    def _inline(self) -> Callable[[Any], object]:
        if getattr(self.on_event, "__func__", None) is not TrajectoryObserver.on_event:
            return super()._inline()
        return self._numbering().before(functools.partial(self._in_turn, self._fold))

    def on_event(self, seen: ObservedEvent, /) -> None:
        self._in_turn(self._fold, seen)

    def _step(self, work: Callable[..., object], *args: Any) -> None:
        """Do `work`.

        If an exception interrupts it, the sink calls this again, to mend the state.
        """
        if (interruption := self._sink.steps.interruption) is None:
            self._was_tried_again = False
            work(*args)
        else:
            self._mend(args[0] if work == self._fold else None, interruption.__name__)

    def _mend(self, seen: ObservedEvent | None, cause: str) -> None:
        """After an interruption, write each unfinished record or count it as dropped.

        An event that was only half folded into its run is counted as lost.
        """
        may_try, self._was_tried_again = not self._was_tried_again, True
        if seen is not None and type(seen.event) is contexts.RunEndContext:
            self._mend_end(seen, may_try)
        elif seen is not None and may_try:
            if (run := self._runs.open.get(seen.run_id)) is None:
                self._leave_out(type(seen.event) in FOLDED, f"{cause} interrupted their folding")
            else:
                self._number(run)
                self._runs.count_missed(run)
        for run, number in list(self._due.items()):
            if self._runs.open.get(run.id) is run:
                continue
            if may_try and run.outcome != "running" and not self._sink.has_taken(number):
                self._write(run)
            else:
                self._sink.drop(number, f"{cause} interrupted the making of a record")
                del self._due[run]
        self._sink.write_all()

    def _mend_end(self, seen: ObservedEvent, may_try: bool) -> None:
        if (run := self._runs.open.get(seen.run_id)) is not None and not may_try:
            self._number(run)
            self._runs.forget(run)
        elif may_try and (run is not None or not self._is_known(seen.run_id)):
            self._fold(seen)

    def _is_known(self, run_id: str) -> bool:
        return self._runs.has_ended(run_id) or any(run.id == run_id for run in self._due)

    def _number(self, run: RunState) -> int:
        return self._due.get(run) or self._due.setdefault(run, next(self._count))

    def _fold(self, seen: ObservedEvent) -> None:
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
        self._due.pop(run, None)
        self._runs.forget(run)
        self._early_events -= (count := self._early.pop(run, 0))
        self._leave_out(count, _NO_START)

    def _redaction(self, run: RunState) -> RunRedaction:
        redaction: RunRedaction = run.note or RunRedaction(self._redact, self._sink.warn)
        run.note = redaction
        return redaction

    def _redacted(self, run: RunState, seen: ObservedEvent) -> contexts.LoopEvent:
        return self._redaction(run).event(seen, seen.event)

    def _write(self, run: RunState) -> None:
        number = self._number(run)
        self._early_events -= self._early.pop(run, 0)
        self._joined_late.discard(run)
        redaction = self._redaction(run)
        record = redaction.record(record_of(run, redaction.deltas))
        self._sink.add(number, jsontext.dumps(record) + b"\n")
        del self._due[run]

    def _leave_out(self, count: int, cause: str) -> None:
        if count:
            self._unrecorded += count
            message = f"{self.path} lacks {self._unrecorded} events so far: {cause}"
            self._sink.warn(message, cause)

    def on_missed(self, count: int, /) -> None:
        self._in_turn(self._runs.on_missed, count)

    def on_producer_end(self, producer: str, /) -> None:
        self._in_turn(self._runs.on_producer_end, producer)

    def find_missed_ends(self, reader: EventReader) -> None:
        """As `RunTracker.find_missed_ends`."""
        self._in_turn(self._runs.find_missed_ends, reader)

    def reset(self) -> None:
        """Forget the runs that are open."""
        self._in_turn(self._forget)

    def _forget(self) -> None:
        self._due.clear()
        for run in list(self._early):
            self._drop_early(run)
        self._joined_late.clear()
        self._runs.reset()

    def _close(self) -> None:
        self._in_turn(self._forget_open_runs)
        super()._close()

    def _forget_open_runs(self) -> None:
        # The runs that a forked child has inherited are still its parent's to record.
        if (count := len(self._runs.open) - len(self._early)) and self._pid == os.getpid():
            message = f"{self.path} lacks {count} runs that were open when it was closed"
            self._sink.warn(message, "open runs")
        self._forget()
