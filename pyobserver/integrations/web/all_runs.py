"""The stream of all runs, which makes no JSON while it has no client."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable

from pyobserver import ObservedEvent, RunFeed
from pyobserver.integrations.web.backlog import Backlog

# Catching up lets the loop turn this often. A source that outruns it is then taken in one go.
_MAX_SLICES = 256


class AllRuns:
    """Moves the feed's events into a Backlog: as they come, or when the next client does.

    `untold` gives the total of the losses that no event carries.
    """

    def __init__(
        self,
        feed: RunFeed,
        backlog: Backlog,
        untold: Callable[[], int],
        on_batch: Callable[[list[ObservedEvent]], object] | None,
    ) -> None:
        self._feed, self._backlog, self._untold, self._on_batch = feed, backlog, untold, on_batch
        self._told = self._readers = 0
        if on_batch is not None:
            self._join()

    async def read(
        self, last_id: str | None, from_now: bool, kinds: frozenset[str] | None
    ) -> AsyncGenerator[bytes, None]:
        """As `Backlog.read`."""
        for _ in range(_MAX_SLICES):
            if not self._take_slice():
                break
            await asyncio.sleep(0)
        self._catch_up()
        return self._joined(self._backlog.read(last_id, from_now, kinds))

    async def _joined(self, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        self._join()
        try:
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        finally:
            self._readers -= 1
            if not self._readers:
                self._feed.on_batch = None

    def _join(self) -> None:
        self._catch_up()
        self._readers += 1
        self._feed.on_batch = self._take

    def _take_slice(self) -> bool:
        """Returns whether there was any."""
        lost, batch = self._feed.take_backlog()
        self._backlog.skip(lost)
        self._backlog.add(batch, 0)
        return bool(batch or lost)

    def _catch_up(self) -> None:
        while self._take_slice():
            pass
        self._add([])

    def _add(self, batch: list[ObservedEvent]) -> None:
        told, self._told = self._told, self._untold()
        self._backlog.add(batch, self._told - told)

    def _take(self, batch: list[ObservedEvent]) -> None:
        self._add(batch)
        if self._on_batch is not None:
            self._on_batch(batch)
