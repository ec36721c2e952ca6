"""A channel's rings and readers as another process sees them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyobserver import _core
from pyobserver._signals import suppress_own
from pyobserver.hub.folder import DRAFT, READER, RING, Address, Files
from pyobserver.hub.journaled.link import Link
from pyobserver.hub.segment import Segment, unreadable

NOT_READY = -1
# After its watermark, a reader's file has a producer's key and a position in each of its slots.
_SLOT = struct.Struct("<QQ")
_SLOTS = 255
_READER_FILE_BYTES = 8 + _SLOTS * _SLOT.size


class Ring(_core.Source):
    """A producer's ring, mapped read-only. It keeps a descriptor only while the ring is open."""

    __slots__ = ("died", "file", "link", "stored_bytes")
    died: bool
    file: Segment
    link: Link | None
    stored_bytes: int

    @staticmethod
    def open(address: Address, producer: str) -> Ring:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(Segment.open(address.path(RING, producer)))
            ring, mapping = Ring(producer), file.map(writable=False)
            try:
                ring.link = Link(mapping) if ring.use_ring(mapping) else None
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
        """Set `end` if the ring is closed. With `probe`, also ask the kernel if its owner died."""
        if not self.has_ended and (self.closed or (probe and not self.file.owner_lives())):
            # `closed` is read again, since the producer may have closed just before it unlocked.
            self.died = not self.closed
            # The probe took a shared lock. Our mapping would keep it, and block whoever saves the
            # ring.
            fcntl.flock(self.file.fd, fcntl.LOCK_UN)
            self.stored_bytes = os.fstat(self.file.fd).st_blocks * 512
            self.stop_at_head()

    def stop_at_head(self) -> None:
        self.end = self.head
        self.file.close()


def producer_key(producer: str) -> int:
    return zlib.crc32(producer.encode("utf-8", "surrogateescape")) + 1


class ReaderFile:
    """Shows that a reader lives, up to which serial it has mapped every ring, and where it is."""

    def __init__(self, address: Address) -> None:
        self._slots: dict[_core.Source, int] = {}
        while True:
            with contextlib.suppress(FileNotFoundError):
                member = _core.new_producer()
                draft = address.path(DRAFT, member)
                self._file = Segment.draft(draft, _READER_FILE_BYTES, fcntl.LOCK_EX)
                self._mapping = self._file.map_apart()
                self._file.rename(address.path(READER, member))
                return

    def set_watermark(self, serial: int) -> None:
        os.pwrite(self._file.fd, (serial - NOT_READY).to_bytes(8, "little"), 0)

    def show(self, sources: Sequence[_core.Source]) -> None:
        """From now on the C reader stores its position in each of these."""
        for source in self._slots.keys() - sources:
            source.show_in()
            _SLOT.pack_into(self._mapping, 8 + self._slots.pop(source) * _SLOT.size, 0, 0)
        if new := [source for source in sources if source not in self._slots]:
            free = set(range(_SLOTS)).difference(self._slots.values())
            for source, slot in zip(new, free, strict=False):
                key, self._slots[source] = producer_key(source.producer), slot
                _SLOT.pack_into(self._mapping, 8 + slot * _SLOT.size, key, source.position)
                source.show_in(self._mapping, 2 + 2 * slot)

    def remove(self) -> None:
        if self._file.fd >= 0:
            self._file.discard()


class LiveReader(NamedTuple):
    member: str
    watermark: int
    slots: bytes

    def positions(self) -> dict[int, int] | None:
        """Returns positions by `producer_key`, or None for a reader of a release without them."""
        return (
            dict(_SLOT.iter_unpack(self.slots)) if len(self.slots) == _SLOTS * _SLOT.size else None
        )


def live_readers(address: Address, files: Files) -> Iterator[LiveReader]:
    """Yields the readers that live, and removes the files of dead ones."""
    for member in files[READER]:
        with suppress_own(OSError), Segment.open(address.path(READER, member)) as file:
            if file.owner_lives():
                shown = os.pread(file.fd, _READER_FILE_BYTES, 0)
                yield LiveReader(member, int.from_bytes(shown[:8], "little") + NOT_READY, shown[8:])
            else:
                file.discard()


def count_subscribers(address: Address, files: Files) -> int:
    return sum(reader.watermark != NOT_READY for reader in live_readers(address, files))
