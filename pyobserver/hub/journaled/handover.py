"""How a reader of a hub's name comes to read that hub's journal too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.cursor import Cursor, Start
from pyobserver.hub.folder import Address
from pyobserver.hub.journaled.listed import ListedJournal, listed_journals
from pyobserver.hub.journaled.producer import StoredProducer
from pyobserver.hub.journaled.roster import JournalRoster
from pyobserver.hub.members import Ring
from pyobserver.hub.selection import Selection
from pyobserver.journal.cursor import JournalCursor, JournalPlace
from pyobserver.journal.folder import FolderId, JournalFolder, Label, folder_id


class Handover:
    """Takes over from the Roster of a name the producers that have a journal which we can read."""

    def __init__(
        self, address: Address, accounts: Accounts, selection: Selection, catch_up: bool
    ) -> None:
        self._address, self._accounts = address, accounts
        self._selection, self._catch_up = selection, catch_up
        self.rosters: dict[FolderId, JournalRoster] = {}
        self._unreadable: set[FolderId] = set()
        self._unmatched: dict[str, JournalCursor] = {}
        self._reads_all_names = self._reaches_back = False
        self._left_to_rings: set[str] = set()
        self._first_places: dict[FolderId, dict[int, JournalPlace]] = {}
        self._first_highest: dict[FolderId, int] = {}

    def prepare(self, start: Start) -> None:
        """Call before the rings are listed, so that no producer can slip between the two looks."""
        self._unmatched = {cursor.journal: cursor for cursor in start.journals}
        self._reads_all_names = bool(start.journals) and start.hub is None
        self._reaches_back = start.word == "stored"
        hub = start.hub if start.hub and start.hub.channel == self._address.id else None
        self._left_to_rings.update(hub.places if hub else ())
        for journal in self._new_journals():
            folder = JournalFolder(journal.path)
            with self._giving_up_on(journal):
                listing = folder.list()
                is_known = folder.identify(listing) in self._unmatched
                if hub and hub.watermark > journal.rings_announced and not is_known:
                    self._unreadable.add(journal.id)  # That cursor's reader had only the rings.
                if start.word in ("now", "oldest"):
                    self._first_highest[journal.id] = listing.highest
                    labels = {
                        serial: folder.label_of(serial, listing) for serial in listing.markers
                    }
                    self._first_places[journal.id] = {
                        serial: JournalPlace(0)
                        for serial, label in labels.items()
                        if label and label.channel == self._address.id
                    }

    def _new_journals(self) -> list[ListedJournal]:
        known = self.rosters.keys() | self._unreadable
        listed = [one for one in listed_journals(self._address) if one.id not in known]
        self._unreadable.update(one.id for one in listed if folder_id(one.path) != one.id)
        return [one for one in listed if one.id not in self._unreadable]

    @contextlib.contextmanager
    def _giving_up_on(self, journal: ListedJournal) -> Iterator[None]:
        try:
            yield
        except HubError as error:
            logger.warning("reading the hub %r without its journal: %s", self._address.name, error)
            self._unreadable.add(journal.id)

    def takes(self, ring: Ring) -> bool:
        link = ring.link
        if link is None or ring.producer in self._left_to_rings:
            return False
        if link.serial and folder_id(link.folder) == link.label.folder:
            return link.label.folder not in self._unreadable
        if any(ring.producer == source.producer for source in self.sources()):
            return True
        self._left_to_rings.add(ring.producer)
        return False

    def takes_removed(self, producer: str) -> bool:
        """The same for a ring that was saved and removed before we saw it."""
        return bool(self.rosters) and not self._unreadable and producer not in self._left_to_rings

    def start_at(self, ring: Ring, position: int, is_past: bool) -> None:
        """Set where "now" or "oldest" is in a ring that we take, which may be past its end."""
        assert ring.link is not None
        if (places := self._first_places.get(ring.link.label.folder)) is not None:
            places[ring.link.serial] = JournalPlace(position, is_loss_told=is_past)

    def open_new_journals(self) -> None:
        for journal in self._new_journals():
            with self._giving_up_on(journal):
                self.rosters[journal.id] = self._open(journal)

    def _open(self, journal: ListedJournal) -> JournalRoster:
        folder = JournalFolder(journal.path)
        highest = self._first_highest.get(journal.id, journal.highest)
        start = JournalCursor("", highest, self._first_places.get(journal.id, {}))
        if self._reaches_back:
            start = folder.oldest()
        elif self._unmatched:
            its_id = folder.identify(folder.list())
            start = self._unmatched.pop(its_id if its_id in self._unmatched else "", start)

        def wants(serial: int, label: Label) -> bool:
            # Producers of this name in another container may be writing to the same folder.
            is_ours = label.channel == self._address.id or serial <= journal.highest
            return label.producer not in self._left_to_rings and (
                self._reads_all_names or (is_ours and label.hub == self._address.name)
            )

        return JournalRoster(
            folder, start, self._accounts, self._selection, wants=wants, catch_up=self._catch_up
        )

    def check_cursor_was_matched(self) -> None:
        """Call once the name has a producer, which would have listed the cursor's journal."""
        if not self._unmatched:
            return
        has_none = not self.rosters
        self._unmatched.clear()
        problem = (
            f"that cursor is from a journal that the hub {self._address.name!r} does not write to"
            f"{' or that cannot be read from here' if has_none else ''}"
        )
        if self._reads_all_names:
            raise ValueError(f"{problem}: give read_events the journal's path")
        logger.warning("%s: what it holds after the cursor is left out", problem)

    def sources(self) -> Iterable[StoredProducer]:
        return (source for roster in self.rosters.values() for source in roster.sources)

    def with_journals(self, rings: Cursor) -> Start:
        """The whole of the reader's place. One that reads every name's events is the journal's."""
        journals = [roster.cursor() for roster in self.rosters.values()]
        journals += self._unmatched.values()
        return Start("", None if self._reads_all_names else rings, tuple(journals))
