"""Find what a reader is blocked on: the socket under a thread, or the future under a coroutine.

An SDK's stream hides these behind generators, and closing it wakes no read that has begun. The
reader's own stack leads to them whatever the SDK, and costs nothing until someone looks.
"""

from __future__ import annotations

import gc
import socket
import sys
from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

from pyobserver.host.cancellation import generator_of

_HTTP_CLIENTS = ("httpx", "requests.", "http.client")
# A recording and an observed client stand between a reader and its socket.
_PASS_READS_ON = (
    "pyobserver.effects",
    "pyobserver.integrations.client.reads",
    "pyobserver.integrations.client.steps",
)
# The awaitables of CPython that only step something else, and have no attribute that names it.
_STEPPERS = ("async_generator_asend", "anext_awaitable", "coroutine_wrapper", "FutureIter")


def frames_under(is_reader: Callable[[FrameType], bool]) -> list[FrameType] | None:
    """What the reader's frame has called, innermost first. None if it runs on no thread."""
    for top in sys._current_frames().values():
        frames: list[FrameType] = []
        frame: FrameType | None = top
        while frame is not None:
            if is_reader(frame):
                return frames
            frames.append(frame)
            frame = frame.f_back
    return None


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_in_request(frames: list[FrameType]) -> bool:
    """Whether an HTTP client has yet to return its response."""
    return any(
        frame.f_code.co_name in ("send", "getresponse")
        and _module_of(frame).startswith(_HTTP_CLIENTS)
        for frame in frames
    )


def hang_up(frames: list[FrameType]) -> bool:
    """End the read of these frames by shutting its socket down, if no other reply shares it."""
    modules = map(_module_of, frames)
    # If any other code of ours is on the stack, the read may be an observer's own.
    if any(m.startswith("pyobserver.") and not m.startswith(_PASS_READS_ON) for m in modules):
        return False
    found = next(filter(None, map(_socket_of, frames)), None)
    # A reader that has moved on may have given the connection back to its pool.
    if not isinstance(found, socket.socket) or frames[0] not in sys._current_frames().values():
        return False
    try:
        # `SSLSocket.shutdown` would also drop the TLS state that the reader is using.
        socket.socket.shutdown(found, socket.SHUT_RDWR)
    except OSError:
        return False
    return True


def _socket_of(frame: FrameType) -> object:
    name, module = frame.f_code.co_name, _module_of(frame)
    # A socket counts only under an HTTP client, since any other may be a database's.
    if name == "readinto" and module == "socket":
        is_http = frame.f_back and _module_of(frame.f_back).startswith(("http.client", "urllib3."))
        return getattr(frame.f_locals.get("self"), "_sock", None) if is_http else None
    # HTTP/2 is left out, since other requests share its connection.
    if name == "_receive_event" and module.startswith("httpcore") and module.endswith(".http11"):
        stream = getattr(frame.f_locals.get("self"), "_network_stream", None)
        return stream and stream.get_extra_info("socket")
    return None


def future_under(reader: object) -> Any:
    """The pending asyncio future that an awaitable, or the coroutine of a frame, waits for."""
    if (asyncio := sys.modules.get("asyncio")) is None:
        return None
    while reader is not None and not asyncio.isfuture(reader):
        reader = _awaited_by(reader)
    future: Any = reader
    return None if future is None or future.done() else future


def _awaited_by(waiter: object) -> object:
    if isinstance(waiter, FrameType):
        return generator_of(waiter)
    if isinstance(waiter, CoroutineType):
        return waiter.cr_await
    if isinstance(waiter, AsyncGeneratorType):
        return waiter.ag_await
    if isinstance(waiter, GeneratorType):
        return waiter.gi_yieldfrom
    if type(waiter).__name__ in _STEPPERS:
        return next((one for one in gc.get_referents(waiter) if not isinstance(one, type)), None)
    return None
