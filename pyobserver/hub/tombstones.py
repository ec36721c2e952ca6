"""What a channel remembers of removed rings, so that a reader who never saw one can count it."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

from pyobserver._core import lib
from pyobserver.hub.folder import pid_of
from pyobserver.hub.segment import Segment

KEPT = 16_384
_ENTRY = struct.Struct("<QQI6s??4x")
CONTROL_BYTES: int = lib.CHANNEL_BYTES + KEPT * _ENTRY.size


class Tombstone(NamedTuple):
    serial: int
    published: int
    producer: str
    died: bool
    is_in_journal: bool = False


def _offset(serial: int) -> int:
    return int(lib.CHANNEL_BYTES + serial % KEPT * _ENTRY.size)


def write(control: Segment, tombstone: Tombstone) -> None:
    """Call before removing the ring: a reader looks here only for rings that are gone."""
    serial, published, producer, *flags = tombstone
    unique = bytes.fromhex(producer.partition("-")[2])
    entry = _ENTRY.pack(serial, published, pid_of(producer) % 2**32, unique, *flags)
    os.pwrite(control.fd, entry, _offset(serial))


def read(control: Segment, serial: int) -> Tombstone:
    """Returns the tombstone in the place of `serial`. It may be an older or a newer ring's."""
    entry = os.pread(control.fd, _ENTRY.size, _offset(serial)).ljust(_ENTRY.size, b"\0")
    found, published, pid, unique, *flags = _ENTRY.unpack(entry)
    return Tombstone(found, min(published, 2**62), f"{pid}-{unique.hex()}", *flags)
