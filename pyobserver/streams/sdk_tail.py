"""Read in a stream's last bytes what the `openai` SDK keeps from its reader."""

from __future__ import annotations

import re
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import filterfalse, groupby
from types import MethodType
from typing import Any

from pyobserver.streams.diagnosis import json_or_none
from pyobserver.streams.reply import Reply
from pyobserver.streams.shapes import Fields, fields
from pyobserver.streams.sse import SseParser

_HIDE_DONE = ("openai", "groq", "cerebras", "together")
_DONE = re.compile(rb"[\r\n]data: ?\[DONE\]")
_ERROR_LINE = re.compile(rb"error:|event: ?error$")
# So many chunks hold the last event even if each is one byte.
_KEPT_CHUNKS = len(b"\r\ndata: [DONE]\r\n\r\n")


class SdkTail:
    """The SDK ends a stream alike after `[DONE]`, after a break, and after some kinds of error."""

    def __init__(self) -> None:
        # The tail's first line may be cut, and is never read. So the stream's must not be it.
        self._tail = deque((b"\n",), _KEPT_CHUNKS)

    @classmethod
    def of(cls, stream: Any) -> SdkTail | None:
        """Keep the latest bytes that the stream's decoder is given, if it has not begun."""
        if type(stream).__module__.partition(".")[0] not in _HIDE_DONE:
            return None
        if (decoder := getattr(stream, "_decoder", None)) is None:
            return None
        self = cls()
        is_async = hasattr(stream, "__aiter__")
        name = "aiter_bytes" if is_async else "iter_bytes"
        noting: Callable[[Any], object] = self._noting_async if is_async else self._noting
        # Asking for `vars(decoder)` would slow down the SDK's every use of its attributes.
        if not isinstance(earlier := getattr(decoder, name), MethodType):  # Another tap listens.
            setattr(decoder, name, lambda chunks: earlier(noting(chunks)))
        else:
            # The reference is weak so that the decoder does not wait for the cycle collector.
            decode, owner = getattr(type(decoder), name), weakref.ref(decoder)
            setattr(decoder, name, lambda chunks: decode(owner(), noting(chunks)))
        return self

    def show_to(self, reply: Reply, error: BaseException | None) -> None:
        """The stream has ended, or has raised `error`. Give the reply what the SDK kept from it."""
        fold, tail = reply.fold, b"".join(self._tail)
        if b"error" in tail:
            lines = tail.splitlines()
            if error is not None:
                # The SDK raises at an error event, though it may hold the usage that follows.
                fold.sent_usage = _last_usage(lines) or fold.sent_usage
            if not fold.error and (event := _first_error_event(lines)):
                SseParser(reply).feed(event)
        if error is None and not reply.is_complete and _DONE.search(tail):
            reply.take_done()

    def _noting(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        # A generator would put our frame under a blocked read, and `hang_up` leaves those alone.
        # Every chunk passes the filter, since `append` returns None.
        return filterfalse(self._tail.append, chunks)

    async def _noting_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self._tail.append(chunk)
            yield chunk


def _first_error_event(lines: list[bytes]) -> bytes:
    """The SDK drops llama.cpp's `error:` line, and the name of an `event: error`."""
    for _, group in groupby(lines[1:], bool):
        event = list(group)
        if any(map(_ERROR_LINE.match, event)):
            return b"\n".join([*event, b"\n"])
    return b""


def _last_usage(lines: list[bytes]) -> Fields:
    for line in reversed(lines):
        if line.startswith(b"data:") and b'"usage"' in line:
            event = fields(json_or_none(line[5:]))
            if usage := fields(event.get("usage") or fields(event.get("response")).get("usage")):
                return usage
    return {}
