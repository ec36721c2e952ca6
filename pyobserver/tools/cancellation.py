"""A request to stop, which any thread can make and any thread or task can wait for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from pyobserver import _later
from pyobserver._log import logger
from pyobserver._signals import let_handlers_pass
from pyobserver.host.steps import call_all, together


class ToolCancelled(Exception):
    """Raised by `raise_if_cancelled`. The gate reports it as `stopped`."""


class CancellationToken:
    """Once cancelled, it stays so. It takes no lock, so a signal handler may cancel it."""

    # A child knows its parent and not the reverse, so a session's token keeps no call alive.
    __slots__ = ("__weakref__", "_callbacks", "_cancelled", "_parent")

    def __init__(self) -> None:
        self._cancelled = False
        self._parent: CancellationToken | None = None
        self._callbacks: dict[Callable[[], None], None] = {}

    def child(self) -> CancellationToken:
        """A token that is cancelled with this one, and can also be cancelled alone."""
        child = CancellationToken()
        child._parent = self
        return child

    def cancel(self) -> None:
        self._cancelled = True
        if self._callbacks and _later.is_in_finaliser():
            # A callback may need a lock whose holder the finaliser has interrupted.
            _later.leave(together(self._callbacks))
        else:
            call_all(*self._callbacks)

    @property
    def cancelled(self) -> bool:
        token: CancellationToken | None = self
        while token is not None:
            if token._cancelled:
                return True
            token = token._parent
        return False

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise ToolCancelled("the call was cancelled")

    @contextlib.contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Inside this `with`, a cancellation calls `callback` once, on the thread that cancels.

        It is called on entry if the token is cancelled already. What it raises is logged.
        """
        unspent = [callback]

        def call_once() -> None:
            with contextlib.suppress(IndexError):
                # Popping is atomic, so of two threads that cancel only one calls.
                _call_logged(unspent.pop())

        lineage = [self]
        while (parent := lineage[-1]._parent) is not None:
            lineage.append(parent)
        try:
            for token in lineage:
                token._callbacks[call_once] = None
            if self.cancelled:
                call_once()
            yield
        finally:
            unspent.clear()
            for token in lineage:
                token._callbacks.pop(call_once, None)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until it is cancelled. False if `timeout` seconds passed first."""
        limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        latch = threading.Lock()
        latch.acquire()
        with self.on_cancel(latch.release):
            return latch.acquire(timeout=limit)

    async def wait_async(self, timeout: float | None = None) -> bool:
        """`wait` that leaves the event loop running."""
        import asyncio

        if self.cancelled:
            return True
        loop = asyncio.get_running_loop()
        woken = loop.create_future()
        with self.on_cancel(lambda: loop.call_soon_threadsafe(woken.set_result, None)):
            await asyncio.wait([woken], timeout=timeout)
        return self.cancelled

    def __repr__(self) -> str:
        return f"<CancellationToken{' (cancelled)' if self.cancelled else ''}>"


def _call_logged(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:
        let_handlers_pass(error)
        logger.exception("the cancellation callback %r raised", callback)
