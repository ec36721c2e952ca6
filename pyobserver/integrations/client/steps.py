"""A stand-in for a stream that runs each read, but not the reader's own code, inside a scope."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from pyobserver.integrations._claims import claiming

Function = Callable[..., Any]
Scope = Callable[[], contextlib.AbstractContextManager[object]]
End = Callable[[BaseException | None], object]


def stepped(source: Any, scope: Scope, end: End = lambda error: None) -> Any:
    """`end` is told when the stream runs dry, fails or is closed, maybe more than once."""
    # Web frameworks choose how to read a stream by the methods that it has.
    if not hasattr(source, "__anext__"):
        return _SyncSteps(source, scope, end)
    return (_DualSteps if hasattr(source, "__next__") else _AsyncSteps)(source, scope, end)


def claimed_steps(hosts: Function, generate: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a generator function of a framework that reports its model calls to `hosts()`."""
    claimed = hosts()
    return stepped(generate(*args, **kwargs), lambda: claiming(claimed))


class _Steps:
    """This is no generator, since a loop that shuts down would close it and its source at once."""

    __slots__ = ("__weakref__", "_steps")
    _steps: tuple[Any, Scope, End]

    def __init__(self, source: Any, scope: Scope, end: End) -> None:
        object.__setattr__(self, "_steps", (source, scope, end))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._steps[0].__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_steps")[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._steps[0], name, value)


class _SyncSteps(_Steps):
    __slots__ = ()

    def __iter__(self) -> _SyncSteps:
        return self

    def __next__(self) -> Any:
        source, scope, end = self._steps
        try:
            if scope is contextlib.nullcontext:  # Entering it would cost three calls.
                return next(source)
            with scope():
                item = next(source)
        except BaseException as error:
            end(None if isinstance(error, StopIteration) else error)
            raise
        return item

    def close(self) -> Any:
        source, _, end = self._steps
        try:
            return source.close()
        finally:
            end(None)

    def __enter__(self) -> _SyncSteps:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _AsyncSteps(_Steps):
    __slots__ = ()

    def __aiter__(self) -> _AsyncSteps:
        return self

    async def __anext__(self) -> Any:
        source, scope, end = self._steps
        try:
            with scope():
                item = await source.__anext__()
        except BaseException as error:
            end(None if isinstance(error, StopAsyncIteration) else error)
            raise
        return item

    async def aclose(self) -> None:
        source, _, end = self._steps
        try:
            await source.aclose()
        finally:
            end(None)

    def close(self) -> Any:
        return self.aclose()

    async def __aenter__(self) -> _AsyncSteps:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class _DualSteps(_SyncSteps, _AsyncSteps):
    """LiteLLM has one class for both ways of reading."""

    __slots__ = ()
