"""Read the end of a reply at which a `.stream()` helper of `openai` or `anthropic` has raised."""

from __future__ import annotations

import contextvars
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

from pyobserver import _later
from pyobserver._signals import suppress_own
from pyobserver.host.cancellation import CancellationToken
from pyobserver.streams.guard import CancelGuard

# The closing events follow at once, so this wait is spent only on a server that has stalled.
CLOSING_EVENTS_WAIT_S = 2.0
_NO_ITEM = object()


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


def read_briefly(
    helper: Any, items: Any, wants_more: Callable[[Any], bool], token: CancellationToken
) -> None:
    """Show items to `wants_more` until it says no, they end or fail, or the time is up."""
    with suppress_own(Exception), (limit := _time_limit(token)):
        for item in items if _can_be_woken(helper) else _fetched_aside(items, limit.token):
            if not wants_more(item) or limit.token.cancelled:
                break


async def aread_briefly(
    items: Any, wants_more: Callable[[Any], bool], token: CancellationToken
) -> None:
    with suppress_own(Exception), (limit := _time_limit(token)):
        async for item in items:
            if not wants_more(item) or limit.token.cancelled:
                break


def _can_be_woken(helper: Any) -> bool:
    """A guard ends a blocked read by shutting its socket down, which HTTP/2 shares with others."""
    response = helper._raw_stream.response
    return bool(response.http_version == "HTTP/1.1" and response.extensions.get("network_stream"))


def _fetched_aside(items: Iterator[Any], token: CancellationToken) -> Iterator[Any]:
    """Fetch each item on another thread, so that the caller's need not wait for a stalled read."""
    fetched: SimpleQueue[object] = SimpleQueue()

    def fetch() -> None:
        item = _NO_ITEM
        with suppress_own(Exception):
            item = next(items)
        fetched.put(item)

    token._listen(partial(fetched.put, _NO_ITEM))
    while not token.cancelled:
        threading.Thread(target=contextvars.copy_context().run, args=(fetch,), daemon=True).start()
        if (item := fetched.get()) is _NO_ITEM:
            return
        yield item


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
