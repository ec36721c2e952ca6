"""The observer that writes one record for each run to `trajectory.jsonl`."""

from __future__ import annotations

import os

from pyobserver.events import contexts, jsontext
from pyobserver.events.observed import ObservedEvent
from pyobserver.ledger.encoding import Redact, check_redact, redacted
from pyobserver.ledger.names import TRAJECTORY_FILE
from pyobserver.ledger.run_record import RunRecord
from pyobserver.ledger.sink import Sink
from pyobserver.ledger.writer import FileObserver

# Behind a hub or a queue the end of a run can be lost, and its record must not stay for ever.
_MAX_OPEN_RUNS = 100_000
_NOT_WITHHELD = ("v", "run_id", "started_at", "ended_at", "outcome", "missed")


class TrajectoryObserver(FileObserver):
    """Appends a record of each run to `trajectory.jsonl` in `directory`, when the run ends.

    It holds what it needs of each open run, and nothing of one that has ended. The file is shared
    and written as that of an `EventLedgerObserver` is. `redact(record) -> record` sees each first.
    """

    def __init__(self, directory: str | os.PathLike[str], *, redact: Redact | None = None) -> None:
        self._redact = check_redact(redact)
        self._runs: dict[str, RunRecord] = {}
        self._missed = 0
        self._sink = Sink(directory, TRAJECTORY_FILE)

    def on_event(self, seen: ObservedEvent, /) -> None:
        event = seen.event
        if type(event) is contexts.RunEndContext:
            ended = self._runs.pop(event.run_id, None)
            self._write(ended or RunRecord(seen, self._missed), seen)
        elif type(event) is contexts.ProducerLostContext:
            for run_id, run in list(self._runs.items()):
                if run.producer == seen.producer:
                    self._give_up(run_id)
        elif type(event) is contexts.RunStartContext:
            self._give_up(event.run_id)
            self._begin(seen)
        elif (open_run := self._runs.get(event.run_id)) is not None:
            open_run.add(event)
        elif type(event) is contexts.TurnStartContext and event.run_id:
            # Its start was not seen. Any other event may be a straggler of a run that has ended.
            self._begin(seen).add(event)

    def _begin(self, seen: ObservedEvent) -> RunRecord:
        if len(self._runs) >= _MAX_OPEN_RUNS:
            self._give_up(next(iter(self._runs)))
        return self._runs.setdefault(seen.run_id, RunRecord(seen, self._missed))

    def _give_up(self, run_id: str) -> None:
        if (run := self._runs.pop(run_id, None)) is not None:
            self._write(run, None)

    def _write(self, run: RunRecord, end: ObservedEvent | None) -> None:
        record = run.finish(end, self._missed)
        if self._redact is not None:
            withheld = {name: record[name] for name in _NOT_WITHHELD} | {"truncated": True}
            record = redacted(record, self._redact, self._sink.warn) or withheld
        self._sink.append(jsontext.dumps(record) + b"\n")

    def on_missed(self, count: int, /) -> None:
        self._missed += count

    def reset(self) -> None:
        """Forget the runs that are open."""
        self._runs.clear()

    def close(self) -> None:
        """Write what waits and let go of the file. A run that is still open gets no record."""
        self._runs.clear()
        super().close()
