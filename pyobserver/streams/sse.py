"""Split the bytes of server-sent events, cut anywhere, and hand each event to a reply."""

from __future__ import annotations

import codecs
import re
from typing import Any, TypeAlias

from pyobserver.events.jsontext import loads
from pyobserver.streams.diagnosis import excerpt, looks_like, reported_error
from pyobserver.streams.reply import NOT_A_MODEL, Reply

Chunk: TypeAlias = bytes | bytearray | memoryview | str
MAX_EVENT_BYTES = 64 << 20
MAX_PREAMBLE_BYTES = 1 << 20
_KEEP_ALIVES = (b"ping", b"keepalive", b"keep-alive", b"heartbeat")
_DONE_BYTES = len(" [DONE]")
_CR = ord("\r")
_RUN_TOGETHER = re.compile(rb"(?:data|event|id|retry)?:.*?data: ?[{\[]")
_NOT_JSON: Any = object()


class SseParser:
    """An event is taken as soon as its data is whole JSON, with or without the blank line."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._head: bytes | None = b""
        self._utf16: codecs.IncrementalDecoder | None = None
        self._unended = bytearray()
        self._after_cr = False
        self._is_between_events = False  # It is set only once the format is known.
        self._name = b""
        self._unnamed = b""  # The data that this event has had before any `event:` line.
        self._data = bytearray()
        self._stray = bytearray()
        self._saw_data = False
        self._preamble_bytes = 0

    def feed(self, chunk: Chunk) -> bool:
        """Returns whether the reply is over."""
        if type(chunk) is not bytes:
            chunk = as_bytes(chunk)
        if self._is_between_events and chunk[:5] == b"data:":
            # Most chunks are one event of one line, which changes nothing here.
            data, _, after = chunk[5:].partition(b"\n")
            is_one_line = after in (b"\n", b"\r\n") and _CR not in data[:-1]
            if is_one_line and _DONE_BYTES < len(data) < MAX_EVENT_BYTES:
                try:
                    event = loads(data)
                except ValueError:
                    pass
                else:
                    return not self._reply.fold.skim(event) and self._reply.take(event)
        self._is_between_events = False
        if self._head is not None or self._utf16:
            chunk = self._without_byte_order_mark(chunk)
        if not chunk:
            return False
        if self._after_cr or _CR in chunk:
            chunk = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._unended:
            lines[0] = bytes(self._unended) + lines[0]
            self._unended.clear()
        if self._take_lines(lines):
            return True
        if not rest:
            if lines and not (lines[-1] or self._after_cr or self._utf16):
                self._is_between_events = self._reply.is_detected
            return False
        self._unended += rest
        return len(self._unended) > MAX_EVENT_BYTES and self._refuse_size()

    def _without_byte_order_mark(self, chunk: bytes) -> bytes:
        if self._head is not None:
            chunk = self._head + chunk
            if len(chunk) < len(codecs.BOM_UTF8):
                self._head = chunk
                return b""
            self._head = None
            # Windows PowerShell saves redirected output so.
            if chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._utf16 = codecs.getincrementaldecoder("utf-16")("replace")
        if self._utf16:
            return self._utf16.decode(chunk).encode()
        return chunk.removeprefix(codecs.BOM_UTF8)

    def _take_lines(self, lines: list[bytes]) -> bool:
        reply = self._reply
        for line in lines:
            if not line:
                if self._end_event():
                    return True
            elif not reply.is_detected and self._is_past_preamble(line):
                return True
            elif (field := line[:6]) == b"event:":
                self._name = line[6:].strip()
            elif field == b"data: " or field[:5] == b"data:":
                if self._take_data(line[5:]):
                    return True
            elif field == b"error:" and (reply.is_detected or b"{" in line[6:8]):  # llama.cpp
                return self._take_error(line[6:])
            elif not field.startswith((b":", b"id:", b"retry:")):
                self._keep_stray(line)
        return False

    def _end_event(self) -> bool:
        if self._data:
            if self._take_gathered_data():
                return True
        elif self._name and self._unnamed and self._take_late_name():
            return True
        self._name = self._unnamed = b""
        return False

    def _take_data(self, data: bytes) -> bool:
        self._saw_data = True
        self._unnamed = b"" if self._name else data
        if self._data or not _DONE_BYTES < len(data) < MAX_EVENT_BYTES or self._name == b"error":
            return self._take_odd_data(data)
        try:
            event = loads(data)
        except ValueError:
            return self._take_odd_data(data)
        return not self._reply.fold.skim(event) and self._take_event(event)

    def _take_odd_data(self, data: bytes) -> bool:
        if len(self._data) + len(data) > MAX_EVENT_BYTES:
            return self._refuse_size()
        if not self._data:
            if data.strip() == b"[DONE]":
                self._reply.take_done()
                return True
            if (event := _parse(data)) is not _NOT_JSON:
                return self._take_error(data) if self._name == b"error" else self._take_event(event)
        self._data += data + b"\n"
        return False

    def _take_event(self, event: Any) -> bool:
        if self._name and type(event) is dict and "type" not in event:
            event["type"] = self._name.decode(errors="replace")
        return self._reply.take(event)

    def _take_late_name(self) -> bool:
        """An event's name may follow its data, which has then been taken without it."""
        reply, data = self._reply, self._unnamed
        if self._name == b"error":
            return self._report_error(data)
        # These formats ignore an event that has no type, so it can be taken again.
        if not reply.is_detected or reply.fold.format in ("anthropic", "openai-responses"):
            event = _parse(data)
            return type(event) is dict and "type" not in event and self._take_event(event)
        return False

    def _take_gathered_data(self, *, is_cut: bool = False) -> bool:
        """The data of several lines, or data that is not JSON."""
        data = bytes(self._data).strip()
        self._data.clear()
        if self._name == b"error":
            return self._take_error(data)
        if (event := _parse(data)) is not _NOT_JSON:
            return self._take_event(event)
        if not data or self._name in _KEEP_ALIVES or data.lower() in _KEEP_ALIVES:
            return False
        if self._reply.is_complete:
            return False
        if not (self._reply.is_detected or data.startswith(b"{")):
            self._reply.fail(f"{NOT_A_MODEL} stream: its events are not JSON: {excerpt(data)}")
        elif not is_cut:
            self._reply.fail(f"an event of the reply is not JSON: {excerpt(data)}")
        return True

    def _take_error(self, data: bytes) -> bool:
        event = _parse(data)
        if type(event) is dict:
            self._reply.take({**event, "type": event.get("type", "error")})
        return self._report_error(data)

    def _report_error(self, data: bytes) -> bool:
        self._reply.fail(reported_error(data) or f"the provider sent an error: {excerpt(data)}")
        return not self._reply.fold.goes_on_after_error

    def _keep_stray(self, line: bytes) -> None:
        if len(self._stray) < MAX_PREAMBLE_BYTES:
            self._stray += line[:MAX_PREAMBLE_BYTES] + b"\n"

    def _is_past_preamble(self, line: bytes) -> bool:
        """Whether so much has come that is no model's that we stop waiting."""
        if self._preamble_bytes > MAX_PREAMBLE_BYTES:
            return True
        if not line.startswith(b":"):
            self._preamble_bytes += len(line) + 1
        return False

    def _refuse_size(self) -> bool:
        if self._saw_data or self._unended.startswith(b"data:"):
            self._reply.fail(f"an event is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")
        else:
            self._keep_stray(bytes(self._unended[:MAX_PREAMBLE_BYTES]))
        return True

    def flush(self) -> None:
        """The bytes have ended: take the line and the event that were left open."""
        last_line = self._head or bytes(self._unended)
        if not self._reply.is_detected and _lacks_line_ends(last_line):
            self._reply.fail(
                "the stream has no line ends between its events: give its bytes as they come, "
                "with iter_bytes() or iter_content(), not iter_lines() or splitlines()"
            )
        elif last_line and self._take_lines([last_line]):
            return
        elif self._data:
            self._take_gathered_data(is_cut=True)
        else:
            self._take_lines([b""])

    def report_stray_lines(self) -> None:
        """The lines that were no events may say what went wrong."""
        if not self._saw_data:
            self._reply.fail(f"{NOT_A_MODEL} stream: {looks_like(bytes(self._stray))}")
        elif self._stray and (error := reported_error(bytes(self._stray))):
            self._reply.fail(error)  # Gemini breaks off with a bare JSON body.


def _lacks_line_ends(line: bytes) -> bool:
    return bool(_RUN_TOGETHER.match(line)) and _parse(line.removeprefix(b"data:")) is _NOT_JSON


def _parse(data: bytes) -> Any:
    try:
        return loads(data)
    except UnicodeDecodeError:
        return _parse(data.decode(errors="replace").encode())
    except ValueError:
        return _NOT_JSON


def as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode("utf-8", "surrogatepass")
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    raise TypeError(
        f"a chunk must be bytes or str, not {type(chunk).__name__}; for an SDK's stream use tap()"
    )
