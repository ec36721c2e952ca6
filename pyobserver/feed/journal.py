"""Reads a feed's journal on the event loop, a short slice at a time."""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncGenerator, Callable

from pyobserver._log import Throttle
from pyobserver.events.errors import HubError
from pyobserver.events.kinds import EventKind
from pyobserver.events.observed import ObservedEvent
from pyobserver.feed.intake import BATCH
from pyobserver.feed.sessions import Candidate, Sessions
from pyobserver.hub.journaled.archive import Archive
from pyobserver.hub.subscription import Subscription

_SLICE_S = 0.002


class Place:
    """Where the next reading of the journal begins, and whether the last one broke off."""

    def __init__(self) -> None:
        self.cursor, self.has_failed = "oldest", False


class Journal:
    """A reader holds the GIL, so a thread would stall the loop at each of its system calls."""

    def __init__(self, subscription: Subscription) -> None:
        self._archive = Archive(subscription)
        self._locks: weakref.WeakValueDictionary[object, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()
        self._throttle = Throttle()
        self._sessions, self._sessions_place = Sessions(), Place()

    def exists(self) -> bool:
        return self._archive.find_folder() is not None

    def _lock(self, purpose: str) -> asyncio.Lock:
        """A lock lasts while it is in use, so that none ties the feed to one loop."""
        return self._locks.setdefault(purpose, asyncio.Lock())

    async def read(
        self,
        place: Place,
        *,
        kind: str | None = None,
        run_id: str | None = None,
        max_events: int = BATCH,
    ) -> AsyncGenerator[tuple[list[ObservedEvent], Subscription], None]:
        """Batches, some empty, up to what was published at the call. A failure is logged."""
        reader, place.has_failed = None, False
        try:
            # However many listeners read the journal, a turn of the loop has one slice.
            async with self._lock("slice"):
                reader = await asyncio.to_thread(self._archive.open, place.cursor, kind, run_id)
            is_over = False
            while reader and not is_over:
                async with self._lock("slice"):
                    await asyncio.sleep(0 if reader._has_news() else _SLICE_S)
                    batch, is_over = _take_slice(reader, max_events)
                yield batch, reader
        except (HubError, OSError, ValueError) as error:
            self._throttle.error("journal", "a RunFeed could not read its journal: %s", error)
            place.has_failed = True
        finally:
            if reader:
                reader.close()

    async def find_start(
        self, run_id: str, latest_ns: int | None, give_up: Callable[[], object]
    ) -> tuple[ObservedEvent, Place] | None:
        """The newest start of that id, or else its first event; and the place after that."""
        found, after = None, Place()
        for kind in (EventKind.RUN_START, None):
            slices = self.read(Place(), kind=kind, run_id=run_id, max_events=1)
            async with contextlib.aclosing(slices):
                async for batch, reader in slices:
                    if give_up():
                        return None
                    if not batch or batch[0].run_id != run_id:
                        continue
                    if latest_ns is None or batch[0].time_ns <= latest_ns:
                        found, after.cursor = batch[0], reader.cursor
                    if kind is None:
                        break
            if found:
                return found, after
        return None

    async def newest_of(self, session_id: str) -> Candidate | None:
        """The index knows no sessions, so the starts of all runs are read, but only once."""
        async with self._lock("sessions"):
            # The cursor may be from a journal that has been replaced.
            if self._sessions_place.has_failed:
                self._sessions_place = Place()
            await self._read_starts(self._sessions, self._sessions_place)
        newest = self._sessions.newest(session_id)
        if (newest and newest.has_no_parent) or not self._sessions.may_have_forgotten(session_id):
            return newest
        await self._read_starts(only := Sessions(session_id), Place())
        return only.newest(session_id)

    async def _read_starts(self, sessions: Sessions, place: Place) -> None:
        async with contextlib.aclosing(self.read(place, kind=EventKind.RUN_START)) as slices:
            async for batch, reader in slices:
                for seen in batch:
                    sessions.add(seen)
                place.cursor = reader.cursor


def _take_slice(reader: Subscription, max_events: int) -> tuple[list[ObservedEvent], bool]:
    """One event at a time, since a run's next may lie behind thousands of other runs' events."""
    batch: list[ObservedEvent] = []
    stop_at = time.monotonic() + _SLICE_S
    while len(batch) < max_events and (not batch or time.monotonic() < stop_at):
        if (seen := reader._take()) is None:
            return batch, reader._is_over()
        batch.append(seen)
    return batch, False
