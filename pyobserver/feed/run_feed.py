"""RunFeed: one subscription, served run by run to many listeners in an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from pyobserver._log import Throttle, logger
from pyobserver.events.errors import HubClosed
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.feed.history import History, RunHistory
from pyobserver.feed.intake import BATCH, IterableIntake, ReaderIntake, wait_in, wake
from pyobserver.feed.listener import Listener

if TYPE_CHECKING:
    from typing_extensions import Self

_TICK_S = 0.25
_LONGEST_CATCH_UP_S = 30.0


class RunNotFound(LookupError):
    """The feed has seen no event of that run."""


class RunEvicted(LookupError):
    """The run existed, but the feed does not hold its start."""


class RunFeed:
    """Reads one subscription, and gives each run from its beginning to any number of listeners.

    All runs together hold about `max_bytes`, and a run is kept for `keep_s` seconds after its end.
    A slow listener delays nobody: it loses its oldest events, and `missed` says so.

    Any iterable of `ObservedEvent`s, sync or async, may stand for the subscription. Reading starts
    at once in a running event loop, else on first use; the feed belongs to that loop's thread.
    `on_batch` is called there with all that is read, and at least once a second.
    """

    def __init__(
        self,
        subscription: Iterable[ObservedEvent] | AsyncIterable[ObservedEvent],
        *,
        max_bytes: int = 64 << 20,
        keep_s: float = 300.0,
        on_batch: Callable[[list[ObservedEvent]], object] | None = None,
    ) -> None:
        if not max_bytes > 0:
            raise ValueError(f"max_bytes must be above 0, not {max_bytes!r}")
        if not keep_s >= 0:
            raise ValueError(f"keep_s must be a time in seconds, not {keep_s!r}")
        self._reader = subscription if isinstance(subscription, EventReader) else None
        self._intake = ReaderIntake(self._reader) if self._reader else IterableIntake(subscription)
        self._history = History(max_bytes, keep_s)
        self._on_batch = on_batch
        self._throttle = Throttle()
        self._task: asyncio.Task[None] | None = None
        self._searchers: dict[str, set[asyncio.Future[None]]] = {}
        self._end_waiters: set[asyncio.Future[None]] = set()
        self._caught_up_at = -math.inf
        self._error: Exception | None = None
        self._over = self._closed = False
        with contextlib.suppress(RuntimeError):  # no loop runs yet
            self._start()

    @property
    def held_bytes(self) -> int:
        """An estimate of the memory that the history takes."""
        return self._history.bytes

    @property
    def open_runs(self) -> int:
        return len(self._history.open)

    def producer_of(self, run_id: str) -> str | None:
        """The producer that started a run, whose seq a bare `after` is. None if it is not held."""
        run = self._history.find(run_id)
        return run.producer if run else None

    async def newest_run(self, session_id: str, *, timeout: float = 2.0) -> str:
        """The id of the session's run that started last. A sub-agent's counts only if all are.

        Raises `RunNotFound` if the session has no run within `timeout` seconds.
        """
        if not isinstance(session_id, str):
            raise TypeError(f"session_id must be a str, not {type(session_id).__name__}")
        give_up_at = time.monotonic() + timeout
        while True:
            self._start()
            await self._catch_up("")
            if run_id := self._history.sessions.newest_run(session_id):
                return run_id
            if self._over or time.monotonic() >= give_up_at:
                raise RunNotFound(f"this feed has seen no run of the session {session_id!r:.80}")
            await asyncio.sleep(0.02)

    async def stream(
        self, run_id: str, after: int | Mapping[str, int] | None = None, *, timeout: float = 2.0
    ) -> AsyncGenerator[ObservedEvent, None]:
        """One run, from its `run.start` or after a `seq`, to its `run.end`.

        Raises `RunNotFound` if the run does not show within `timeout` seconds, `RunEvicted` if its
        start is not held, and `HubClosed` if the feed is closed meanwhile. With `after`, what is
        no longer held counts as `missed`, so `after=0` gives what is left. For a run with events
        from several processes, `after` may map each producer to a `seq`.
        """
        async with contextlib.aclosing(self.batches(run_id, after, timeout=timeout)) as batches:
            async for batch in batches:
                for seen in batch:
                    yield seen

    async def batches(
        self, run_id: str, after: int | Mapping[str, int] | None = None, *, timeout: float = 2.0
    ) -> AsyncGenerator[list[ObservedEvent], None]:
        """As `stream`, in lists. The first comes once the run is found, and may be empty."""
        if not isinstance(run_id, str):
            raise TypeError(f"run_id must be a str, such as run.id, not {type(run_id).__name__}")
        if not isinstance(after, int | Mapping | None):
            raise TypeError(f"after must be the seq of an event, an int, not {after!r:.40}")
        run = await self._find(run_id, timeout)
        if after is None and (run.first or not run.has_start):
            raise RunEvicted(
                f"the start of the run {run_id!r:.80} was evicted, or came before this feed; "
                "after=0 gives what is left"
            )
        listener = Listener(run, after)
        run.listeners += 1
        try:
            is_first = True
            while not (run.ended and listener.position == run.end):
                batch = listener.take()
                is_behind = listener.position < run.end
                if batch or (is_first and not is_behind and not run.ended):
                    is_first = False
                    yield batch
                if is_behind:
                    await asyncio.sleep(0)
                elif listener.position == run.end and not run.ended:
                    self._start()
                    await wait_in(run.waiters)
        finally:
            run.listeners -= 1

    async def _find(self, run_id: str, timeout: float) -> RunHistory:
        """A run that another worker has just started may still be on its way here."""
        began = time.monotonic()
        self._history.expire()
        self._start()
        if run := await self._catch_up(run_id):
            return run
        while True:
            self._start()
            if run := self._history.find(run_id):
                return run
            waited, is_current = time.monotonic() - began, self._caught_up_at >= began
            if self._over or is_current or waited > _LONGEST_CATCH_UP_S:
                if self._history.has_forgotten(run_id):
                    raise RunEvicted(f"the run {run_id!r:.80} was evicted from this feed")
                if self._over or waited >= timeout:
                    raise RunNotFound(f"this feed has seen no run {run_id!r:.80}")
            waiters = self._searchers.setdefault(run_id, set())
            try:
                await wait_in(waiters, 0.05)
            finally:
                if not waiters:
                    self._searchers.pop(run_id, None)

    async def _catch_up(self, run_id: str) -> RunHistory | None:
        """Read what has been published, since it may hold a newer run of that id."""
        history, asked_ns, is_behind = self._history, time.time_ns(), None
        give_up_at, found = time.monotonic() + _LONGEST_CATCH_UP_S, history.find(run_id)
        while is_behind is None or (is_behind() and time.monotonic() < give_up_at):
            count = await self._read_batch(0)
            is_behind = is_behind or self._intake.backlog()
            for run in (*history.replaced, history.find(run_id)):
                # One that began after the question is not the one that was meant.
                if run and run.id == run_id and (not found or run.state.first_ns <= asked_ns):
                    found = run
            if not count:
                break
        # An open run that was evicted meanwhile would get no more events.
        return found if found and found.ended else history.find(run_id)

    def _start(self) -> None:
        if self._closed:
            raise HubClosed("the feed is closed")
        loop = asyncio.get_running_loop()
        if self._task and not self._task.done():
            if self._task.get_loop() is loop:
                return
            if self._task.get_loop().is_running():
                raise RuntimeError("this feed belongs to another event loop: make one for each")
        if not self._over:
            self._task = loop.create_task(self._read(), name="pyobserver-feed")

    async def _read(self) -> None:
        while not self._over:
            count = await self._read_batch(_TICK_S)
            # Listeners that keep up take the batch first, however small the budget is.
            await asyncio.sleep(0)
            self._history.expire()
            self._history.trim()
            if count < BATCH // 4:
                self._caught_up_at = time.monotonic()

    async def _read_batch(self, timeout: float) -> int:
        tracker, batch = self._history.tracker, None
        try:
            if not self._over and (batch := await self._intake.take(timeout)):
                self._history.add(batch)
            if self._reader and not self._over:
                tracker.consult(self._reader)
        except Exception as error:
            logger.error("a RunFeed could not read on: %s", error)
            self._error, batch = error, None
        if batch is None and not self._over:
            self._over = True
            for run in list(tracker.open.values()):
                tracker.lose(run, "SourceEnded: the events ended before the run did")
            wake(self._end_waiters)
        if not self._closed:
            self._announce()
        return len(batch or ())

    def _announce(self) -> None:
        batch, self._history.passed = self._history.passed, []
        for run in self._history.changed:
            wake(run.waiters)
            wake(self._searchers.get(run.id, ()))
        self._history.changed.clear()
        if self._on_batch:
            try:
                self._on_batch(batch)
            except Exception as error:
                self._throttle.error("on_batch", "on_batch of a RunFeed failed", exc_info=error)

    async def wait_ended(self) -> None:
        """Read until the source ends or the feed is closed. Raises what the source raised."""
        while not self._over:
            self._start()
            await wait_in(self._end_waiters)
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop reading and close the subscription. Closing twice is harmless."""
        self._over = self._closed = True
        if self._task and not self._task.get_loop().is_closed():
            self._task.cancel()
            for run in self._history.open.values():
                wake(run.waiters)
            wake(self._end_waiters)
        self._intake.close()

    async def aclose(self) -> None:
        """As `close`, and wait for the reading task."""
        self.close()
        if self._task and self._task.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([self._task])

    async def __aenter__(self) -> Self:
        self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
