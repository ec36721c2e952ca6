"""A reader's place in a journal, as a string."""

from __future__ import annotations

import os
import re
import zlib
from typing import NamedTuple

PREFIX = "journal:"
# csrc/lib/journal/retention.c reads this form too.
_CURSOR = re.compile(
    rf"(?P<checked>{PREFIX}(?P<journal>[0-9a-f-]{{0,23}}):(?P<highest>\d{{1,12}})"
    r"(?:-(?P<mark>[0-9a-f]{8}))?(?P<places>(?:_\d{1,12}\.\d{1,18}x?)*)):(?P<sum>[0-9a-f]{8})",
    re.ASCII,
)


class JournalPlace(NamedTuple):
    position: int
    is_loss_told: bool = False
    """Whether the reader has had this producer's `producer.lost`."""


class JournalCursor(NamedTuple):
    """Producers up to the serial `highest` that have no place here were read to their end.

    `journal` is empty while the folder has had no producer.
    """

    journal: str
    highest: int
    places: dict[int, JournalPlace]
    mark: str = ""
    """A checksum of the id of the producer `highest`.

    It detects a folder that was restored from a backup, where another producer gets that serial.
    """

    def __str__(self) -> str:
        places = "".join(
            f"_{serial}.{place.position}{'x' * place.is_loss_told}"
            for serial, place in sorted(self.places.items())
        )
        text = f"{PREFIX}{self.journal}:{self.highest}{self.mark and f'-{self.mark}'}{places}"
        # Without the checksum, a cursor that a short database column has cut would skip events.
        return f"{text}:{checksum(text)}"

    def trimmed(self) -> JournalCursor:
        """The same place, without the last producers if none of their events has been read."""
        highest, places = self.highest, dict(self.places)
        while places.get(highest) == JournalPlace(0):
            del places[highest]
            highest -= 1
        return JournalCursor(self.journal, highest, places)


def checksum(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def parse_cursor(text: str) -> JournalCursor:
    match = _CURSOR.fullmatch(text.strip())
    if not match or match["sum"] != checksum(match["checked"]):
        raise ValueError(f"that cursor of a journal has been cut or changed: {text!r:.80}")
    fields = (place.split(".") for place in match["places"].split("_")[1:])
    places = {int(serial): JournalPlace(int(at.rstrip("x")), "x" in at) for serial, at in fields}
    return JournalCursor(match["journal"], int(match["highest"]), places, match["mark"] or "")
