"""Brings whatever a RunFeed is given into its history, in batches on the event loop."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import inspect
import itertools
import threading
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any

from pyobserver._log import Throttle
from pyobserver.events.errors import HubClosed, HubError
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.feed.history import History
from pyobserver.hub.subscription import Subscription

BATCH = 1024
# Sorting this many undecoded events takes about as long as decoding and filing one batch.
_SORTED_BATCH = 32 * BATCH


def wake(waiters: Iterable[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


async def wait_in(waiters: set[asyncio.Future[None]], timeout: float | None = None) -> None:
    """Wait for `wake(waiters)`. Unlike an asyncio.Event, the set belongs to no one loop."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()
    timer = None if timeout is None else loop.call_later(timeout, wake, [waiter])
    waiters.add(waiter)
    try:
        await waiter
    finally:
        waiters.discard(waiter)
        if timer:
            timer.cancel()


class ReaderIntake:
    def __init__(self, reader: EventReader, history: History) -> None:
        self._reader, self._history = reader, history

    async def take(self, timeout: float) -> int | None:
        """Add what is there, and count it. After `timeout` seconds that is 0. None at the end."""
        try:
            batch = await self._reader.arecv_batch(BATCH, timeout)
        except HubClosed:
            return None
        self._history.add(batch)
        return len(batch)

    def backlog(self) -> Callable[[], bool]:
        """A test of whether some of what the source holds at this call is still to be taken."""
        return self._reader._backlog()

    def close(self) -> None:
        self._reader.close()


class SortingIntake(ReaderIntake):
    """Of a hub or a journal, it decodes only what somebody listens to or the history must see."""

    def __init__(self, subscription: Subscription, history: History) -> None:
        super().__init__(subscription, history)
        self._subscription = subscription
        # If rings took turns, a child's events in a run could come after its parent's end.
        subscription._merges = True
        self._throttle = Throttle()

    async def take(self, timeout: float) -> int | None:
        try:
            return await self._reader._await_for(self._take_now, timeout)
        except HubClosed:
            return None
        except HubError as error:
            # Only a hub's reader goes on after an error, with the rings that are left.
            self._throttle.error("hub", "%s", error)
            await asyncio.sleep(0.05)
            return 0

    def _take_now(self) -> int:
        history, sorter = self._history, self._history.sorter
        if history.passed is not None:
            history.add(batch := self._reader._take_batch(BATCH))
            return len(batch)
        sorter.room = _SORTED_BATCH
        # A sentinel of None would be compared with each event, by a call into Python.
        taken: Iterator[Any] = map(sorter.take, itertools.repeat(self._subscription, BATCH))
        try:
            history.add(itertools.takewhile(bool, taken))
        finally:
            history.bytes += sorter.added_bytes
            sorter.added_bytes = 0
        return _SORTED_BATCH - sorter.room


class IterableIntake:
    """Reads ahead by one batch: in a task if the source is async, and else in a thread."""

    def __init__(self, source: object, history: History) -> None:
        if isinstance(source, str) or not isinstance(source, Iterable | AsyncIterable):
            raise TypeError(
                "RunFeed takes a subscription, such as attach(name, follow=True), "
                f"not {type(source).__name__}"
            )
        self._source: Any = source
        self._history = history
        self._buffer: collections.deque[ObservedEvent] = collections.deque()
        self._takers: set[asyncio.Future[None]] = set()
        self._filler: set[asyncio.Future[None]] = set()
        self._room = threading.Event()
        self._worker: asyncio.Task[None] | threading.Thread | None = None
        self._waiting_loop: asyncio.AbstractEventLoop | None = None
        self._error: Exception | None = None
        self._over = False

    async def take(self, timeout: float) -> int | None:
        if self._worker is None:
            self._start()
        if not timeout and not self._buffer:
            return 0
        # Set before looking, so that an event which comes in between still wakes us.
        self._waiting_loop = asyncio.get_running_loop()
        if not self._buffer and not self._over:
            await wait_in(self._takers, timeout)
        self._waiting_loop, over = None, self._over
        batch = [self._buffer.popleft() for _ in range(len(self._buffer))]
        self._room.set()
        wake(self._filler)
        if batch or not over:
            self._history.add(batch)
            return len(batch)
        if self._error:
            raise self._error
        return None

    def _start(self) -> None:
        if isinstance(self._source, AsyncIterable):
            self._worker = asyncio.create_task(self._fill_in_task())
        else:
            self._worker = threading.Thread(target=self._fill, name="pyobserver-feed", daemon=True)
            self._worker.start()

    async def _fill_in_task(self) -> None:
        try:
            async for seen in self._source:
                self._put(seen)
                while len(self._buffer) >= BATCH:
                    await wait_in(self._filler)
        except Exception as error:
            self._error = error
        finally:
            self._over = True
            self._announce()

    def _fill(self) -> None:
        try:
            for seen in self._source:
                self._put(seen)
                while len(self._buffer) >= BATCH and not self._over:
                    self._room.wait()
                    self._room.clear()
                if self._over:
                    break
        except Exception as error:
            self._error = error
        finally:
            self._over = True
            self._announce()

    def _put(self, seen: ObservedEvent) -> None:
        if type(seen) is not ObservedEvent:
            raise TypeError(f"a RunFeed takes ObservedEvents, not {type(seen).__name__}")
        self._buffer.append(seen)
        self._announce()

    def _announce(self) -> None:
        if loop := self._waiting_loop:
            self._waiting_loop = None
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(wake, self._takers)

    def backlog(self) -> Callable[[], bool]:
        """An iterable tells nothing of what it holds."""
        return lambda: False

    def close(self) -> None:
        self._over = True
        self._room.set()
        if isinstance(self._worker, asyncio.Task):
            self._worker.cancel()
        if hasattr(self._source, "close") and not inspect.iscoroutinefunction(self._source.close):
            # A generator refuses while the thread is in it. The thread leaves at the next event.
            with contextlib.suppress(ValueError):
                self._source.close()
