"""A reader's place in every ring of a hub, as a string."""

from __future__ import annotations

import re
from typing import NamedTuple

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


def parse_start(start: str, name: str) -> str | Cursor:
    if not isinstance(start, str):
        raise TypeError(f'start must be "now", "oldest" or a cursor, not {type(start).__name__}')
    if start in ("now", "oldest"):
        return start
    if not (match := _CURSOR.fullmatch(start.strip())):
        raise ValueError(f'start must be "now", "oldest" or a sub.cursor, not {start!r:.80}')
    if match[1] != name:
        raise ValueError(f"that cursor is from the hub {match[1]!r}, not from {name!r}")
    fields = (place.split(".") for place in match[4].split("_")[1:])
    places = {producer: Place(int(serial), int(at)) for producer, serial, at in fields}
    return Cursor(name, match[2], int(match[3]), places)
