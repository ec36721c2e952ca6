"""What the files of a ledger are called, and how large a row may be."""

from __future__ import annotations

import os
import re

EVENTS_FILE = "events.jsonl"
TRAJECTORY_FILE = "trajectory.jsonl"
# These tell readers which producers are gone. They are hidden, so that `folder/*` is only rows.
ENDED_FILE = ".events.ended"
LOCK_PATTERN = re.compile(r"\.events\.(?P<producer>.+)\.lock")
MAX_ROW_BYTES = 64 << 20


def lock_name(producer: str) -> str:
    return f".events.{producer}.lock"


def part_name(live_name: str, number: int) -> str:
    """The name of a rotated part.

    It keeps the extension, so that `events*.jsonl` matches the whole ledger, in order.
    """
    stem, extension = os.path.splitext(live_name)
    return f"{stem}.{number:06d}{extension}"


def part_pattern(live_name: str) -> re.Pattern[str]:
    """Matches the rotated parts of a file: ours (`own`), and logrotate's by `age` or by `date`."""
    stem, extension = map(re.escape, os.path.splitext(live_name))
    return re.compile(
        rf"(?:{stem}\.(?P<own>\d{{6,}}){extension}"
        rf"|{stem}(?:{extension})?\.(?P<age>\d{{1,5}})(?:{extension})?"
        rf"|{stem}(?:{extension})?[-._](?P<date>\d[-_.T\d]{{5,}}?)(?:{extension})?"
        rf"|(?P<aside>{stem}{extension}-\d+\.backup)"
        rf"|(?P<packed>{stem}{extension})(?=\.gz))(?:\.gz)?",
        re.ASCII,
    )
