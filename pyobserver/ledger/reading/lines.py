"""Reads one file of a ledger, however it was saved, as blocks of whole lines in UTF-8."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import re
import stat
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from pyobserver.ledger.names import MAX_ROW_BYTES
from pyobserver.ledger.reading.documents import TOO_LONG, DocumentSplitter

_CHUNK_BYTES = 128 << 10
_HEAD_BYTES = 512
_GZIP_MAGIC = b"\x1f\x8b"
# What `jq -s` and `jq .` write: an array of rows, or rows that spread over several lines.
_DOCUMENT = re.compile(rb'\s*(?:\[\s*(?:\{|\]\s*\Z)|\{\s*\n[ \t]*")')


def takes_appended_lines(head: bytes) -> bool:
    """Whether a file that starts so is still read rightly with lines of UTF-8 at its end."""
    head = head.removeprefix(codecs.BOM_UTF8)
    is_packed, ends_lines_by_cr = head.startswith(_GZIP_MAGIC), b"}\r{" in head
    return not (is_packed or ends_lines_by_cr or _DOCUMENT.match(head)) and _codec(head) == "utf-8"


def _codec(head: bytes) -> str:
    # A power cut can leave zeros at the start, which are no sign of UTF-32.
    return json.detect_encoding(head) if head[:4].strip(b"\0") else "utf-8"


class Block(NamedTuple):
    """Lines of which the first has the number `line`, or the `fault` that stands in their place."""

    path: str
    line: int
    text: bytes
    fault: str = ""


class Part:
    """An open file. `blocks` may be called again when it has grown."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._raw = open(path, "rb")  # noqa: SIM115
        self._stream: io.BufferedIOBase | None = None
        self._is_regular = stat.S_ISREG(self.status().st_mode)
        self._raw_head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._splitter: DocumentSplitter | None = None
        self._ends_lines_by_cr = False
        self._unfinished = bytearray()
        self._is_skipping = False
        self._is_broken = False
        self.bytes_read = 0
        self.lines_read = 0
        self.first_line: int | None = None
        """A hash of it, by which the part is known again under another name or compressed."""

    def status(self) -> os.stat_result:
        return os.fstat(self._raw.fileno())

    def close(self) -> None:
        self._raw.close()

    @property
    def is_mid_line(self) -> bool:
        return bool(self._unfinished)

    def was_emptied(self) -> bool:
        """Whether it no longer starts as it did, as after logrotate's `copytruncate`."""
        if not self._is_regular:
            return False
        head = os.pread(self._raw.fileno(), len(self._raw_head), 0)
        return head != self._raw_head or self.status().st_size < self.bytes_read

    def blocks(self) -> Iterator[Block]:
        """The whole lines that have come since the last call."""
        while not self._is_broken:
            try:
                chunk = self._read()
            except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
                self._is_broken = True
                self._unfinished.clear()
                yield self._fault(f"the file is cut or damaged from here on: {error}")
                return
            if chunk is None:
                return
            if self._splitter is None:
                yield from self._lines(chunk)
            else:
                yield from (Block(self.path, *row) for row in self._splitter.feed(chunk))

    def rest(self) -> Iterator[Block]:
        """What is left when no more will come."""
        if self._splitter is not None:
            yield from (Block(self.path, *row) for row in self._splitter.end())
        elif self._unfinished:
            yield from self._lines(b"\n")

    def _read(self) -> bytes | None:
        if is_first := self._stream is None:
            if not (head := self._raw.peek(_HEAD_BYTES)[:_HEAD_BYTES]):
                return None
            self._raw_head = head
            self._stream = (
                gzip.GzipFile(fileobj=self._raw) if head[:2] == _GZIP_MAGIC else self._raw
            )
        assert self._stream is not None
        chunk = self._stream.read1(_CHUNK_BYTES)
        if not chunk or self.was_emptied():
            return None
        self.bytes_read = self._raw.tell() if self._is_regular else self.bytes_read + len(chunk)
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
        block = Block(self.path, self.lines_read + 1, text)
        self.lines_read += text.count(b"\n")
        yield block

    def _fault(self, reason: str) -> Block:
        return Block(self.path, self.lines_read + 1, b"", reason)
