"""Edits a text that comes in pieces, and keeps the boundaries between the pieces in place."""

from __future__ import annotations

import bisect
import codecs
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pyobserver.redaction.cleaning import REDACTED


class Edit(NamedTuple):
    """Puts `text` in the place of `whole[start:end]`."""

    start: int
    end: int
    text: str = REDACTED


def shifted(edits: Iterable[Edit], by: int) -> list[Edit]:
    return [Edit(start + by, end + by, text) for start, end, text in edits]


def between(original: str, redacted: str) -> list[Edit]:
    """The edits that turn `original` into `redacted`."""
    if redacted == original:
        return []
    holes = holes_in(original, redacted.split(REDACTED))
    return [Edit(0, len(original), redacted)] if holes is None else holes


def holes_in(text: str, kept: Sequence[str]) -> list[Edit] | None:
    """The spans of `text` between its `kept` parts, or None if it does not hold those parts."""
    if len(kept) < 2 or not (text.startswith(kept[0]) and text.endswith(kept[-1])):
        return None
    holes, at, stop = [], len(kept[0]), len(text) - len(kept[-1])
    for part in kept[1:-1]:
        if (found := text.find(part, at + 1, stop)) < 0:
            return None
        holes.append(Edit(at, found))
        at = found + len(part)
    return [*holes, Edit(at, stop)] if at < stop else None


def splice(pieces: Sequence[str], edits: Iterable[Edit]) -> list[str]:
    """The edited pieces. An edit's new text goes into the piece in which the edit starts."""
    starts = [0, *itertools.accumulate(map(len, pieces))]
    edited = list(pieces)
    # Edit from the end, so that the offsets of the remaining edits stay valid.
    for start, end, text in reversed(_apart(edits)):
        first = bisect.bisect_right(starts, start) - 1
        for at in range(first, bisect.bisect_left(starts, end)):
            head = edited[at][: start - starts[at]] + text if at == first else ""
            edited[at] = head + edited[at][end - starts[at] :]
    return edited


def _apart(edits: Iterable[Edit]) -> list[Edit]:
    """The edits in order, with overlapping ones merged."""
    apart: list[Edit] = []
    for edit in sorted(edits, key=lambda edit: (edit.start, -edit.end)):
        if not apart or edit.start >= apart[-1].end:
            apart.append(edit)
        elif edit.end > apart[-1].end:
            apart[-1] = apart[-1]._replace(end=edit.end)
    return apart


def as_text(chunks: Sequence[bytes]) -> list[str]:
    """Decode chunks so that `as_bytes` restores any bytes, valid UTF-8 or not.

    A character that is split between two chunks moves to the later one.
    """
    decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
    return [decode(chunk, at == len(chunks)) for at, chunk in enumerate(chunks, start=1)]


def as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
