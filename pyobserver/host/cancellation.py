"""A request to stop, which any thread can make and any thread or task can wait for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pyobserver import _core, _later
from pyobserver._log import logger
from pyobserver._signals import let_handlers_pass
from pyobserver.host.steps import Step, call_all, together

generator_of = _core.generator_of
"""The coroutine of a frame, or None. Through it, a cancellation finds the wait that it must end."""


class ToolCancelled(Exception):
    """Raised by `raise_if_cancelled`, and by the streams of a cancelled run.

    `by` and `reason` are those given to `cancel`. The gate reports this exception as `stopped`.
    """

    by = reason = ""

    def __init__(self, *args: object, by: str = "", reason: str = "") -> None:
        super().__init__(*args)
        self.by, self.reason = by, reason


Cancelled = ToolCancelled


class Cause(NamedTuple):
    """Who cancelled, and why. py_run_cancel.c reads `wording`, which follows "was cancelled"."""

    by: str
    reason: str
    wording: str

    @classmethod
    def of(cls, by: str, reason: str) -> Cause:
        for name, value in (("by", by), ("reason", reason)):
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a str, not {type(value).__name__}")
        return cls(by, reason, (f" by {by}" if by else "") + (f": {reason}" if reason else ""))


@_core.install_token
class CancellationToken(_core.TokenCore):
    """A request to stop.

    Once cancelled, it stays so. It takes no lock, so a signal handler may cancel it.
    """

    __slots__ = ("__weakref__",)

    def __init__(self) -> None:
        # This exists to refuse arguments, which the C base class would ignore.
        pass

    def child(self) -> CancellationToken:
        """A token that is cancelled with this one, and can also be cancelled alone."""
        return self._child()

    def cancel(self, by: str = "", reason: str = "") -> None:
        """Cancel the token, and call its `on_cancel` callbacks on this thread.

        `by` and `reason` say who cancels and why. If it is cancelled again, the first ones stay.
        """
        self._claim(Cause.of(by, reason))
        self._call_back()

    def _call_back(self) -> None:
        if self._callbacks and _later.is_in_finaliser():
            # A callback may need a lock whose holder the finaliser has interrupted.
            _later.leave(together(self._callbacks))
        else:
            call_all(*self._callbacks)

    @property
    def by(self) -> str:
        """Who cancelled this token or its ancestor. Empty if nobody did, or no name was given."""
        return cause.by if (cause := self._cause) else ""

    @property
    def reason(self) -> str:
        """Why it was cancelled. Empty if it was not, or nobody said."""
        return cause.reason if (cause := self._cause) else ""

    def raise_if_cancelled(self) -> None:
        # A subclass may define `cancelled` itself, as by a deadline. It then has no cause.
        if self.cancelled:
            cause = self._cause or Cause.of("", "")
            message = f"the call was cancelled{cause.wording}"
            raise ToolCancelled(message, by=cause.by, reason=cause.reason)

    @contextlib.contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Inside this `with`, a cancellation calls `callback` once, on the thread that cancels.

        If the token is cancelled already, `callback` is called on entry. What it raises is logged.
        """
        unspent = [callback]

        def call_once() -> None:
            with contextlib.suppress(IndexError):
                # Popping is atomic, so of two threads that cancel only one calls.
                _call_logged(unspent.pop())

        try:
            self._listen(call_once)
            if self.cancelled:
                call_once()
            yield
        finally:
            unspent.clear()
            for token in self._lineage():
                token._callbacks.pop(call_once, None)

    def _lineage(self) -> list[CancellationToken]:
        lineage = [self]
        while (parent := lineage[-1]._parent) is not None:
            lineage.append(parent)
        return lineage

    def _listen(self, callback: Callable[[], None]) -> Step:
        """Have `callback` called when this token or an ancestor is cancelled.

        Returns a step that removes the callback.
        """
        steps = []
        for token in self._lineage():
            token._callbacks[callback] = None
            steps.append(partial(token._callbacks.pop, callback, None))
        return together(steps)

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

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the token's present state, and none of its callbacks."""
        return _rebuild, (type(self), self._parent, self._cause), getattr(self, "__dict__", None)

    def __repr__(self) -> str:
        return f"<CancellationToken{' (cancelled)' if self.cancelled else ''}>"


def _rebuild(
    cls: type[CancellationToken], parent: CancellationToken | None, cause: Cause | None
) -> CancellationToken:
    token = cls.__new__(cls) if parent is None else parent.child()
    if cause is not None:
        token._claim(cause)
    return token


def _call_logged(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:
        let_handlers_pass(error)
        logger.exception("the cancellation callback %r raised", callback)
