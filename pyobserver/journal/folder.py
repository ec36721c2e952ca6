"""What the files of a journal say, through the C code that knows their format."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyobserver import _core
from pyobserver._core import ffi, lib
from pyobserver.events.errors import HubError
from pyobserver.journal.cursor import JournalCursor, JournalPlace, checksum

FolderId = tuple[int, int]


def folder_id(path: str) -> FolderId | None:
    """The device and inode, which tell a folder from its copy and from another container's."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def text_of(chars: Any) -> str:
    return os.fsdecode(ffi.string(chars))


class Label(NamedTuple):
    journal: str
    producer: str
    hub: str
    channel: str
    hubs_folder: FolderId
    folder: FolderId
    opened_ns: int
    first_position: int

    @staticmethod
    def of(label: Any) -> Label:
        """Convert a `struct journal_label`."""
        return Label(
            text_of(label.journal),
            text_of(label.producer),
            text_of(label.hub),
            text_of(label.channel),
            (label.hubs_device, label.hubs_inode),
            (label.folder_device, label.folder_inode),
            label.opened_ns,
            min(label.first_position, 2**62),
        )


class Extent(NamedTuple):
    """How many positions a producer has used, and whether that is final."""

    length: int
    has_ended: bool
    was_lost: bool


@dataclass
class Listing:
    parts: dict[int, list[int]] = field(default_factory=lambda: collections.defaultdict(list))
    """The numbers of each producer's parts, in order."""
    markers: set[int] = field(default_factory=set)
    consumers: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    highest: int = 0


def unreadable(path: str, code: int) -> HubError:
    if code == lib.JOURNAL_NOT_OURS:
        return HubError(f"{path} is not a file of a journal, or its start is damaged")
    if code != lib.JOURNAL_OTHER_VERSION:
        return HubError(code, f"cannot read {path}: {os.strerror(code)}")
    label = ffi.new("struct journal_label *")
    lib.journal_read_label(os.fsencode(path), label)
    return HubError(
        f"{path} has journal format {label.version}, and this pyobserver reads format "
        f"{lib.JOURNAL_VERSION}: upgrade pyobserver"
    )


def unwritable(path: str, code: int) -> HubError:
    return HubError(code, f"cannot keep a journal in {path}: {os.strerror(code)}")


def make_folder(path: str) -> None:
    """Raises HubError if it cannot be made, or holds a journal that this release cannot read."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except FileExistsError:
        raise HubError(errno.ENOTDIR, f"{path} is a file, and a journal needs a folder") from None
    except OSError as error:
        raise unwritable(path, error.errno or 0) from None
    folder = JournalFolder(path)
    if not read_label(folder.catalog_path):
        folder.identify(folder.list())


def read_label(path: str) -> Label | None:
    """Returns None if the file is gone, or both copies of its label are damaged."""
    label = ffi.new("struct journal_label *")
    if (code := lib.journal_read_label(os.fsencode(path), label)) == 0:
        return Label.of(label)
    if code in (errno.ENOENT, lib.JOURNAL_NOT_OURS):
        return None
    raise unreadable(path, code)


def names_journal_file(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    code = lib.journal_read_label(os.fsencode(path), ffi.new("struct journal_label *"))
    return code in (0, lib.JOURNAL_OTHER_VERSION)


def holds_journal(path: str) -> bool:
    """Whether it is a folder with files that are named as a journal's are."""
    folder = JournalFolder(path)
    with contextlib.suppress(HubError):
        return os.path.exists(folder.catalog_path) or bool(folder.list().names)
    return False


class JournalFolder:
    def __init__(self, path: str) -> None:
        self.path, self.encoded = path, os.fsencode(path)
        self.catalog_path = _path(lib.catalog_path(self.encoded))

    def marker_path(self, serial: int) -> str:
        return _path(lib.marker_path(self.encoded, serial))

    def part_path(self, serial: int, number: int) -> str:
        return _path(lib.part_path(self.encoded, (serial, number)))

    def list(self) -> Listing:
        try:
            files = _core.list_journal(self.encoded)
        except OSError as error:
            raise unreadable(self.path, error.errno or 0) from None
        listing = Listing()
        for name, role, serial, number in sorted(files, key=lambda file: file[2:]):
            listing.names.append(name)
            if role == lib.FILE_PART:
                listing.parts[serial].append(number)
            elif role == lib.FILE_MARKER:
                listing.markers.add(serial)
            elif role == lib.FILE_CONSUMER:
                listing.consumers.append(os.path.splitext(name)[0])
        # The catalog is read last. A producer may have removed its marker while we listed, and it
        # is then in the catalog.
        listing.highest = max(self.catalog_count(), *listing.parts, *listing.markers, 0)
        return listing

    def catalog_count(self) -> int:
        return int(lib.catalog_count(self.encoded))

    def identify(self, listing: Listing) -> str:
        """The journal's id, which is empty until its first producer has come."""
        # We check for the catalog first, since the first producer may come while we read the
        # labels.
        has_catalog = os.path.isfile(self.catalog_path) and os.path.getsize(self.catalog_path)
        parts = [
            (serial, number) for serial, numbers in listing.parts.items() for number in numbers
        ]
        paths = itertools.chain(
            [self.catalog_path],
            map(self.marker_path, listing.markers),
            itertools.starmap(self.part_path, parts),
        )
        if label := next(filter(None, map(read_label, paths)), None):
            return label.journal
        if parts or has_catalog:
            suspect = self.part_path(*parts[0]) if parts else self.catalog_path
            raise unreadable(suspect, lib.JOURNAL_NOT_OURS)
        return ""

    def label_of(self, serial: int, listing: Listing) -> Label | None:
        """Returns the label of the producer's oldest part or marker, or None if no file is left."""
        numbers = listing.parts.get(serial) or [0]
        parts = (self.part_path(serial, number) for number in numbers)
        paths = itertools.chain(parts, [self.marker_path(serial)])
        return next(filter(None, map(read_label, paths)), None)

    def mark_of(self, serial: int, listing: Listing) -> str:
        """Returns a cursor's checksum of a producer's id, or "" if no file of it is left."""
        return checksum(label.producer) if (label := self.label_of(serial, listing)) else ""

    def check_cursor(self, cursor: JournalCursor, listing: Listing) -> None:
        """Raises ValueError if reading on from it would skip events that its reader never had."""
        if cursor.journal not in ("", self.identify(listing)):
            raise ValueError(f"that cursor is from another journal than the one in {self.path}")
        is_ahead = max(cursor.highest, *cursor.places, 0) > listing.highest
        if is_ahead or (
            cursor.mark and self.mark_of(cursor.highest, listing) not in ("", cursor.mark)
        ):
            raise ValueError(
                f"that cursor has passed producers that the journal in {self.path} does not have, "
                "as when a folder is restored from a backup"
            )

    def sealed_extent(self, serial: int) -> Extent | None:
        """Returns None while more may be written for the producer."""
        # Sealing makes the entry and then removes the marker, so they are read the other way round.
        has_marker = os.path.exists(self.marker_path(serial))
        entry = ffi.new("struct catalog_entry *")
        if code := lib.catalog_read(self.encoded, serial, entry):
            raise unreadable(self.catalog_path, code)
        if entry.ending != lib.JOURNAL_OPEN:
            return Extent(entry.length, True, entry.ending == lib.JOURNAL_LOST)
        if has_marker:
            return None
        stored = self.stored_extent(serial, with_damaged=True)
        return Extent(stored.length, True, stored.was_lost or not stored.has_ended)

    def stored_extent(self, serial: int, *, with_damaged: bool = False) -> Extent:
        """Returns the extent by the producer's last part. A half-written block looks damaged."""
        end = ffi.new("struct stored_end *")
        if code := lib.journal_find_end(self.encoded, serial, end):
            raise unreadable(self.path, code)
        length = end.claimed if with_damaged else end.position
        return Extent(length, end.ending != lib.JOURNAL_OPEN, end.ending == lib.JOURNAL_LOST)

    def oldest(self) -> JournalCursor:
        """The place of the first event that retention has left."""
        listing = self.list()
        starts = dict.fromkeys((*listing.parts, *listing.markers), 0)
        for serial, numbers in listing.parts.items():
            if numbers[0] and (label := self.label_of(serial, listing)):
                starts[serial] = label.first_position
        places = {serial: JournalPlace(position) for serial, position in starts.items()}
        return JournalCursor(self.identify(listing), listing.highest, places).trimmed()

    def opened_since(self, time_ns: int) -> JournalCursor:
        """The place before the first producer that opened after that time."""
        listing = self.list()
        highest = listing.highest
        while highest and (
            not (label := self.label_of(highest, listing)) or label.opened_ns > time_ns
        ):
            highest -= 1
        places = {serial: JournalPlace(0) for serial in listing.markers if serial <= highest}
        return JournalCursor(self.identify(listing), highest, places)


def _path(path: Any) -> str:
    return text_of(path.text)
