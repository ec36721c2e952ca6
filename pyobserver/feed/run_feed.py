"""RunFeed: one subscription, served run by run to many listeners in an event loop."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import math
import time
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from pyobserver._log import Throttle, logger
from pyobserver.events.errors import HubClosed
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.feed.backlog import Backlog
from pyobserver.feed.delivery import Delivery
from pyobserver.feed.history import History, RunHistory
from pyobserver.feed.intake import (
    BATCH,
    IterableIntake,
    ReaderIntake,
    SortingIntake,
    wait_in,
    wake,
)
from pyobserver.feed.journal import Journal
from pyobserver.feed.replay import Replay
from pyobserver.hub.subscription import Subscription
from pyobserver.runs.tracker import SOURCE_ENDED

if TYPE_CHECKING:
    from typing_extensions import Self

_TICK_S = 0.25
_LONGEST_CATCH_UP_S = 30.0
# With many listeners the feed naps between small batches, since waking costs more than an event.
_NAP_PER_LISTENER_S = 25e-6
_SHORTEST_NAP_S, _LONGEST_NAP_S = 0.001, 0.005
_REMEMBERED_PRODUCERS = 1024
# An `on_batch` may be slow. With this many turns of the loop after it, a request waits for one.
_TURNS_OF_A_REQUEST = 8


class RunNotFound(LookupError):
    """The feed has seen no event of that run."""


class RunEvicted(LookupError):
    """The run existed, but neither the feed nor its journal holds its start."""


class RunFeed:
    """Reads one subscription, and gives each run from its beginning to any number of listeners.

    All runs together hold about `max_bytes`, and a run is kept for `keep_s` seconds after its end.
    A slow listener delays nobody: it loses its oldest events, and `missed` says so. If the hub has
    a journal, that gives whatever the feed does not hold.

    Any iterable of `ObservedEvent`s, sync or async, may stand for the subscription. Reading starts
    at once in a running event loop, else on first use; the feed belongs to that loop's thread.
    `on_batch` is called there with all that is read, and at least once a second. While there is
    none, a hub's events are decoded only for a listener, and `take_backlog` has the newest.
    """

    def __init__(
        self,
        subscription: Iterable[ObservedEvent] | AsyncIterable[ObservedEvent],
        *,
        max_bytes: int = 64 << 20,
        keep_s: float = 300.0,
        on_batch: Callable[[list[ObservedEvent]], object] | None = None,
        backlog_bytes: int = 0,
    ) -> None:
        if not max_bytes > 0:
            raise ValueError(f"max_bytes must be above 0, not {max_bytes!r}")
        if not keep_s >= 0:
            raise ValueError(f"keep_s must be a time in seconds, not {keep_s!r}")
        if not backlog_bytes >= 0:
            raise ValueError(f"backlog_bytes must be a size in bytes, not {backlog_bytes!r}")
        backlog = Backlog(backlog_bytes) if backlog_bytes else None
        self._history = history = History(max_bytes, keep_s, backlog)
        self._reader = subscription if isinstance(subscription, EventReader) else None
        self._intake: ReaderIntake | IterableIntake
        self._journal: Journal | None = None
        if isinstance(subscription, Subscription):
            self._intake = SortingIntake(subscription, history)
            self._journal = Journal(subscription)
        elif self._reader:
            self._intake = ReaderIntake(self._reader, history)
        else:
            self._intake = IterableIntake(subscription, history)
        self.on_batch = on_batch
        # It gets each producer that is known to be gone, after `on_batch` has had its events.
        self._on_producer_end: Callable[[str], object] | None = None
        self._made_ns = time.time_ns()
        # The producer of each run that was lately found in the journal.
        self._producers: collections.OrderedDict[str, str] = collections.OrderedDict()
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

    @property
    def missed(self) -> int:
        """Events that were lost before they got here."""
        return self._history.missed + (self._reader.orphaned if self._reader else 0)

    @property
    def on_batch(self) -> Callable[[list[ObservedEvent]], object] | None:
        """It may be set and taken away at any time, and gets what is read meanwhile."""
        return self._on_batch

    @on_batch.setter
    def on_batch(self, on_batch: Callable[[list[ObservedEvent]], object] | None) -> None:
        self._on_batch = on_batch
        self._history.passed = None if on_batch is None else self._history.passed or []

    def take_backlog(self) -> tuple[int, list[ObservedEvent]]:
        """A batch of the oldest events that no `on_batch` has had. `backlog_bytes` are kept.

        First comes the count of those that gave way before them, with their `missed`.
        """
        backlog = self._history.backlog
        return backlog.take(BATCH, self._history.sorter.unpack) if backlog else (0, [])

    def producer_of(self, run_id: str) -> str | None:
        """The producer that started a run, whose seq a bare `after` is.

        None if the run is neither held nor lately streamed from the journal.
        """
        run = self._history.find(run_id)
        held = run.producer if run else None
        return held if run and run.has_start else self._producers.get(run_id, held)

    async def newest_run(self, session_id: str, *, timeout: float = 2.0) -> str:
        """The id of the session's run that started last. A sub-agent's counts only if all are.

        Raises `RunNotFound` if the session has no run within `timeout` seconds.
        """
        if not isinstance(session_id, str):
            raise TypeError(f"session_id must be a str, not {type(session_id).__name__}")
        give_up_at, sessions, stored = time.monotonic() + timeout, self._history.sessions, None
        await self._read_all()
        newest = sessions.newest(session_id)
        # From before the feed began, the rings may have kept an older run and lost a newer one.
        is_sure = newest and newest.has_no_parent and newest.started_ns >= self._made_ns
        if not is_sure and self._journal and self._journal.exists():
            stored = await self._journal.newest_of(session_id)
        while not (found := [one for one in (sessions.newest(session_id), stored) if one]):
            if self._over or time.monotonic() >= give_up_at:
                raise RunNotFound(f"this feed has seen no run of the session {session_id!r:.80}")
            await asyncio.sleep(0.02)
            await self._read_all()
        return max(found, key=lambda one: one[:2]).run_id

    async def stream(
        self,
        run_id: str,
        after: int | Mapping[str, int] | None = None,
        *,
        timeout: float = 2.0,
        session_id: str | None = None,
    ) -> AsyncGenerator[ObservedEvent, None]:
        """One run, from its `run.start` or after a `seq`, to its `run.end`.

        Raises `RunNotFound` if the run does not show within `timeout` seconds, `RunEvicted` if its
        start is not kept, and `HubClosed` if the feed is closed meanwhile. With `after`, what is
        no longer held counts as `missed`, so `after=0` gives what is left. For a run with events
        from several processes, `after` may map each producer to a `seq`. An id may be used again:
        with `session_id`, a run that is not known to be of that session is refused.
        """
        batches = self.batches(run_id, after, timeout=timeout, session_id=session_id)
        async with contextlib.aclosing(batches):
            async for batch in batches:
                for seen in batch:
                    yield seen

    async def batches(
        self,
        run_id: str,
        after: int | Mapping[str, int] | None = None,
        *,
        timeout: float = 2.0,
        session_id: str | None = None,
    ) -> AsyncGenerator[list[ObservedEvent], None]:
        """As `stream`, in lists. The first comes once the run is found, and may be empty."""
        if not isinstance(run_id, str):
            raise TypeError(f"run_id must be a str, such as run.id, not {type(run_id).__name__}")
        if not isinstance(after, int | Mapping | None):
            raise TypeError(f"after must be the seq of an event, an int, not {after!r:.40}")
        found = await self._find(run_id, timeout)
        delivery = Delivery(self._history, self._journal, self._read_all, self._start)
        with contextlib.closing(delivery):
            run = await delivery.begin(found, after)
            if session_id is not None and not run.has_start:
                raise RunEvicted(f"the start of the run {run_id!r:.80}, with its session, is gone")
            if session_id not in (None, run.state.session_id):
                raise RunNotFound(f"the newest run of the id {run_id!r:.80} is not that session's")
            if after is None and not run.is_whole:
                raise RunEvicted(
                    f"the start of the run {run_id!r:.80} was evicted or deleted, or came before "
                    "this feed; after=0 gives what is left"
                )
            if run is not found:
                self._remember_producer(run)
            async with contextlib.aclosing(delivery.batches(after)) as batches:
                async for batch in batches:
                    yield batch

    def _remember_producer(self, run: RunHistory) -> None:
        self._producers[run.id] = run.producer
        self._producers.move_to_end(run.id)
        if len(self._producers) > _REMEMBERED_PRODUCERS:
            self._producers.popitem(last=False)

    async def _find(self, run_id: str, timeout: float) -> RunHistory | Replay:
        """A run that another worker has just started may still be on its way here."""
        began = time.monotonic()
        self._history.expire()
        self._start()
        if run := await self._catch_up(run_id):
            return run
        if self._journal and self._journal.exists():
            has_come = functools.partial(self._history.find, run_id)
            if replay := await Replay.find(self._journal, run_id, give_up=has_come):
                return replay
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

    async def _read_all(self) -> bool:
        """Read what has been published. Returns whether more can come."""
        self._start()
        await self._catch_up("")
        return not self._over

    async def _catch_up(self, run_id: str) -> RunHistory | None:
        """Read what has been published, since it may hold a newer run of that id."""
        history, asked_ns, is_behind = self._history, time.time_ns(), None
        give_up_at, found = time.monotonic() + _LONGEST_CATCH_UP_S, history.find(run_id)
        while is_behind is None or (is_behind() and time.monotonic() < give_up_at):
            count = await self._read_batch(0)
            is_behind = is_behind or self._intake.backlog()
            for run in (*history.replaced, history.find(run_id)):
                # A run that began after the listener asked is not the one that it meant.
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
            if self._on_batch is not None and count >= BATCH // 4:
                for _ in range(_TURNS_OF_A_REQUEST):
                    await asyncio.sleep(0)
            self._history.expire()
            self._history.trim()
            # A hub's batch may always be large, but there `_catch_up` knows when it is done.
            if count < BATCH // 4 or isinstance(self._intake, SortingIntake):
                self._caught_up_at = time.monotonic()
            nap_s = min(self._history.listeners * _NAP_PER_LISTENER_S, _LONGEST_NAP_S)
            if 0 < count < BATCH // 4 and nap_s >= _SHORTEST_NAP_S:
                await asyncio.sleep(nap_s)

    async def _read_batch(self, timeout: float) -> int:
        tracker, count, gone = self._history.tracker, None, []
        try:
            if not self._over:
                count = await self._intake.take(timeout)
            if self._reader and not self._over:
                for producer in (gone := self._reader.take_ended()):
                    tracker.on_producer_end(producer)
                tracker.find_missed_ends(self._reader)
        except Exception as error:
            logger.error("a RunFeed could not read on: %s", error)
            self._error, count = error, None
        if count is None and not self._over:
            self._over = True
            for run in list(tracker.open.values()):
                tracker.lose(run, SOURCE_ENDED)
            wake(self._end_waiters)
        if not self._closed:
            self._announce(gone)
        return count or 0

    def _announce(self, gone: list[str]) -> None:
        for run in self._history.changed:
            wake(run.waiters)
            wake(self._searchers.get(run.id, ()))
        self._history.changed.clear()
        if self._on_batch is not None:
            batch, self._history.passed = self._history.passed or [], []
            self._tell("on_batch", batch)
        for producer in gone if self._on_producer_end else ():
            self._tell("_on_producer_end", producer)

    def _tell(self, callback: str, news: object) -> None:
        try:
            getattr(self, callback)(news)
        except Exception as error:
            self._throttle.error(callback, f"{callback} of a RunFeed failed", exc_info=error)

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
