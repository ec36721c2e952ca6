"""The newest events of all runs, each encoded once for every client that reads them."""

from __future__ import annotations

import asyncio
import bisect
import os
import re
from collections.abc import AsyncGenerator, Callable

from pyobserver import EventKind, ObservedEvent
from pyobserver.integrations.web import wire
from pyobserver.integrations.web.frame_block import Frame, FrameBlock, frame_of, plain_size

# Whole blocks are dropped, so each is a small part of the budget.
_FEWEST_BLOCKS = 16
_FRAME_OBJECT_BYTES = 250
_NEVER_FILTERED = ("", EventKind.PRODUCER_LOST)
_ID = re.compile(r"([0-9a-f]{8})-(\d{1,30})-(\d{1,20})-(\S*)", re.ASCII)


class Backlog:
    """A client's place is the total of events, received or missed, that lie behind it."""

    def __init__(self, max_bytes: int, count_skipped: Callable[[int], None]) -> None:
        self._max_bytes, self._count_skipped = max_bytes, count_skipped
        self._block_bytes = min(max_bytes // _FEWEST_BLOCKS, wire.CHUNK_BYTES // 2)
        # Places mean nothing to another worker, or after a restart.
        self._epoch = os.urandom(4).hex()
        self._blocks = [FrameBlock(0)]
        self._total = self._bytes = 0
        self._last_published = 0, ""
        self._waiters: set[asyncio.Future[None]] = set()
        self._ended = False

    @property
    def _oldest(self) -> int:
        """The place before the oldest frame."""
        return self._blocks[0].totals[0]

    def add(self, batch: list[ObservedEvent], orphaned: int) -> None:
        # Room is made first, so that a client that keeps up gets each batch whatever its size.
        self._trim()
        for seen in batch:
            total = self._total + 1 + seen.missed
            if seen.seq:  # An event that a reader made up has no seq to resume from.
                self._last_published = seen.seq, seen.producer
            if seen.seq and (size := plain_size(seen)):
                self._append(seen, total, size)
            else:
                self._append_frame(frame_of(seen, self._id(total)), total)
        if orphaned:
            text = wire.loss_notice(self._id(total := self._total + orphaned), orphaned)
            self._append_frame(Frame(text, "", "", 0, orphaned), total)
        if batch or orphaned:
            self._wake()

    def skip(self, count: int) -> None:
        """Count events that were dropped before they got here, and drop all older ones too."""
        if count:
            self._total += count
            self._blocks, self._bytes = [FrameBlock(self._total)], 0

    def _id(self, total: int, published: ObservedEvent | None = None) -> str:
        """It names a place, and the last published event before it: by default, the newest."""
        seq, producer = (published.seq, published.producer) if published else self._last_published
        return f"{self._epoch}-{total}-{seq}-{wire.word(producer)}"

    def _append_frame(self, frame: Frame, total: int) -> None:
        self._append(frame, total, _FRAME_OBJECT_BYTES + len(frame.text))

    def _append(self, item: ObservedEvent | Frame, total: int, size: int) -> None:
        if self._blocks[-1].bytes > self._block_bytes:
            self._blocks.append(FrameBlock(self._total))
        self._blocks[-1].add(item, total, size)
        self._total = total
        self._bytes += size

    def _trim(self) -> None:
        while self._bytes > self._max_bytes and len(self._blocks) > 1:
            self._bytes -= self._blocks.pop(0).bytes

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
            return self._chunks(self._total if from_now else 0, kinds, None)
        if not (match := _ID.fullmatch(last_id)):
            raise ValueError("Last-Event-ID or `after` is not an id that this stream sent")
        epoch, total, seq, producer = match.groups()
        if epoch != self._epoch:
            return self._chunks(self._oldest, kinds, (producer, int(seq)))
        if int(total) > self._total:
            raise ValueError("Last-Event-ID or `after` is ahead of this stream")
        return self._chunks(int(total), kinds, None)

    async def _chunks(
        self, total: int, kinds: frozenset[str] | None, resume: tuple[str, int] | None
    ) -> AsyncGenerator[bytes, None]:
        owed = 0
        while total < self._total or not self._ended:
            if total == self._total:
                await self._wait()
                continue
            if total < self._oldest:
                self._count_skipped(self._oldest - total)
                owed += self._oldest - total
            parts = self._next_parts(total)
            total = parts[-1][0].totals[-1]
            if kinds is None and resume is None and not owed:
                chunk = b"".join([block.text_from(start) for block, start in parts])
            else:
                texts = []
                for block, start in parts:
                    for text, kind, producer, seq, missed in block.frames_from(start):
                        if resume and producer == resume[0] and seq:
                            ahead = seq - resume[1]
                            if ahead >= 0:
                                resume = None
                            if ahead <= 0:
                                continue
                            # The client's event is not held, so only numbers tell what it lacks.
                            owed += ahead - 1 - missed
                        if kinds is None or kind in kinds or kind in _NEVER_FILTERED:
                            texts.append(wire.add_missed(bytes(text), owed) if owed else text)
                            owed = 0
                        else:
                            owed += missed
                chunk = b"".join(texts)
            yield chunk
        if owed:
            yield wire.loss_notice(self._id(self._total), owed)

    def _next_parts(self, total: int) -> list[tuple[FrameBlock, int]]:
        """The encoded blocks of the chunk after that place, each with its first frame's number."""
        first = len(self._blocks) - 1
        if total < self._blocks[first].totals[0]:
            first = bisect.bisect_right(self._blocks, total, key=lambda block: block.totals[-1])
        # Take two blocks, so that a client that keeps up gets everything when one has just filled.
        blocks = self._blocks[first : first + 2]
        for block in blocks:
            self._bytes += block.encode(self._id)
        return [(block, bisect.bisect_left(block.totals, total)) for block in blocks]

    async def _wait(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
