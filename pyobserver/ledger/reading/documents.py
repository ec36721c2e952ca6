"""Finds the rows in a JSON array, or in rows that were indented, without holding the whole file."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pyobserver.ledger.names import MAX_ROW_BYTES

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_BYTES >> 20} MiB"

# The number of the row's first line, the row on one line, and a fault if there is no row.
Found = tuple[int, bytes, str]

_BETWEEN_ROWS = re.compile(rb"[^\s,\[\]]")
_IN_ROW = re.compile(rb'"[^"\\\n]*"|["{}]')
_IN_STRING = re.compile(rb'\\.|["\n]|\\\Z')


class DocumentSplitter:
    """Splits rows by matching braces. Whether a row is valid JSON shows only when it is parsed."""

    def __init__(self) -> None:
        self._row = bytearray()
        self._carry = b""
        self._depth = 0
        self._in_string = False
        self._is_too_long = False
        self._line = self._row_line = 1
        self._stray_line = 0

    def feed(self, chunk: bytes) -> Iterator[Found]:
        text, self._carry, at = self._carry + chunk, b"", 0
        while at < len(text):
            if not self._depth:
                match = _BETWEEN_ROWS.search(text, at)
                start = match.start() if match else len(text)
                self._line += text.count(b"\n", at, start)
                if match is None:
                    return
                if match[0] != b"{":
                    yield from self._stray()
                    at = match.end()
                    continue
                at, self._row_line = start, self._line
            end = self._scan(text, at)
            self._line += text.count(b"\n", at, end)
            yield from self._collect(text[at : end - len(self._carry)])
            at = end

    def end(self) -> Iterator[Found]:
        if self._depth and not self._is_too_long:
            yield self._row_line, b"", "the file ends before this row does"

    def _stray(self) -> Iterator[Found]:
        if self._stray_line != self._line:
            self._stray_line = self._line
            yield self._line, b"", "a row must be a JSON object"

    def _scan(self, text: bytes, at: int) -> int:
        """Where the row ends, or the end of `text`."""
        while match := (_IN_STRING if self._in_string else _IN_ROW).search(text, at):
            token, at = match[0], match.end()
            if token == b'"' or token == b"\n":
                self._in_string = not self._in_string
            elif token == b"\\":
                self._carry = token
            elif token == b"{":
                self._depth += 1
            elif token == b"}":
                self._depth -= 1
                if not self._depth:
                    return at
        return len(text)

    def _collect(self, piece: bytes) -> Iterator[Found]:
        if not self._is_too_long:
            self._row += piece
            if len(self._row) > MAX_ROW_BYTES:
                self._is_too_long = True
                self._row.clear()
                yield self._row_line, b"", TOO_LONG
        if not self._depth:
            # Newlines become tabs. JSON treats the two alike: as white space between values, and as
            # an error inside a string.
            row = bytes(self._row).replace(b"\n", b"\t")
            self._row.clear()
            self._is_too_long = False
            yield self._row_line, row, ""
