"""Ways to listen in on an SDK's stream while the caller keeps the SDK's own objects."""

from __future__ import annotations

import functools
import inspect
import itertools
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from pyobserver import Cancelled
from pyobserver.streams import CancelGuard

See = Callable[[Any], object]
End = Callable[[BaseException | None], object]
Close = Callable[[], Any]


class Feed:
    """An iterator that hands `tap` whichever item we give it, since we push and `tap` pulls."""

    item: object = None

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> object:
        item, self.item = self.item, None
        if isinstance(item, BaseException):
            raise item
        return item

    def stop(self, tapped: Any, error: BaseException | None) -> None:
        """Tell the tap how the source ended, and leave no trace of that in the error."""
        if isinstance(error, GeneratorExit):
            tapped.close()
            return
        self.item = error or StopIteration()
        frames = None if error is None else error.__traceback__
        try:
            next(tapped, None)
        except BaseException as raised:
            if raised is error:
                raised.__traceback__ = frames
            elif not isinstance(raised, Cancelled):
                raise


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


def watched(items: object, see: See, end: End, guard: CancelGuard, close: Close) -> Any:
    """Stands in for a generator inside the SDK, where helpers such as `text_stream` read too."""
    return (_AsyncItems if hasattr(items, "__anext__") else _SyncItems)(
        items, see, end, guard, close
    )


def is_inside_read() -> bool:
    """Whether this very thread or task is reading. A flag would not tell it from another."""
    reads = (_SyncItems.__next__.__code__, _AsyncItems.__anext__.__code__)
    return any(frame.f_code in reads for frame, _ in traceback.walk_stack(inspect.currentframe()))


def closing_helper() -> object:
    """The `.stream()` helper that is closing a response, if any. We see it only on the stack."""
    for frame, _ in itertools.islice(traceback.walk_stack(inspect.currentframe()), 10):
        if frame.f_code.co_name == "close" and hasattr(frame.f_locals.get("self"), "_raw_stream"):
            return frame.f_locals["self"]
    return None


class _Items:
    def __init__(self, items: Any, see: See, end: End, guard: CancelGuard, close: Close) -> None:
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
        try:
            with self._guard:
                item = next(self._items)
        except BaseException as error:
            self._end(None if isinstance(error, StopIteration) else error)
            if isinstance(error, Cancelled):
                self._close()
            raise
        self._see(item)
        return item


class _AsyncItems(_Items):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        try:
            with self._guard:
                item = await self._items.__anext__()
        except BaseException as error:
            self._end(None if isinstance(error, StopAsyncIteration) else error)
            if isinstance(error, Cancelled):
                await self._close()
            raise
        self._see(item)
        return item
