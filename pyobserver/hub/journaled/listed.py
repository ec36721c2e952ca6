"""The journals of a channel, in a file beside its control file, which outlasts their rings."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pyobserver.events import jsontext
from pyobserver.events.errors import HubError
from pyobserver.hub.channel import Channel
from pyobserver.hub.folder import JOURNALS, RING, Address, files_of
from pyobserver.hub.journaled.link import Link
from pyobserver.hub.members import Ring
from pyobserver.journal.folder import FolderId, JournalFolder, folder_id
from pyobserver.journal.settings import Journal


class ListedJournal(NamedTuple):
    """A journal that a channel has used. Both counts are from just before its first use."""

    path: str
    id: FolderId
    highest: int
    rings_announced: int


def listed_journals(address: Address) -> list[ListedJournal]:
    """Returns the channel's journals in the order of their first use."""
    try:
        lines = Path(address.path(JOURNALS)).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    journals: dict[FolderId, ListedJournal] = {}
    for line in lines:
        with contextlib.suppress(ValueError, TypeError):  # A killed producer may have cut its line.
            path, (device, inode), highest, rings = jsontext.loads(line)
            journals.setdefault(
                (device, inode), ListedJournal(path, (device, inode), highest, rings)
            )
    return list(journals.values())


def list_journal(channel: Channel, path: str) -> None:
    """A producer calls this before it joins the journal, and so before any reader needs it."""
    if (its_id := folder_id(path)) not in {one.id for one in listed_journals(channel.address)}:
        line = [path, its_id, JournalFolder(path).list().highest, channel.rings_announced]
        fd = os.open(channel.address.path(JOURNALS), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with open(fd, "wb") as file:
            file.write(b"\n%s\n" % jsontext.dumps(line))


def live_links(address: Address) -> Iterator[Link | None]:
    """Yields the link of each live producer, or None for one without a journal."""
    for producer in files_of(address)[RING]:
        with contextlib.suppress(OSError), (ring := Ring.open(address, producer)).file:
            if not ring.has_ended:
                yield ring.link


def check_same_journal(address: Address, journal: Journal | None) -> None:
    """Raises HubError if the live producers use another journal. They agree, so one is checked."""
    if journal is None and not listed_journals(address):
        return
    ours = str(journal.directory) if journal else None
    for link in itertools.islice(live_links(address), 1):
        if bool(link) != bool(ours) or (link and ours and link.label.folder != folder_id(ours)):
            raise HubError(
                f"the hub {address.name!r} is open with journal={link and link.folder!r}, and all "
                f"its producers must name the same folder, not journal={ours!r}"
            )
