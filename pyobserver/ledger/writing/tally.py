"""Counts what a ledger holds, so that each new file can say what came before it."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import os

from pyobserver._core import Outbox, count_rows
from pyobserver._signals import suppress_own
from pyobserver.ledger.names import MAX_ROW_BYTES
from pyobserver.ledger.origins import Origin, origin_of, with_origin
from pyobserver.ledger.reading.lines import Part, takes_appended_lines
from pyobserver.ledger.reading.parts import rotated_parts
from pyobserver.ledger.reading.places import end_of

# The run waits while other writers' rows are counted, so this is the most that is read. Beyond it,
# the next file gets no origin and the count starts again.
MAX_COUNTED_BYTES = 256 << 20
_CHUNK_BYTES = 1 << 20
_HEAD_BYTES = 512


class Tally:
    """Counts a file's rows.

    Our own are counted as they are written. Those of other writers are read from the file when it
    is rotated.
    """

    def __init__(self, live_path: str, outbox: Outbox) -> None:
        self._live_path = live_path
        self._outbox = outbox
        self._forget()

    def _forget(self) -> None:
        self._is_whole = self._is_newest = False
        self._outbox.set_tally(0, 0, 0)
        self._origin: Origin | None = None
        self._head = b""

    def note_start(self) -> None:
        """Learn the origin of a file that we began. The outbox counts the rows that we write."""
        if self._outbox.has_new_start:
            self._is_whole = self._is_newest = False
            self._read_start(self._outbox.fd)
            self._outbox.has_new_start = False

    def _read_start(self, fd: int) -> None:
        lines = _lines_at(fd, 0, _HEAD_BYTES)
        self._origin = origin_of(lines.removeprefix(codecs.BOM_UTF8))
        self._head = lines[:_HEAD_BYTES]

    def finish(self, fd: int, *, is_newest: bool) -> None:
        """Count the rest of a file that was moved.

        `is_newest` says that no other file can have been begun since.
        """
        if not (head := os.pread(fd, _HEAD_BYTES, 0)):
            return
        if not head.startswith(self._head):
            self._forget()
        size, rows, missed = self._outbox.tally
        if not takes_appended_lines(head) or os.fstat(fd).st_size - size > MAX_COUNTED_BYTES:
            return
        if not size:
            self._read_start(fd)
        while lines := _lines_at(fd, size, _CHUNK_BYTES):
            line_ends, more_missed = count_rows(lines)
            size, missed = size + len(lines), missed + more_missed
            rows += line_ends + (not lines.endswith(b"\n"))
        self._outbox.set_tally(size, rows, missed)
        self._is_whole, self._is_newest = True, is_newest

    def mark(self, lines: bytearray) -> None:
        """Add the origin to the first row of a new file, if another file came before it."""
        origin = self._origin and self._origin.plus(*self._outbox.tally[1:])
        if not self._is_newest:
            with suppress_own(OSError):
                origin = self._end_of_newest_part(origin)
        end = lines.index(b"\n")
        if origin and len(row := with_origin(bytes(lines[:end]), origin)) < MAX_ROW_BYTES:
            lines[:end] = row

    def _end_of_newest_part(self, own: Origin | None) -> Origin | None:
        """The origin that follows the newest rotated part, or None if that is too large to count.

        `own` is the end of the last file that we wrote to, which may be deleted by now.
        """
        for path, _ in reversed(rotated_parts(self._live_path)):
            with contextlib.closing(Part(path)) as part:
                blocks = itertools.chain(part.blocks(), part.rest())
                first = list(itertools.islice(blocks, 1))
                if part.origin is None:
                    continue
                is_ours = part.origin == self._origin
                if is_ours and (self._is_whole or part.status().st_size == self._outbox.tally[0]):
                    return own
                if part.status().st_size > MAX_COUNTED_BYTES:
                    return None
                blocks = itertools.chain(first, blocks)
                end = end_of(part, itertools.takewhile(lambda _: _is_small(part), blocks))
                if end is None or not _is_small(part):
                    return None
                is_later = own and own.shares_ledger_with(end.part) and own > end.reached
                return own if is_later else end.reached
        return own


def _lines_at(fd: int, offset: int, count: int) -> bytes:
    """About `count` bytes of whole lines. Only the file's last line, or a huge one, is unended."""
    while len(text := os.pread(fd, count, offset)) == count and count < MAX_ROW_BYTES:
        if (end := text.rfind(b"\n") + 1) and not text[:end].isspace():
            return text[:end]
        count *= 4
    return text


def _is_small(part: Part) -> bool:
    return part.text_bytes <= MAX_COUNTED_BYTES
