"""Which rings one reader follows: it adopts new ones, and accounts for those that end."""

from __future__ import annotations

import os
import time

from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.events.kinds import EventKind
from pyobserver.hub import tombstones
from pyobserver.hub.channel import Channel
from pyobserver.hub.cursor import Cursor, Place
from pyobserver.hub.folder import RING, files_of, pid_of
from pyobserver.hub.members import ReaderFile, Ring
from pyobserver.hub.sweep import KEPT_BYTES, KEPT_RINGS, sweep_channel, sweep_folder

_PROBE_INTERVAL_S = 0.15

# A mapping keeps an ended ring's memory, so a slow reader may hold only so much of the tmpfs.
_BACKLOG_SHARE = 1 / 4
_MAX_BACKLOG_BYTES = 256 << 20
_MAX_BACKLOG_RINGS = 2 * KEPT_RINGS


class Roster:
    """Not thread-safe: its Subscription holds a lock."""

    def __init__(self, folder: str, name: str, start: str | Cursor) -> None:
        self.rings: dict[str, Ring] = {}
        # For the C reader: the `producer.lost` events that are due.
        self.notices: list[tuple[str, str, bytes, int]] = []
        # For the Subscription to collect: losses that it has not counted, and those with no event.
        self.newly_missed = self.newly_orphaned = 0
        self.has_had_producer = self.sealed = False
        self._done: dict[str, Place] = {}
        self._watermark = 0
        self._probed_at = time.monotonic()
        # What a cursor asks for may be the ring of a dead producer, which a sweep would remove.
        if not isinstance(start, Cursor):
            sweep_folder(folder)
        self.channel = Channel.join(folder, name)
        self._file: ReaderFile | None = None
        try:
            self._file = ReaderFile(self.channel.address)
            self._begin(start)
        except BaseException:
            self.close()
            raise

    def _begin(self, start: str | Cursor) -> None:
        if isinstance(start, Cursor) and start.channel != self.channel.address.id:
            logger.warning(
                "the hub %r was restarted since that cursor: reading the new one from its first "
                "event; what the old one published after the cursor is gone",
                start.name,
            )
            start = Cursor(start.name, self.channel.address.id, 0, {})
        announced = self.channel.rings_announced
        self._adopt_new_rings()
        if isinstance(start, Cursor):
            self._resume(start, announced)
        else:
            self._watermark = announced
            for ring in [ring for ring in self.rings.values() if 0 < ring.serial <= announced]:
                ring.seek(ring.tail if start == "oldest" else ring.head)
                if start == "now" and ring.has_ended:
                    self._forget(ring)
        self._advance_watermark(announced)

    def _resume(self, cursor: Cursor, announced: int) -> None:
        self._watermark = cursor.watermark
        for ring in list(self.rings.values()):
            if place := cursor.places.get(ring.producer):
                ring.seek(place.position)
            elif ring.has_ended and ring.serial <= cursor.watermark:
                self._forget(ring)
        if cursor.watermark > announced or any(r.position > r.head for r in self.rings.values()):
            raise ValueError("that cursor is ahead of the hub: it is not one that a reader gave")
        for producer, place in cursor.places.items():
            if producer not in self.rings and place.serial:
                self._count_unseen(tombstones.read(self.channel.control, place.serial), place)

    def update(self, *, probe: bool = False) -> None:
        """Retire the rings that are drained, and adopt those that are new."""
        if probe or time.monotonic() - self._probed_at > _PROBE_INTERVAL_S:
            probe, self._probed_at = True, time.monotonic()
        self._give_up_excess_backlog()
        retired = False
        for ring in list(self.rings.values()):
            ring.look_for_end(probe=probe)
            self.newly_missed += ring.count_overwritten_losses()
            if ring.damaged or ring.position >= ring.end:
                self._end_of(ring.producer, ring.pending, died=ring.died and not ring.damaged)
                self._forget(ring)
                retired = True
        announced = self.channel.rings_announced
        if announced != self._watermark and not self.sealed:
            self._adopt_new_rings()
            self._advance_watermark(announced)
            sweep_channel(self.channel.address)
        elif retired and not any(ring.has_ended for ring in self.rings.values()):
            sweep_channel(self.channel.address)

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
                self.newly_missed += ring.give_up()

    def _adopt_new_rings(self) -> None:
        listed = files_of(self.channel.address)[RING]
        still_wanted = {*listed, *(notice[0] for notice in self.notices)}
        self._done = {
            producer: place
            for producer, place in self._done.items()
            if producer in still_wanted or place.serial > self._watermark
        }
        for producer in listed:
            if producer in self.rings or producer in self._done:
                continue
            try:
                self.rings[producer] = Ring.open(self.channel.address, producer)
            except FileNotFoundError:
                continue  # its tombstone will tell
            except HubError as error:
                # Lack of memory or of descriptors may pass. A bad segment is reported once.
                if error.errno is None:
                    self._done[producer] = Place(0, 0)
                raise

    def _advance_watermark(self, announced: int) -> None:
        """Every ring up to `announced` was in the folder before it was listed, or is gone."""
        if not self._watermark <= announced < 2**48:
            self.sealed = True
            raise HubError(f"{self.channel.control.path} is damaged: its count of rings is wrong")
        first = max(self._watermark, announced - tombstones.KEPT) + 1
        stones = {s: tombstones.read(self.channel.control, s) for s in range(first, announced + 1)}
        # Only now: a ring has stored its serial before it can have a tombstone.
        known = {ring.serial for ring in self.rings.values()}
        known |= {place.serial for place in self._done.values()}
        for serial in sorted(stones.keys() - known):
            self._count_unseen(stones[serial], Place(serial, 0))
        self._count_forgotten(first - 1 - self._watermark)
        self._watermark = announced
        self.has_had_producer |= bool(self.rings)
        assert self._file is not None
        self._file.set_watermark(announced)

    def _count_unseen(self, stone: tombstones.Tombstone, place: Place) -> None:
        if stone.serial > place.serial:
            self._count_forgotten(1)
        elif stone.serial == place.serial:
            lost = max(stone.published - place.position, 0)
            self.newly_missed += lost
            self._end_of(stone.producer, lost, died=stone.died)
            self._done[stone.producer] = Place(stone.serial, stone.published)
            self.has_had_producer = True

    def _count_forgotten(self, rings: int) -> None:
        if rings:
            self.newly_missed += rings
            self.newly_orphaned += rings
            self.has_had_producer = True
            logger.warning(
                "this reader of %r fell more than %d producers behind: %d of them are forgotten, "
                "and count as one missed event each",
                self.channel.address.name,
                tombstones.KEPT,
                rings,
            )

    def _end_of(self, producer: str, missed: int, *, died: bool) -> None:
        if died:
            payload = b'{"pid":%d}' % pid_of(producer)
            self.notices.append((producer, EventKind.PRODUCER_LOST.value, payload, missed))
        else:
            self.newly_orphaned += missed

    def _forget(self, ring: Ring) -> None:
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
        self.channel.wake()

    def is_drained(self) -> bool:
        if self.rings or self.notices:
            return False
        return self.sealed or self.channel.rings_announced == self._watermark

    def cursor(self) -> Cursor:
        untold = {notice[0] for notice in self.notices}
        places = {
            producer: place
            for producer, place in self._done.items()
            if self.sealed or producer in untold or place.serial > self._watermark
        }
        places |= {ring.producer: Place(ring.serial, ring.position) for ring in self.rings.values()}
        return Cursor(self.channel.address.name, self.channel.address.id, self._watermark, places)

    def close(self) -> None:
        for ring in self.rings.values():
            ring.file.close()
        self.rings.clear()
        if self._file is not None:
            self._file.remove()
        if self.channel.control.fd >= 0:
            self.channel.control.close()
            sweep_channel(self.channel.address)
