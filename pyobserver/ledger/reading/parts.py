"""Lists the rotated parts of a ledger, oldest first."""

from __future__ import annotations

import contextlib
import heapq
import os
import re
from typing import NamedTuple

from pyobserver._signals import suppress_own
from pyobserver.ledger.names import part_pattern
from pyobserver.ledger.origins import first_time_ns
from pyobserver.ledger.reading.lines import Part

# A file's inode, size and modification time. Renaming changes none of them, and a new file that
# reuses the inode differs in the other two.
Identity = tuple[int, int, int]


class Rotated(NamedTuple):
    path: str
    identity: Identity


def identity_of(status: os.stat_result) -> Identity:
    return status.st_ino, status.st_size, status.st_mtime_ns


def open_part(path: str) -> Part | None:
    try:
        return Part(path)
    except FileNotFoundError:
        return None


def rotated_parts(live_path: str) -> list[Rotated]:
    folder, live_name = os.path.split(live_path)
    try:
        names = set(os.listdir(folder or "."))
    except (FileNotFoundError, PermissionError):
        return []
    pattern = part_pattern(live_name)
    series: dict[str | None, list[tuple[list[int], Rotated]]] = {}
    for name in names:
        # If a part exists both plain and compressed, the compressed file is still being written.
        is_twin = name.endswith(".gz") and name[:-3] in names
        if (match := pattern.fullmatch(name)) and (not is_twin or match["packed"]):
            path = os.path.join(folder, name)
            sign = -1 if match["age"] else 1
            order = [sign * int(number) for number in re.findall("[0-9]+", name)]
            if part := _look_at(path) or _look_at(f"{path}.gz"):
                series.setdefault(match.lastgroup, []).append((order, part))
    ordered = [[part for _, part in sorted(series[key])] for key in sorted(series, key=str)]
    return ordered[0] if len(ordered) == 1 else list(heapq.merge(*ordered, key=_began_ns))


def _look_at(path: str) -> Rotated | None:
    try:
        return Rotated(path, identity_of(os.stat(path)))
    except FileNotFoundError:
        return None


def _began_ns(rotated: Rotated) -> int:
    """The time of the part's first row.

    Names order the parts of one rotation scheme, but only the rows can order those of two schemes.
    """
    with suppress_own(OSError), contextlib.closing(Part(rotated.path)) as part:
        for block in part.blocks():
            return first_time_ns(block.text)
    return 0
