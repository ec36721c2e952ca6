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

from nats.aio.client import Client

from pyobserver import HubClosed, HubNotFound, ObservedEvent, ProducerLostContext
from pyobserver.integrations.nats import store, wire
from pyobserver.integrations.nats.fetcher import Fetcher, Place, marks_at
from pyobserver.integrations.nats.link import Link, Work
from pyobserver.integrations.nats.sequencer import Sequencer

_SAVE_INTERVAL_S = 1.0
# A filter may reject everything for a long while, and `take` must not block.
_TIME_SLICE_S = 0.005


class Reading:
    """Never waits for events. `wakers` are called, on any thread, when there may be some."""

    def __init__(
        self,
        link: Link,
        name: str,
        start: str,
        kinds: frozenset[str] | None,
        run_id: str | None,
        follow: bool,
        key: str | None,
    ) -> None:
        self.name = name
        self.wakers: set[Callable[[], object]] = set()
        self._link, self._kinds, self._run_id, self._key = link, kinds, run_id, key
        self._ready: collections.deque[ObservedEvent] = collections.deque()
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._closed = False
        self._missed = self._carried = 0
        self._saving: concurrent.futures.Future[None] | None = None
        self._saved_at, self._has_moved = time.monotonic(), False
        # What the reader may still be working on: one event, or the checkpoint before a batch.
        self._in_hand: ObservedEvent | dict[str, Any] | None = None
        self._sequencer, last_seq = link.run(functools.partial(self._begin, start, follow))
        self._until = None if follow else last_seq
        self._fetcher = Fetcher(link, name, self._sequencer.place, self._until, self._wake)

    async def _begin(self, start: str, follow: bool, client: Client) -> tuple[Sequencer, int]:
        info = await store.stream_info(client, self.name)
        if info is None and not follow:
            raise HubNotFound(f"no bridge has forwarded {self.name!r} to {self._link.shown}")
        last_seq = info["state"]["last_seq"] if info else 0
        if self._key and (checkpoint := await store.load(client, self._key)):
            self._missed = self._carried = checkpoint["carried"]
            return Sequencer.resume(self.name, checkpoint), last_seq
        place, marks = Place("", 0), {}
        if info and start == "oldest":
            place = Place(info["created"], max(info["state"]["first_seq"] - 1, 0))
        elif info:
            place = Place(info["created"], last_seq)
            marks = await marks_at(client, self.name, place)
        sequencer = Sequencer(self.name, place, marks)
        if self._key:
            await store.save(client, self._key, sequencer.checkpoint(None))
        return sequencer, last_seq

    def _wake(self) -> None:
        for wake in list(self.wakers):
            wake()

    @property
    def missed(self) -> int:
        return self._missed + self._sequencer.orphaned

    @property
    def orphaned(self) -> int:
        return self._sequencer.orphaned + (self._carried if self._closed else 0)

    def has_news(self) -> bool:
        fetcher = self._fetcher
        return bool(self._closed or self._ready or fetcher.has_messages() or fetcher.end)

    def take(self, max_events: int) -> list[ObservedEvent]:
        """Up to `max_events` of what has come. Raises HubClosed once no more will."""
        if self._pid != os.getpid():
            raise HubClosed("a NATS subscription does not survive fork: subscribe in the child")
        with self._lock:
            if self._closed:
                raise HubClosed(f"no more events will come from {self.name!r} on NATS")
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
            return self.take(max_events)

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
            events = self._sequencer.read(stored)
            self._missed += sum([seen.missed for seen in events])
            is_filtered = self._kinds is not None or self._run_id is not None
            ready.extend(self._filter(events) if is_filtered or self._carried else events)

    def _filter(self, events: list[ObservedEvent]) -> list[ObservedEvent]:
        """Losses before an event that is left out ride on the next one that is not."""
        wanted = []
        for seen in events:
            if type(seen.event) is ProducerLostContext or (
                (self._kinds is None or seen.kind in self._kinds)
                and (self._run_id is None or seen.run_id == self._run_id)
            ):
                carried, self._carried = self._carried, 0
                wanted.append(wire.with_missed(seen, seen.missed + carried) if carried else seen)
            else:
                self._carried += seen.missed
        return wanted

    def _checkpoint(self, upcoming: ObservedEvent | None = None) -> dict[str, Any]:
        if upcoming is None and self._ready:
            upcoming = self._ready[0]
        return self._sequencer.checkpoint(upcoming, self._carried)

    def _saver(self, is_unfinished: bool = False) -> Work[None]:
        assert self._key is not None
        in_hand = self._in_hand if is_unfinished else None
        checkpoint = in_hand if isinstance(in_hand, dict) else self._checkpoint(in_hand)
        return functools.partial(store.save, key=self._key, document=checkpoint)

    def _save_progress(self) -> None:
        """Called as the reader comes back for more, so what it was given has been dealt with."""
        self._saved_at = time.monotonic()
        if self._has_moved and (self._saving is None or self._saving.done()):
            self._has_moved = False
            self._saving = self._link.submit(self._link.insist(self._saver()))

    def close(self, is_unfinished: bool = False) -> None:
        """If the reader `is_unfinished` with what it took last, a durable one gets that again."""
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
