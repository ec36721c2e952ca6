"""A reader's place in every ring of a hub, and in its journals, as a string."""

from __future__ import annotations

import re
from typing import NamedTuple

from pyobserver.journal.cursor import PREFIX, JournalCursor, parse_cursor

_PLACE = r"\d{1,10}-[0-9a-f]{12}\.\d{1,18}\.\d{1,18}"
_CURSOR = re.compile(rf"([\w.-]+)@([0-9a-f]{{12}})\.(\d{{1,18}})((?:_{_PLACE})*)", re.ASCII)


class Place(NamedTuple):
    serial: int
    position: int


class Cursor(NamedTuple):
    """Rings up to the serial `watermark` that have no place here were read to their end."""

    name: str
    channel: str
    watermark: int
    places: dict[str, Place]

    def __str__(self) -> str:
        places = (f"_{producer}.{at.serial}.{at.position}" for producer, at in self.places.items())
        return f"{self.name}@{self.channel}.{self.watermark}{''.join(places)}"


class Start(NamedTuple):
    """Where a reader begins: at a word, or at a cursor for the rings, the journals or both.

    The words are "now", "oldest" and, for the oldest event in the hub's journal, "stored". A reader
    that has seen no producer knows of no journal, so its cursor has the time of its coming instead.
    """

    word: str = ""
    hub: Cursor | None = None
    journals: tuple[JournalCursor, ...] = ()
    quiet_since_ns: int = 0

    def __str__(self) -> str:
        parts = self.hub, *self.journals, self.quiet_since_ns
        return self.word or "~".join(str(part) for part in parts if part)


def parse_start(start: str, name: str | None) -> Start:
    """`name` is the hub that will be read, or None for a journal by its path."""
    if not isinstance(start, str):
        raise TypeError(f'start must be "now", "oldest" or a cursor, not {type(start).__name__}')
    if start in ("now", "oldest"):
        return Start(start)
    first, *others = start.strip().split("~")
    if first.startswith(PREFIX):
        return Start(journals=tuple(map(parse_cursor, (first, *others))))
    if not (match := _CURSOR.fullmatch(first)):
        raise ValueError(f'start must be "now", "oldest" or a reader\'s cursor, not {start!r:.80}')
    quiet_since_ns = int(others.pop()) if others and re.fullmatch("[0-9]{19}", others[-1]) else 0
    journals = tuple(map(parse_cursor, others))
    if match[1] != name:
        if quiet_since_ns and name is None:
            return Start(quiet_since_ns=quiet_since_ns)
        if not journals:
            wanted = "a journal" if name is None else repr(name)
            raise ValueError(f"that cursor is from the hub {match[1]!r}, not from {wanted}")
        return Start(journals=journals)
    fields = (place.split(".") for place in match[4].split("_")[1:])
    places = {producer: Place(int(serial), int(at)) for producer, serial, at in fields}
    return Start("", Cursor(match[1], match[2], int(match[3]), places), journals, quiet_since_ns)
