"""The life of one tapped stream: however it stops, its reply ends once, and before its turn."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from pyobserver import _later
from pyobserver._signals import suppress_own
from pyobserver.host.handles import CANCELLED, Turn
from pyobserver.streams.billing import provider_of_source
from pyobserver.streams.reply import Reply, set_default_outcome
from pyobserver.streams.request import report_request

# The loop holds its tasks only weakly.
_closing_tasks: set[object] = set()


def _skip(item: object) -> bool:
    return True


def _place_of_drop() -> tuple[int, int]:
    """The frame and instruction that set off the finaliser which has called our caller."""
    frame = sys._getframe(2).f_back
    return id(frame), frame.f_lasti if frame else 0


class Watch:
    def __init__(
        self, turn: Turn, format: str | None, provider: str | None, requests: bool
    ) -> None:
        self._reply = Reply(turn, format, provider)
        self._owes_request = requests
        self._siblings = turn._children
        self._siblings[self] = None
        self.is_over = False
        self.is_open = True
        self.source: Any = None
        self.is_async = False
        self.loop_was_left = False
        self._left_at: tuple[int, int] | None = None
        # Each item goes to `skim`, and to `see` if that returns False.
        self.skim: Callable[[Any], bool] = self._reply.fold.skim

    def attach(self, source: Any) -> None:
        self.source = source
        self.is_async = not hasattr(source, "__iter__")
        self._reply.provider = self._reply.provider or provider_of_source(source)
        self._report_request(source)

    def fail_to_open(self, error: BaseException) -> None:
        try:
            self._report_request(error)
        finally:
            self.stop(error)

    def _report_request(self, source: object) -> None:
        if self._owes_request:
            self._owes_request = False
            report_request(source, self._reply.turn)

    def see(self, item: object) -> None:
        if self.is_over:
            return
        if self._reply.take(item):
            self.stop(None)
        else:
            self.skim = self._reply.fold.skim

    def run_dry(self) -> None:
        self.is_open = False
        self.stop(None)

    def stop(self, error: BaseException | None) -> None:
        """The source has ended, or has raised."""
        try:
            if error is None:
                self._reply.end()
            else:
                self._reply.interrupt(error)
        finally:
            self._leave_turn()

    def cancel(self) -> None:
        """The caller wants no more."""
        try:
            self._reply.cancel()
        finally:
            self._leave_turn()

    def cancel_to_close(self) -> None:
        """The caller is about to close the source itself."""
        self.is_open = False
        self.cancel()

    def leave_loop(self) -> None:
        """Called by the finaliser of a loop's iterator."""
        self.loop_was_left, self._left_at = True, _place_of_drop()

    def abandon(self) -> None:
        """Called by the finaliser of its tap."""
        if not _later.is_in_finaliser() and self._left_at == _place_of_drop():
            # It goes with the loop that has just read it, which is as safe a moment as a read.
            self.cancel()
        else:
            _later.holding_events(self.cancel)
        if _later.is_collecting() and not self.is_async:
            # Closing a response takes the lock of its pool of connections.
            _later.leave(self.close_soon)
        else:
            self.close_soon()

    def _leave_turn(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        self.skim = _skip
        self._siblings.pop(self, None)
        reply = self._reply
        if reply.was_cancelled:
            set_default_outcome(reply.turn, None, CANCELLED)
        elif reply.failure is not None:
            set_default_outcome(reply.turn, reply.failure, None)

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        self.cancel()
        # Otherwise its owner may still be reading, and closing it would change their run.
        if self.loop_was_left and self.is_open:
            self.close_soon()

    def close(self) -> Awaitable[object] | None:
        """Close the source. An async one returns what is left to await."""
        self.is_open = False
        names = ("aclose", "close") if self.is_async else ("close", "aclose")
        method = next(filter(None, (getattr(self.source, name, None) for name in names)), None)
        result = method() if method else None
        return result if inspect.isawaitable(result) else None

    async def aclose(self) -> None:
        if pending := self.close():
            await pending

    async def aclose_quietly(self) -> None:
        with suppress_own(Exception):
            await self.aclose()

    def close_soon(self) -> None:
        """Close the source from where nothing can be awaited and no error is of use."""
        with suppress_own(Exception):
            if self.is_async:
                task = sys.modules["asyncio"].get_running_loop().create_task(self.aclose_quietly())
                _closing_tasks.add(task)
                task.add_done_callback(_closing_tasks.discard)
            else:
                self.close()
