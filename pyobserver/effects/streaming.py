"""The iterators that a consumer gets for a streamed effect.

They are classes, not generators: a generator that is closed before its first item runs no
`finally`, and so would leave the dispatch open.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from pyobserver._later import finalise
from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.recording import serving
from pyobserver.effects.values import Origin
from pyobserver.host.steps import call_all


def raising(error: BaseException) -> Iterator[Any]:
    yield from ()
    raise error


def _items_of(answer: Any) -> Iterator[Any]:
    is_whole = isinstance(answer, str | bytes | bytearray | Mapping)
    return iter(answer if isinstance(answer, Iterable) and not is_whole else [answer])


class _Stream:
    _done = True  # This keeps `__del__` quiet if `__init__` did not finish.

    def __init__(self, dispatch: Dispatch, source: Any = None) -> None:
        self._dispatch = dispatch
        self._source = source
        self._items: Any = None
        self._done = False

    @property
    def origin(self) -> Origin | None:
        """The provider and model. If the handler names them, it does so before the first item."""
        return self._dispatch._world.observed.origin

    @property
    def outcome(self) -> Any:
        """The record's outcome once the stream is over or resolved, and None until then."""
        return self._dispatch._world.observed.outcome

    @property
    def published(self) -> Any:
        """The last output that the handler published, or None."""
        return self._dispatch.published

    def _pass_on(self, item: Any) -> Any:
        try:
            self._dispatch._item(item)
        except BaseException as error:  # the consumer will never get this item
            self._finish(error)
            raise
        return item

    def _finish(self, error: BaseException | None) -> None:
        is_exhausted = isinstance(error, StopIteration | StopAsyncIteration)
        end = self._dispatch._exhausted if is_exhausted else partial(self._dispatch._stopped, error)
        # `end` is called twice, in case the first call is interrupted. If an exception comes before
        # this line, `__del__` ends the dispatch.
        call_all(end, end, partial(setattr, self, "_done", True))

    def _to_close(self) -> list[Any]:
        """End the dispatch, and return the iterator and its iterable for closing.

        With an SDK, it is the iterable that holds the connection.
        """
        self._finish(None)
        source, items, self._source, self._items = self._source, self._items, None, None
        return [source] if items is source else [items, source]

    def __del__(self) -> None:
        if not (self._done or self._dispatch._over):
            finalise(lambda: self._finish(None))


class EffectStream(_Stream):
    """The items of `Dispatcher.stream`. Closing or dropping it early marks the record cut short."""

    def __iter__(self) -> EffectStream:
        return self

    def __next__(self) -> Any:
        if self._done:
            raise StopIteration
        token = serving.set(self._dispatch._world._draft)
        try:
            if self._items is None:
                self._items = _items_of(self._source)
            item = next(self._items)
        except BaseException as error:
            self._finish(error)
            raise
        finally:
            serving.reset(token)
        return self._pass_on(item)

    def close(self) -> None:
        """End the dispatch, then close the handler's iterator. Closing twice is harmless."""
        for part in self._to_close():
            # A generator that another thread is inside of cannot be closed, only dropped.
            if hasattr(part, "close") and not getattr(part, "gi_running", False):
                part.close()

    def __enter__(self) -> EffectStream:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncEffectStream(_Stream):
    """The items of `Dispatcher.astream`. Cancelling or closing it marks the record cut short."""

    def __aiter__(self) -> AsyncEffectStream:
        return self

    async def __anext__(self) -> Any:
        if self._done:
            raise StopAsyncIteration
        outer = serving.get()
        serving.set(self._dispatch._world._draft)
        try:
            items = self._items or await self._open()
            item = await anext(items) if hasattr(items, "__anext__") else next(items)
        except BaseException as error:
            self._finish(error)
            if isinstance(error, StopIteration):
                raise StopAsyncIteration from None
            raise
        finally:
            # `reset` would fail if a dropped coroutine is closed in another context.
            serving.set(outer)
        return self._pass_on(item)

    async def _open(self) -> Any:
        if inspect.isawaitable(self._source):
            self._source = await self._source
        source = self._source
        self._items = aiter(source) if isinstance(source, AsyncIterable) else _items_of(source)
        return self._items

    async def aclose(self) -> None:
        """End the dispatch, then close the handler's iterator. Closing twice is harmless."""
        for part in self._to_close():
            close = getattr(part, "aclose", None) or getattr(part, "close", None)
            if close is not None and not _is_in_use(part) and inspect.isawaitable(done := close()):
                await done

    async def __aenter__(self) -> AsyncEffectStream:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def _is_in_use(part: Any) -> bool:
    """Whether another task is waiting inside it."""
    return bool(getattr(part, "ag_running", False) or getattr(part, "cr_await", None))
