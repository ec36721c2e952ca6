"""Subscription: a hub as a source of events. The merging and decoding are in py_reader.c."""

from __future__ import annotations

import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable

from pyobserver import _core
from pyobserver._exit import Stage, close_at_exit
from pyobserver.events import records
from pyobserver.events.errors import HubError
from pyobserver.events.filters import kind_filter, run_filter
from pyobserver.events.reader import EventReader
from pyobserver.hub.cursor import Cursor, parse_start
from pyobserver.hub.roster import Roster
from pyobserver.hub.waiting import AsyncPauser, pause


class Subscription(_core.Reader, EventReader):
    """One reader of a hub, from `attach` or `EventHub.subscribe`.

    It merges the rings of all producers, in order for each. Iteration ends once they have all
    closed or died and are drained; the `recv` family then raises `HubClosed`. Waiting releases the
    GIL and answers Ctrl-C, and `close` from another thread ends it.
    """

    _decode = staticmethod(records.decode)

    def __init__(
        self,
        folder: str,
        name: str,
        start: str,
        kinds: Iterable[str] | None,
        run_id: str | None,
        follow: bool,
        poll_interval: float | None,
    ) -> None:
        if poll_interval is not None and not 0 < poll_interval < math.inf:
            raise ValueError(f"poll_interval must be a time in seconds, not {poll_interval!r}")
        self._folder, self._name = folder, name
        self._kinds, self._run_id = kind_filter(kinds), run_filter(run_id)
        self._follow, self._poll_interval = follow, poll_interval
        self._orphaned = 0
        self._source_name = f"the hub {name!r}"
        self._is_updating = self._close_wanted = False
        self._last_cursor = ""
        self._join(parse_start(start, name))
        close_at_exit(self, Stage.SINKS)

    def _join(self, start: str | Cursor) -> None:
        self._lock, self._pauser, self._pid = threading.RLock(), AsyncPauser(), os.getpid()
        roster = Roster(self._folder, self._name, start)
        self._roster: Roster | None = roster
        run_id = None if self._run_id is None else self._run_id.encode("utf-8", "surrogatepass")
        self._start(roster.channel.mapping, roster.notices, self._kinds, run_id)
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
    def cursor(self) -> str:
        """The place after the last event received. Any reader of this hub can start from it."""
        with self._own_lock():
            return str(self._roster.cursor()) if self._roster else self._last_cursor

    def _is_over(self) -> bool:
        with self._own_lock():
            roster = self._roster
            may_end = roster and (roster.sealed or (roster.has_had_producer and not self._follow))
            if roster and may_end and roster.is_drained():
                self.close()
            return self._roster is None

    def _backlog(self) -> Callable[[], bool]:
        heads = (
            [(ring, ring.head) for ring in list(self._roster.rings.values())]
            if self._roster
            else []
        )
        return lambda: (
            self._has_news()
            and not all(ring.damaged or ring.position >= min(at, ring.end) for ring, at in heads)
        )

    def _pause(self, seconds: float) -> None:
        if self._poll_interval is not None:
            time.sleep(min(seconds, self._poll_interval))
        elif (roster := self._roster) and not self._has_news():
            pause(roster.channel, self._has_news, seconds)

    async def _apause(self, seconds: float) -> None:
        import asyncio

        if self._poll_interval is not None:
            await asyncio.sleep(min(seconds, self._poll_interval))
        elif not self._has_news():
            await self._pauser.pause(functools.partial(self._pause, seconds), seconds)

    def _own_lock(self) -> threading.RLock:
        """The child of a fork holds none of our files, so it attaches anew at the same place."""
        if self._pid != os.getpid():
            self._lock, self._pid, self._is_updating = threading.RLock(), os.getpid(), False
            if self._roster is not None:
                self._carried += sum(ring.pending for ring in self._roster.rings.values())
                self._join(self._roster.cursor())
        return self._lock

    def _tend(self) -> None:
        """The C reader calls this when a ring has come or ended, and five times a second."""
        self._update(Roster.update)

    def _update(self, change: Callable[[Roster], None]) -> None:
        with self._own_lock():
            if (roster := self._roster) is None or self._is_updating:
                return
            self._is_updating = True
            try:
                change(roster)
            finally:
                self._collect(roster)
                self._is_updating = False
                if self._close_wanted:
                    self.close()

    def _collect(self, roster: Roster) -> None:
        self._set_sources(tuple(roster.rings.values()))
        self._missed += roster.newly_missed
        if self._kinds is None and self._run_id is None:
            self._orphaned += roster.newly_orphaned
        else:
            self._carried += roster.newly_orphaned
        roster.newly_missed = roster.newly_orphaned = 0

    def _explain(self, cause: _core.SegmentError) -> HubError:
        return HubError(
            f"the ring of the producer {cause.args[0]} in the hub {self._name!r} is damaged; "
            "reading goes on with what is left"
        )

    def _has_producer(self) -> bool:
        self._tend()
        return self._roster is not None and self._roster.has_had_producer

    def _seal(self) -> None:
        """End iteration after what has been published so far."""
        self._update(Roster.seal)

    def _abandon(self) -> None:
        """Close, and count what a sealed subscription has not read as missed."""
        with self._own_lock():
            if roster := self._roster:
                unread = sum(max(ring.end - ring.position, 0) for ring in roster.rings.values())
                self._missed += unread
                self._orphaned += unread
                self.close()

    def close(self) -> None:
        """Let go of the hub. `missed` and `cursor` stay readable. Closing twice is harmless."""
        if self._pid != os.getpid():
            self._lock, self._pauser, self._pid = threading.RLock(), AsyncPauser(), os.getpid()
            self._is_updating = False
        with self._lock:
            # We hold the lock, so this is a signal handler or a finalizer in the middle of that.
            self._close_wanted = self._is_updating
            if self._close_wanted:
                return
            roster, self._roster = self._roster, None
            if roster is None:
                return
            self._stop()
            self._last_cursor = str(roster.cursor())
            self._orphaned += self._carried + sum(ring.pending for ring in roster.rings.values())
            self._pauser.close()
            roster.channel.wake()
            roster.close()

    def __del__(self) -> None:
        if getattr(self, "_roster", None) is not None:
            self.close()

    def __repr__(self) -> str:
        return f"<Subscription to {self._name!r}{'' if self._roster else ' (closed)'}>"
