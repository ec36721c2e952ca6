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
from pyobserver.integrations.web.index.documents import Data, document_of
from pyobserver.integrations.web.index.reading import Reading
from pyobserver.integrations.web.index.run_table import RunTable
from pyobserver.integrations.web.origin import Origin
from pyobserver.runs import Audit, Prices, RunState, Totals

_logger = logging.getLogger("pyobserver")

_LEAST_BYTES = 1 << 20
_MAX_FILE_BYTES = 4 << 30
_FILE_CACHE_BYTES = 16 << 20
_AUDITED = frozenset(Audit.KINDS)


class RunIndex:
    """Give `add` every event of `source`, in order. It belongs to one event loop.

    Of a source that is not stored, it holds about `max_bytes`, and writes nothing to a disk.
    """

    def __init__(
        self, source: object, origin: Origin, prices: Prices | None, max_bytes: int
    ) -> None:
        self.source, self._origin, self._prices = source, origin, prices
        self._max_bytes = max(max_bytes, _LEAST_BYTES)
        # One batch may go past the limit, and must still fit the cache.
        self.database = Database(4 * self._max_bytes)
        self.runs, self.calls = RunTable(self.database), CallTable(self.database)
        self._totals = Totals(prices)
        self._main = Reading(self.runs, prices, on_other=self._audit)
        self._main.max_bytes = self._max_bytes // 2
        self._trackers = self._totals.tracker, self._main.tracker, self.calls.audit.tracker
        self._previews: list[Reading] = []
        self._made_ns = time.time_ns()
        self._name, self._changes = secrets.token_hex(4), 0
        self._report: tuple[object, Data] = None, {}
        self.is_indexing = True
        self._missed = self.runs_let_go = self.calls_let_go = 0
        self.error: str | None = None
        self._grow_if_stored()

    def _grow_if_stored(self) -> None:
        """Whether a hub has a journal is known only once it opens."""
        if self._main.max_bytes is not None and self._origin.is_stored():
            self._main.max_bytes, self._max_bytes = None, max(self._max_bytes, _MAX_FILE_BYTES)
            self.database.set_cache(_FILE_CACHE_BYTES)

    @property
    def losses(self) -> tuple[int, int]:
        """The lost events that no event has told of, and the damaged lines."""
        return getattr(self.source, "orphaned", 0), getattr(self.source, "damaged", 0)

    @property
    def missed(self) -> int:
        return self._missed + self.losses[0]

    @property
    def version(self) -> str:
        return f"{self._name}-{self._changes + sum(self.losses)}"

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
            if isinstance(self.source, po.EventReader):
                for tracker in self._trackers:
                    tracker.find_missed_ends(self.source)
        if batch or len(self._main.tracker.open) != open_runs:
            self._write()
        if has_caught_up:
            self.finish_indexing()

    def _audit(self, seen: po.ObservedEvent, run_key: str | None) -> None:
        if seen.missed or seen.kind in _AUDITED:
            self.calls.add(seen, run_key)

    def end_producer(self, producer: str) -> None:
        for tracker in self._trackers:
            tracker.on_producer_end(producer)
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
        self._changes += 1
        with self._writing():
            if self._main.is_too_large:
                self._grow_if_stored()
            self._main.write()
            self.calls.write()
            if self.database.size > self._max_bytes:
                self._grow_if_stored()
            while self.database.size > self._max_bytes and any(gone := self.database.drop_oldest()):
                self.runs.forget_figures()
                self.runs_let_go += gone[0]
                self.calls_let_go += gone[1]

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
        if self._report[0] != (version := self.version):
            self._report = version, self._totals.report(*self.losses)
        return self._report[1]

    def open_run(self, key: str) -> RunState | None:
        if (self.runs.rank(key) or 0) >= ENDED_IN_PREVIEW:
            return None
        return next(filter(None, (reading.open.get(key) for reading in self._readings())), None)

    def key_of_open(self, run_id: str) -> str | None:
        runs = (reading.tracker.open.get(run_id) for reading in self._readings())
        return next((str(run.note.key) for run in runs if run and run.started_ns), None)

    def document(self, key: str) -> Data | None:
        return document_of(run) if (run := self.open_run(key)) else self.runs.body(key, "document")

    def begin_preview(self) -> Reading:
        """A reading from the middle of the source. Its rows stand until the main one's come."""
        self._previews.append(reading := Reading(self.runs, self._prices, is_preview=True))
        return reading

    def add_to_preview(
        self, preview: Reading, batch: list[po.ObservedEvent], reader: po.EventReader
    ) -> None:
        with self._writing():
            open_runs = len(preview.open)
            preview.add(batch)
            preview.tracker.consult(reader)
            preview.write()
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
