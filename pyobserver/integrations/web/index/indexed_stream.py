"""An EventStream whose one reading of the source also fills an index of runs."""

from __future__ import annotations

from collections.abc import Callable

from pyobserver import EventReader, HubClosed, ObservedEvent, RunFeed
from pyobserver.integrations.web.index.run_index import RunIndex
from pyobserver.integrations.web.origin import Origin
from pyobserver.integrations.web.stream import EventStream, Source
from pyobserver.runs import Prices
from pyobserver.sources import Location, read_events


class IndexedStream(EventStream):
    def __init__(
        self,
        source: Source,
        origin: Origin,
        prices: Prices | None,
        max_bytes: int,
        on_batch: Callable[[list[ObservedEvent]], object],
    ) -> None:
        def take(batch: list[ObservedEvent]) -> None:
            on_batch(batch)
            if self._index:
                self._index.add(batch)

        super().__init__(source, max_bytes=max_bytes, keep_s=float("inf"), on_batch=take)
        self._origin, self._prices = origin, prices
        self._index: RunIndex | None = None
        self.has_ended = False
        self.error: str | None = None
        """Why the source could not be read on."""

    @property
    def index(self) -> RunIndex:
        """The first use starts the reading, since a mounted app gets no lifespan."""
        if not self._closed:
            self._start()
        if self._index is None:
            raise HubClosed("the server is stopping")
        return self._index

    def _attach(self, name: str) -> EventReader:
        # With `since`, the name leads back into the hub's journal, if it has one.
        return read_events(Location("hub", name), since=0, follow=True)

    def _make_feed(self) -> RunFeed:
        feed = super()._make_feed()
        self._index = RunIndex(self._source, self._origin, self._prices, self._half_bytes)
        feed.on_producer_end = self._index.end_producer
        self.has_ended, self.error = False, None
        return feed

    def _start(self) -> None:
        is_first = self._ending is None
        super()._start()
        if is_first and self._index:
            self._index.preview_newest()

    def _end(self, error: Exception | None) -> None:
        super()._end(error)
        self.has_ended, self.error = True, None if error is None else str(error)
        if self._index:
            self._index.finish_indexing()

    async def aclose(self) -> None:
        await super().aclose()
        index, self._index = self._index, None
        if index:
            index.close()
