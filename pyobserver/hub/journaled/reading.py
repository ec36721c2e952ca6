"""Opens a reader of a journal: by its path, or through the name of a hub that writes to it."""

from __future__ import annotations

import contextlib
import errno

from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.hub.accounts import Accounts
from pyobserver.hub.cursor import Start, parse_start
from pyobserver.hub.folder import RING, list_files
from pyobserver.hub.journaled.roster import JournalRoster, find_start, own_hubs
from pyobserver.hub.members import Ring
from pyobserver.hub.selection import Selection
from pyobserver.hub.subscription import Subscription
from pyobserver.hub.sweep import sweep_channel
from pyobserver.journal.consumers import Consumer
from pyobserver.journal.cursor import JournalCursor
from pyobserver.journal.folder import JournalFolder, folder_id, holds_journal, make_folder
from pyobserver.journal.settings import journal_path


def save_unjoined_rings(path: str) -> bool:
    """Save the rings of producers that found the disk full all their lives, if there are any.

    No file of the journal leads to those.
    """
    hubs, its_id, has_found = own_hubs(), folder_id(path), False
    for address, files in list_files(hubs).items() if hubs and its_id else ():
        for producer in files[RING]:
            with contextlib.suppress(OSError), (ring := Ring.open(address, producer)).file:
                if ring.link and not ring.link.serial and ring.link.label.folder == its_id:
                    sweep_channel(address)
                    has_found = True
    return has_found


def _place_in(folder: JournalFolder, start: Start) -> JournalCursor:
    if start.word:
        return find_start(folder, start.word)
    if start.quiet_since_ns:
        return folder.opened_since(start.quiet_since_ns)
    its_id = folder.identify(folder.list())
    for cursor in start.journals:
        if cursor.journal in (its_id, ""):
            return cursor
    raise ValueError(f"that cursor is not from the journal in {folder.path}")


def _check_place_of(name: str, place: JournalCursor, folder: JournalFolder) -> None:
    try:
        folder.check_cursor(place, folder.list())
    except ValueError as error:
        cure = f"start again with: pyobserver ls PATH --forget {name}"
        raise HubError(f"the consumer {name!r} cannot go on, because {error}; {cure}") from None


def resume_consumer(folder: JournalFolder, name: str, start: Start) -> tuple[Consumer, Start]:
    """Claim a consumer. A new one is stored at once, so that `max_age_s` spares its events."""
    consumer = Consumer(folder.path, name)
    place = consumer.claim()
    try:
        if place is None:
            consumer.store(place := _place_in(folder, start))
        else:
            _check_place_of(name, place, folder)
    except BaseException:
        consumer.release()
        raise
    return consumer, Start(journals=(place,))


def read_journal(
    path: str,
    start: str,
    selection: Selection,
    follow: bool,
    consumer: str | None,
    poll_interval: float | None = None,
) -> Subscription:
    place, path = parse_start(start, None), journal_path(path)
    if not (save_unjoined_rings(path) or holds_journal(path)):
        if not follow:
            raise HubError(errno.ENOENT, f"there is no journal in {path}")
        logger.warning("there is no journal in %s yet: waiting for one", path)
    if follow:
        make_folder(path)
    folder, claimed = JournalFolder(path), None

    def open_roster(start: Start, accounts: Accounts) -> JournalRoster:
        roster = JournalRoster(folder, _place_in(folder, start), accounts, selection)
        if not follow:
            roster.seal()
        roster.update(probe=False)
        return roster

    if consumer is not None:
        claimed, place = resume_consumer(folder, consumer, place)
    source = f"the journal {path}"
    return Subscription(source, open_roster, place, selection, follow, poll_interval, claimed)
