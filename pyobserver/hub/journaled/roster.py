"""Which producers of a journal one reader follows. The folder says who they are."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from pyobserver.events.errors import HubError
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.folder import hub_folder
from pyobserver.hub.journaled.producer import StoredProducer
from pyobserver.hub.selection import Selection
from pyobserver.journal.cursor import JournalCursor, JournalPlace
from pyobserver.journal.folder import JournalFolder, Label, Listing, read_label

NO_HORIZON = 2**63 - 1
# Producers are opened this many at a time, as the reading nears their first events.
_ADMITTED_AT_ONCE = 32
# A mapping keeps an ended ring's memory in use. Beyond this many, we read only the files.
_MAX_ENDED_RINGS = 8


def own_hubs() -> str | None:
    """Returns our folder of rings, or None. Without one, a reader has only what is in the files."""
    with contextlib.suppress(HubError):
        return hub_folder()
    return None


def present_end(folder: JournalFolder, listing: Listing) -> dict[int, int]:
    """Returns how many events each live producer has published. Saves the rings of dead ones."""
    ends = {}
    for serial in listing.markers:
        label = folder.label_of(serial, listing)
        producer = StoredProducer.open(folder, serial, label, own_hubs(), maps=False)
        producer.look_for_end(probe=True)
        if not producer.extent:
            ends[serial] = producer.published
        producer.release_ring()
    return ends


def find_start(folder: JournalFolder, start: str) -> JournalCursor:
    if start == "oldest":
        return folder.oldest()
    listing = folder.list()
    places = {serial: JournalPlace(end) for serial, end in present_end(folder, listing).items()}
    mark = folder.mark_of(listing.highest, listing)
    return JournalCursor(folder.identify(listing), listing.highest, places, mark)


class JournalReplaced(HubError):
    """The folder was emptied, and another journal has begun in it."""


class Scope(NamedTuple):
    """How a reader of a hub's name differs from one of the journal's path."""

    wants: Callable[[int, Label], bool]
    place_in_ring: Callable[[str], JournalPlace | None]
    """Gives our place in a producer that has been read only from its ring so far."""
    catch_up: bool
    """If this is False, no file is read."""


class JournalRoster:
    """Not thread-safe: its Subscription holds a lock."""

    channel = None

    def __init__(
        self,
        folder: JournalFolder,
        start: JournalCursor,
        accounts: Accounts,
        selection: Selection,
        scope: Scope | None = None,
    ) -> None:
        self.folder, self._accounts, self._selection = folder, accounts, selection
        self._scope, self._hubs = scope, own_hubs()
        self._catch_up = scope is None or scope.catch_up
        self._listing = folder.list()
        self._id = folder.identify(self._listing)
        folder.check_cursor(start, self._listing)
        self._highest, self._last = start.highest, self._listing.highest
        # Each producer up to `_highest` is in one of these, or has been read to its end.
        self._waiting = dict(start.places)
        self._reading: dict[int, StoredProducer] = {}
        self._parked: dict[int, StoredProducer] = {}
        self._unwanted: dict[int, JournalPlace] = {}
        self._limits: dict[int, int] = {}
        self._marks = {start.highest: start.mark} if start.mark else {}
        self.horizon_ns = NO_HORIZON
        self.has_had_producer = self.sealed = False

    @property
    def sources(self) -> list[StoredProducer]:
        return list(self._reading.values())

    def update(self, *, probe: bool, wants_more: bool = False) -> None:
        """Retire the producers that are drained, and open those that are due."""
        if probe:
            self._check_label(read_label(self.folder.catalog_path))
            self._unwanted = {
                serial: place
                for serial, place in self._unwanted.items()
                if self._has_marker(serial)
            }
        self._look_at_parked(probe)
        errors = [producer.deal_with_report(self._accounts) for producer in self.sources]
        for producer in self.sources:
            producer.look_for_end(probe=probe)
            self._accounts.newly_missed += producer.count_overwritten_losses()
            if producer.damaged or producer.position >= producer.end:
                self._retire(producer)
        if not self.sealed:
            self._look_for_newcomers()
        self._admit(_ADMITTED_AT_ONCE - (0 if wants_more else len(self._reading)))
        for producer in self._ended_rings()[_MAX_ENDED_RINGS:]:
            if self._catch_up and self.folder.sealed_extent(producer.number):
                producer.release_ring()
        if error := next(filter(None, errors), None):
            raise error

    def _ended_rings(self) -> list[StoredProducer]:
        return [producer for producer in self.sources if producer.mapping and producer.is_final]

    def _has_marker(self, serial: int) -> bool:
        return os.path.exists(self.folder.marker_path(serial))

    def _check_label(self, label: Label | None) -> None:
        if self._id and label and label.journal != self._id:
            raise JournalReplaced(
                f"the journal in {self.folder.path} was replaced while it was read"
            )

    def _look_for_newcomers(self) -> None:
        last = max(self._last, self.folder.catalog_count())
        while self._has_marker(last + 1):
            last += 1
        if last > self._last and not self._id:
            self._id = self.folder.identify(self.folder.list())
        self._last = last

    def _next_serial(self) -> int | None:
        if early := [serial for serial in self._waiting if serial <= self._highest]:
            return min(early)
        return self._highest + 1 if self._highest < self._last else None

    def _admit(self, room: int) -> None:
        while (serial := self._next_serial()) is not None:
            label = self._label_of(serial)
            if label and room <= 0:
                self.horizon_ns = min(label.opened_ns, NO_HORIZON - 1)
                return
            self._check_label(label)
            scope, place = self._scope, self._waiting.get(serial, JournalPlace(0))
            if not (scope and label):
                room -= self._open(serial, label, place)
            elif scope.wants(serial, label):
                room -= self._open(serial, label, scope.place_in_ring(label.producer) or place)
            elif self._has_marker(serial):
                # Our cursor keeps its place, since a reader of the whole journal may be given that
                # cursor.
                self._unwanted[serial] = place
            self._waiting.pop(serial, None)
            self._highest = max(self._highest, serial)
        self.horizon_ns = NO_HORIZON

    def _label_of(self, serial: int) -> Label | None:
        label = self.folder.label_of(serial, self._listing)
        # The listing may be older than the parts that retention has left of this producer.
        if not label and (serial > self._listing.highest or serial in self._listing.markers):
            self._listing = self.folder.list()
            return self.folder.label_of(serial, self._listing)
        return label

    def _open(self, serial: int, label: Label | None, place: JournalPlace) -> bool:
        """Returns whether there is anything to read."""
        parts = self._listing.parts.get(serial) or [0]
        is_deleted = not label and not os.path.exists(self.folder.part_path(serial, parts[-1]))
        if is_deleted and (extent := self.folder.sealed_extent(serial)):
            self._accounts.count_orphans(max(extent.length - place.position, 0))
            return False
        maps = self._scope is not None and len(self._ended_rings()) < _MAX_ENDED_RINGS
        maps |= not self._catch_up
        producer = StoredProducer.open(self.folder, serial, label, self._hubs, maps=maps)
        if self._catch_up:
            producer.read_files(parts[0], self._selection)
        producer.seek(place.position)
        producer.is_loss_told = place.is_loss_told
        producer.end = min(producer.end, self._limits.get(serial, producer.end))
        producer.look_for_end(probe=True)
        if producer.extent and label:
            producer.died_after_ns = label.opened_ns
        self._reading[serial] = producer
        self.has_had_producer = True
        return True

    def _retire(self, producer: StoredProducer) -> None:
        extent = producer.extent
        if producer.damaged and extent:
            self._accounts.newly_missed += producer.give_up()
        has_all = extent is not None and producer.end >= extent.length
        if extent and has_all and not producer.is_loss_told:
            # If the producer died before we came, its `producer.lost` gets the time of its last
            # event, or of its opening.
            time_ns = producer.died_after_ns and max(producer.died_after_ns, producer.last_time_ns)
            self._accounts.end_of(
                producer.producer, producer.pending, died=extent.was_lost, time_ns=time_ns
            )
            producer.is_loss_told = True
        else:
            self._accounts.newly_orphaned += producer.pending
        producer.pending = 0
        producer.release_ring()
        del self._reading[producer.number]
        if not (has_all and producer.is_final and extent and not extent.was_lost):
            self._parked[producer.number] = producer

    def _look_at_parked(self, probe: bool) -> None:
        """A parked producer has nothing to read for now, but a cursor still needs its place."""
        untold = self._accounts.untold()
        for producer in list(self._parked.values()):
            if probe and not self.sealed and not self._has_marker(producer.number):
                producer.look_for_end(probe=True)
            if producer.position < producer.end and not producer.damaged:
                self._reading[producer.number] = self._parked.pop(producer.number)
            elif self._is_done(producer, untold):
                del self._parked[producer.number]

    @staticmethod
    def _is_done(producer: StoredProducer, untold: set[str]) -> bool:
        return producer.is_final and producer.is_loss_told and producer.producer not in untold

    def seal(self) -> None:
        """Take nothing that is published from now on."""
        self._listing = self.folder.list()
        self._last = max(self._last, self._listing.highest)
        self._limits = present_end(self.folder, self._listing)
        for producer in self.sources:
            producer.look_for_end(probe=True)
            producer.end = min(producer.end, self._limits.get(producer.number, producer.end))
        self.sealed = True

    def is_drained(self) -> bool:
        return not (self._reading or self._accounts.notices) and self._next_serial() is None

    def cursor(self) -> JournalCursor:
        untold = self._accounts.untold()
        places = (
            self._waiting
            | self._unwanted
            | {
                serial: JournalPlace(one.position, one.is_loss_told and one.producer not in untold)
                for serial, one in (self._reading | self._parked).items()
                if serial in self._reading or not self._is_done(one, untold)
            }
        )
        cursor = JournalCursor(self._id, self._highest, places).trimmed()
        if cursor.highest not in self._marks:
            self._marks = {cursor.highest: self.folder.mark_of(cursor.highest, self._listing)}
        return cursor._replace(mark=self._marks[cursor.highest])

    def close(self) -> None:
        for producer in self.sources:
            producer.release_ring()
