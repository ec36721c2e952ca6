"""Make the cancellation of a token stop a read from a model, also one that is blocked."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from functools import partial
from types import AsyncGeneratorType, FrameType, GeneratorType
from typing import Any

from pyobserver import _later
from pyobserver._signals import is_from_handler
from pyobserver.host.cancellation import CancellationToken, ToolCancelled
from pyobserver.host.steps import Step, together
from pyobserver.streams import blocked
from pyobserver.streams.closing import close_quietly

# A reader may block just after we have looked, so we look again until it has left. A look walks
# every thread's stack, so the looks at a reader that cannot be woken become rare.
_LOOK_AGAIN_S = 0.02
_GIVE_UP_S = 30.0
_GENERATORS = (GeneratorType, AsyncGeneratorType)


class CancelGuard:
    """Inside its `with`, cancelling `token` ends the wait for a model and raises `Cancelled`.

    An `await` is cancelled, though not its task. A blocked read of an HTTP/1.1 response has its
    socket shut down. A sync request that is not yet answered is left alone, since an SDK would send
    it again, unless you prevent that and pass `cuts_requests`. It serves one reader at a time.
    """

    _reader: object = None
    _source: object = None
    _is_async = False
    _loop: Any = None
    _unlisten: Step | None = None
    _is_held = False
    _has_woken = False

    def __init__(self, token: CancellationToken, *, cuts_requests: bool = False) -> None:
        self.token = token
        self._cuts_requests = cuts_requests

    def __enter__(self) -> None:
        if self.token.cancelled:
            self.token.raise_if_cancelled()
        self._reader = sys._getframe(1)
        if self._unlisten is None:
            self._listen()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._reader = None
        if not self._is_held:
            self.release()
        if error is not None and (cause := self.cause_of(error)) is not error:
            raise cause

    def hold(self, *, reader: object = None, source: object = None, is_async: bool = False) -> None:
        """Stay on guard until `release`, for a reply that one `with` cannot enclose.

        `reader` is the frame or coroutine that reads it. `source` is closed if a cancellation
        finds no read to wake: on another thread or, with `is_async`, on the running loop.
        """
        self._reader, self._is_held, self._is_async = reader, True, is_async
        # Closing a generator runs its code, which belongs on the thread and task of its reader.
        self._source = None if isinstance(source, _GENERATORS) else source
        if is_async and (asyncio := sys.modules.get("asyncio")):
            self._loop = asyncio._get_running_loop()
        self._listen()

    def release(self) -> None:
        unlisten, self._unlisten = self._unlisten, None
        self._reader = self._source = self._loop = None
        self._is_held = False
        if unlisten is not None:
            unlisten()

    def cause_of(self, error: BaseException) -> BaseException:
        """`Cancelled` if the token is, since a woken read fails in many ways. Else the error."""
        if self.token.cancelled and self._may_be_our_doing(error):
            try:
                self.token.raise_if_cancelled()
            except ToolCancelled as cancelled:
                return cancelled
        return error

    def _may_be_our_doing(self, error: BaseException) -> bool:
        if isinstance(error, Exception):
            return not isinstance(error, ToolCancelled) and not is_from_handler(error)
        asyncio = sys.modules.get("asyncio")
        if not (self._has_woken and asyncio and isinstance(error, asyncio.CancelledError)):
            return False
        # If someone has cancelled the task as well, theirs must arrive. 3.10 cannot tell.
        task = asyncio._get_running_loop() and asyncio.current_task()
        return not getattr(task, "cancelling", int)()

    def _listen(self) -> None:
        if self._unlisten is not None:
            return
        # The token of a long-lived parent must keep nothing of a stream that was abandoned.
        unlisten: list[Step] = []
        reference = weakref.ref(self, lambda _: unlisten and unlisten[0]())
        wake = partial(_begin_looking, reference)
        unlisten.append(self.token._listen(wake))
        # Clearing frees the reference, so that no Python runs when a released guard is dropped.
        self._unlisten = together([*unlisten, unlisten.clear])
        if self.token.cancelled:
            wake()

    def _is_reader(self, frame: FrameType) -> bool:
        return frame is self._reader

    def _wake(self, is_first_look: bool) -> None:
        future = blocked.future_under(self._reader)
        if future is not None or self._is_async:
            if loop := self._loop if future is None else future.get_loop():
                with contextlib.suppress(RuntimeError):  # it is closed
                    loop.call_soon_threadsafe(self._wake_on_loop)
            return
        frames = blocked.frames_under(self._is_reader)
        if frames is not None and (self._cuts_requests or not blocked.is_in_request(frames)):
            self._has_woken = blocked.hang_up(frames)
        # A reader on its way to a socket gets time to arrive: closing one wakes nobody.
        if not self._has_woken and (frames is None or not is_first_look):
            self._close_source()

    def _wake_on_loop(self) -> None:
        if self._has_woken:
            return
        if (future := blocked.future_under(self._reader)) is None:
            self._close_source()
            return
        self._has_woken = True
        # If `gather` itself were cancelled, its caller would take that for the end of its task.
        for one in getattr(future, "_children", None) or [future]:
            one.cancel()

    def _close_source(self) -> None:
        source, self._source = self._source, None
        if source is not None:
            close_quietly(source, self._is_async)


def _begin_looking(reference: weakref.ref[CancelGuard]) -> None:
    """Whoever cancels may be a signal handler or in a hurry, so the work is left to our thread."""
    _later.leave(partial(_look, reference, time.monotonic(), True))


def _look(reference: weakref.ref[CancelGuard], began: float, is_first: bool) -> None:
    guard = reference()
    if guard is None or guard._unlisten is None or guard._has_woken:
        return
    if (waited_s := time.monotonic() - began) < _GIVE_UP_S:
        delay_s = max(_LOOK_AGAIN_S, waited_s / 2)
        _later.leave(partial(_look, reference, began, False), delay_s=delay_s)
    guard._wake(is_first)
