"""Saves and seals a producer that has ended without sealing its journal."""

from __future__ import annotations

import contextlib
import fcntl
import os

from pyobserver import _core
from pyobserver._core import ffi, lib
from pyobserver.hub.journaled.link import Link
from pyobserver.hub.segment import Segment
from pyobserver.journal.folder import JournalFolder, folder_id, read_label


def lock_marker(folder: JournalFolder, serial: int, lock: int) -> _core.PrivateFile | None:
    """Returns None while the producer, or a process that is saving its ring, holds the lock."""
    marker = _core.PrivateFile(folder.marker_path(serial), os.O_RDONLY)
    try:
        fcntl.flock(marker.fd, lock | fcntl.LOCK_NB)
    except BlockingIOError:
        marker.close()
        return None
    return marker


def save_ring(path: str, published: int) -> bool:
    """Save an ended ring into the journal that it names. Returns whether it is saved now."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(Segment.open(path, writable=True))
        mapping = file.map_apart()
        link = Link(mapping)
        folder = JournalFolder(link.folder)
        if folder_id(folder.path) != link.label.folder:
            return False
        # Until a producer has a marker, we lock its ring in place of the marker.
        if not link.serial:
            if not file.try_lock(fcntl.LOCK_EX) or link.serial:
                return False
            if not _adopt_marker(folder, link):
                return _save(mapping, path)
        if not os.path.exists(folder.marker_path(link.serial)):
            if folder.identify(folder.list()) != link.label.journal:
                return False  # A new journal has replaced the ring's own.
            # Retention in another container cannot see the ring, so it may have sealed the producer
            # with too few events.
            if (sealed := folder.sealed_extent(link.serial)) and sealed.length >= published:
                return True
            return file.try_lock(fcntl.LOCK_EX) and (link.is_saved or _save(mapping, path))
        if marker := lock_marker(folder, link.serial, fcntl.LOCK_EX):
            stack.callback(marker.close)
            status = os.fstat(marker.fd)
            if status.st_ino == link.marker_inode and status.st_nlink:
                return _save(mapping, path)
        return link.is_saved
    return False


def follow_move(path: str, folder: JournalFolder) -> None:
    """If the journal of an ended ring has been renamed to `folder`, tell the ring so."""
    with contextlib.suppress(OSError), Segment.open(path, writable=True) as file:
        link = Link(file.map_apart())
        if folder_id(link.folder) != link.label.folder == folder_id(folder.path):
            link.name_folder(folder.path)


def _adopt_marker(folder: JournalFolder, link: Link) -> bool:
    """Find the marker of a producer that was killed before it could note it in its ring."""
    for serial in folder.list().markers:
        label = read_label(path := folder.marker_path(serial))
        if label and label.producer == link.label.producer:
            link.name_marker(label.journal, os.stat(path).st_ino, serial)
            return True
    return False


def _save(ring: _core.Mapping, path: str) -> bool:
    memory = ffi.from_buffer(ring)
    return not lib.save_ended_ring(memory, len(memory), os.fsencode(path))


def give_up_ring(path: str) -> None:
    """Free the memory of an unsaved ring. Its header stays, so that its events can be counted."""
    with contextlib.suppress(OSError), Segment.open(path, writable=True) as file:
        memory = ffi.from_buffer(file.map(writable=True))
        lib.give_up_ring(memory, len(memory))


def seal_without_ring(folder: JournalFolder, serial: int) -> None:
    with contextlib.suppress(OSError):
        if marker := lock_marker(folder, serial, fcntl.LOCK_EX):
            lib.journal_seal_as_stored(folder.encoded, serial)
            marker.close()
