"""The journal behind a subscription, for looking up what came before the subscription's place."""

from __future__ import annotations

import contextlib

from pyobserver.hub.accounts import Accounts
from pyobserver.hub.cursor import Start, parse_start
from pyobserver.hub.journaled.listed import listed_journals
from pyobserver.hub.journaled.roster import JournalRoster, Scope
from pyobserver.hub.selection import Selection
from pyobserver.hub.subscription import Subscription
from pyobserver.journal.folder import JournalFolder, folder_id


class Archive:
    """Reads a subscription's journal, with the same filters and only for the same hub's name."""

    def __init__(self, subscription: Subscription) -> None:
        roster = subscription._roster
        self._selection = subscription._selection
        self._address = roster.channel.address if roster and roster.channel else None
        self._folder = roster.folder if isinstance(roster, JournalRoster) else None
        # A hub's list of journals is removed with its last reader, so we look at it now.
        self.find_folder()

    def find_folder(self) -> JournalFolder | None:
        """The journal that the hub wrote to last, if it has had one that we can see."""
        with contextlib.suppress(OSError):
            for journal in listed_journals(self._address) if self._address else ():
                if folder_id(journal.path) == journal.id:
                    self._folder = JournalFolder(journal.path)
        return self._folder

    def open(self, start: str, kind: str | None, run_id: str | None) -> Subscription | None:
        """Open a reader of what has been published by now. Returns None if nothing can match."""
        folder, selection = self._folder, self._narrowed(Selection.of(kind and [kind], run_id))
        if folder is None or selection is None:
            return None
        name = self._address.name if self._address else None
        scope = Scope(lambda _, label: label.hub == name, lambda _: None, True) if name else None

        def open_roster(start: Start, accounts: Accounts) -> JournalRoster:
            place = start.journals[0] if start.journals else folder.oldest()
            roster = JournalRoster(folder, place, accounts, selection, scope)
            roster.seal()
            roster.update(probe=False)
            return roster

        source, place = f"the journal {folder.path}", parse_start(start, None)
        return Subscription(source, open_roster, place, selection, False, None, None)

    def _narrowed(self, wanted: Selection) -> Selection | None:
        own = self._selection
        if wanted.run_id is not None:
            if own.run_id not in (None, wanted.run_id):
                return None
            own = own._replace(run_id=wanted.run_id, wants_relatives=False)
        if wanted.kinds is not None:
            kinds = wanted.kinds if own.kinds is None else own.kinds & wanted.kinds
            own = own._replace(kinds=kinds)
        return own
