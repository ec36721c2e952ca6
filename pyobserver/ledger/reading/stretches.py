"""Parses the blocks of a ledger into stretches of events, and keeps the place after each."""

from __future__ import annotations

import codecs
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence

from pyobserver.events import jsontext
from pyobserver.events.observed import ObservedEvent, from_row
from pyobserver.events.rows import parse_rows
from pyobserver.ledger import origins
from pyobserver.ledger.loopctl import LoopctlRows, is_loopctl
from pyobserver.ledger.origins import Origin, checksum
from pyobserver.ledger.reading.lines import Block
from pyobserver.ledger.reading.places import Place
from pyobserver.ledger.reading.trail import IDLE
from pyobserver.ledger.spelling import respelled


class Stretch:
    """The events that follow the place `start`.

    `indexes` has each event's line in `block`. It is empty for events converted from loopctl's
    rows.
    """

    def __init__(
        self,
        start: Place,
        events: list[ObservedEvent],
        block: Block = IDLE,
        indexes: Sequence[int] = (),
        missed: int = 0,
    ) -> None:
        self.start, self.events, self.missed = start, events, missed
        self._block, self._indexes = block, indexes

    @functools.cached_property
    def _lines(self) -> list[bytes]:
        return self._block.lines()

    @functools.cached_property
    def missed_by(self) -> list[int]:
        return list(itertools.accumulate(seen.missed for seen in self.events))

    def place_after(self, count: int) -> Place:
        """The place after the first `count` events. `count` is at least one."""
        start, block = self.start, self._block
        if not self._indexes or block.origin is None:
            return start._replace(converted=start.converted + count, carried=0)
        index = self._indexes[count - 1]
        # Most stretches are a whole block. Finding its last line is cheaper than splitting it.
        is_last = isinstance(self._indexes, range) and count == len(self.events)
        line = block.text[block.text.rfind(b"\n", 0, -1) + 1 :] if is_last else self._lines[index]
        missed = start.missed if start.part == block.origin else 0
        missed += self.missed_by[count - 1] if self.missed else 0
        return Place(block.origin, block.row + index + 1, missed, checksum(line))


class Parser:
    def __init__(self, start: Place, report: Callable[[str, int, str], None], strict: bool) -> None:
        self._place = start._replace(carried=0)
        # Unlike `_place`, this also moves past damaged lines. A cursor must not, since a torn line
        # may yet be finished.
        self._passed = start
        self._report, self._strict = report, strict
        self._loopctl = LoopctlRows()
        self._repeats = start.converted

    def stretches(self, block: Block) -> Iterator[Stretch]:
        """Parse a block.

        Where parts were deleted, the next stretch starts with them as `carried`.
        """
        if block is IDLE:
            yield self._converted(list(self._loopctl.release()))
            return
        if block.origin is not None and block.origin != self._passed.part:
            yield self._enter(block.origin)
        if block.fault:
            self._report(block.path, block.line, block.fault)
            count = 1
        else:
            items, unread = parse_rows(block.text)
            count = len(items)
            if unread:
                yield from self._unusual(block, items)
            else:
                yield self._advance(block, items, range(count), 0)
        if block.origin is not None:
            self._passed = Place(block.origin, block.row + count, self._place.missed)
        # This empty stretch moves the reader's cursor past what a filter left out, before the
        # reader looks for more.
        yield Stretch(self._place, [])

    def _enter(self, part: Origin) -> Stretch:
        lost = self._passed.lost_before(part)
        self._passed = Place(part)
        # Converting a loopctl row needs the rows before it, so the place stays where those rows
        # began.
        if not self._place.converted or part.rows:
            self._place, self._repeats = Place(part), 0
        return Stretch(self._place._replace(carried=lost), [])

    def _advance(
        self, block: Block, events: list[ObservedEvent], indexes: Sequence[int], missed: int
    ) -> Stretch:
        stretch = Stretch(self._place, events, block, indexes, missed)
        if events:
            self._place = stretch.place_after(len(events))
        return stretch

    def _converted(self, events: list[ObservedEvent]) -> Stretch:
        fresh = events[self._repeats :]
        self._repeats -= len(events) - len(fresh)
        return self._advance(IDLE, fresh, (), 0)

    def _unusual(self, block: Block, items: list[ObservedEvent | bytes]) -> Iterator[Stretch]:
        events: list[ObservedEvent] = []
        indexes: list[int] = []

        def finish() -> Stretch:
            nonlocal events, indexes
            missed = sum([seen.missed for seen in events])
            stretch = self._advance(block, events, indexes, missed) if indexes else None
            stretch, events, indexes = stretch or self._converted(events), [], []
            return stretch

        for index, item in enumerate(items):
            try:
                found = self._read(item) if isinstance(item, bytes) else item
            except ValueError as error:
                if events:
                    yield finish()
                if self._strict:
                    yield from self.stretches(IDLE)
                self._report(block.path, block.line + index, _explain(error))
                continue
            if isinstance(found, list):
                if found and indexes:
                    yield finish()
                events += found
            else:
                if events and not indexes:
                    yield finish()
                events.append(found)
                indexes.append(index)
        yield finish()

    def _read(self, line: bytes) -> ObservedEvent | list[ObservedEvent]:
        """The event of one of our rows.

        Any other line gives a list of events, which may be empty.
        """
        if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
            return []
        row = respelled(jsontext.loads(text))
        if is_loopctl(row):
            return self._loopctl.events(row)
        if isinstance(row, dict) and origins.KEY in row and Origin.parse(row[origins.KEY]):
            # The origin describes the file, and must not travel on in an `Unknown` event.
            del row[origins.KEY]
        return from_row(row)


def _explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON, or cut short ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, UnicodeDecodeError):
        return f"not UTF-8, or cut short (at byte {error.start + 1})"
    return str(error)
