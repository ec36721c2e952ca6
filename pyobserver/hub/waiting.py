"""How a reader waits where it cannot sleep on a hub's wake word, as py_sleep.c does."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from pyobserver._signals import block_signals

if TYPE_CHECKING:
    import asyncio

_HELPER_IDLE_S = 2.0
_SHORTEST_POLL_S = 0.0005
_LONGEST_POLL_S = 0.02


class Backoff:
    """The naps of a reader that nothing wakes: short while events come, longer once they stop."""

    def __init__(self) -> None:
        self._nap_s, self._progress = _SHORTEST_POLL_S, 0

    def next_nap_s(self, progress: int) -> float:
        is_idle, self._progress = progress == self._progress, progress
        self._nap_s = min(self._nap_s * 1.5, _LONGEST_POLL_S) if is_idle else _SHORTEST_POLL_S
        return self._nap_s


class AsyncPauser:
    """An event loop cannot watch a futex, so a thread pauses for it.

    The thread takes no event, so a cancelled wait loses none. It ends when it is not needed.
    """

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[asyncio.Future[None], Callable[[], None]] | None]
        self._requests = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._has_thread = False

    async def pause(self, blocking_pause: Callable[[], None], seconds: float) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        done = loop.create_future()
        with self._lock:
            self._requests.put((done, blocking_pause))
            if not self._has_thread:
                threading.Thread(target=self._serve, name="pyobserver-wait", daemon=True).start()
                self._has_thread = True
        # The thread may still be in the pause of a call that was cancelled.
        timer = loop.call_later(seconds, _finish, done)
        try:
            await done
        finally:
            timer.cancel()

    def close(self) -> None:
        self._requests.put(None)

    def _serve(self) -> None:
        block_signals()
        while True:
            with contextlib.suppress(queue.Empty):
                while self._serve_one():
                    pass
            with self._lock:
                if self._requests.empty():
                    self._has_thread = False
                    return

    def _serve_one(self) -> bool:
        if (request := self._requests.get(timeout=_HELPER_IDLE_S)) is None:
            return False
        done, blocking_pause = request
        if not done.done():
            blocking_pause()
            with contextlib.suppress(RuntimeError):  # Its loop may have closed.
                done.get_loop().call_soon_threadsafe(_finish, done)
        return True


def _finish(done: asyncio.Future[None]) -> None:
    if not done.done():
        done.set_result(None)
