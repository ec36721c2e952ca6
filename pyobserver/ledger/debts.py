"""Losses that a writer could not put in a row before it closed, because the disk was full.

Each such debt is an empty file with the count in its name, so it needs no room for data. Readers
add the count to `missed` until a later writer replaces the file with a row.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from pyobserver._signals import suppress_own

_PATTERN = re.compile(r"\.events\.[-\w]+\.(?P<count>\d{1,18})\.missed", re.ASCII)


def leave_debt(folder: str, key: str, count: int) -> None:
    """Leave a debt of `count` events.

    Repeating it under one `key` is harmless. Raises no OSError.
    """
    with suppress_own(OSError):
        Path(folder, f".events.{key}.{count}.missed").touch(0o600)


def debts_in(folder: str) -> dict[str, int]:
    """The count of each debt in `folder`, by the path of its file."""
    with suppress_own(OSError):
        found = filter(None, map(_PATTERN.fullmatch, os.listdir(folder)))
        return {os.path.join(folder, one[0]): int(one["count"]) for one in found}
    return {}
