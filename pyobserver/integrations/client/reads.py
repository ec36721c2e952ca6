"""Ways to listen in on an SDK's stream while the caller keeps the SDK's own objects."""

from __future__ import annotations

import functools
import inspect
import itertools
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

from pyobserver import Cancelled
from pyobserver.integrations._common import harmless
from pyobserver.streams import CancelGuard

See = Callable[[Any], object]
End = Callable[[BaseException | None], object]
Close = Callable[[], Any]


class ReadGuard(CancelGuard):
    """While it is held, it also wakes the reads of `watched`, which then need no `with` each."""

    def _is_reader(self, frame: FrameType) -> bool:
        is_read = frame.f_code is _SyncItems.__next__.__code__
        return frame.f_locals.get("guard") is self if is_read else super()._is_reader(frame)


def then(method: Callable[..., Any], follow_up: See) -> Callable[..., Any]:
    """`method`, sync or async, with its result shown to `follow_up`."""

    async def awaited(pending: Awaitable[object]) -> object:
        follow_up(result := await pending)
        return result

    @functools.wraps(method)
    def called(*args: Any, **kwargs: Any) -> object:
        result = method(*args, **kwargs)
        if inspect.isawaitable(result):
            return awaited(result)
        follow_up(result)
        return result

    return called


def watched(items: object, see: See, end: End, guard: ReadGuard, close: Close) -> Any:
    """Stands in for a generator inside the SDK, where helpers such as `text_stream` read too.

    An `Exception` of `see` is logged, and does not reach the reader.
    """
    return (_AsyncItems if hasattr(items, "__anext__") else _SyncItems)(
        items, see, end, guard, close
    )


def is_inside_read() -> bool:
    """Whether this very thread or task is reading. A flag would not tell it from another."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in _READS:
        frame = frame.f_back
    return frame is not None


def closing_helper() -> object:
    """The `.stream()` helper that is closing a response, if any. We see it only on the stack."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 10):
        if frame.f_code.co_name == "close" and hasattr(frame.f_locals.get("self"), "_raw_stream"):
            return frame.f_locals["self"]
    return None


@harmless
def _seeing_an_item(error: Exception) -> None:
    """Log the error as `harmless` does, without the cost of its wrapper for every item."""
    raise error


class _Items:
    def __init__(self, items: Any, see: See, end: End, guard: ReadGuard, close: Close) -> None:
        self._items = items
        self._see = see
        self._end = end
        self._guard = guard
        self._close = close

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The SDK closes its generator only if it looks like one."""
        return type(self._items)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)


class _SyncItems(_Items):
    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        guard = self._guard
        try:
            if guard.token.cancelled:
                guard.token.raise_if_cancelled()
            item = next(self._items)
        except BaseException as error:
            cause = guard.cause_of(error)
            self._end(None if isinstance(cause, StopIteration) else cause)
            if isinstance(cause, Cancelled):
                self._close()
            if cause is error:
                raise
            raise cause from error
        try:
            self._see(item)
        except Exception as error:
            _seeing_an_item(error)
        return item


class _AsyncItems(_Items):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        guard = self._guard
        try:
            if guard.token.cancelled:
                guard.token.raise_if_cancelled()
            guard._reader = step = self._items.__anext__()
            item = await step
            guard._reader = None
        except BaseException as error:
            cause = guard.cause_of(error)
            self._end(None if isinstance(cause, StopAsyncIteration) else cause)
            if isinstance(cause, Cancelled):
                await self._close()
            if cause is error:
                raise
            raise cause from error
        try:
            self._see(item)
        except Exception as error:
            _seeing_an_item(error)
        return item


_READS = (_SyncItems.__next__.__code__, _AsyncItems.__anext__.__code__)
