"""Where a file stands in its ledger. A rotated ledger says so in the first row of each new file.

From this origin a reader knows how many events a deleted part held. `seq` cannot tell, since it may
have holes.
"""

from __future__ import annotations

import contextlib
import re
import zlib
from typing import NamedTuple

from pyobserver._core import count_rows
from pyobserver.events import jsontext
from pyobserver.events.timestamps import parse_time

KEY = "after"
PATTERN = r"(\d{1,18})-([0-9a-f]{8})\.(\d{1,19})\.(\d{1,30})"

_VALUE = re.compile(PATTERN, re.ASCII)
_WRITTEN = rf',"{KEY}":"[0-9a-f.-]+"'.encode()
_AT_ROW_END = re.compile(rb"(?:%b)?\}\Z" % _WRITTEN)
_TIME = re.compile(rb'"ts"\s*:\s*"([^"]{1,64})"')
_FIRST_LINE = re.compile(rb"\S[^\n]*")


class Origin(NamedTuple):
    """Where a file begins in its ledger.

    `began_us` and `check` identify the ledger, by the time and checksum of its very first row.
    `rows` and `missed` are the totals of all files before this one.
    """

    began_us: int
    check: int
    rows: int = 0
    missed: int = 0

    def __str__(self) -> str:
        return f"{self.began_us}-{self.check:08x}.{self.rows}.{self.missed}"

    @staticmethod
    def parse(text: object) -> Origin | None:
        if not isinstance(text, str) or not (match := _VALUE.fullmatch(text)):
            return None
        return Origin(int(match[1]), int(match[2], 16), int(match[3]), int(match[4]))

    def shares_ledger_with(self, other: Origin) -> bool:
        return (self.began_us, self.check) == (other.began_us, other.check)

    def plus(self, rows: int, missed: int) -> Origin:
        return self._replace(rows=self.rows + rows, missed=self.missed + missed)


def checksum(line: bytes) -> int:
    return zlib.crc32(line.strip())


def first_time_ns(text: bytes) -> int:
    with contextlib.suppress(ValueError):
        if match := _TIME.search(text):
            return max(parse_time(match[1].decode()), 0)
    return 0


def origin_of(text: bytes) -> Origin | None:
    """The origin of a file that starts with these lines.

    A file whose first row names no origin is the first file of its ledger.
    """
    if not (match := _FIRST_LINE.search(text)):
        return None
    if f'"{KEY}"'.encode() in (line := match[0]):
        with contextlib.suppress(ValueError):
            row = jsontext.loads(line)
            if isinstance(row, dict) and (origin := Origin.parse(row.get(KEY))):
                return origin
    return Origin(first_time_ns(line) // 1000, checksum(line))


def with_origin(row: bytes, origin: Origin) -> bytes:
    """`row` with `origin` added. This replaces an origin left from a write that failed."""
    return _AT_ROW_END.sub(f',"{KEY}":"{origin}"}}'.encode(), row)


def missed_in(text: bytes) -> int:
    """The sum of `missed` over lines as a ledger writes them, without parsing them."""
    return count_rows(text)[1]
