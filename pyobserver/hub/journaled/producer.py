"""One producer of a journal as a reader sees it: its files, and its ring where that is at hand."""

from __future__ import annotations

import fcntl
import os
import re

from pyobserver import _core
from pyobserver._core import lib
from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.events.names import NAME
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.folder import RING, Address
from pyobserver.hub.journaled.rescue import follow_move, lock_marker, seal_without_ring
from pyobserver.hub.members import Ring
from pyobserver.hub.selection import Selection
from pyobserver.hub.sweep import sweep_channel
from pyobserver.journal.folder import Extent, JournalFolder, Label, folder_id, unreadable

# A label comes from a file, so we build a path from it only if it has the form that we write.
_ADDRESS = re.compile(rf"{NAME}/[0-9a-f]{{12}}/\d{{1,10}}-[0-9a-f]{{12}}")


class StoredProducer(_core.Source):
    """`end` is known once the producer has ended, or the reader has chosen to stop."""

    number: int
    """Its serial in the journal."""
    extent: Extent | None
    """It is None while the producer lives."""
    is_final: bool
    """Whether `extent` is final. A dead producer's may grow if we cannot see its ring."""
    is_loss_told: bool
    died_after_ns = 0
    """When the producer opened, if it had ended before the reader came, and otherwise 0."""
    _folder: JournalFolder
    address: Address | None
    _ring: Ring | None

    @staticmethod
    def open(
        folder: JournalFolder, serial: int, label: Label | None, hubs: str | None, *, maps: bool
    ) -> StoredProducer:
        """`hubs` is our folder of rings. A sealed producer's ring is mapped only if `maps`."""
        # A producer whose labels are all damaged still gets an id of its own.
        self = StoredProducer(label.producer if label else f"0-{serial:012x}")
        self.number, self._folder, self._ring = serial, folder, None
        self.address = _address_of(label, folder, hubs)
        self.extent, self.is_final, self.is_loss_told = None, False, False
        self._look_in_catalog()
        if self.address and (maps or not self.is_final):
            self._map_ring(self.address)
        return self

    def _map_ring(self, address: Address) -> None:
        try:
            ring = Ring.open(address, self.producer)
        except FileNotFoundError:
            return
        except HubError as error:
            logger.warning("%s", error)
            return
        if ring.link and ring.mapping:
            self._ring = ring
            self.use_ring(ring.mapping)

    def read_files(self, first_part: int, selection: Selection) -> None:
        self.use_files(
            self._folder.encoded,
            self.number,
            first_part,
            selection.since_ns,
            selection.run_id,
            selection.wants_relatives,
        )

    @property
    def published(self) -> int:
        if self.extent:
            return self.extent.length
        return self.head if self.mapping else self._folder.stored_extent(self.number).length

    @property
    def last_time_ns(self) -> int:
        """The time of the last event. The producer must have been read to its end."""
        if self.mapping and self.head > self.tail:
            last = _core.Source(self.producer)
            last.use_ring(self.mapping)
            last.seek(self.head - 1)
            return last.find_next_time() or 0
        return self.latest_ns

    def look_for_end(self, *, probe: bool, may_save: bool = True) -> None:
        """Learn whether it has closed or, if `probe`, died. An unsaved ring is then saved."""
        if self.is_final:
            return
        if self._ring and self.mapping:
            self._ring.look_for_end(probe=probe)
            if self._ring.has_ended:
                self._end_at(Extent(self._ring.end, True, self._ring.died), is_final=True)
                is_unsaved = self._ring.link and not self._ring.link.is_saved
                if may_save and self.address and (self._ring.died or is_unsaved):
                    follow_move(self.address.path(RING, self.producer), self._folder)
                    sweep_channel(self.address)
        elif probe or self.position >= self.end:
            self._look_in_catalog()
            if not self.is_final and not self.extent and not self._lives():
                self._settle_without_ring(may_save)

    def _look_in_catalog(self) -> None:
        if extent := self._folder.sealed_extent(self.number):
            self._end_at(extent, is_final=True)

    def _lives(self) -> bool:
        try:
            marker = lock_marker(self._folder, self.number, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise unreadable(self._folder.marker_path(self.number), error.errno or 0) from None
        if marker:
            marker.close()
        return marker is None

    def _settle_without_ring(self, may_save: bool) -> None:
        # We can be sure that no ring is left to save only if we see the producer's own folder of
        # rings.
        if may_save and self.address:
            sweep_channel(self.address)
            if not os.path.exists(self.address.path(RING, self.producer)):
                seal_without_ring(self._folder, self.number)
        self._look_in_catalog()
        if not self.is_final:
            stored = self._folder.stored_extent(self.number)
            was_lost = stored.was_lost or not stored.has_ended
            self._end_at(Extent(stored.length, True, was_lost), is_final=stored.has_ended)

    def _end_at(self, extent: Extent, *, is_final: bool) -> None:
        # A reader that chose where to stop while the producer lived still stops there.
        self.end = extent.length if self.extent else min(self.end, extent.length)
        self.extent, self.is_final = extent, is_final

    def deal_with_report(self, accounts: Accounts) -> HubError | None:
        """Log damage and rebuild an index. Returns the error that stops the reading, if any."""
        if not (report := self.take_report()):
            return None
        damaged_part, damaged_offset, unindexed_part, part, code = report
        if damaged_offset:
            accounts.found_damage = True
            logger.warning(
                "%s is damaged at byte %d: the events of that block count as missed",
                self._folder.part_path(self.number, damaged_part),
                damaged_offset,
            )
        if unindexed_part:
            lib.index_rebuild(self._folder.encoded, self.number, unindexed_part - 1)
        return unreadable(self._folder.part_path(self.number, part), code) if code else None

    def release_ring(self) -> None:
        if self._ring:
            self._ring.file.close()
        self._ring = None
        self.drop_ring()


def _address_of(label: Label | None, folder: JournalFolder, hubs: str | None) -> Address | None:
    """Returns where the ring is, or None if it is in another container or `folder` is a copy."""
    if (
        label
        and hubs
        and (label.hubs_folder, label.folder) == (folder_id(hubs), folder_id(folder.path))
        and _ADDRESS.fullmatch(f"{label.hub}/{label.channel}/{label.producer}")
    ):
        return Address(hubs, label.hub, label.channel)
    return None
