"""Get at the end of a reply where the `openai` and `anthropic` SDKs keep it from their reader."""

from __future__ import annotations

import re
import sys
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from itertools import filterfalse
from types import MethodType
from typing import Any

from pyobserver import _later
from pyobserver._signals import suppress_own
from pyobserver.host.cancellation import CancellationToken
from pyobserver.streams.guard import CancelGuard

# The closing events follow at once, so this wait is spent only on a server that has stalled.
CLOSING_EVENTS_WAIT_S = 2.0
_HIDE_DONE = ("openai", "groq", "cerebras", "together")
_DONE = re.compile(rb"[\r\n]data: ?\[DONE\]")
# So many chunks hold the last event even if each is one byte.
_KEPT_CHUNKS = len(b"\r\ndata: [DONE]\r\n\r\n")


class DoneListener:
    """Tells a stream that ended with `[DONE]` from one that broke off. The SDK ends both alike."""

    def __init__(self) -> None:
        self._tail: deque[bytes] = deque(maxlen=_KEPT_CHUNKS)

    def listen_to(self, stream: Any) -> None:
        """Keep the latest bytes that the stream's decoder is given, if it has not begun."""
        if type(stream).__module__.partition(".")[0] not in _HIDE_DONE:
            return
        if (decoder := getattr(stream, "_decoder", None)) is None:
            return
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

    @property
    def has_heard_it(self) -> bool:
        return _DONE.search(b"".join(self._tail)) is not None

    def _noting(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        # A generator would put our frame under a blocked read, and `hang_up` leaves those alone.
        # Every chunk passes the filter, since `append` returns None.
        return filterfalse(self._tail.append, chunks)

    async def _noting_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            self._tail.append(chunk)
            yield chunk


def items_left_by(helper: Any) -> Any:
    """The unread items of a `.stream()` helper that has raised on its own, or else None.

    With a schema, a helper raises as soon as the text turns out not to fit, as it does when it was
    cut at the token limit. The finish reason or the usage is then still to come.
    """
    raw = getattr(helper, "_raw_stream", None)
    if raw is None or not isinstance(sys.exc_info()[1], Exception | None):
        return None
    steps = getattr(helper, "_iterator", None)
    has_ended = getattr(steps, "gi_frame", getattr(steps, "ag_frame", True)) is None
    return getattr(raw, "_iterator", None) if has_ended else None


def read_briefly(items: Any, wants_more: Callable[[Any], bool], token: CancellationToken) -> None:
    """Show items to `wants_more` until it says no, they end or fail, or the time is up."""
    with suppress_own(Exception), _time_limit(token):
        for item in items:
            if not wants_more(item):
                break


async def aread_briefly(
    items: Any, wants_more: Callable[[Any], bool], token: CancellationToken
) -> None:
    with suppress_own(Exception), _time_limit(token):
        async for item in items:
            if not wants_more(item):
                break


def _time_limit(token: CancellationToken) -> CancelGuard:
    guard = CancelGuard(token.child())
    _cancel_at(time.monotonic() + CLOSING_EVENTS_WAIT_S, weakref.ref(guard))
    return guard


def _cancel_at(deadline: float, reference: weakref.ref[CancelGuard]) -> None:
    """It waits in short steps, since one long delay would hold up all later delayed work."""
    if (guard := reference()) is None:
        return
    if time.monotonic() < deadline:
        _later.leave(partial(_cancel_at, deadline, reference), delay_s=0.02)
    else:
        guard.token.cancel()
