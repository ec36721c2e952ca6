"""Says in a user's words why a line of a recording cannot be read."""

from __future__ import annotations

import codecs
import json
import re

_CONFLICT_MARK = re.compile(rb"([<=>|])\1{6}")
# The starts of files that people find where they expected a recording.
_OTHER_KINDS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "is in UTF-32: save it as UTF-8",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{"): "is in UTF-16: save it as UTF-8",
    (b"version https://git-lfs",): "is a Git LFS pointer, not the recording: run `git lfs pull`",
    (b"\x1f\x8b",): "is compressed with gzip: unpack it",
    (b"interactions:",): "is not a recording, but a cassette of VCR.py: record it again",
}


def other_kind(first_line: bytes) -> str:
    """What else the file is, as the rest of a sentence. Empty if it may be a recording."""
    for starts, kind in _OTHER_KINDS.items():
        if first_line.startswith(starts):
            return kind
    if first_line.lstrip().startswith(b"{") or _CONFLICT_MARK.match(first_line):
        return ""
    start = first_line[:40].decode(errors="replace")
    return f"is not a recording, but another kind of file, which starts with {start!r}"


def cause(line: bytes, error: ValueError) -> str:
    """Why `line` is not JSON."""
    if _CONFLICT_MARK.match(line):
        return "it is the mark of a merge conflict: keep one side, or record it again"
    if line.strip() == b"{":
        return "its JSON is spread over several lines, as by a formatter: each must stay whole"
    if isinstance(error, UnicodeDecodeError) and error.end < len(line):
        return f"byte {error.start + 1} is not UTF-8: save the file as UTF-8"
    if line.lstrip().startswith(b"{") and _ends_early(error):
        return "it is cut off: restore the file, or record it again"
    where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
    return f"it is not JSON{where}"


def _ends_early(error: ValueError) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return isinstance(error, UnicodeDecodeError)
    # The parser points at the start of the string, word or number that it could not finish.
    rest = error.doc[error.pos :].strip()
    return error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]*", rest) is not None
