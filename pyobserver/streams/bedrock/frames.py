"""Split the bytes of an AWS event stream, cut anywhere, and hand each event to a reply."""

from __future__ import annotations

import zlib
from typing import Any

from pyobserver._signals import let_handlers_pass
from pyobserver.events.jsontext import loads
from pyobserver.streams.diagnosis import excerpt, reported_error
from pyobserver.streams.reply import Reply

# A frame begins with its length, the length of its headers, and a checksum of these two.
PRELUDE_BYTES = 12
# AWS allows a payload of 24 MiB and headers of 128 KiB.
MAX_FRAME_BYTES = 25 << 20


def begins_a_frame(data: bytes | bytearray) -> bool:
    return zlib.crc32(data[:8]).to_bytes(4, "big") == data[8:PRELUDE_BYTES]


class FrameParser:
    """botocore decodes and checks each frame.

    We give it one whole frame at a time, since it copies all that it holds at every step.
    """

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._unread = bytearray()

    def feed(self, chunk: bytes) -> bool:
        """Returns whether the reply is over."""
        try:
            from botocore import eventstream  # type: ignore[import-untyped]
        except ModuleNotFoundError:
            return self._refuse(
                "reading an AWS event stream needs botocore: "
                "in pyobserver's clone, pip install '.[bedrock]'"
            )
        unread = self._unread
        unread += chunk
        while len(unread) >= PRELUDE_BYTES:
            length = int.from_bytes(unread[:4], "big")
            if not begins_a_frame(unread) or length <= PRELUDE_BYTES:
                return self._refuse("a frame of the AWS event stream is damaged at its start")
            if length > MAX_FRAME_BYTES:
                return self._refuse(f"a frame is over the limit of {MAX_FRAME_BYTES >> 20} MiB")
            if len(unread) < length:
                break
            decoder = eventstream.EventStreamBuffer()
            decoder.add_data(bytes(unread[:length]))
            del unread[:length]
            try:
                frame = next(decoder)
            except Exception as error:  # Bad headers raise whatever unpacking them does.
                let_handlers_pass(error)
                return self._refuse(f"a frame of the AWS event stream is damaged: {error}")
            if self._take(frame.headers, frame.payload):
                return True
        return False

    def _take(self, headers: dict[str, Any], payload: bytes) -> bool:
        if headers.get(":message-type") in ("exception", "error"):
            name = headers.get(":exception-type") or headers.get(":error-code")
            message = headers.get(":error-message") or reported_error(payload) or excerpt(payload)
            return self._refuse(f"{message} ({name})")
        try:
            event = {headers.get(":event-type"): loads(payload or b"{}")}
        except ValueError:
            return self._refuse(f"an event of the reply is not JSON: {excerpt(payload)}")
        return not self._reply.fold.skim(event) and self._reply.take(event)

    def _refuse(self, message: str) -> bool:
        self._reply.fail(message)
        return True
