"""Lets a reader of a hub's name read that hub's journal too."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.cursor import Cursor, Start
from pyobserver.hub.folder import Address
from pyobserver.hub.journaled.listed import ListedJournal, listed_journals
from pyobserver.hub.journaled.producer import StoredProducer
from pyobserver.hub.journaled.roster import JournalReplaced, JournalRoster, Scope, find_start
from pyobserver.hub.members import Ring
from pyobserver.hub.selection import Selection
from pyobserver.journal.cursor import JournalCursor, JournalPlace
from pyobserver.journal.folder import FolderId, JournalFolder, Label, folder_id


class Handover:
    """Takes over from the Roster of a name each producer that is in a journal which we can read.

    A producer that finds the disk full joins its journal late. `give_up_ring` then makes the
    Roster let go of it, and says how far that one has read.
    """

    def __init__(
        self,
        address: Address,
        start: Start,
        accounts: Accounts,
        selection: Selection,
        catch_up: bool,
        give_up_ring: Callable[[str], JournalPlace | None],
    ) -> None:
        """Make this before listing the rings, or a producer that comes between would be lost."""
        self._address, self._start, self._accounts = address, start, accounts
        self._selection, self._catch_up, self._give_up_ring = selection, catch_up, give_up_ring
        self.rosters: dict[FolderId, JournalRoster] = {}
        self._unreadable: set[FolderId] = set()
        self._unmatched = {cursor.journal: cursor for cursor in start.journals}
        # A cursor with only a journal, such as a consumer's, covers every hub that writes there.
        self._reads_all_names = bool(start.journals) and start.hub is None
        self._attached_ns = start.quiet_since_ns or time.time_ns()
        self._present: dict[FolderId, JournalCursor] = {}
        rings = start.hub if start.hub and start.hub.channel == address.id else None
        for journal in self._new_journals():
            folder = JournalFolder(journal.path)
            with self._giving_up_on(journal):
                if start.word in ("now", "oldest"):
                    self._present[journal.id] = self._without_own_events(folder)
                elif rings and rings.watermark > journal.rings_announced and not start.journals:
                    # The reader that made this cursor read only the rings, so this one does too.
                    self._unreadable.add(journal.id)

    def _without_own_events(self, folder: JournalFolder) -> JournalCursor:
        """The journal's present end, but with our live producers at their first events."""
        present, listing = find_start(folder, "now"), folder.list()
        for serial in present.places:
            if (label := folder.label_of(serial, listing)) and label.channel == self._address.id:
                present.places[serial] = JournalPlace(0)
        return present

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
        if (link := ring.link) is None:
            return False
        if link.serial and folder_id(link.folder) == link.label.folder:
            return link.label.folder not in self._unreadable
        return any(ring.producer == source.producer for source in self.sources())

    @property
    def takes_removed_rings(self) -> bool:
        """Whether it will read the producers whose rings were saved and removed unseen."""
        return bool(self.rosters) and not self._unreadable

    def start_at(self, ring: Ring, position: int, is_past: bool) -> None:
        """Set the start in a ring that we take. `is_past` says that it ended before we came."""
        assert ring.link is not None
        if present := self._present.get(ring.link.label.folder):
            present.places[ring.link.serial] = JournalPlace(position, is_loss_told=is_past)

    def open_new_journals(self) -> None:
        for journal in self._new_journals():
            with self._giving_up_on(journal):
                self.rosters[journal.id] = self._open(journal, self._start_in(journal))

    def _start_in(self, journal: ListedJournal) -> JournalCursor:
        folder = JournalFolder(journal.path)
        if self._start.word == "stored":
            return folder.oldest()
        if self._start.quiet_since_ns:
            return folder.opened_since(self._start.quiet_since_ns)
        if present := self._present.get(journal.id):
            return present
        listing = folder.list()
        for its_id in {folder.identify(listing), ""} & self._unmatched.keys():
            return self._unmatched.pop(its_id)
        # This journal is new to the channel. Producers of other channels that are open in it get
        # places too, so that our cursor has them.
        others = find_start(folder, "now").places
        places = {serial: others[serial] for serial in others if serial <= journal.highest}
        return JournalCursor("", journal.highest, places)

    def _open(self, journal: ListedJournal, start: JournalCursor) -> JournalRoster:
        def wants(serial: int, label: Label) -> bool:
            # Producers of this name in another container may be writing to the same folder.
            is_ours = label.channel == self._address.id or serial <= journal.highest
            return self._reads_all_names or (is_ours and label.hub == self._address.name)

        scope = Scope(wants, self._give_up_ring, self._catch_up)
        folder = JournalFolder(journal.path)
        return JournalRoster(folder, start, self._accounts, self._selection, scope)

    def update(self, *, probe: bool, wants_more: bool) -> None:
        for its_id, roster in list(self.rosters.items()):
            try:
                roster.update(probe=probe, wants_more=wants_more)
            except JournalReplaced as error:
                logger.warning("%s: what was unread is gone, and the new one is read", error)
                self.rosters.pop(its_id).close()
                if folder_id(path := roster.folder.path) == its_id:
                    start = JournalCursor("", 0, {})
                    self.rosters[its_id] = self._open(ListedJournal(path, its_id, 0, 0), start)
                    self.rosters[its_id].update(probe=False)

    def check_cursor_was_matched(self) -> None:
        """Call this once the name has a producer, for by then the cursor's journal is listed."""
        if not self._unmatched:
            return
        self._unmatched.clear()
        problem = (
            f"that cursor is from a journal that the hub {self._address.name!r} does not write to"
            f"{'' if self.rosters else ' or that cannot be read from here'}"
        )
        if self._reads_all_names:
            raise ValueError(f"{problem}: give read_events the journal's path")
        logger.warning("%s: what it holds after the cursor is left out", problem)

    def sources(self) -> Iterable[StoredProducer]:
        return (source for roster in self.rosters.values() for source in roster.sources)

    def with_journals(self, rings: Cursor) -> Start:
        """Returns the reader's whole place: that in the rings, with those in the journals."""
        journals = [roster.cursor() for roster in self.rosters.values()]
        journals += self._unmatched.values()
        if not journals and not rings.watermark:
            return Start("", rings, (), self._attached_ns)
        return Start("", None if self._reads_all_names else rings, tuple(journals))

    def close(self) -> None:
        """Close, and break the reference cycles that would keep mappings until a collection."""
        for roster in self.rosters.values():
            roster.close()
        self.rosters.clear()
        self._give_up_ring = lambda producer: None
