"""The newest events of all runs, each encoded once for every client that reads them."""

from __future__ import annotations

import asyncio
import bisect
import os
import re
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from pyobserver import EventKind, ObservedEvent
from pyobserver.integrations.web import wire

_FRAME_BYTES = 250
_FRAMES_AT_ONCE = 1024
_NEVER_FILTERED = ("", EventKind.PRODUCER_LOST)
_ID = re.compile(r"([0-9a-f]{8})-(\d{1,30})-(\d{1,20})-(\S*)", re.ASCII)


class Frame(NamedTuple):
    """One message. A notice of loss has no `kind`."""

    text: bytes
    kind: str
    producer: str
    seq: int
    missed: int


class Backlog:
    """A client's place is the total of events, received or missed, that lie behind it."""

    def __init__(self, max_bytes: int, count_skipped: Callable[[int], None]) -> None:
        self._max_bytes, self._count_skipped = max_bytes, count_skipped
        # Places mean nothing to another worker, or after a restart.
        self._epoch = os.urandom(4).hex()
        self._frames: list[Frame] = []
        # The place before each frame, and after the last.
        self._totals = [0]
        self._last_published = "0-"
        self._bytes = 0
        self._waiters: set[asyncio.Future[None]] = set()
        self._ended = False

    def add(self, batch: list[ObservedEvent], orphaned: int) -> None:
        # Room is made first, so that a client that keeps up gets each batch whatever its size.
        self._trim()
        for seen in batch:
            producer, seq = wire.word(seen.producer), seen.seq
            if seq:  # An event that a reader made up has no seq to resume from.
                self._last_published = f"{seq}-{producer}"
            text = wire.frame(self._id(1 + seen.missed), seen.to_json().encode())
            self._append(Frame(text, seen.kind, producer, seq, seen.missed), 1)
        if orphaned:
            text = wire.loss_notice(self._id(orphaned), orphaned)
            self._append(Frame(text, "", "", 0, orphaned), 0)
        if batch or orphaned:
            self._wake()

    def skip(self, count: int) -> None:
        """Count events that were dropped before they got here, and drop all older ones too."""
        if count:
            self._frames, self._totals, self._bytes = [], [self._totals[-1] + count], 0

    def _id(self, events_ahead: int) -> str:
        return f"{self._epoch}-{self._totals[-1] + events_ahead}-{self._last_published}"

    def _append(self, frame: Frame, events: int) -> None:
        self._frames.append(frame)
        self._totals.append(self._totals[-1] + events + frame.missed)
        self._bytes += _FRAME_BYTES + len(frame.text)

    def _trim(self) -> None:
        if self._bytes <= self._max_bytes:
            return
        count = 0
        while self._bytes > self._max_bytes * 0.9 and count < len(self._frames) - 1:
            self._bytes -= _FRAME_BYTES + len(self._frames[count].text)
            count += 1
        del self._frames[:count], self._totals[:count]

    def end(self) -> None:
        self._ended = True
        self._wake()

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def read(
        self, last_id: str | None, from_now: bool, kinds: frozenset[str] | None
    ) -> AsyncGenerator[bytes, None]:
        """Chunks of frames, from a place that is fixed now. Raises ValueError for a bad id."""
        if last_id is None:
            return self._chunks(self._totals[-1] if from_now else 0, kinds, None)
        if not (match := _ID.fullmatch(last_id)):
            raise ValueError("Last-Event-ID is not an id that this stream sent")
        epoch, total, seq, producer = match.groups()
        if epoch != self._epoch:
            return self._chunks(self._totals[0], kinds, (producer, int(seq)))
        if int(total) > self._totals[-1]:
            raise ValueError("Last-Event-ID is ahead of this stream")
        return self._chunks(int(total), kinds, None)

    async def _chunks(
        self, total: int, kinds: frozenset[str] | None, resume: tuple[str, int] | None
    ) -> AsyncGenerator[bytes, None]:
        owed = 0
        while total < self._totals[-1] or not self._ended:
            if total == self._totals[-1]:
                await self._wait()
                continue
            if total < self._totals[0]:
                self._count_skipped(self._totals[0] - total)
                owed += self._totals[0] - total
            start = bisect.bisect_left(self._totals, total)
            frames = _within_chunk(self._frames[start : start + _FRAMES_AT_ONCE])
            total = self._totals[start + len(frames)]
            if kinds is None and resume is None and not owed:
                yield b"".join([frame.text for frame in frames])
                continue
            texts = []
            for frame in frames:
                if resume and frame.producer == resume[0] and frame.seq:
                    ahead = frame.seq - resume[1]
                    if ahead >= 0:
                        resume = None
                    if ahead <= 0:
                        continue
                    # The client's event is not held, so only the numbers tell what it lacks.
                    owed += ahead - 1 - frame.missed
                if kinds is None or frame.kind in kinds or frame.kind in _NEVER_FILTERED:
                    texts.append(wire.add_missed(frame.text, owed))
                    owed = 0
                else:
                    owed += frame.missed
            yield b"".join(texts)
        if owed:
            yield wire.loss_notice(self._id(0), owed)

    async def _wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)


def _within_chunk(frames: list[Frame]) -> list[Frame]:
    while len(frames) > 1 and sum([len(frame.text) for frame in frames]) > wire.CHUNK_BYTES:
        del frames[len(frames) // 2 :]
    return frames
