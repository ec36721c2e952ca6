"""Gives the C publisher a ring in each process that uses it, and takes it away again."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from typing import NamedTuple

import orjson

from pyobserver import _core
from pyobserver._core import lib
from pyobserver._exit import Stage, close_at_exit
from pyobserver._log import Throttle
from pyobserver.events import records
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.errors import HubClosed, HubError
from pyobserver.events.observed import ObservedEvent
from pyobserver.hub.channel import Channel
from pyobserver.hub.folder import DRAFT, RING, Address
from pyobserver.hub.journaled.link import Link
from pyobserver.hub.journaled.listed import check_same_journal, list_journal
from pyobserver.hub.journaled.saving import Saving
from pyobserver.hub.open_runs import create_table
from pyobserver.hub.segment import NO_ROOM, Segment
from pyobserver.hub.sweep import sweep_channel, sweep_folder, ways_to_make_room
from pyobserver.journal.folder import make_folder
from pyobserver.journal.settings import Journal

_RETRY_S = 1.0


class Mark(NamedTuple):
    position: int
    dropped: int


class Publisher(_core.Publisher):
    """csrc/python/py_publisher.c calls `_encode`, `_cut`, `_reopen`, `_report` and
    `_wait_for_room`.
    """

    _encode = staticmethod(records.encode)
    _cut = staticmethod(records.encode_cut)

    def __init__(
        self, folder: str, name: str, capacity: int, arena_bytes: int, journal: Journal | None
    ) -> None:
        self.folder, self.name, self.journal = folder, name, journal
        self.capacity, self.arena_bytes = capacity, arena_bytes
        self.closed = False
        self._dumps = orjson.dumps
        self._held: tuple[Channel, Segment] | None = None
        self._saving: Saving | None = None
        self._flushed = threading.local()
        self._opening = False
        self._retry_at = 0.0
        self._pid = os.getpid()
        self._locks: dict[int, threading.RLock] = {}
        self._throttle = Throttle()
        self._missed_upstream = 0
        self._is_new = True
        sweep_folder(folder)
        self.open()
        self._is_new = False
        close_at_exit(self, Stage.SINKS)

    def _lock(self) -> threading.RLock:
        # One for each process, since a fork may copy a lock that another thread holds.
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _forget_the_parent(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._held, self._opening, self._retry_at = os.getpid(), None, False, 0.0
            self.dropped = self._unannounced = self._missed_upstream = 0
            self._saving, self._flushed = None, threading.local()

    def open(self) -> Address:
        """Make this process's ring, unless it has one."""
        with self._lock():
            self._forget_the_parent()
            if self.closed:
                raise HubClosed(f"the hub {self.name!r} is closed")
            if self._held is None:
                self._opening = True
                try:
                    self._held = self._join_and_start()
                finally:
                    self._opening = False
            elif os.fstat(self._held[0].control.fd).st_nlink == 0:
                raise HubError(
                    f"the files of the hub {self.name!r} were removed from {self.folder} while it "
                    "was open, so no new reader can find it: open it again"
                )
            return self._held[0].address

    def _join_and_start(self) -> tuple[Channel, Segment]:
        with contextlib.ExitStack() as undo:
            channel = Channel.join(self.folder, self.name)
            undo.callback(sweep_channel, channel.address)
            undo.callback(channel.control.close)
            if self._is_new:
                check_same_journal(channel.address, self.journal)
            if self.journal:
                make_folder(str(self.journal.directory))
                list_journal(channel, str(self.journal.directory))
            producer, ring, mapping = self._create_ring(channel.address)
            undo.callback(ring.discard)
            runs = create_table(channel.address, producer)
            if self.journal:
                saving = Saving(self.journal, ring, mapping)
                saving.join(may_raise=self._is_new)
                self._saving = saving
                self._start(channel.mapping, runs, saving.saver)
            else:
                self._start(channel.mapping, runs)
            undo.pop_all()
        return channel, ring

    def _create_ring(self, address: Address) -> tuple[str, Segment, _core.Mapping]:
        size = lib.ring_bytes(self.capacity, self.arena_bytes)
        size += lib.RING_LINK_BYTES if self.journal else 0
        # A stalled reader or disk must not keep a run from starting. What it loses is counted.
        making_room = ways_to_make_room(self.folder, size)
        while True:
            producer = _core.new_producer()
            try:
                with contextlib.ExitStack() as undo:
                    ring = Segment.draft(address.path(DRAFT, producer), size, fcntl.LOCK_EX)
                    undo.callback(ring.discard)
                    mapping = ring.map_apart()
                    self._format(mapping, self.capacity, self.arena_bytes, bool(self.journal))
                    if self.journal:
                        Link(mapping).fill(self.journal, address, producer)
                    ring.rename(address.path(RING, producer))
                    undo.pop_all()
                    return producer, ring, mapping
            except FileNotFoundError:
                continue
            except HubError as error:
                if error.errno not in NO_ROOM or not next(making_room, False):
                    raise

    def _reopen(self) -> None:
        """An event has come and there is no ring: this is the child of a fork, or it is closed."""
        with self._lock():
            self._forget_the_parent()
            # `_opening`: a signal handler or a finalizer has emitted in the middle of `open`.
            if not (self.closed or self._opening or time.monotonic() < self._retry_at):
                self._retry_at = time.monotonic() + _RETRY_S
                self.open()

    def _report(self, event: LoopEvent, error: BaseException | None) -> None:
        cause = error or ("it is closed" if self.closed else "it has no ring in this process")
        message = "the hub %r dropped a %s event: %s"
        self._throttle.warning(type(error).__name__, message, self.name, event.kind, cause)

    def _wait_for_room(self, words: int) -> None:
        if saving := self._saving:
            self._failures_seen = saving.log_failures()
            saving.wait_for_room(lambda: self._lacks_room(words))

    def mark(self) -> Mark:
        self._forget_the_parent()
        return Mark(self._saving.saver.head if self._saving else 0, self.dropped)

    def flush_since(self, mark: Mark, timeout: float | None) -> bool:
        """Whether all that was published after `mark` is in the journal."""
        now, saving = self.mark(), self._saving
        if saving is None:
            return self.journal is not None and now == mark
        is_stored = saving.flush(mark.position, now.position, timeout)
        self._failures_seen = saving.log_failures()
        return is_stored and now.dropped == mark.dropped

    def flush(self, timeout: float | None) -> bool:
        now = self.mark()
        is_stored = self.flush_since(getattr(self._flushed, "mark", Mark(0, 0)), timeout)
        self._flushed.mark = now
        return is_stored

    def expect_loss(self, count: int) -> None:
        """It comes again in the next envelope, unless no event could carry it."""
        self._missed_upstream += count

    def relay(self, seen: ObservedEvent, /) -> None:
        self._announce_unclaimed(seen.missed)
        super().relay(seen)

    def _announce_unclaimed(self, claimed: int) -> None:
        unclaimed, self._missed_upstream = self._missed_upstream - claimed, 0
        if unclaimed > 0:
            self.announce_loss(unclaimed)

    def close(self) -> None:
        with self._lock():
            self._forget_the_parent()
            self._announce_unclaimed(0)
            if self._unannounced:
                # A ring that could not be made earlier gets a last chance to tell of the loss.
                with contextlib.suppress(OSError):
                    self.open()
                self._wait_for_room(0)
                self.announce_loss(0)
            self.closed = True
            self._stop()
            if self._held is not None:
                (channel, ring), self._held = self._held, None
                with contextlib.closing(channel.control):
                    # A disk that holds our own thread up would hold up the saving of others too.
                    may_save = self._saving.finish() if self._saving else True
                if not self._saving:
                    ring.close()
                sweep_channel(channel.address, may_save=may_save)

    def __del__(self) -> None:
        if getattr(self, "_held", None) is not None:
            self.close()
