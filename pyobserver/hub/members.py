"""A channel's rings and readers as another process sees them."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator

from pyobserver import _core
from pyobserver.hub.folder import DRAFT, READER, RING, Address, Files
from pyobserver.hub.segment import Segment, unreadable

NOT_READY = -1


class Ring(_core.Source):
    """A producer's ring, mapped read-only. It keeps a descriptor only while the ring is open."""

    __slots__ = ("died", "file", "stored_bytes")
    died: bool
    file: Segment
    stored_bytes: int

    @staticmethod
    def open(address: Address, producer: str) -> Ring:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(Segment.open(address.path(RING, producer)))
            try:
                ring = Ring(file.map(writable=False), producer)
            except _core.SegmentError as error:
                raise unreadable(file, error.args[0]) from None
            ring.file, ring.died, ring.stored_bytes = file, False, 0
            ring.look_for_end(probe=True)
            undo.pop_all()
        return ring

    @property
    def has_ended(self) -> bool:
        return self.file.fd < 0

    def look_for_end(self, *, probe: bool) -> None:
        """Fix `end` if the ring is closed or, asking the kernel if `probe`, its producer dead."""
        if not self.has_ended and (self.closed or (probe and not self.file.owner_lives())):
            self.died = not self.closed  # read again: it may have closed before it let go
            self.stored_bytes = os.fstat(self.file.fd).st_blocks * 512
            self.stop_at_head()

    def stop_at_head(self) -> None:
        self.end = self.head
        self.file.close()


class ReaderFile:
    """Shows that a reader lives, and up to which serial it has mapped every ring."""

    def __init__(self, address: Address) -> None:
        while True:
            with contextlib.suppress(FileNotFoundError):
                member = _core.new_producer()
                self._file = Segment.draft(address.path(DRAFT, member), 8, fcntl.LOCK_EX)
                self._file.rename(address.path(READER, member))
                return

    def set_watermark(self, serial: int) -> None:
        os.pwrite(self._file.fd, (serial - NOT_READY).to_bytes(8, "little"), 0)

    def remove(self) -> None:
        if self._file.fd >= 0:
            self._file.discard()


def watermarks(address: Address, files: Files) -> Iterator[int]:
    """That of each live reader. The files of dead ones are removed on the way."""
    for member in files[READER]:
        with contextlib.suppress(OSError), Segment.open(address.path(READER, member)) as file:
            if file.owner_lives():
                yield int.from_bytes(os.pread(file.fd, 8, 0), "little") + NOT_READY
            else:
                file.discard()


def count_subscribers(address: Address, files: Files) -> int:
    return sum(watermark != NOT_READY for watermark in watermarks(address, files))
