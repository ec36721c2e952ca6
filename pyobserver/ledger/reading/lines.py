"""Reads one file of a ledger, however it was saved, as blocks of whole lines in UTF-8."""

from __future__ import annotations

import codecs
import json
import os
import re
import select
import stat
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyobserver.ledger.names import MAX_ROW_BYTES
from pyobserver.ledger.origins import Origin, origin_of
from pyobserver.ledger.reading import inflating
from pyobserver.ledger.reading.documents import TOO_LONG, DocumentSplitter, Found

_CHUNK_BYTES = 128 << 10
_HEAD_BYTES = 512
# What `jq -s` and `jq .` write: an array of rows, or rows that spread over several lines.
_DOCUMENT = re.compile(rb'\s*(?:\[\s*(?:\{|\]\s*\Z)|\{\s*\n[ \t]*")')


def takes_appended_lines(head: bytes) -> bool:
    """Whether lines of UTF-8 can be appended to a file that starts with `head`, and still read."""
    head = head.removeprefix(codecs.BOM_UTF8)
    is_packed, ends_lines_by_cr = head.startswith(inflating.MAGIC), b"}\r{" in head
    return not (is_packed or ends_lines_by_cr or _DOCUMENT.match(head)) and _codec(head) == "utf-8"


def _codec(head: bytes) -> str:
    # A power cut can leave zeros at the start, which are no sign of UTF-32.
    return json.detect_encoding(head) if head[:4].strip(b"\0") else "utf-8"


class Block(NamedTuple):
    """Whole lines of a file, the first of which is number `line`, or a `fault` in their place."""

    path: str
    line: int
    text: bytes
    fault: str = ""
    origin: Origin | None = None
    row: int = 0
    """How many rows of its file come before it. That is `line - 1`, unless rows are indented."""

    def lines(self) -> list[bytes]:
        return self.text.split(b"\n")[:-1]

    def without(self, count: int) -> Block:
        """All but its first `count` lines."""
        text = self.text.split(b"\n", count)[-1]
        return self._replace(line=self.line + count, row=self.row + count, text=text)


def _open_at_once(path: str, flags: int) -> int:
    """Open without blocking, since opening a FIFO would wait for its writer."""
    return os.open(path, flags | os.O_NONBLOCK)


class Part:
    """An open file. `blocks` may be called again when it has grown."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._raw = open(path, "rb", buffering=0, opener=_open_at_once)  # noqa: SIM115
        self._read_bytes: Callable[[int], bytes | None] = self._read_raw
        self._is_regular = stat.S_ISREG(self.status().st_mode)
        self._raw_head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._splitter: DocumentSplitter | None = None
        self._ends_lines_by_cr = False
        self._unfinished = bytearray()
        self._is_skipping = False
        self._is_broken = False
        self._documents = 0
        self.is_dry = False
        """Whether it is a pipe that is open and has nothing for now."""
        self.origin: Origin | None = None
        self.bytes_read = self.text_bytes = self.lines_read = 0
        self.first_line: int | None = None
        """A hash of the first line, which identifies the part after a rename or compression."""

    def status(self) -> os.stat_result:
        return os.fstat(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()

    @property
    def is_mid_line(self) -> bool:
        return bool(self._unfinished)

    def was_emptied(self) -> bool:
        """Whether the file no longer starts as it did, as after logrotate's `copytruncate`."""
        if not self._is_regular:
            return False
        head = os.pread(self._raw.fileno(), len(self._raw_head), 0)
        return head != self._raw_head or self.status().st_size < self.bytes_read

    def blocks(self) -> Iterator[Block]:
        """The whole lines that have come since the last call."""
        while not self._is_broken:
            try:
                chunk = self._read()
            except (EOFError, zlib.error, UnicodeError) as error:
                self._is_broken, self.is_dry = True, False
                self._unfinished.clear()
                yield self._fault(f"the file is cut or damaged from here on: {error}")
                return
            if chunk is None:
                return
            if self._splitter is None:
                yield from self._lines(chunk)
            else:
                yield from map(self._document, self._splitter.feed(chunk))

    def rest(self) -> Iterator[Block]:
        """What is left when no more will come."""
        if self._splitter is not None:
            yield from map(self._document, self._splitter.end())
        elif self._unfinished:
            yield from self._lines(b"\n")

    def _document(self, found: Found) -> Block:
        line, row, fault = found
        self.origin = self.origin or origin_of(row)
        self._documents += 1
        return Block(self.path, line, row and row + b"\n", fault, self.origin, self._documents - 1)

    def _read_raw(self, max_bytes: int) -> bytes | None:
        if not self._is_regular:
            poller = select.poll()
            poller.register(self._raw, select.POLLIN)
            self.is_dry = not poller.poll(0)
        chunk = None if self.is_dry else self._raw.read(max_bytes)
        self.is_dry = chunk is None
        self.bytes_read += len(chunk or b"")
        return chunk

    def _read_head(self) -> bytes | None:
        if not (head := self._read_raw(min(inflating.STEP_BYTES, _CHUNK_BYTES))):
            return None
        self._raw_head = head[:_HEAD_BYTES]
        if not head.startswith(inflating.MAGIC):
            return head + (self._read_raw(_CHUNK_BYTES) or b"")
        self._read_bytes = inflating.Inflater(head, self._read_raw).read
        return self._read_bytes(_CHUNK_BYTES)

    def _read(self) -> bytes | None:
        chunk = self._read_bytes(_CHUNK_BYTES) if self._raw_head else self._read_head()
        if not chunk or self.was_emptied():
            return None
        is_first = not self.text_bytes
        self.text_bytes += len(chunk)
        if is_first and (name := _codec(chunk)) != "utf-8":
            if name == "utf-8-sig":
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
            else:
                self._decoder = codecs.getincrementaldecoder(name)("surrogatepass")
        if self._decoder is not None:
            chunk = self._decoder.decode(chunk).encode("utf-8", "surrogatepass")
        if is_first:
            self._ends_lines_by_cr = b"}\r" in chunk and b"\n" not in chunk
            self._splitter = DocumentSplitter() if _DOCUMENT.match(chunk) else None
        return chunk.replace(b"\r", b"\n") if self._ends_lines_by_cr else chunk

    def _lines(self, chunk: bytes) -> Iterator[Block]:
        first_end = chunk.find(b"\n") + 1
        if len(self._unfinished) + (first_end or len(chunk)) > MAX_ROW_BYTES:
            self._unfinished.clear()
            self._is_skipping = True
            yield self._fault(TOO_LONG)
        if self._is_skipping:
            if not first_end:
                return
            self._is_skipping = False
            self.lines_read += 1
            chunk = chunk[first_end:]
        if not (end := chunk.rfind(b"\n") + 1):
            self._unfinished += chunk
            return
        text = b"".join((self._unfinished, memoryview(chunk)[:end]))
        self._unfinished = bytearray(chunk[end:])
        if self.first_line is None:
            self.first_line = hash(text[: text.index(b"\n")])
        self.origin = self.origin or origin_of(text)
        block = Block(self.path, self.lines_read + 1, text, "", self.origin, self.lines_read)
        self.lines_read += text.count(b"\n")
        yield block

    def _fault(self, reason: str) -> Block:
        return Block(self.path, self.lines_read + 1, b"", reason, self.origin, self.lines_read)
