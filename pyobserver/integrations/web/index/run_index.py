"""RunIndex: keeps the tables and the totals up to date with a source."""

from __future__ import annotations

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

import pyobserver as po
from pyobserver.integrations.web.index.call_table import CallTable
from pyobserver.integrations.web.index.database import (
    ENDED_IN_PREVIEW,
    OPEN_IN_PREVIEW,
    Database,
    Where,
)
from pyobserver.integrations.web.index.documents import Data, document_of, time_key
from pyobserver.integrations.web.index.reading import Reading
from pyobserver.integrations.web.index.run_table import RunTable
from pyobserver.integrations.web.index.token_rate import TokenRate
from pyobserver.integrations.web.origin import Origin
from pyobserver.runs import Prices, RunState, Totals
from pyobserver.runs.internal import AUDITED_KINDS, SOURCE_ENDED, with_losses

_logger = logging.getLogger("pyobserver")

_LEAST_BYTES = 1 << 20
_MAX_FILE_BYTES = 4 << 30
_FILE_CACHE_BYTES = 16 << 20
_AUDITED = frozenset(AUDITED_KINDS)


class RunIndex:
    """Give `add` every event of `source`, in order. It belongs to one event loop.

    Of a source that is not stored, it holds about `max_bytes`, and writes nothing to a disk.
    """

    def __init__(
        self, source: object, origin: Origin, prices: Prices | None, max_bytes: int
    ) -> None:
        self.source, self._origin, self._prices = source, origin, prices
        self._max_bytes = max(max_bytes, _LEAST_BYTES)
        self._open_bytes, self._has_file = self._max_bytes // 2, False
        self.database = Database()
        self.runs, self.calls = RunTable(self.database), CallTable(self.database)
        self._totals, self.rate = Totals(prices), TokenRate()
        self._main = Reading(self.runs, prices, self._open_bytes, on_other=self._audit)
        self._trackers = self._totals.tracker, self._main.tracker, self.calls.audit.tracker
        self._previews: list[Reading] = []
        self._made_ns = time.time_ns()
        self._name, self._changes = secrets.token_hex(4), 0
        self.is_indexing = True
        self._missed = self.runs_let_go = self.calls_let_go = 0
        self.error: str | None = None
        self._grow_if_stored()

    def _grow_if_stored(self) -> None:
        """Whether a hub has a journal is known only once it opens."""
        if not self._has_file and self._origin.is_stored():
            self._has_file, self._max_bytes = True, max(self._max_bytes, _MAX_FILE_BYTES)
            self.database.allow_file(_FILE_CACHE_BYTES)

    @property
    def losses(self) -> tuple[int, int]:
        """The lost events that no event has told of, and the damaged lines."""
        return getattr(self.source, "orphaned", 0), getattr(self.source, "damaged", 0)

    @property
    def missed(self) -> int:
        return self._missed + self.losses[0]

    @property
    def version(self) -> str:
        """A delta that follows another changes no list, so it leaves this as it is."""
        return f"{self._name}-{self._changes + self._main.changes + sum(self.losses)}"

    def add(self, batch: list[po.ObservedEvent]) -> None:
        """An empty batch says that the source has nothing more for now."""
        has_caught_up = not batch or (batch[-1].time_ns > self._made_ns and batch[-1].seq > 0)
        # The feed makes up an end for each lost run. Our trackers find those as `stats` does.
        batch = [seen for seen in batch if seen.seq or type(seen.event) is not po.RunEndContext]
        open_runs = len(self._main.tracker.open)
        self._missed += sum([seen.missed for seen in batch])
        with self._writing():
            self._totals.add_all(batch)
            self._main.add(batch)
            self.rate.add(batch)
            if isinstance(self.source, po.EventReader):
                for tracker in self._trackers:
                    tracker.find_missed_ends(self.source)
        self._changes += (have_runs_ended := len(self._main.tracker.open) != open_runs)
        if batch or have_runs_ended:
            self._write()
        if has_caught_up:
            self.finish_indexing()

    def _audit(self, seen: po.ObservedEvent, run_key: str | None) -> None:
        if seen.missed or seen.kind in _AUDITED:
            self.calls.add(seen, run_key)

    def end_producer(self, producer: str) -> None:
        for tracker in self._trackers:
            tracker.on_producer_end(producer)
        self._changes += 1
        self._write()

    def end_source(self) -> None:
        """No more events will come, so the open runs are lost, as they are in the streams."""
        for tracker in self._trackers:
            for run in list(tracker.open.values()):
                tracker.lose(run, SOURCE_ENDED)
        self._changes += 1
        self._write()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A fault, such as a full disk, costs rows. The streams go on."""
        try:
            with self.database.connection:
                yield
        except Exception as error:
            self.runs.forget_figures()
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if self.error is None:
            _logger.error("the index of runs has failed", exc_info=error)
        self.error = f"some runs and calls may be absent or in part, as indexing failed: {error}"
        self._changes += 1

    def _write(self) -> None:
        with self._writing():
            if self._main.is_too_large:
                self._grow_if_stored()
            self._main.write(has_room=self._has_file)
            self.calls.write()
            if self.database.size > self._max_bytes:
                self._grow_if_stored()
            while self.database.size > self._max_bytes:
                if (last := self.database.end_of_oldest_tenth()) is None:
                    break
                self._drop_until(last)

    def drop_before(self, time_ns: int) -> None:
        """Let go of the ended runs and the calls that began earlier."""
        with self._writing():
            self._drop_until(time_key(time_ns))

    def _drop_until(self, last: str) -> None:
        runs, calls = self.database.drop_until(last)
        if runs:
            self.runs.forget_figures()
        if calls:
            self.calls.forget_until(last)
        self.runs_let_go += runs
        self.calls_let_go += calls
        self._changes += runs + calls

    def sync(self) -> None:
        """Bring the rows of open runs and calls up to date. Call it before a query."""
        with self._writing():
            for reading in self._readings():
                reading.sync()
            self.calls.write(sweep=True)

    def _readings(self) -> list[Reading]:
        """The one that is furthest ahead comes first."""
        return [*self._previews, self._main]

    def report(self) -> Data:
        return with_losses(self._totals.report(), *self.losses)

    def open_run(self, key: str) -> RunState | None:
        if (self.runs.rank(key) or 0) >= ENDED_IN_PREVIEW:
            return None
        return next(filter(None, (reading.open.get(key) for reading in self._readings())), None)

    def key_of_open(self, run_id: str) -> str | None:
        runs = (reading.tracker.open.get(run_id) for reading in self._readings())
        return next((str(run.note.key) for run in runs if run and run.started_ns), None)

    def document(self, key: str) -> Data | None:
        return document_of(run) if (run := self.open_run(key)) else self.runs.document(key)

    def begin_preview(self) -> Reading:
        """A reading from the middle of the source. Its rows stand until the main one's come."""
        reading = Reading(self.runs, self._prices, self._open_bytes, is_preview=True)
        self._previews.append(reading)
        return reading

    def add_to_preview(
        self, preview: Reading, batch: list[po.ObservedEvent], reader: po.EventReader
    ) -> None:
        with self._writing():
            open_runs = len(preview.open)
            preview.add(batch)
            preview.tracker.consult(reader)
            preview.write(has_room=True)
            self._changes += bool(batch) or len(preview.open) != open_runs

    def end_preview(self, preview: Reading) -> None:
        if preview not in self._previews:
            return
        self._previews.remove(preview)
        with self._writing():
            for key in preview.open:
                self.runs.delete(Where().also("key = ? AND rank = ?", key, OPEN_IN_PREVIEW))
        for reading in self._readings():
            reading.touch_all()

    def finish_indexing(self) -> None:
        if not self.is_indexing:
            return
        self.is_indexing = False
        self._changes += 1
        for preview in list(self._previews):
            self.end_preview(preview)
        with self._writing():
            self.runs.delete(Where().also("rank = ?", ENDED_IN_PREVIEW))
