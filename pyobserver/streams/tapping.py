"""Stand between an SDK's stream and its reader, so that neither can tell."""

from __future__ import annotations

import inspect
import sys
from collections.abc import AsyncIterator, Iterator
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from pyobserver.host.handles import Turn
from pyobserver.streams.jobs import BackgroundJob
from pyobserver.streams.reply import Reply
from pyobserver.streams.watch import Watch

Stream = TypeVar("Stream")
_set = object.__setattr__
# A tap that was never read may yet be read untapped, so dropping it does nothing.
_UNREAD = SimpleNamespace(abandon=int)


def tap(
    stream: Stream,
    turn: Turn,
    format: str | None = None,
    *,
    provider: str | None = None,
    model: str = "",
    requests: bool = False,
    sent_at: float | None = None,
    job: BackgroundJob | None = None,
) -> Stream:
    """Emit the events of an SDK's sync or async stream while its items pass on unchanged.

    It takes the streams of `openai`, `anthropic`, `google-genai`, boto3 and LiteLLM, what their
    `.stream()` helpers return, entered or not, and any iterable of dicts. The result has the
    stream's methods and works in `with`. It raises only what the stream raises: a reply that fails
    quietly gives `stream.failure` and no exception. If the reply fails or is left early, the turn
    says so when it ends, unless a later reply in it goes well. Once the run is cancelled, the
    stream is closed and reading it raises `Cancelled`.

    `provider` goes into the `usage`, in place of the one that the stream's address shows. `model`
    stands in if the reply names none. With `requests`, what the model was asked is reported too,
    if the stream knows it. Times count from `sent_at`, a `time.perf_counter()`, or else from now.
    With a `job`, the `usage` leaves out what earlier reads of that job have reported.
    """
    if not (_is_iterable(stream) or _is_manager(stream)) or isinstance(stream, _NO_STREAMS):
        hint = "await it first" if inspect.isawaitable(stream) else _HINT
        raise TypeError(f"tap() needs a stream, not {type(stream).__name__}: {hint}")
    reply = Reply(turn, format, provider, model=model, sent_at=sent_at, job=job)
    return cast(Stream, _wrap(stream, Watch(reply, requests)))


_NO_STREAMS = (str, bytes, bytearray, dict)
_HINT = "use read_reply() for a whole reply, read_sse() for bytes, and response['stream'] of boto3"


def _is_iterable(stream: object) -> bool:
    # A pydantic model iterates over its fields, but it is a whole reply.
    return hasattr(stream, "__aiter__") or (
        hasattr(stream, "__iter__")
        and (hasattr(stream, "__next__") or not hasattr(stream, "model_dump"))
    )


def _is_manager(stream: object) -> bool:
    return hasattr(stream, "__enter__") or hasattr(stream, "__aenter__")


def _wrap(stream: Any, watch: Watch) -> _Proxy:
    if not _is_iterable(stream):
        return _Proxy(stream, watch, folds=False)
    is_helper = hasattr(stream, "_raw_stream") and hasattr(stream, "_iterator")
    watch.listen_to_bytes(stream._raw_stream if is_helper else stream)
    if is_helper:
        # `text_stream`, `get_final_message` and the like read from within, past any proxy. The
        # helper's generator looks up the raw stream at its first step, and never again.
        name = "_iterator" if _has_begun(stream._iterator) else "_raw_stream"
        setattr(stream, name, _proxy(getattr(stream, name), watch, folds=True))
    watch.attach(stream)
    return _proxy(stream, watch, folds=not is_helper)


def _has_begun(generator: object) -> bool:
    frame = getattr(generator, "gi_frame", None) or getattr(generator, "ag_frame", None)
    return frame is None or frame.f_lineno > frame.f_code.co_firstlineno


def _proxy(stream: Any, watch: Watch, *, folds: bool) -> _Proxy:
    # Web frameworks choose how to read a stream by the methods that it has.
    if not hasattr(stream, "__aiter__"):
        return _SyncTap(stream, watch, folds)
    return (_DualTap if hasattr(stream, "__iter__") else _AsyncTap)(stream, watch, folds)


class _Proxy:
    """Forwards attributes, `with` and closing. Alone, it stands for a helper not yet entered."""

    __slots__ = (
        "__weakref__",
        "_tap_folds",
        "_tap_items",
        "_tap_reading",
        "_tap_source",
        "_tap_watch",
    )
    _tap_source: Any
    _tap_watch: Watch
    _tap_folds: bool  # It is False around a helper, since the tap on its raw stream folds.
    _tap_items: Any
    _tap_reading: Watch | SimpleNamespace

    def __init__(self, source: Any, watch: Watch, folds: bool) -> None:
        _set(self, "_tap_reading", _UNREAD)
        _set(self, "_tap_source", source)
        _set(self, "_tap_watch", watch)
        _set(self, "_tap_folds", folds)
        _set(self, "_tap_items", None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code that is handed an SDK's stream often checks its class."""
        kind = type(self._tap_source)
        return type(self) if kind.__module__ == "builtins" else kind

    def __getattr__(self, name: str) -> Any:
        if name in _Proxy.__slots__:
            raise AttributeError(name)
        return getattr(self._tap_source, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._tap_source, name, value)

    def __repr__(self) -> str:
        return f"<tap of {self._tap_source!r}>"

    def _tap_begin(self, items: object) -> None:
        _set(self, "_tap_items", items)
        if self._tap_folds:
            _set(self, "_tap_reading", self._tap_watch)

    def _tap_entered(self, entered: Any) -> Any:
        if entered is self._tap_source or not _is_iterable(entered):
            return self
        _set(self, "_tap_folds", False)
        _set(self, "_tap_reading", _UNREAD)
        return _wrap(entered, self._tap_watch)

    def __enter__(self) -> Any:
        source = self._tap_source
        if not hasattr(source, "__enter__"):
            if not hasattr(source, "__iter__"):
                raise TypeError(f"{type(source).__name__} is async: use `async with`")
            return self
        try:
            with self._tap_watch.guard:
                entered = source.__enter__()
            return self._tap_entered(entered)
        except BaseException as error:
            self._tap_watch.fail_to_open(error)
            raise

    def __exit__(self, *exc_info: object) -> Any:
        if not hasattr(self._tap_source, "__exit__"):
            return self.close()
        try:
            self._tap_watch.cancel_to_close()
        finally:
            suppress = self._tap_source.__exit__(*exc_info)
        return suppress

    async def __aenter__(self) -> Any:
        source = self._tap_source
        if not hasattr(source, "__aenter__"):
            return self
        try:
            with self._tap_watch.guard:
                entered = await source.__aenter__()
            return self._tap_entered(entered)
        except BaseException as error:
            self._tap_watch.fail_to_open(error)
            raise

    async def __aexit__(self, *exc_info: object) -> Any:
        if not hasattr(self._tap_source, "__aexit__"):
            return await _AsyncTap.aclose(cast(_AsyncTap, self))
        try:
            await self._tap_watch.acancel_to_close()
        finally:
            suppress = await self._tap_source.__aexit__(*exc_info)
        return suppress

    def close(self) -> Any:
        try:
            self._tap_watch.cancel_to_close()
        finally:
            close = getattr(self._tap_source, "close", None)
            result = close() if close else None
        return result

    # This lookup runs no Python code, so dropping a finished tap cannot swallow a Ctrl-C.
    __del__ = property(attrgetter("_tap_reading.abandon"))


class _SyncTap(_Proxy):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        watch, folds = self._tap_watch, self._tap_folds
        watch.loop_was_left = False
        guard = watch.guard
        token = guard.token
        try:
            token.raise_if_cancelled()
            if self._tap_items is None:
                self._tap_begin(iter(self._tap_source))
            for item in self._tap_items:
                if folds:
                    watch.push(item)
                yield item
                if token.cancelled:
                    break
                continue  # Without it, Python 3.14 lets a Ctrl-C here escape the `try`.
            token.raise_if_cancelled()
        except GeneratorExit:
            # This closes nothing yet, since another loop may take up where this one stopped.
            if watch.is_open:
                watch.leave_loop(sys._getframe())
            raise
        except BaseException as error:
            watch.fail(error)
            raise
        watch.run_dry()

    def __next__(self) -> Any:
        watch = self._tap_watch
        watch.loop_was_left = False
        guard = watch.guard
        try:
            if guard.token.cancelled:
                guard.token.raise_if_cancelled()
            if (items := self._tap_items) is None:
                self._tap_begin(items := iter(self._tap_source))
            item = next(items)
            if self._tap_folds:
                watch.push(item)
        except BaseException as error:
            if isinstance(error, StopIteration) and not guard.token.cancelled:
                watch.run_dry()
            else:
                watch.fail(error)
            raise
        return item


class _AsyncTap(_Proxy):
    __slots__ = ()

    def __aiter__(self) -> AsyncIterator[Any]:
        return _AsyncLoop(self)

    def __anext__(self) -> Any:
        return _AsyncReader(self).__anext__()

    async def aclose(self) -> None:
        try:
            await self._tap_watch.acancel_to_close()
        finally:
            source = self._tap_source
            close = getattr(source, "aclose", None) or getattr(source, "close", None)
            if close and inspect.isawaitable(result := close()):
                await result

    async def close(self) -> None:
        await self.aclose()


class _DualTap(_SyncTap, _AsyncTap):
    """LiteLLM has one class for both ways of reading."""

    __slots__ = ()
    close = _Proxy.close


class _AsyncReader:
    __slots__ = ("_folds", "_guard", "_step", "_tap", "_watch")

    def __init__(self, tapped: _AsyncTap) -> None:
        self._tap = tapped
        self._folds = tapped._tap_folds
        self._watch = watch = tapped._tap_watch
        self._guard = watch.guard
        watch.read_async()
        if tapped._tap_items is None:
            source = tapped._tap_source
            tapped._tap_begin(source if hasattr(source, "__anext__") else aiter(source))
        self._step = tapped._tap_items.__anext__

    def __aiter__(self) -> _AsyncReader:
        return self

    async def __anext__(self) -> Any:
        watch, guard = self._watch, self._guard
        try:
            if guard.token.cancelled:
                guard.token.raise_if_cancelled()
            # This does what `with guard` does, at a tenth of the cost.
            guard._reader = step = self._step()
            item = await step
            if self._folds:
                watch.push(item)
        except GeneratorExit as error:
            watch.stop(error)
            raise
        except BaseException as error:
            if isinstance(error, StopAsyncIteration) and not guard.token.cancelled:
                watch.run_dry()
            else:
                await watch.afail(error)
            raise
        return item

    async def aclose(self) -> None:
        await self._tap.aclose()


class _AsyncLoop(_AsyncReader):
    """One `async for`. An async generator would learn only later that its loop was left."""

    __slots__ = ()

    __del__ = property(attrgetter("_watch.leave_loop"))
