"""Subscription: a hub as a source of events. The merging and decoding are in py_reader.c."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from pyobserver import _core
from pyobserver._exit import Stage, close_at_exit
from pyobserver._later import finalise
from pyobserver._log import logger
from pyobserver.events import records
from pyobserver.events.errors import HubError
from pyobserver.events.kinds import EventKind
from pyobserver.events.reader import EventReader
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.cursor import Start, parse_start
from pyobserver.hub.journaled.producer import StoredProducer
from pyobserver.hub.journaled.roster import NO_HORIZON, JournalRoster
from pyobserver.hub.open_runs import OpenRuns
from pyobserver.hub.roster import Roster
from pyobserver.hub.selection import Selection
from pyobserver.hub.waiting import AsyncPauser, Backoff
from pyobserver.journal.consumers import Consumer

AnyRoster = Roster | JournalRoster


class _Checkpoint(NamedTuple):
    """All that a reader needs to go on with another roster."""

    place: Start
    missed: int
    orphaned: int
    untold: int
    is_sealed: bool


def subscribe(
    folder: str,
    name: str,
    start: Start,
    selection: Selection,
    follow: bool,
    poll_interval: float | None = None,
    catch_up: bool = True,
    consumer: Consumer | None = None,
) -> Subscription:
    def open_roster(start: Start, accounts: Accounts) -> Roster:
        return Roster(folder, name, start, accounts, selection, catch_up)

    source = f"the hub {name!r}"
    return Subscription(source, open_roster, start, selection, follow, poll_interval, consumer)


class Subscription(_core.Reader, EventReader):
    """One reader of a hub or a journal, from `attach`, `EventHub.subscribe` or `read_events`.

    It merges the events of all producers, in order for each. Iteration ends once they have all
    closed or died and are drained; the `recv` family then raises `HubClosed`. Waiting releases the
    GIL and answers Ctrl-C, and `close` from another thread ends it.
    """

    _decode = staticmethod(records.decode)

    def __init__(
        self,
        source_name: str,
        open_roster: Callable[[Start, Accounts], AnyRoster],
        start: Start,
        selection: Selection,
        follow: bool,
        poll_interval: float | None,
        consumer: Consumer | None,
    ) -> None:
        if poll_interval is not None and not 0 < poll_interval < math.inf:
            raise ValueError(f"poll_interval must be a time in seconds, not {poll_interval!r}")
        self._source_name, self._open_roster, self._selection = source_name, open_roster, selection
        self._follow, self._poll_interval, self._consumer = follow, poll_interval, consumer
        self._orphaned, self._polls = 0, poll_interval is not None
        # A commit also passes the events that the filter left out, so a misspelt kind loses events.
        if consumer and (unknown := sorted((selection.kinds or frozenset()) - set(EventKind))):
            logger.warning("the consumer %r asks for unknown kinds: %r", consumer.name, unknown)
        self._guard, self._close_wanted = _core.Guard(), False
        self._before_update: _Checkpoint | None = None
        self._accounts = Accounts()
        self._last_place = start
        self._backoff = Backoff()
        try:
            self._join(start)
        except BaseException:
            if consumer:
                consumer.release()
            raise
        close_at_exit(self, Stage.SINKS)

    def _join(self, start: Start) -> None:
        accounts = Accounts(self._accounts)
        roster = self._open_roster(start, accounts)
        self._roster: AnyRoster | None = roster
        self._accounts, self._pauser, self._pid = accounts, AsyncPauser(), os.getpid()
        channel = roster.channel.mapping if roster.channel else None
        self._start(channel, accounts.notices, *self._selection)
        self._collect(roster)

    @property
    def missed(self) -> int:
        """Events lost so far, of every kind. Unfiltered, received + missed = published."""
        return self._missed

    @property
    def orphaned(self) -> int:
        """The part of `missed` that no event will carry, because none came after the loss."""
        return self._orphaned

    @property
    def found_damage(self) -> bool:
        """Whether some of `missed` is due to a damaged block of a journal."""
        return self._accounts.found_damage

    @property
    def cursor(self) -> str:
        """The place after the last event received. Any reader of this source can start from it."""
        return str(self._guard.run(self._place))

    def _place(self) -> Start:
        if self._before_update:
            return self._before_update.place
        return _place_of(self._roster) if self._roster else self._last_place

    def commit(self, cursor: str | None = None) -> None:
        if self._consumer is None:
            return super().commit()
        place = parse_start(self.cursor if cursor is None else cursor, None)
        self._guard.run(self._consumer.commit, place.journals)

    def take_ended(self) -> list[str]:
        return [] if self._before_update else self._accounts.take_ended()

    def open_runs(self, producer: str) -> Container[str] | None:
        # A sealed reader would mistake a run that ended after its stopping place for one whose end
        # it missed.
        if not (roster := self._roster) or roster.sealed:
            return None
        address = roster.channel.address if roster.channel else None
        for source in self._sources():
            if source.producer == producer:
                address = source.address if isinstance(source, StoredProducer) else address
                return OpenRuns.of(address, producer) if address else None
        return None

    def _is_over(self) -> bool:
        if self._guard.run(self._has_ended):
            self.close()
        return self._roster is None

    def _has_ended(self) -> bool:
        if (roster := self._roster) is None or self._before_update or self._close_wanted:
            return self._close_wanted
        may_end = roster.sealed or (roster.has_had_producer and not self._follow)
        return may_end and roster.is_drained()

    def _backlog(self) -> Callable[[], bool]:
        heads = {source: source.head for source in self._sources() if source.mapping}

        def is_behind(source: _core.Source) -> bool:
            # A source that came later, or has only files, is read as far as it goes now.
            return (
                not source.damaged
                and source.position
                < min(heads.get(source, source.head if source.mapping else math.inf), source.end)
                and source.has_news()
            )

        return lambda: (
            self._has_news()
            and (self._horizon_ns != NO_HORIZON or any(map(is_behind, self._sources())))
        )

    def _sources(self) -> list[_core.Source]:
        return list(roster.sources) if (roster := self._roster) else []

    def _nap_s(self) -> float | None:
        """Returns how long to sleep, or None if the hub's channel will wake us."""
        if self._poll_interval is not None or not (roster := self._roster) or roster.channel:
            return self._poll_interval
        progress = sum(source.position for source in roster.sources)
        return 0.0 if self._has_news() else self._backoff.next_nap_s(progress)

    def _pause(self, seconds: float) -> None:
        if (nap_s := self._nap_s()) is not None:
            time.sleep(min(seconds, nap_s))
        else:
            self._sleep(seconds)

    async def _apause(self, seconds: float) -> None:
        import asyncio

        if (nap_s := self._nap_s()) is not None:
            await asyncio.sleep(min(seconds, nap_s))
        elif not self._has_news():
            await self._pauser.pause(functools.partial(self._pause, seconds), seconds)

    def _tend(self) -> None:
        """The C reader calls this when a producer has come or ended, and five times a second."""
        wants_more, self._is_at_horizon = self._is_at_horizon, False
        self._update(lambda r: r.update(probe=self._accounts.is_probe_due(), wants_more=wants_more))

    def _update(self, change: Callable[[AnyRoster], None]) -> None:
        try:
            self._guard.run(self._update_whole, change)
        finally:
            if self._close_wanted:
                self.close()

    def _update_whole(self, change: Callable[[AnyRoster], None]) -> None:
        """Change the list of producers. If that is interrupted, the next call attaches anew."""
        if self._roster is None or self._guard.is_nested:
            return
        self._tend_now = True
        is_torn = self._before_update is not None
        self._before_update = before = self._before_update or self._checkpoint(self._roster)
        # The child of a fork holds none of our files, so it also attaches anew at the same place.
        if is_torn or self._pid != os.getpid():
            self._return_to(before, self._roster)
        error = None
        try:
            change(self._roster)
        except HubError as fault:
            error = fault
        self._collect(self._roster)
        self._before_update, self._tend_now = None, False
        if error:
            raise error

    def _checkpoint(self, roster: AnyRoster) -> _Checkpoint:
        untold = self._carried + sum(source.pending for source in roster.sources)
        return _Checkpoint(_place_of(roster), self._missed, self._orphaned, untold, roster.sealed)

    def _return_to(self, before: _Checkpoint, old: AnyRoster) -> None:
        self._missed, self._orphaned, self._carried = before.missed, before.orphaned, before.untold
        self._join(before.place)
        old.close()
        if before.is_sealed and self._roster and not self._roster.sealed:
            self._roster.seal()

    def _collect(self, roster: AnyRoster) -> None:
        accounts = self._accounts
        self._set_sources(tuple(roster.sources))
        self._horizon_ns = roster.horizon_ns
        self._missed += accounts.newly_missed
        if self._selection == Selection():
            self._orphaned += accounts.newly_orphaned
        else:
            self._carried += accounts.newly_orphaned
        accounts.newly_missed = accounts.newly_orphaned = 0

    def _explain(self, cause: _core.SegmentError) -> HubError:
        return HubError(
            f"the ring of the producer {cause.args[0]} in {self._source_name} is damaged; "
            "reading goes on with what is left"
        )

    def _has_producer(self) -> bool:
        self._tend()
        return self._roster is not None and self._roster.has_had_producer

    def _seal(self) -> None:
        """End iteration after what has been published so far."""
        self._update(lambda roster: roster.seal())

    def _abandon(self) -> None:
        """Close, and count what a sealed subscription has not read as missed.

        A consumer misses nothing by this, since its next reader goes on from the last commit.
        """
        self._guard.run(self._close, self._consumer is None)

    def close(self) -> None:
        """Let go of the source. `missed` and `cursor` stay readable. Closing twice is harmless."""
        self._guard.run(self._close)

    def _close(self, misses_the_rest: bool = False) -> None:
        # A nested call means that a signal handler has interrupted another call. That call then
        # closes when it ends.
        self._close_wanted = True
        if self._guard.is_nested or (roster := self._roster) is None:
            return
        self._stop()
        self._before_update = last = self._before_update or self._checkpoint(roster)
        unread = sum(max(one.end - one.position, 0) for one in roster.sources) * misses_the_rest
        self._missed, self._orphaned = last.missed + unread, last.orphaned + last.untold + unread
        if self._pid == os.getpid():
            self._pauser.close()
        if roster.channel:
            roster.channel.wake()
        roster.close()
        if self._consumer:
            self._consumer.release()
        self._last_place, self._roster, self._before_update = last.place, None, None

    def __del__(self) -> None:
        if getattr(self, "_roster", None) is not None:
            finalise(self.close)

    def __repr__(self) -> str:
        source = self._source_name.removeprefix("the hub ")
        return f"<Subscription to {source}{'' if self._roster else ' (closed)'}>"


def _place_of(roster: AnyRoster) -> Start:
    return roster.cursor() if isinstance(roster, Roster) else Start(journals=(roster.cursor(),))
