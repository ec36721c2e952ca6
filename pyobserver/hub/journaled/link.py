"""The end of a ring that has a journal, which tells anyone where to save that ring."""

from __future__ import annotations

import os
import time
from typing import Any

from pyobserver import _core
from pyobserver._core import ffi, lib
from pyobserver.hub.folder import Address
from pyobserver.journal.folder import Label, folder_id, text_of
from pyobserver.journal.settings import Journal, native_settings


class Link:
    def __init__(self, ring: _core.Mapping) -> None:
        self._ring = ffi.from_buffer(ring)
        start = self._ring + len(self._ring) - lib.RING_LINK_BYTES
        self._fields: Any = ffi.cast("struct journal_link *", start)

    def fill(self, journal: Journal, address: Address, producer: str) -> None:
        label = self._fields.label
        label.producer, label.hub = producer.encode(), address.name.encode()
        label.channel, label.opened_ns = address.id.encode(), time.time_ns()
        label.hubs_device, label.hubs_inode = folder_id(address.folder) or (0, 0)
        label.folder_device, label.folder_inode = folder_id(str(journal.directory)) or (0, 0)
        self._fields.settings = native_settings(journal)
        self.name_folder(str(journal.directory))

    def name_folder(self, path: str) -> None:
        self._fields.folder = os.fsencode(path)

    def name_marker(self, journal: str, inode: int, serial: int) -> None:
        self._fields.label.journal, self._fields.marker_inode = journal.encode(), inode
        # The serial comes last, since other processes take it to mean that the rest is there.
        self._fields.serial = serial

    @property
    def label(self) -> Label:
        return Label.of(self._fields.label)

    @property
    def folder(self) -> str:
        return text_of(self._fields.folder)

    @property
    def serial(self) -> int:
        """The producer's number in its journal. It is 0 while the disk has had no room for it."""
        return int(self._fields.serial)

    @property
    def marker_inode(self) -> int:
        return int(self._fields.marker_inode)

    @property
    def is_saved(self) -> bool:
        return bool(self._fields.is_saved)
