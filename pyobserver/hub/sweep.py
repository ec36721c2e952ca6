"""Removes the segments that nobody needs. Any process may do so at any time; none waits."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
from typing import NamedTuple

from pyobserver.hub import tombstones
from pyobserver.hub.channel import check_control
from pyobserver.hub.folder import (
    CONTROL,
    DRAFT,
    RING,
    Address,
    Files,
    files_of,
    list_files,
    remove,
)
from pyobserver.hub.members import Ring, watermarks
from pyobserver.hub.segment import Segment

# What is kept of ended rings for readers that have not mapped them yet, for each name.
KEPT_BYTES = 32 << 20
KEPT_RINGS = 1024


class _Ended(NamedTuple):
    tombstone: tombstones.Tombstone
    stored_bytes: int


# An ended ring never changes, and each sweep would otherwise map all that are kept.
_ended_by_path: dict[str, _Ended] = {}


def sweep_folder(folder: str, *, kept_rings: int = KEPT_RINGS) -> None:
    for address, files in list_files(folder).items():
        _sweep(address, files, kept_rings)


def sweep_channel(address: Address) -> None:
    with contextlib.suppress(OSError):
        _sweep(address, files_of(address), KEPT_RINGS)


def _sweep(address: Address, files: Files, kept_rings: int) -> None:
    # What we cannot trust or read is not ours to remove. Whoever asks for it by name is told.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        control = _control_in_use(address, stack)
        _remove_abandoned_drafts(address, files)
        needed_above = min(watermarks(address, files), default=math.inf)
        ended = [one for producer in files[RING] if (one := _ended(address, producer))]
        kept = kept_bytes = 0
        for tombstone, stored_bytes in sorted(ended, reverse=True):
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
    """The control file if the channel has members. Without any, it is removed."""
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
        with contextlib.suppress(OSError), Segment.open(address.path(DRAFT, member)) as draft:
            if draft.try_lock(fcntl.LOCK_EX):
                draft.discard()


def _ended(address: Address, producer: str) -> _Ended | None:
    path = address.path(RING, producer)
    if known := _ended_by_path.get(path):
        return known
    try:
        ring = Ring.open(address, producer)
    except OSError:
        return None
    if not ring.has_ended:
        ring.file.close()
        return None
    if len(_ended_by_path) >= 4 * KEPT_RINGS:
        _ended_by_path.clear()
    tombstone = tombstones.Tombstone(ring.serial, ring.end, producer, ring.died)
    return _ended_by_path.setdefault(path, _Ended(tombstone, ring.stored_bytes))


def could_make_room(folder: str, size: int) -> bool:
    """Whether giving up the rings that are kept for stalled readers would free `size` bytes."""
    space = os.statvfs(folder)
    kept = (
        _ended(address, producer)
        for address, files in list_files(folder).items()
        for producer in files[RING]
    )
    return space.f_bavail * space.f_frsize + sum(one.stored_bytes for one in kept if one) >= size
