"""Which rings one reader follows: it adopts new ones, and accounts for those that end."""

from __future__ import annotations

import os

from pyobserver import _core
from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.hub import tombstones
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.channel import Channel
from pyobserver.hub.cursor import Cursor, Place, Start
from pyobserver.hub.folder import RING, files_of
from pyobserver.hub.journaled.handover import Handover
from pyobserver.hub.journaled.roster import NO_HORIZON
from pyobserver.hub.members import ReaderFile, Ring
from pyobserver.hub.selection import Selection
from pyobserver.hub.sweep import KEPT_BYTES, KEPT_RINGS, sweep_channel, sweep_folder
from pyobserver.journal.cursor import JournalPlace

# A mapping keeps an ended ring's memory in use, so a slow reader may hold only this much.
_BACKLOG_SHARE = 1 / 4
_MAX_BACKLOG_BYTES = 256 << 20
_MAX_BACKLOG_RINGS = 2 * KEPT_RINGS


class Roster:
    """Not thread-safe: its Subscription holds a lock.

    A ring whose journal can be read from here is left to the Handover, and is not among `rings`.
    """

    def __init__(
        self,
        folder: str,
        name: str,
        start: Start,
        accounts: Accounts,
        selection: Selection,
        catch_up: bool,
    ) -> None:
        self.rings: dict[str, Ring] = {}
        self.has_had_producer = self.sealed = False
        self._accounts = accounts
        self._done: dict[str, Place] = {}
        self._handed_over: dict[str, int] = {}
        self._watermark = 0
        # We do not sweep for a cursor, since it may point into the ring of a dead producer.
        if start.word:
            sweep_folder(folder)
        self.channel = Channel.join(folder, name)
        self._file: ReaderFile | None = None
        self._unjoined: dict[str, JournalPlace] = {}
        try:
            self._file = ReaderFile(address := self.channel.address)
            self._handover = Handover(
                address, start, accounts, selection, catch_up, self._give_up_ring
            )
            self._begin(start)
        except BaseException:
            self.close()
            raise

    @property
    def sources(self) -> list[_core.Source]:
        return [*self.rings.values(), *self._handover.sources()]

    @property
    def horizon_ns(self) -> int:
        return min((one.horizon_ns for one in self._handover.rosters.values()), default=NO_HORIZON)

    def _begin(self, start: Start) -> None:
        cursor, address = start.hub, self.channel.address
        if cursor and cursor.channel != address.id:
            if not (start.journals or start.quiet_since_ns):
                logger.warning(
                    "the hub %r was restarted since that cursor: reading the new one from its "
                    "first event; what the old one published after the cursor is gone",
                    cursor.name,
                )
            cursor = Cursor(cursor.name, address.id, 0, {})
        announced = self.channel.rings_announced
        handed_over = self._adopt_new_rings()
        if cursor:
            self._resume(cursor, announced)
        else:
            self._watermark = announced
            self._start_at(start.word == "now", handed_over)
        self._catch_up_with(announced)

    def _start_at(self, is_now: bool, handed_over: list[tuple[Ring, bool]]) -> None:
        for ring, has_ended in [*((r, r.has_ended) for r in self.rings.values()), *handed_over]:
            if not 0 < ring.serial <= self._watermark:
                continue
            position, is_past = ring.head if is_now else ring.tail, is_now and has_ended
            if ring.producer in self.rings:
                ring.seek(position)
                if is_past:
                    self._forget(ring)
            else:
                self._handover.start_at(ring, position, is_past)

    def _resume(self, cursor: Cursor, announced: int) -> None:
        self._watermark = cursor.watermark
        for producer in cursor.places.keys() - self.rings.keys():
            self._unjoined[producer] = JournalPlace(cursor.places[producer].position)
        for ring in list(self.rings.values()):
            if place := cursor.places.get(ring.producer):
                ring.seek(place.position)
            elif ring.has_ended and ring.serial <= cursor.watermark:
                self._forget(ring)
        if cursor.watermark > announced or any(r.position > r.head for r in self.rings.values()):
            raise ValueError("that cursor is ahead of the hub: it is not one that a reader gave")
        self._handover.open_new_journals()
        for producer, place in cursor.places.items():
            if producer not in self.rings and producer not in self._handed_over and place.serial:
                self._count_unseen(tombstones.read(self.channel.control, place.serial), place)

    def update(self, *, probe: bool, wants_more: bool = False) -> None:
        """Retire the rings that are drained, and adopt those that are new."""
        self._give_up_excess_backlog()
        had_sources = len(self.sources)
        for ring in list(self.rings.values()):
            ring.look_for_end(probe=probe)
            self._accounts.newly_missed += ring.count_overwritten_losses()
            if ring.damaged or ring.position >= ring.end:
                died = ring.died and not ring.damaged
                self._accounts.end_of(ring.producer, ring.pending, died=died)
                self._forget(ring)
        announced = self.channel.rings_announced
        if announced != self._watermark and not self.sealed:
            self._adopt_new_rings()
            self._catch_up_with(announced)
            sweep_channel(self.channel.address)
        self._update_journals(probe, wants_more)
        if len(self.sources) < had_sources and not any(r.has_ended for r in self.rings.values()):
            sweep_channel(self.channel.address)

    def _update_journals(self, probe: bool, wants_more: bool) -> None:
        assert self._file is not None
        self._handover.update(probe=probe, wants_more=wants_more)
        self._file.show(self.sources)

    def _give_up_excess_backlog(self) -> None:
        ended = [ring for ring in self.rings.values() if ring.stored_bytes]
        if len(ended) < 2:
            return
        space = os.fstatvfs(self.channel.control.fd)
        share = int(space.f_blocks * space.f_frsize * _BACKLOG_SHARE)
        room = min(max(share, KEPT_BYTES), _MAX_BACKLOG_BYTES)
        for newer, ring in enumerate(sorted(ended, key=lambda ring: -ring.serial)):
            room -= ring.stored_bytes
            if newer and (room < 0 or newer >= _MAX_BACKLOG_RINGS):
                self._accounts.newly_missed += ring.give_up()

    def _adopt_new_rings(self) -> list[tuple[Ring, bool]]:
        """Map new rings. Returns those left to the Handover, each with whether it has ended."""
        listed, handed_over = files_of(self.channel.address)[RING], []
        still_wanted = {*listed, *self._accounts.untold()}
        self._done = {
            producer: place
            for producer, place in self._done.items()
            if producer in still_wanted or place.serial > self._watermark
        }
        self._handed_over = {
            producer: serial
            for producer, serial in self._handed_over.items()
            if producer in still_wanted or serial > self._watermark
        }
        for producer in listed:
            if producer in self.rings or producer in self._done or producer in self._handed_over:
                continue
            try:
                ring = Ring.open(self.channel.address, producer)
            except FileNotFoundError:
                continue  # The ring is gone, and its tombstone has the count.
            except HubError as error:
                # Lack of memory or of descriptors may pass. A bad segment is reported once.
                if error.errno is None:
                    self._done[producer] = Place(0, 0)
                raise
            if ring.link and not ring.serial and not ring.has_ended:
                ring.file.close()  # It is still joining its journal, and will be announced.
            elif self._handover.takes(ring):
                handed_over.append((ring, ring.has_ended))
                self._handed_over[producer] = ring.serial
                ring.file.close()
            else:
                self.rings[producer] = ring
        return handed_over

    def _catch_up_with(self, announced: int) -> None:
        """Count the rings up to `announced` that were removed before we could list them."""
        if not self._watermark <= announced < 2**48:
            self.sealed = True
            raise HubError(f"{self.channel.control.path} is damaged: its count of rings is wrong")
        first = max(self._watermark, announced - tombstones.KEPT) + 1
        stones = {s: tombstones.read(self.channel.control, s) for s in range(first, announced + 1)}
        # The serials are read after the tombstones. A ring stores its serial before it can get a
        # tombstone, so none is counted twice.
        known = {ring.serial for ring in self.rings.values()}
        known |= {place.serial for place in self._done.values()} | {*self._handed_over.values()}
        self._handover.open_new_journals()
        for serial in sorted(stones.keys() - known):
            self._count_unseen(stones[serial], Place(serial, 0))
        self._count_forgotten(first - 1 - self._watermark)
        self.has_had_producer |= bool(self.rings) or any(
            serial > self._watermark for serial in self._handed_over.values()
        )
        self._watermark = announced
        # A sweep may remove the rings up to the watermark, so the journals map theirs first.
        self._update_journals(probe=False, wants_more=False)
        self.has_had_producer |= any(not source.is_loss_told for source in self._handover.sources())
        if self.has_had_producer:
            self._handover.check_cursor_was_matched()
        assert self._file is not None
        self._file.set_watermark(announced)

    def _count_unseen(self, stone: tombstones.Tombstone, place: Place) -> None:
        if stone.serial > place.serial:
            self._count_forgotten(1)
        elif stone.serial == place.serial:
            self.has_had_producer = True
            if stone.is_in_journal and self._handover.takes_removed_rings:
                return
            lost = max(stone.published - place.position, 0)
            self._accounts.newly_missed += lost
            self._accounts.end_of(stone.producer, lost, died=stone.died)
            self._done[stone.producer] = Place(stone.serial, stone.published)

    def _count_forgotten(self, rings: int) -> None:
        self.has_had_producer |= bool(rings)
        if rings and not self._handover.takes_removed_rings:
            self._accounts.count_orphans(rings)
            logger.warning(
                "this reader of %r fell more than %d producers behind: %d of them are forgotten, "
                "and count as one missed event each",
                self.channel.address.name,
                tombstones.KEPT,
                rings,
            )

    def _give_up_ring(self, producer: str) -> JournalPlace | None:
        """The producer has joined its journal after all. Returns how far we have read it."""
        if (ring := self.rings.pop(producer, None)) is None:
            return self._unjoined.pop(producer, None)
        self._handed_over[producer] = ring.serial
        self._accounts.newly_orphaned += ring.pending
        ring.file.close()
        return JournalPlace(ring.position)

    def _forget(self, ring: Ring) -> None:
        if ring.link and (not ring.link.serial or self._handover.takes(ring)):
            self._unjoined[ring.producer] = JournalPlace(ring.position, is_loss_told=True)
        self._done[ring.producer] = Place(ring.serial, ring.position)
        del self.rings[ring.producer]
        ring.file.close()

    def seal(self) -> None:
        """Take nothing that is published from now on."""
        self.update(probe=True)
        self.sealed = True
        for ring in self.rings.values():
            if not ring.has_ended:
                ring.stop_at_head()
        for journal in self._handover.rosters.values():
            journal.seal()
        self.channel.wake()

    def is_drained(self) -> bool:
        journals = self._handover.rosters.values()
        if self.rings or self._accounts.notices or not all(one.is_drained() for one in journals):
            return False
        return self.sealed or self.channel.rings_announced == self._watermark

    def cursor(self) -> Start:
        untold, address = self._accounts.untold(), self.channel.address
        places = {
            producer: place
            for producer, place in self._done.items()
            if self.sealed or producer in untold or place.serial > self._watermark
        }
        places |= {ring.producer: Place(ring.serial, ring.position) for ring in self.rings.values()}
        cursor = Cursor(address.name, address.id, self._watermark, places)
        return self._handover.with_journals(cursor)

    def close(self) -> None:
        for ring in self.rings.values():
            ring.file.close()
        self.rings.clear()
        if hasattr(self, "_handover"):
            self._handover.close()
        if self._file is not None:
            self._file.remove()
        if self.channel.control.fd >= 0:
            self.channel.control.close()
            sweep_channel(self.channel.address)
