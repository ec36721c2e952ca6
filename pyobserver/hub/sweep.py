"""Removes the segments that nobody needs. Any process may do so at any time; none waits.

A ring that has a journal is saved first, and stays if that cannot be done.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

from pyobserver._log import logger
from pyobserver._signals import let_handlers_pass, suppress_own
from pyobserver.hub import tombstones
from pyobserver.hub.channel import check_control
from pyobserver.hub.folder import (
    CONTROL,
    DRAFT,
    JOURNALS,
    RING,
    RUNS,
    SOCKET,
    Address,
    Files,
    files_of,
    list_files,
    remove,
)
from pyobserver.hub.journaled.rescue import give_up_ring, save_ring
from pyobserver.hub.members import Ring, live_readers
from pyobserver.hub.segment import Segment

# For each name, this much of ended rings is kept for readers that have not mapped them yet.
KEPT_BYTES = 32 << 20
KEPT_RINGS = 1024


class _Ended(NamedTuple):
    tombstone: tombstones.Tombstone
    stored_bytes: int
    is_unsaved: bool
    opened_ns: int


# An ended ring never changes, so this cache spares each sweep from mapping all that are kept.
_ended_by_path: dict[str, _Ended] = {}


def sweep_folder(folder: str, *, kept_rings: int = KEPT_RINGS) -> None:
    for address, files in list_files(folder).items():
        _sweep(address, files, kept_rings)


def sweep_channel(address: Address, *, may_save: bool = True) -> None:
    with suppress_own(OSError):
        _sweep(address, files_of(address), KEPT_RINGS, may_save)


def _sweep(address: Address, files: Files, kept_rings: int, may_save: bool = True) -> None:
    # We leave files that we cannot trust or read. Whoever opens that hub by name gets the error.
    with suppress_own(OSError), contextlib.ExitStack() as stack:
        control = _control_in_use(address, stack)
        _remove_abandoned_drafts(address, files)
        if control is None and files[JOURNALS]:
            remove(address.path(JOURNALS))
        readers = live_readers(address, files)
        needed_above = min((reader.watermark for reader in readers), default=math.inf)
        ended = [one for producer in files[RING] if (one := _ended(address, producer, may_save))]
        _remove_companions(address, files, {one.tombstone.producer for one in ended})
        kept = kept_bytes = 0
        for tombstone, stored_bytes, is_unsaved, _ in sorted(ended, reverse=True):
            if is_unsaved:
                continue
            if control is not None and tombstone.serial > needed_above:
                kept, kept_bytes = kept + 1, kept_bytes + stored_bytes
                # The newest is kept whatever its size, or a large hub could never be read late.
                if kept <= kept_rings and (kept_bytes <= KEPT_BYTES or kept == 1):
                    continue
            if control is not None and tombstone.serial:
                tombstones.write(control, tombstone)
            path = address.path(RING, tombstone.producer)
            remove(path)
            _ended_by_path.pop(path, None)


def _control_in_use(address: Address, stack: contextlib.ExitStack) -> Segment | None:
    """Returns the control file if the channel has members, and otherwise removes it."""
    try:
        control = stack.enter_context(Segment.open(address.path(CONTROL), writable=True))
        check_control(control, control.map_apart())
    except FileNotFoundError:
        return None
    if not control.try_lock(fcntl.LOCK_EX):
        return control
    control.discard()
    return None


def _remove_abandoned_drafts(address: Address, files: Files) -> None:
    for member in files[DRAFT]:
        with suppress_own(OSError), Segment.open(address.path(DRAFT, member)) as draft:
            if draft.try_lock(fcntl.LOCK_EX):
                draft.discard()


def _remove_companions(address: Address, files: Files, ended: set[str]) -> None:
    """Remove ended rings' tables of runs and sockets, which an older release's sweep leaves."""
    for role in (RUNS, SOCKET):
        for producer in files[role]:
            # A draft is renamed to a ring, so looking in this order cannot miss a live producer.
            places = address.path(DRAFT, producer), address.path(RING, producer)
            if producer in ended or not any(map(os.path.exists, places)):
                remove(address.path(role, producer))


def _ended(address: Address, producer: str, may_save: bool) -> _Ended | None:
    path = address.path(RING, producer)
    if known := _ended_by_path.get(path):
        return known
    try:
        ring = Ring.open(address, producer)
    except OSError as error:
        let_handlers_pass(error)
        return None
    if not ring.has_ended:
        ring.file.close()
        return None
    if len(_ended_by_path) >= 4 * KEPT_RINGS:
        _ended_by_path.clear()
    link = ring.link
    # A producer that never joined its journal and never published has nothing to save.
    is_in_journal = link is not None and bool(link.serial or ring.end)
    tombstone = tombstones.Tombstone(ring.serial, ring.end, producer, ring.died, is_in_journal)
    if link and is_in_journal and not (link.is_saved or (may_save and save_ring(path, ring.end))):
        return _Ended(tombstone, ring.stored_bytes, True, link.label.opened_ns)
    return _ended_by_path.setdefault(path, _Ended(tombstone, ring.stored_bytes, False, 0))


def ways_to_make_room(folder: str, size: int) -> Iterator[bool]:
    """Free memory for a new ring in steps, the least harmful first, if together they are enough.

    Rings that are kept for stalled readers go first, and then unsaved ones, oldest first.
    """
    space = os.statvfs(folder)
    kept = {
        address.path(RING, producer): one
        for address, files in list_files(folder).items()
        for producer in files[RING]
        if (one := _ended(address, producer, may_save=True))
    }
    if space.f_bavail * space.f_frsize + sum(one.stored_bytes for one in kept.values()) < size:
        return
    sweep_folder(folder, kept_rings=0)
    yield True
    for path in sorted(kept, key=lambda path: kept[path].opened_ns):
        if kept[path].is_unsaved:
            logger.warning("giving up the unsaved ring %s: a new hub needs its memory", path)
            give_up_ring(path)
            yield True
