"""One run to one listener: from the history, and from the journal where the history falls short."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from pyobserver.events.observed import ObservedEvent
from pyobserver.feed.history import History, RunHistory
from pyobserver.feed.intake import wait_in
from pyobserver.feed.journal import Journal
from pyobserver.feed.listener import After, Listener, places_of
from pyobserver.feed.replay import Replay
from pyobserver.runs.tracker import SOURCE_ENDED

_UNREADABLE = "EventsLost: the rest of the run could not be read from the journal"
_END_MISSED = "EventsLost: the end of the run was among missed events"


class Delivery:
    """`catch_up` reads what has been published, and says whether more can come.

    `keep_reading` is called before each wait. Both raise HubClosed once the feed is closed.
    """

    def __init__(
        self,
        history: History,
        journal: Journal | None,
        catch_up: Callable[[], Awaitable[bool]],
        keep_reading: Callable[[], None],
    ) -> None:
        self._history, self._journal = history, journal
        self._catch_up, self._keep_reading = catch_up, keep_reading
        self._run: RunHistory | None = None
        self._replay: Replay | None = None

    async def begin(self, found: RunHistory | Replay, after: After) -> RunHistory:
        """Returns the run as the listener will first get it, from the journal or the history."""
        if isinstance(found, Replay):
            self._replay = found
            return found.run
        self._hold(found)
        if not found.has_start or found.evicted_after(places_of(found, after)):
            await self._look_in_journal(found)
        return self._replay.run if self._replay else found

    def _hold(self, run: RunHistory) -> None:
        self._history.listen(run)
        self._run = run

    def close(self) -> None:
        if self._run:
            self._history.leave(self._run)

    async def _look_in_journal(self, run: RunHistory) -> bool:
        if self._replay is None and self._journal and self._journal.exists():
            began_ns = run.state.started_ns or run.state.first_ns
            self._replay = await Replay.find(self._journal, run.id, began_ns)
        return self._replay is not None

    async def batches(self, after: After) -> AsyncGenerator[list[ObservedEvent], None]:
        """Only the first batch may be empty. It then says that the listener is up to date."""
        is_first = True
        while True:
            if replay := self._replay:
                async with contextlib.aclosing(self._from_journal(replay, after)) as batches:
                    async for batch in batches:
                        if batch:
                            is_first = False
                            yield batch
                if replay.run.ended:
                    return
                after = replay.places
            run = self._run
            assert run is not None
            listener, may_go_back = Listener(run, after, has_the_past=bool(replay)), True
            while True:
                if listener.position < run.first and may_go_back:
                    if may_go_back := await self._look_in_journal(run):
                        break
                elif listener.position < run.end:
                    batch = listener.take()
                    # If events arrive during the yield, the loop has turned already. So only a
                    # backlog from before it needs the sleep that lets other tasks run.
                    is_behind = listener.position < run.end
                    if batch:
                        is_first = False
                        yield batch
                    if is_behind:
                        await asyncio.sleep(0)
                elif run.ended:
                    return
                elif is_first:
                    is_first = False
                    yield []
                else:
                    self._keep_reading()
                    await wait_in(run.waiters)
            after = listener.places

    async def _from_journal(
        self, replay: Replay, after: After
    ) -> AsyncGenerator[list[ObservedEvent], None]:
        """Read until the run ends, or until the history holds all that follows.

        A reading takes in all that was published before it began. So the history is complete from
        there on if the run was held by then, and has lost nothing newer than the reading since.
        """
        end = None
        while True:
            evicted = dict(self._run.evicted_seq) if self._run else {}
            async with contextlib.aclosing(replay.batches(after)) as batches:
                async for batch in batches:
                    yield batch
                    self._keep_reading()
            after = places = replay.places
            # Only a history with the run's start can count what the listener would skip.
            if replay.has_failed and not (self._run and self._run.has_start):
                end = _UNREADABLE
            if end:
                yield replay.end_as_lost(end)
            if replay.run.ended:
                return
            if self._run is None:
                if not await self._catch_up():
                    end = SOURCE_ENDED
                elif run := self._history.adopt(replay.first, replay.run.last_seq):
                    self._hold(run)
                else:
                    end = _END_MISSED
                continue
            # The history may hold a later run of this id, whose start the journal failed to give.
            began_ns = replay.run.state.started_ns
            if began_ns and self._run.state.started_ns not in (None, began_ns):
                end = _UNREADABLE
                continue
            # Events that the journal lacks as well are lost, and the listener counts them.
            is_lost = any(seq > places.get(who, 0) for who, seq in evicted.items())
            if is_lost or replay.has_failed or not self._run.evicted_after(places):
                return
