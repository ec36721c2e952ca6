"""Say what input is that is no model stream."""

from __future__ import annotations

from typing import Any

from pyobserver.events.jsontext import loads
from pyobserver.streams.reply import FOLDS
from pyobserver.streams.shapes import error_message, fields

_MAGIC = {
    b"\x1f\x8b": "gzip data; decompress it first, as curl --compressed does",
    b"\x28\xb5\x2f\xfd": "zstd data; decompress it first",
    b"PK\x03\x04": "a zip archive",
    b"%PDF": "a PDF file",
    b"\x89PNG": "a PNG image",
}


def excerpt(data: bytes) -> str:
    """The start of some input, quoted so that a terminal takes it as text."""
    return repr(data[:160].decode(errors="replace").strip()) + ("..." if len(data) > 160 else "")


def json_or_none(data: bytes) -> Any:
    try:
        return loads(data)
    except ValueError:
        return None


def reported_error(data: bytes) -> str:
    """The message, if this is the JSON that an API sends for a failed request."""
    body = json_or_none(data)
    body = fields(body[-1] if isinstance(body, list) and body else body)
    if error := body.get("error") or body.get("detail"):
        return error_message(error)
    return error_message(body) if isinstance(body.get("message"), str) else ""


def looks_like(data: bytes) -> str:
    """Describe input, given as its lines, in which no line was an event."""
    data = data.strip()
    if not data:
        return "the input is empty, or has only comments and no event"
    for magic, name in _MAGIC.items():
        if data.startswith(magic):
            return f"it looks like {name}"
    if b"\0" in data[:1024]:
        is_bedrock = b":event-type" in data[:1024]
        return f"it looks like {'an AWS event stream, in ' if is_bedrock else ''}binary data"
    if data.startswith(b"HTTP/"):
        status = excerpt(data.partition(b"\n")[0])
        error = reported_error(data[data.find(b"\n{") + 1 :])
        return f"it looks like an HTTP response, {status}, with " + (error or "no events")
    if data.startswith(b"<"):
        return f"it looks like HTML or XML: {excerpt(data[max(data.find(b'<title'), 0) :])}"
    if data.startswith((b"{", b"[")):
        return f"it looks like {_kind_of_json(data)}"
    return f"it looks like plain text: {excerpt(data)}"


def _kind_of_json(data: bytes) -> str:
    if error := reported_error(data):
        return f"a JSON error body: {error}"
    body = json_or_none(data)
    if body is None and json_or_none(data.partition(b"\n")[0]) is not None:
        return f"JSON lines, not server-sent events: {excerpt(data)}"
    if isinstance(body, list) and body and FOLDS["gemini"].recognizes(fields(body[0])):
        return "Gemini's JSON array; add alt=sse to the request's URL"
    for name, fold in FOLDS.items():
        if fold.recognizes(fields(body)):
            return f"a whole {name} reply in JSON; ask for a stream, or use read_reply()"
    return f"JSON, not server-sent events: {excerpt(data)}"
