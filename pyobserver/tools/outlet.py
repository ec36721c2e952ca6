"""Carries user events to whoever renders a call, from any thread and without waiting."""

from __future__ import annotations

import contextlib
import queue
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass
from pyobserver.events.payload import copy_of
from pyobserver.events.values import Structured, SubAgent, UserEvent
from pyobserver.host.recipient import is_async

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class _Queue(Protocol):
    def put_nowait(self, item: Any, /) -> object: ...


Target: TypeAlias = _Queue | Callable[[UserEvent], object]


class Outlet:
    """Sends user events to a queue or function. One that is not taken is counted and logged."""

    def __init__(self, target: Target | None) -> None:
        self.target = target
        self.dropped = 0
        self._throttle = Throttle()
        self._put: Any = getattr(target, "put_nowait", target)
        if target is not None and (not callable(self._put) or is_async(self._put)):
            raise TypeError(
                "user_event_tx must be a queue.Queue, an asyncio.Queue or a function that is not "
                f"async, not {target!r}"
            )
        asyncio = sys.modules.get("asyncio")
        self._is_asyncio = asyncio is not None and isinstance(target, asyncio.Queue)
        self._loop: AbstractEventLoop | None = None
        # Events on their way from other threads to the loop.
        self._crossing: deque[UserEvent] = deque()
        self.note_loop()

    def note_loop(self) -> AbstractEventLoop | None:
        """Return the running loop, and assume that it is the `asyncio.Queue`'s if none is known."""
        if not self._is_asyncio:
            return None
        running: AbstractEventLoop | None = sys.modules["asyncio"]._get_running_loop()
        if self._loop is None or self._loop.is_closed():
            self._loop = running
        return running

    def send(self, event: UserEvent) -> None:
        if self.target is None:
            return
        if isinstance(event, Structured | SubAgent):
            event = copy_of(event)
        if self._is_asyncio:
            running = self.note_loop()
            # A queue learns its loop when someone first waits on it. That is better than our guess.
            loop = getattr(self.target, "_loop", None) or self._loop
            # Every event goes through this deque, or one from the loop would overtake those from
            # threads.
            self._crossing.append(event)
            if loop is not None and loop is not running and loop.is_running():
                try:
                    loop.call_soon_threadsafe(self._hand_over_crossing)
                    return
                except RuntimeError:  # it closed just now
                    pass
            self._hand_over_crossing()
        else:
            self._hand_over(event)

    def _hand_over_crossing(self) -> None:
        # Hand over only what is there now, so that a busy thread cannot keep the loop here.
        with contextlib.suppress(IndexError):
            for _ in range(len(self._crossing)):
                self._hand_over(self._crossing.popleft())

    def _hand_over(self, event: UserEvent) -> None:
        try:
            if isinstance(result := self._put(event), types.CoroutineType):
                result.close()
                raise TypeError(
                    "it returned a coroutine, which nothing awaits: use an asyncio.Queue"
                )
        except Exception as error:
            self.dropped += 1
            let_handlers_pass(error)
            cause = "it is full" if _is_full(error) else repr(error)
            message = "user_event_tx did not take an event (%s): %d dropped so far"
            self._throttle.warning(type(error).__name__, message, cause, self.dropped)


def _is_full(error: Exception) -> bool:
    return isinstance(error, queue.Full) or type(error).__name__ == "QueueFull"
