"""Carries user events to whoever renders a call, from any thread and without waiting."""

from __future__ import annotations

import queue
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from pyobserver._log import Throttle
from pyobserver.events.payload import copy_of
from pyobserver.events.values import Structured, SubAgent, UserEvent
from pyobserver.host.recipient import is_async

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class _Queue(Protocol):
    def put_nowait(self, item: Any, /) -> object: ...


Target: TypeAlias = _Queue | Callable[[UserEvent], object]


class Channel:
    """An event that the target cannot take is counted and logged, and is no error."""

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
        self.note_loop()

    def note_loop(self) -> AbstractEventLoop | None:
        """Take the running loop for that of an `asyncio.Queue`, if none is known. Returns it."""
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
            # A queue learns its loop when someone first waits on it, and then it knows best.
            loop = getattr(self.target, "_loop", None) or self._loop
            if loop is not None and loop is not running and loop.is_running():
                try:
                    loop.call_soon_threadsafe(self._hand_over, event)
                    return
                except RuntimeError:  # it closed just now
                    pass
        self._hand_over(event)

    def _hand_over(self, event: UserEvent) -> None:
        try:
            self._put(event)
        except Exception as error:
            self.dropped += 1
            cause = "it is full" if _is_full(error) else repr(error)
            message = "user_event_tx did not take an event (%s): %d dropped so far"
            self._throttle.warning(type(error).__name__, message, cause, self.dropped)


def _is_full(error: Exception) -> bool:
    return isinstance(error, queue.Full) or type(error).__name__ == "QueueFull"
