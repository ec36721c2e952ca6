"""Hand the bytes of a streamed reply to the parser that their start calls for."""

from __future__ import annotations

from collections.abc import Callable

from pyobserver.events.contexts import ResponseContext
from pyobserver.streams.bedrock.frames import PRELUDE_BYTES, FrameParser, begins_a_frame
from pyobserver.streams.reply import Reply
from pyobserver.streams.sse import Chunk, SseParser, as_bytes


class BodyParser:
    """`feed(chunk)` returns whether the reply is over. It changes once the parser is chosen."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._head = b""
        self._sse = SseParser(reply)
        self._is_text = True
        self.feed: Callable[[Chunk], bool] = self._choose

    def _choose(self, chunk: Chunk) -> bool:
        head = self._head = self._head + as_bytes(chunk)
        # A frame begins with the high byte of its length, which is 0 or 1. No text does.
        if len(head) < PRELUDE_BYTES and head[:1] <= b"\x01":
            return False
        self._head = b""
        if begins_a_frame(head):
            frames, self._is_text = FrameParser(self._reply), False
            self.feed = lambda chunk: frames.feed(as_bytes(chunk))
        else:
            self.feed = self._sse.feed
        return self.feed(head)

    def flush(self) -> None:
        """The bytes have ended. An event that was left open may still be whole; a frame is not."""
        if self._is_text and not self._sse.feed(self._head):
            self._sse.flush()

    def finish(self) -> ResponseContext:
        if self._is_text:
            self._sse.report_stray_lines()
        self._reply.end()
        return self._reply.result()
