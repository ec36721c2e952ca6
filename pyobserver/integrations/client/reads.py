"""Ways to listen in on an SDK's stream while the caller keeps the SDK's own objects."""

from __future__ import annotations

import functools
import inspect
import itertools
import traceback
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from pyobserver import Cancelled
from pyobserver.integrations._common import harmless
from pyobserver.streams import CancelGuard

See = Callable[[Any], object]
End = Callable[[BaseException | None], object]


class Sink(Protocol):
    """What the items of a read go to, such as a `ReplyFeed`. It is ended if `push` raises."""

    push: Callable[[Any], None]

    def end(self, error: BaseException | None, /) -> None: ...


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


def hook(owner: object, name: str, method: Callable[..., Any]) -> Callable[[], None]:
    """Put `method` in the place of an object's own. Returns a function that takes it away.

    Until then the two hold each other, so only the cycle collector can free them.
    """
    is_first = inspect.ismethod(getattr(owner, name))
    setattr(owner, name, method)
    weak_owner, weak_method = weakref.ref(owner), weakref.ref(method)

    def unhook() -> None:
        if is_first and (owner := weak_owner()) and getattr(owner, name) is weak_method():
            delattr(owner, name)

    return unhook


def watched(items: object, sink: Sink, end: End, guard: ReadGuard, response: Any) -> Any:
    """Stands in for a generator inside the SDK, where helpers such as `text_stream` read too.

    An `Exception` of the sink is logged, and does not reach the reader.
    """
    return (_AsyncItems if hasattr(items, "__anext__") else _SyncItems)(
        items, sink, end, guard, response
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
def _pushing_an_item(sink: Sink, error: BaseException) -> None:
    """Treat what a push has raised as `harmless` does, without its cost for every item."""
    sink.end(error)
    raise error


class _Items:
    def __init__(self, items: Any, sink: Sink, end: End, guard: ReadGuard, response: Any) -> None:
        self._items = items
        self._end = end
        self._response = response
        # A class with `__getattr__` is slow to give any attribute, so a read asks for only one.
        self._for_read = items, sink, guard

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The SDK closes its generator only if it looks like one."""
        return type(self._items)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._items, name)

    def _end_with(self, error: BaseException, dry: type[Exception]) -> Cancelled | None:
        """A read has raised `error`. Returns the cancellation behind it, if there is one."""
        cause = self._for_read[2].cause_of(error)
        self._end(None if isinstance(cause, dry) else cause)
        return cause if isinstance(cause, Cancelled) else None


class _SyncItems(_Items):
    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        items, sink, guard = self._for_read
        try:
            if guard.token.cancelled:
                guard.token.raise_if_cancelled()
            item = next(items)
        except BaseException as error:
            if cancelled := self._end_with(error, StopIteration):
                self._response.close()
                if cancelled is not error:
                    raise cancelled from error
            raise
        try:
            sink.push(item)
        except BaseException as error:
            _pushing_an_item(sink, error)
        return item


class _AsyncItems(_Items):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        items, sink, guard = self._for_read
        try:
            if guard.token.cancelled:
                guard.token.raise_if_cancelled()
            guard._reader = step = items.__anext__()
            item = await step
            guard._reader = None
        except BaseException as error:
            if cancelled := self._end_with(error, StopAsyncIteration):
                await self._response.aclose()
                if cancelled is not error:
                    raise cancelled from error
            raise
        try:
            sink.push(item)
        except BaseException as error:
            _pushing_an_item(sink, error)
        return item


_READS = (_SyncItems.__next__.__code__, _AsyncItems.__anext__.__code__)
