"""One subscriber's progress through a stream: its filter, its losses and its durable place."""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from pyobserver import EventReader, HubClosed, HubNotFound, ObservedEvent
from pyobserver.integrations.nats import cursor, store, streams
from pyobserver.integrations.nats.connection import Connection
from pyobserver.integrations.nats.consumer import Place
from pyobserver.integrations.nats.fetcher import Fetcher, marks_at, marks_before
from pyobserver.integrations.nats.link import Link, Work
from pyobserver.integrations.nats.sequencer import Sequencer

_SAVE_INTERVAL_S = 1.0
# A filter may reject everything for a long while, and `take` must not block.
_TIME_SLICE_S = 0.005


class Reading:
    """No method waits for events. `wakers` are called, on any thread, when some may have come."""

    def __init__(
        self,
        link: Link,
        name: str,
        start: str | cursor.Checkpoint,
        chooser: EventReader._Filter,
        follow: bool,
        key: str | None,
    ) -> None:
        self.name = name
        self.wakers: set[Callable[[], object]] = set()
        self._link, self._chooser, self._key = link, chooser, key
        self._ready: collections.deque[ObservedEvent] = collections.deque()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._closed = False
        self._missed = 0
        self._ended: list[str] = []
        self._saving: concurrent.futures.Future[None] | None = None
        self._saved_at, self._has_moved = time.monotonic(), False
        # What the reader may still be working on: one event, or the checkpoint before a batch.
        self._in_hand: ObservedEvent | dict[str, Any] | None = None
        self._sequencer, last_seq = link.run(functools.partial(self._begin, start, follow))
        self._until = None if follow else last_seq
        self._fetcher = Fetcher(link, name, self._sequencer.place, self._until, self._wake)

    async def _begin(
        self, start: str | cursor.Checkpoint, follow: bool, connection: Connection
    ) -> tuple[Sequencer, int]:
        info = await streams.events_info(connection, self.name)
        if info is None and not follow:
            raise HubNotFound(f"no bridge has forwarded {self.name!r} to {self._link.shown}")
        last_seq = info["state"]["last_seq"] if info else 0
        saved = await store.load(connection, self._key) if self._key else None
        if isinstance(checkpoint := saved or start, dict):
            sequencer = await self._resume(checkpoint, info, connection)
        elif not info:
            sequencer = Sequencer(self.name, Place("", 0), {})
        elif start == "oldest":
            place = Place(info["created"], max(info["state"]["first_seq"] - 1, 0))
            sequencer = Sequencer(self.name, place, {})
        else:
            place = Place(info["created"], last_seq)
            marks = await marks_at(connection, info, self.name, last_seq)
            sequencer = Sequencer(self.name, place, marks)
        if self._key and not saved:
            first = sequencer.checkpoint(None, self._chooser.carried)
            await store.save(connection, self.name, self._key, first)
        return sequencer, last_seq

    async def _resume(
        self, checkpoint: dict[str, Any], info: dict[str, Any] | None, connection: Connection
    ) -> Sequencer:
        self._missed = checkpoint["carried"]
        self._chooser.carry(self._missed)
        place, older = Place(checkpoint["created"], checkpoint["seq"]), {}
        if info and checkpoint.get("has_forgotten") and place.created == info["created"]:
            older = await marks_before(connection, info, place.seq)
        sequencer = Sequencer.resume(self.name, checkpoint, older)
        if info and place.created != info["created"]:
            sequencer.move_to(Place(info["created"], 0))
        return sequencer

    def _wake(self) -> None:
        for wake in list(self.wakers):
            wake()

    @property
    def missed(self) -> int:
        return self._missed + self._sequencer.orphaned

    @property
    def orphaned(self) -> int:
        return self._sequencer.orphaned + (self._chooser.carried if self._closed else 0)

    def has_news(self) -> bool:
        fetcher = self._fetcher
        return bool(self._closed or self._ready or fetcher.has_messages() or fetcher.end)

    def backlog(self) -> Callable[[], bool]:
        return self._fetcher.backlog()

    def is_over(self) -> bool:
        if self._pid != os.getpid():
            raise HubClosed("a NATS subscription does not survive fork: subscribe in the child")
        return self._closed

    def cursor(self) -> str:
        with self._lock:
            return cursor.text_of(self.name, self._checkpoint(producers=cursor.PRODUCERS))

    def take_ended(self) -> list[str]:
        with self._lock:
            if not self._ready:
                self._note_ended()
            ended, self._ended = self._ended, []
            return ended

    def _note_ended(self) -> None:
        """Pass on the producers that have ended. Call it only while no event waits in `_ready`."""
        self._ended += self._sequencer.ended
        self._sequencer.ended.clear()

    def take(self, max_events: int) -> list[ObservedEvent]:
        """Up to `max_events` of what has come."""
        if self._pid != os.getpid():
            return []
        with self._lock:
            if self._closed:
                return []
            if self._key and time.monotonic() - self._saved_at >= _SAVE_INTERVAL_S:
                self._save_progress()
            ready, self._in_hand = self._ready, None
            if ready and max_events == 1:
                self._has_moved = True
                self._in_hand = seen = ready.popleft()
                return [seen]
            end = self._fetcher.end
            before = self._checkpoint() if self._key and max_events > 1 else None
            if taken := self._take_from_messages(max_events):
                self._in_hand = before or taken[0]
                return taken
            if end is None or self._fetcher.has_messages():
                return []
            if not isinstance(end, StopIteration):
                self.close()
                raise end
            self._sequencer.skip_to(self._until or 0)
            self._sequencer.settle()
            self.close()
            return []

    def _take_from_messages(self, max_events: int) -> list[ObservedEvent]:
        taken: list[ObservedEvent] = []
        ready, stop_at = self._ready, time.monotonic() + _TIME_SLICE_S
        while True:
            self._has_moved |= bool(ready)
            taken += [ready.popleft() for _ in range(min(len(ready), max_events - len(taken)))]
            if len(taken) == max_events or time.monotonic() > stop_at:
                return taken
            if (stored := self._fetcher.take()) is None:
                return taken
            self._has_moved = True
            self._note_ended()
            events = self._sequencer.read(stored)
            self._missed += sum([seen.missed for seen in events])
            ready.extend(self._chooser.choose(events))

    def _checkpoint(self, upcoming: ObservedEvent | None = None, **limit: int) -> dict[str, Any]:
        if upcoming is None and self._ready:
            upcoming = self._ready[0]
        return self._sequencer.checkpoint(upcoming, self._chooser.carried, **limit)

    def _saver(self, is_unfinished: bool = False) -> Work[None]:
        assert self._key is not None
        in_hand = self._in_hand if is_unfinished else None
        checkpoint = in_hand if isinstance(in_hand, dict) else self._checkpoint(in_hand)
        return functools.partial(store.save, name=self.name, key=self._key, document=checkpoint)

    def _save_progress(self) -> None:
        """Save the place. The reader has come back for more, so it has handled what it took."""
        self._saved_at = time.monotonic()
        if self._saving is not None:
            if not self._saving.done():
                return
            if refusal := self._saving.exception():
                self.close()
                raise refusal
        if self._has_moved:
            self._has_moved = False
            self._saving = self._link.submit(self._link.insist(self._saver()))

    def close(self, is_unfinished: bool = False) -> None:
        """With `is_unfinished`, a durable place is saved from before the last event or batch."""
        if self._pid != os.getpid():
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._wake()
            self._fetcher.stop()
            if self._saving is not None:
                self._saving.cancel()
            self._link.close(self._saver(is_unfinished) if self._key else None)
