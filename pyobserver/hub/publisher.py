"""Gives the C publisher a ring in each process that uses it, and takes it away again."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import orjson

from pyobserver import _core
from pyobserver._core import lib
from pyobserver._exit import Stage, close_at_exit
from pyobserver._later import finalise
from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass, suppress_own
from pyobserver.events import records
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.deadline import Deadline
from pyobserver.events.errors import HubClosed, HubError
from pyobserver.hub.channel import Channel
from pyobserver.hub.folder import DRAFT, RING, Address
from pyobserver.hub.journaled.link import Link
from pyobserver.hub.journaled.listed import check_same_journal, list_journal
from pyobserver.hub.journaled.saving import Progress, Saving
from pyobserver.hub.open_runs import create_table
from pyobserver.hub.segment import NO_ROOM, Segment
from pyobserver.hub.sweep import sweep_channel, sweep_folder, ways_to_make_room
from pyobserver.hub.tombstones import CONTROL_BYTES
from pyobserver.journal.folder import make_folder
from pyobserver.journal.settings import Journal

if TYPE_CHECKING:
    from pyobserver.hub.controlled.desk import Desk, Hosts
    from pyobserver.hub.controlled.listener import Listener

_RETRY_S = 1.0


class Mark(NamedTuple):
    position: int
    dropped: int


@dataclass
class _Holdings:
    """The state of a hub that belongs to one process. The child of a fork makes its own."""

    pid: int = field(default_factory=os.getpid)
    flushed: threading.local = field(default_factory=threading.local)
    retry_at: float = 0.0
    ring: _OwnRing | None = None
    last_progress: Progress = field(default_factory=Progress)


class _OwnRing(NamedTuple):
    channel: Channel
    file: Segment
    open_runs: _core.Mapping | None
    saving: Saving | None
    listener: Listener | None


class Publisher(_core.Publisher):
    """The rare steps of csrc/python/py_publisher.c, which calls several of the private methods.

    An exception may arrive anywhere, so opening and closing can be taken up where they stopped.
    """

    _encode = staticmethod(records.encode)
    _cut = staticmethod(records.encode_cut)

    def __init__(
        self,
        folder: str,
        name: str,
        capacity: int,
        arena_bytes: int,
        journal: Journal | None,
        has_control: bool,
    ) -> None:
        self.folder, self.name, self.journal = folder, name, journal
        self.capacity, self.arena_bytes = capacity, arena_bytes
        self.has_control = has_control
        self.hosts: Hosts = []
        self.closed = False
        self._dumps = orjson.dumps
        self._guard, self._throttle, self._holdings = _core.Guard(), Throttle(), _Holdings()
        sweep_folder(folder)
        self._guard.run(self._open, True)
        close_at_exit(self, Stage.SINKS)

    @property
    def _own(self) -> _Holdings:
        if self._holdings.pid != os.getpid():
            self._holdings = _Holdings()
        return self._holdings

    @property
    def _saving(self) -> Saving | None:
        return ring.saving if (ring := self._own.ring) else None

    @property
    def _listener(self) -> Listener | None:
        return ring.listener if (ring := self._own.ring) else None

    def _listen(self) -> None:
        """Serve the control socket from now on, if this process has one."""
        try:
            if listener := self._listener:
                listener.start()
        except (OSError, RuntimeError) as error:
            let_handlers_pass(error)
            self._go_on_without_control(error)
        self._awaits_first_event = False

    def _go_on_without_control(self, cause: Exception) -> None:
        self._throttle.error("socket", "the hub %r goes on without control: %s", self.name, cause)

    def desk(self) -> Desk | None:
        """Returns the desk where this process's questions wait, or None once the hub is closed."""
        with contextlib.suppress(HubClosed):
            self.open()
        self._guard.run(self._listen)
        if (listener := self._listener) is None and not self.closed:
            raise HubError(f"the hub {self.name!r} could not make its socket in this process")
        return listener.desk if listener else None

    def open(self) -> Address:
        """Make this process's ring, unless it has one."""
        address = self._guard.run(self._open)
        if self.closed:  # A signal handler has closed the hub meanwhile.
            self.close()
        return address

    def _open(self, is_new: bool = False) -> Address:
        own = self._own
        if self.closed:
            raise HubClosed(f"the hub {self.name!r} is closed")
        if own.ring is None:
            own.ring = self._join(is_new)
        elif os.fstat(own.ring.channel.control.fd).st_nlink == 0:
            raise HubError(
                f"the files of the hub {self.name!r} were removed from {self.folder} while it "
                "was open, so no new reader can find it: open it again"
            )
        channel, _, open_runs, saving, listener = own.ring
        if not self._is_started:
            self._awaits_first_event = listener is not None
            self._start(channel.mapping, open_runs, *([saving.saver] if saving else []))
        return channel.address

    def _join(self, is_new: bool) -> _OwnRing:
        """Only a new hub raises for a fault of the journal. In a fork's child, the run goes on."""
        with contextlib.ExitStack() as undo:
            channel = self._join_channel()
            undo.callback(sweep_channel, channel.address)
            undo.callback(channel.control.close)
            if is_new:
                check_same_journal(channel.address, self.journal)
            if self.journal:
                make_folder(str(self.journal.directory))
                list_journal(channel, str(self.journal.directory))
            producer, file, mapping, listener = self._create_ring(channel.address, is_new)
            undo.callback(file.discard)
            if listener:
                undo.callback(listener.close)
            saving = Saving(self.journal, file, mapping) if self.journal else None
            open_runs = create_table(channel.address, producer)
            ring = _OwnRing(channel, file, open_runs, saving, listener)
            if saving:
                saving.join(may_raise=is_new)
            undo.pop_all()
        return ring

    def _ring_bytes(self) -> int:
        link_bytes = lib.RING_LINK_BYTES if self.journal else 0
        return int(lib.ring_bytes(self.capacity, self.arena_bytes) + link_bytes)

    def _join_channel(self) -> Channel:
        making_room = ways_to_make_room(self.folder, CONTROL_BYTES + self._ring_bytes())
        while True:
            try:
                return Channel.join(self.folder, self.name)
            except HubError as error:
                if error.errno not in NO_ROOM or not next(making_room, False):
                    raise

    def _create_ring(
        self, address: Address, is_new: bool
    ) -> tuple[str, Segment, _core.Mapping, Listener | None]:
        size = self._ring_bytes()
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
                    # The socket is bound before the ring appears, or a client could take this for a
                    # hub without control.
                    if listener := self._bind(address, producer, may_raise=is_new):
                        undo.callback(listener.close)
                    ring.rename(address.path(RING, producer))
                    undo.pop_all()
                    return producer, ring, mapping, listener
            except FileNotFoundError:
                continue
            except HubError as error:
                if error.errno not in NO_ROOM or not next(making_room, False):
                    raise

    def _bind(self, address: Address, producer: str, *, may_raise: bool) -> Listener | None:
        if not self.has_control:
            return None
        # The import is here so that hubs without control need not import `socket`.
        from pyobserver.hub.controlled.listener import Listener

        try:
            return Listener(address, producer, self.hosts)
        except HubError as error:
            if may_raise:
                raise
            self._go_on_without_control(error)
            return None

    def _reopen(self) -> None:
        """C calls this for an event that finds no ring, as after a fork or after `close`."""
        if not self.closed:
            self._guard.run(self._open_unless_it_just_failed)
            if self.closed:
                self.close()

    def _open_unless_it_just_failed(self) -> None:
        # A nested call means that a signal handler has emitted in the middle of opening.
        if self.closed or self._guard.is_nested or time.monotonic() < self._own.retry_at:
            return
        try:
            self._open()
        except HubError:
            self._own.retry_at = time.monotonic() + _RETRY_S
            raise

    def _report(self, event: LoopEvent, error: BaseException | None) -> None:
        if error is not None:
            let_handlers_pass(error)
        cause = error or ("it is closed" if self.closed else "it has no ring in this process")
        message = "the hub %r dropped a %s event: %s"
        self._throttle.warning(type(error).__name__, message, self.name, event.kind, cause)

    def _wait_for_room(self, words: int) -> None:
        # We listen before the first event, since whoever reads a run's start may cancel it at once.
        if self._awaits_first_event:
            self._guard.run(self._listen)
        if saving := self._saving:
            self._failures_seen = saving.log_failures()
            saving.wait_for_room(lambda: self._lacks_room(words))

    def _progress(self) -> Progress:
        return saving.progress() if (saving := self._saving) else self._own.last_progress

    def mark(self) -> Mark:
        return Mark(self._progress().published, self.dropped)

    def flush_since(self, mark: Mark, deadline: Deadline) -> bool | None:
        """Whether all that was published after `mark` is in the journal. None is a timeout."""
        now = self.mark()
        if saving := self._saving:
            saving.wait_until_stored(mark.position, now.position, deadline)
            self._failures_seen = saving.log_failures()
        if self.journal is None or now.dropped != mark.dropped:
            return False
        return self._progress().has(mark.position, now.position)

    def flush(self, timeout: float | None) -> bool:
        now, flushed = self.mark(), self._own.flushed
        last, unanswered = getattr(flushed, "marks", (Mark(0, 0), None))
        # A flush that is tried again after a timeout asks about the same events.
        since = unanswered if unanswered and now == last else last
        is_stored = self.flush_since(since, Deadline(timeout))
        flushed.marks = now, since if is_stored is None else None
        return bool(is_stored)

    def close(self) -> None:
        self._guard.run(self._close)

    def _close(self) -> None:
        if self._guard.is_nested and not self._is_started:
            self.closed = True  # The call that a signal handler has interrupted does the rest.
            return
        if not self._announce_losses() and not self.closed:
            # A ring that could not be made earlier gets a last chance to tell of the loss.
            with suppress_own(OSError):
                self._open()
            self._wait_for_room(0)
            self._announce_losses()
        own = self._own
        if own.ring and not self.closed and not self._is_started:
            with suppress_own(OSError):
                self._open()  # Only a ring that was started can be marked as closed.
        self.closed = True
        self._stop()
        if (ring := own.ring) is None:
            return
        if ring.listener:
            ring.listener.close()
        # If the disk has blocked our own thread, it would block us in saving other rings too.
        may_save = ring.saving.finish() if ring.saving else True
        if ring.saving:
            own.last_progress = ring.saving.progress()._replace(is_stuck=True)
        else:
            ring.file.close()
        ring.channel.control.close()
        sweep_channel(ring.channel.address, may_save=may_save)
        own.ring = None

    def __del__(self) -> None:
        if hasattr(self, "_holdings") and self._is_started:
            finalise(self.close)
