"""One run as its journal has it, for one listener."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import AsyncGenerator, Callable

from pyobserver.events.observed import ObservedEvent
from pyobserver.feed.history import History, RunHistory, with_missed
from pyobserver.feed.journal import Journal, Place
from pyobserver.feed.listener import After, Listener


class Replay:
    """Its events pass through a History of its own, which ends a lost run as the feed's does."""

    def __init__(
        self, journal: Journal, place: Place, first: ObservedEvent, history: History
    ) -> None:
        self._journal, self._place, self._history = journal, place, history
        self.first = first
        self.run: RunHistory = history.held()[0]
        self.places: dict[str, int] = {}
        """The seq of each producer up to which the listener has the run."""

    @staticmethod
    async def find(
        journal: Journal,
        run_id: str,
        latest_ns: int | None = None,
        give_up: Callable[[], object] = bool,
    ) -> Replay | None:
        """The newest run of that id which had begun by `latest_ns`."""
        if not run_id or not (found := await journal.find_start(run_id, latest_ns, give_up)):
            return None
        # Losses before the first event are not known to be this run's.
        first, history = with_missed(found[0], 0), History(sys.maxsize, math.inf)
        history.add([first])
        return Replay(journal, found[1], first, history) if history.held() else None

    @property
    def has_failed(self) -> bool:
        """Whether the last reading broke off."""
        return self._place.has_failed

    async def batches(self, after: After) -> AsyncGenerator[list[ObservedEvent], None]:
        """Go on, to the run's end or to what has been published by now."""
        run, listener = self.run, Listener(self.run, after)
        yield self._drain(listener)
        self.places = listener.places
        if run.ended:
            return
        async with contextlib.aclosing(self._journal.read(self._place, run_id=run.id)) as slices:
            async for batch, reader in slices:
                self._history.add(batch)
                for producer in reader.take_ended():
                    self._history.tracker.on_producer_end(producer)
                self._place.cursor = reader.cursor
                if isinstance(after, int):
                    listener.skip_to(after)
                yield self._drain(listener)
                if run.ended:
                    break
        self.places = listener.places

    def end_as_lost(self, error: str) -> list[ObservedEvent]:
        listener = Listener(self.run, self.places)
        self._history.tracker.lose(self.run.state, error)
        return self._drain(listener)

    def _drain(self, listener: Listener) -> list[ObservedEvent]:
        batch = []
        while listener.position < self.run.end:
            batch += listener.take()
        self.run.evict(self.run.bytes)
        return batch
