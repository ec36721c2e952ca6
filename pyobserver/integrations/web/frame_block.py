"""A stretch of the stream of all runs, which is encoded when a client first reads it.

Until then it holds the feed's own events, so those cost neither time nor memory twice. After that
it holds one buffer. An object for each frame would lie among the feed's small objects, in memory
that Python can neither give back nor use for a large value.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pyobserver import ObservedEvent
from pyobserver.integrations.web import wire

# What an event's objects take beside its texts, and what an encoded frame takes beside its own.
_EVENT_BYTES = 350
_FRAME_BYTES = 120
_SCALARS = frozenset({int, float, bool, type(None)})


class Frame(NamedTuple):
    """One message. A notice of loss has no `kind`."""

    text: bytes
    kind: str
    producer: str
    seq: int
    missed: int


def frame_of(seen: ObservedEvent, frame_id: str) -> Frame:
    text = wire.frame(frame_id, seen.to_json().encode())
    return Frame(text, seen.kind, wire.word(seen.producer), seen.seq, seen.missed)


@functools.cache
def _values_getter(kind: type) -> Callable[[object], tuple[object, ...]]:
    return operator.attrgetter(*(field.name for field in dataclasses.fields(kind)))


def plain_size(seen: ObservedEvent) -> int | None:
    """About the bytes that it takes, or None if it holds a list, a dict or another object."""
    size = _EVENT_BYTES
    kind: type = type(seen.event)
    for value in _values_getter(kind)(seen.event):
        if type(value) is str:
            size += sys.getsizeof(value)
        elif type(value) not in _SCALARS and (type(value) is not tuple or value):
            return None
    return size


class FrameBlock:
    """`totals` has the place before each frame, and after the last."""

    def __init__(self, total: int) -> None:
        self.totals, self.bytes = [total], 0
        self._waiting: list[ObservedEvent | Frame] = []
        self._text, self._offsets = bytearray(), array("q", [0])
        # There is a list for each field of a Frame but its text.
        self._columns: list[list[Any]] = [[] for _ in Frame._fields[1:]]

    def add(self, item: ObservedEvent | Frame, total: int, size: int) -> None:
        self._waiting.append(item)
        self.totals.append(total)
        self.bytes += size

    def encode(self, id_of: Callable[[int, ObservedEvent], str]) -> int:
        """Encode what waits, each event with the id of its place. Returns the change in `bytes`."""
        if not self._waiting:
            return 0
        placed = zip(self._waiting, self.totals[len(self._offsets) :], strict=True)
        frames = [
            item if isinstance(item, Frame) else frame_of(item, id_of(total, item))
            for item, total in placed
        ]
        texts, *columns = zip(*frames, strict=True)
        self._offsets.extend(itertools.accumulate(map(len, texts), initial=self._offsets.pop()))
        self._text += b"".join(texts)
        for held, added in zip(self._columns, columns, strict=True):
            held += added
        self._waiting = []
        before, self.bytes = self.bytes, len(self._text) + _FRAME_BYTES * len(self._columns[0])
        return self.bytes - before

    def text_from(self, start: int) -> bytearray:
        """The encoded frames from that number on, in one piece."""
        return self._text[self._offsets[start] :]

    def frames_from(self, start: int) -> Iterator[tuple[Any, ...]]:
        """The same, each as the fields of a Frame."""
        spans = itertools.starmap(slice, itertools.pairwise(self._offsets[start:]))
        texts = map(self._text.__getitem__, spans)
        return zip(texts, *(column[start:] for column in self._columns), strict=True)
