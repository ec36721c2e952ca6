"""An EventStream that also fills an index of runs."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

from pyobserver import HubClosed, HubError, ObservedEvent, RunFeed
from pyobserver.integrations.web.index.journal import JournalIndexer
from pyobserver.integrations.web.index.run_index import RunIndex
from pyobserver.integrations.web.origin import Origin
from pyobserver.integrations.web.stream import EventStream, Source
from pyobserver.runs import Prices

# A batch this large shows that the feed is behind.
_BACKLOG_EVENTS = 256
# A busy hub gives a few events at a time, and a batch costs the index far more than an event does.
# Events may be large, so they also gather only for a short while.
_GATHERED_EVENTS, _GATHERING_S = 256, 0.1


class IndexedStream(EventStream):
    """The index reads a journal for itself. Of any other source it gets what the feed reads.

    Events gather for the index and for `on_batch` until they are many or old, or somebody asks.
    """

    def __init__(
        self,
        source: Source,
        origin: Origin,
        prices: Prices | None,
        max_bytes: int,
        on_batch: Callable[[list[ObservedEvent]], object],
    ) -> None:
        self._origin, self._prices, self._pass_on = origin, prices, on_batch
        super().__init__(source, max_bytes=max_bytes, keep_s=math.inf, on_batch=self._take_batch)

    def _reset(self) -> None:
        super()._reset()
        self._index: RunIndex | None = None
        self._journal: JournalIndexer | None = None
        self._gathered: list[ObservedEvent] = []
        self._hand_on_at = 0.0
        self._has_had_events = self.has_ended = False
        self.error: str | None = None
        """Why the source could not be read on."""

    @property
    def index(self) -> RunIndex:
        """The first use starts the reading, since a mounted app gets no lifespan."""
        if not self._closed:
            self._start()
        if self._index is None:
            raise HubClosed("the server is stopping")
        self.hand_on()
        return self._index

    def hand_on(self) -> None:
        """Give the index and `on_batch` all that the feed has read."""
        batch, self._gathered = self._gathered, []
        if batch:
            self._pass_on(batch)
            if self._index and not self._journal:
                self._index.add(batch)

    def look_ahead(self, key: str) -> None:
        if self._journal:
            self._journal.look_ahead(key)

    def _make_feed(self) -> RunFeed:
        feed = super()._make_feed()
        self._index = RunIndex(self._source, self._origin, self._prices, self._half_bytes)
        feed._on_producer_end = self._end_producer
        return feed

    def _start(self) -> None:
        is_first = self._ending is None
        super()._start()
        if is_first:
            self._look_for_journal()

    def _look_for_journal(self) -> None:
        if self._journal or self._has_had_events or not (self._index and self._origin.where):
            return
        with contextlib.suppress(HubError):  # The feed reports a journal that cannot be read.
            if folder := self._origin.journal():
                self._journal = JournalIndexer(self._index, self._origin.where, folder)

    def _take_batch(self, batch: list[ObservedEvent]) -> None:
        if not self._gathered:
            self._hand_on_at = time.monotonic() + _GATHERING_S
        self._gathered += batch
        if batch:
            # A hub that opens after the server shows its journal only then.
            self._look_for_journal()
            self._has_had_events = True
        is_due = len(self._gathered) >= _GATHERED_EVENTS or time.monotonic() >= self._hand_on_at
        if is_due or not batch:
            self.hand_on()
        if self._journal:
            self._journal.gives_way = len(batch) >= _BACKLOG_EVENTS
        elif self._index and not batch:
            self._index.add([])

    def _end_producer(self, producer: str) -> None:
        self.hand_on()
        if self._index and not self._journal:
            self._index.end_producer(producer)

    def _end(self, error: Exception | None) -> None:
        super()._end(error)
        self.hand_on()
        self.has_ended, self.error = True, None if error is None else str(error)
        if self._journal:
            self._journal.gives_way = False
        elif self._index:
            if not self._closed:
                self._index.end_source()
            self._index.finish_indexing()

    async def aclose(self) -> None:
        await super().aclose()
        index, journal, self._index, self._journal = self._index, self._journal, None, None
        if journal:
            await journal.aclose()
        if index:
            index.database.connection.close()
