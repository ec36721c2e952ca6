"""Gives the C publisher a ring in each process that uses it, and takes it away again."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time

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
from pyobserver.hub.segment import NO_ROOM, Segment
from pyobserver.hub.sweep import could_make_room, sweep_channel, sweep_folder

_RETRY_S = 1.0


class Publisher(_core.Publisher):
    """csrc/python/py_publisher.c calls `_encode`, `_cut`, `_reopen` and `_report`."""

    _encode = staticmethod(records.encode)
    _cut = staticmethod(records.encode_cut)

    def __init__(self, folder: str, name: str, capacity: int, arena_bytes: int) -> None:
        self.folder, self.name = folder, name
        self.capacity, self.arena_bytes = capacity, arena_bytes
        self.closed = False
        self._dumps = orjson.dumps
        self._held: tuple[Channel, Segment] | None = None
        self._opening = False
        self._retry_at = 0.0
        self._pid = os.getpid()
        self._locks: dict[int, threading.RLock] = {}
        self._throttle = Throttle()
        self._missed_upstream = 0
        sweep_folder(folder)
        self.open()
        close_at_exit(self, Stage.SINKS)

    def _lock(self) -> threading.RLock:
        # One for each process, since a fork may copy a lock that another thread holds.
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _forget_the_parent(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._held, self._opening, self._retry_at = os.getpid(), None, False, 0.0
            self.dropped = self._unannounced = self._missed_upstream = 0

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
        channel = Channel.join(self.folder, self.name)
        try:
            ring = self._create_ring(channel.address)
        except BaseException:
            channel.control.close()
            sweep_channel(channel.address)
            raise
        self._start(channel.mapping)
        return channel, ring

    def _create_ring(self, address: Address) -> Segment:
        size = lib.ring_bytes(self.capacity, self.arena_bytes)
        made_room = False
        while True:
            producer = _core.new_producer()
            try:
                with contextlib.ExitStack() as undo:
                    ring = Segment.draft(address.path(DRAFT, producer), size, fcntl.LOCK_EX)
                    undo.callback(ring.discard)
                    self._format(ring.map_apart(), self.capacity, self.arena_bytes)
                    ring.rename(address.path(RING, producer))
                    undo.pop_all()
                    return ring
            except FileNotFoundError:
                continue
            except HubError as error:
                # A stalled reader must not keep a run from starting: it is told what it missed.
                if (
                    made_room
                    or error.errno not in NO_ROOM
                    or not could_make_room(self.folder, size)
                ):
                    raise
                sweep_folder(self.folder, kept_rings=0)
                made_room = True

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
            self.closed = True
            self._stop()
            if self._held is not None:
                (channel, ring), self._held = self._held, None
                ring.close()
                channel.control.close()
                sweep_channel(channel.address)

    def __del__(self) -> None:
        if getattr(self, "_held", None) is not None:
            self.close()
