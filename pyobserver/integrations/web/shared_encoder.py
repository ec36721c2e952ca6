"""One Encoder for all the clients that watch a run in the same format."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable

from pyobserver import ObservedEvent
from pyobserver.encoders import Encoder

# A client may be this far behind the others. One that is alone keeps enough for another to join.
_SHARED_BYTES = 4 << 20
_ALONE_BYTES = 16 << 10
_CHUNK_OVERHEAD_BYTES = 48
_TOO_SLOW = "EventsLost: this client fell too far behind the run"
_missed_of = operator.attrgetter("missed")


class _Encoding:
    """An Encoder with its latest output: a chunk for each event, from number `first` on."""

    def __init__(self, encoder: Encoder, start: ObservedEvent) -> None:
        self.encoder, self.start, self.last = encoder, start, start
        self.chunks: list[bytes] = []
        self.first = self._bytes = 0
        self.members = 1
        # The journal and the ring may merge several producers in different orders.
        self.has_one_order = True

    @property
    def end(self) -> int:
        return self.first + len(self.chunks)

    def extend(self, events: list[ObservedEvent]) -> None:
        self._trim()
        self.chunks += (chunks := list(map(self.encoder.add, events)))
        self._bytes += sum(map(len, chunks)) + _CHUNK_OVERHEAD_BYTES * len(chunks)
        self.has_one_order &= all(seen.producer == self.start.producer for seen in events)
        self.last = events[-1]

    def _trim(self) -> None:
        limit, count = _SHARED_BYTES if self.members > 1 else _ALONE_BYTES, 0
        if self._bytes > limit:
            while self._bytes > limit // 2:
                self._bytes -= len(self.chunks[count]) + _CHUNK_OVERHEAD_BYTES
                count += 1
            del self.chunks[:count]
            self.first += count


_encodings: weakref.WeakValueDictionary[Hashable, _Encoding] = weakref.WeakValueDictionary()


class SharedEncoder:
    """One client's view. Encoders are deterministic, so it can change to another client's.

    Clients share only if their `key` is the same, and is not None.
    """

    def __init__(self, new: Callable[[], Encoder], key: Hashable, start: ObservedEvent) -> None:
        self._new, self._encoding = new, _Encoding(new(), start)
        self._key = key and (key, start.producer, start.seq, start.time_ns)
        self._count, self._last = 0, start
        self._has_left = False

    @property
    def ended(self) -> bool:
        encoding = self._encoding
        return self._has_left or (encoding.encoder.ended and self._count == encoding.end)

    def add(self, batch: list[ObservedEvent]) -> bytes:
        if self._has_left:
            return b""
        self._join_others()
        encoding = self._encoding
        # A gap may be this client's own, so it ends this client's answer only.
        if any(map(_missed_of, batch)):
            gap = next(index for index, seen in enumerate(batch) if seen.missed)
            if self._count + gap:
                return self.add(batch[:gap]) + self._leave(batch[gap:], _TOO_SLOW)
        if self._count < encoding.first:
            return self._leave([], _TOO_SLOW)
        known = encoding.end - self._count
        at = self._count - encoding.first
        text = b"".join(encoding.chunks[at : at + len(batch)])
        if new := batch[known:]:
            before = batch[known - 1] if known else self._last
            if (before.producer, before.seq) != (encoding.last.producer, encoding.last.seq):
                return self._leave([], _TOO_SLOW)
            encoding.extend(new)
            text += b"".join(encoding.chunks[-len(new) :])
        self._count += len(batch)
        self._last = batch[-1] if batch else self._last
        return text

    def _join_others(self) -> None:
        own = self._encoding
        if self._key is None or (theirs := _encodings.setdefault(self._key, own)) is own:
            return
        if not theirs.members:
            _encodings[self._key] = own
        elif theirs.first <= self._count <= theirs.end and theirs.has_one_order & own.has_one_order:
            own.members -= 1
            theirs.members += 1
            self._encoding = theirs

    def end(self, error: str | None = None) -> bytes:
        """As `Encoder.end`."""
        return self._leave([], error)

    def _leave(self, last_events: list[ObservedEvent], error: str | None) -> bytes:
        if self.ended:
            return b""
        encoder = self._encoding.encoder
        if self._encoding.members > 1 or self._count != self._encoding.end:
            # The others go on. Every format's error may follow whatever came after the start.
            (encoder := self._new()).add(self._encoding.start)
        self.close()
        text = b"".join(map(encoder.add, last_events[:1]))
        return text + (encoder.end() if error is None else encoder.end(error))

    def close(self) -> None:
        if not self._has_left:
            self._has_left = True
            self._encoding.members -= 1
