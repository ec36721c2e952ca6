"""A reader's place in a ledger: as a cursor, and how it is found in the files."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from pyobserver.ledger import origins
from pyobserver.ledger.origins import Origin, checksum, missed_in
from pyobserver.ledger.reading.lines import Block, Part
from pyobserver.ledger.reading.parts import open_part, rotated_parts
from pyobserver.ledger.reading.trail import IDLE, Trail

_CURSOR = re.compile(rf"jsonl:({origins.PATTERN})_(?P<numbers>\d{{1,30}}(?:\.\d{{1,30}}){{4}})")


class Place(NamedTuple):
    """A place after `rows` rows of a file.

    The file is named by its origin, which no renaming, compressing or copying changes.
    """

    part: Origin
    rows: int = 0
    missed: int = 0
    """The sum of `missed` over those rows."""
    check: int = 0
    """The checksum of the last of those rows."""
    converted: int = 0
    """How many later events were converted from loopctl's rows, and have no line of their own."""
    carried: int = 0
    """The loss that the next event must carry."""

    def __str__(self) -> str:
        return f"jsonl:{self.part}_{'.'.join(map(str, self[1:]))}"

    @staticmethod
    def parse(cursor: str) -> Place:
        match = _CURSOR.fullmatch(cursor.strip())
        if not match or not (part := Origin.parse(match[1])):
            raise ValueError(
                f'start must be "oldest", "now" or the cursor of a JSONL ledger, not {cursor!r:.80}'
            )
        return Place(part, *map(int, match["numbers"].split(".")))

    @staticmethod
    def before_any_row() -> Place:
        return Place(Origin(time.time_ns() // 1000, 0))

    @property
    def is_before_any_row(self) -> bool:
        return not (self.part.check or self.part.rows or self.rows)

    @property
    def reached(self) -> Origin:
        """The origin that a new file would have if it began at this place."""
        return self.part.plus(self.rows, self.missed)

    def lost_before(self, part: Origin) -> int:
        """How many events lay between here and the later file `part`, including their `missed`."""
        reached = self.reached
        # If the reader found the ledger empty, only a ledger that began after that moment has rows
        # that count as lost.
        has_begun_since = self.is_before_any_row and part.began_us >= reached.began_us
        if part.rows > reached.rows and (has_begun_since or part.shares_ledger_with(reached)):
            return part.rows - reached.rows + max(part.missed - reached.missed, 0)
        return 0


def oldest_place(path: str) -> Place:
    with contextlib.closing(Trail(path).blocks(None)) as blocks:
        origin = next((block.origin for block in blocks if block.origin), None)
    return Place(origin) if origin else Place.before_any_row()


def newest_place(live_path: str) -> Place:
    """The place after the last whole line of the newest file that has one."""
    for path in _newest_first(live_path):
        if (part := open_part(path)) is not None:
            with contextlib.closing(part):
                if place := end_of(part, part.blocks()):
                    return place
    return Place.before_any_row()


def _newest_first(live_path: str) -> Iterator[str]:
    yield live_path
    yield from (part.path for part in reversed(rotated_parts(live_path)))


def end_of(part: Part, blocks: Iterator[Block]) -> Place | None:
    last, missed = IDLE, 0
    for block in blocks:
        if block.text:
            last, missed = block, missed + missed_in(block.text)
    if part.origin is None:
        return None
    lines = last.lines()
    return Place(part.origin, last.row + len(lines), missed, checksum(lines[-1]))


def skip_to(place: Place, trail: Trail, blocks: Iterator[Block]) -> Block:
    """Take blocks up to `place`, and return the rest of the last one.

    Raises ValueError if the ledger has no such place.
    """
    while (block := next(blocks, IDLE)) is not IDLE:
        if (part := block.origin) is None:
            continue
        if part == place.part:
            if not place.rows:
                return block
            count = place.rows - block.row
            if block.text and count <= block.text.count(b"\n"):
                if count > 0 and checksum(block.lines()[count - 1]) == place.check:
                    return block.without(count)
                break
        elif part.shares_ledger_with(place.part) and part.rows > place.part.rows:
            return block
        else:
            trail.leave_part()
    raise ValueError(
        f"that cursor has no place in {trail.live_path}: it is from another ledger, or its file "
        "has been saved anew, or deleted with no later file that tells what it held"
    )
