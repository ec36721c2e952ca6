"""Losses that a writer could not put in a row before it closed, because the disk was full.

Each is an empty file with the count in its name, which needs no room for data. Readers count it,
until a later writer replaces it with a row.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from pyobserver._signals import suppress_own

_PATTERN = re.compile(r"\.events\.[-\w]+\.(?P<count>\d{1,18})\.missed", re.ASCII)


def leave_debt(folder: str, key: str, count: int) -> None:
    """Leaving it twice under one `key` counts once. It raises no OSError."""
    with suppress_own(OSError):
        Path(folder, f".events.{key}.{count}.missed").touch(0o600)


def debts_in(folder: str) -> dict[str, int]:
    """The count of each, by its path."""
    with suppress_own(OSError):
        found = filter(None, map(_PATTERN.fullmatch, os.listdir(folder)))
        return {os.path.join(folder, one[0]): int(one["count"]) for one in found}
    return {}
