"""Decompresses gzip as its bytes come. The `gzip` module would block on a pipe within a read."""

from __future__ import annotations

import zlib
from collections.abc import Callable

MAGIC = b"\x1f\x8b"
# Damage loses all the output of the step that meets it, so the steps are small.
STEP_BYTES = 8 << 10
_WITH_GZIP_HEADER = 16 + zlib.MAX_WBITS


class Inflater:
    """Both its `read` and the one it is given return None for "nothing yet" and b"" at the end."""

    def __init__(self, head: bytes, read: Callable[[int], bytes | None]) -> None:
        self._packed, self._read = head, read
        self._member: zlib._Decompress | None = None

    def read(self, max_bytes: int) -> bytes | None:
        """Raises EOFError if the file is cut, and zlib.error if it is damaged."""
        while True:
            # Another member may follow, after any number of zeros.
            if self._member is None and (packed := self._packed.lstrip(b"\0")):
                self._member, self._packed = zlib.decompressobj(_WITH_GZIP_HEADER), packed
            if (member := self._member) is not None:
                chunk = member.decompress(self._packed, max_bytes)
                self._packed = member.unused_data if member.eof else member.unconsumed_tail
                self._member = None if member.eof else member
                if chunk:
                    return chunk
                if member.eof:
                    continue
            if not (more := self._read(STEP_BYTES)):
                if more is not None and self._member is not None:
                    raise EOFError("it ends before its gzip stream does")
                return more
            self._packed = more
