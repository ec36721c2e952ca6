"""One model call of an observed client, from its request to the end of its turn."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from pyobserver import (
    AttemptResetContext,
    ObserverHost,
    StreamFailureContext,
    current_run,
    describe_error,
)
from pyobserver.integrations._common import harmless
from pyobserver.streams import StreamError, read_reply, read_sse, tap


class _Feed:
    """Lets us push into `tap`, which pulls. So the tap can start its clock before the request."""

    item: object = None

    def __iter__(self) -> _Feed:
        return self

    def __next__(self) -> object:
        item, self.item = self.item, None
        if isinstance(item, BaseException):
            raise item
        return item


class ClientCall:
    def __init__(self, host: ObserverHost, query: str, model: str, streamed: bool) -> None:
        outer = current_run()
        run = outer if outer is not None and outer.host is host else host.run(parent=outer)
        self._own_run = None if run is outer else run
        self._turn = run.turn(query)
        self._model = model
        self._streamed = streamed
        self._attempt = 1
        self._feed = _Feed()
        self._tap: Any = tap(self._feed, self._turn) if streamed else None
        self._unparsed: object = None
        self._body: list[bytes] | None = None
        self._reads_in_progress = 0
        self._on_drop: Any = None
        self._open = [True]  # popping is atomic, so of two threads that end it only one does

    def before(self, parser: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`.parse()` can refuse a reply that came whole and was paid for."""

        def parse(reply: object) -> object:
            self._unparsed = reply
            return parser(reply)

        return parse

    @harmless
    def retried(self, response: Any, error: BaseException | None) -> None:
        if response is None:
            response = getattr(error, "response", None)
        if response is not None and not response.is_success:
            why = f"APIStatusError: Error code: {response.status_code}"
        else:
            why = describe_error(error) if error else "APIConnectionError: Connection error."
        self._attempt += 1
        self._turn.emit(StreamFailureContext(self._turn.index, why, model=self._model))
        self._turn.emit(AttemptResetContext(self._turn.index, attempt=self._attempt))

    def request_failed(self, error: BaseException) -> None:
        if self._unparsed is None:
            self.end(error)
        else:
            self._end_with(read_reply, self._unparsed, error)

    @harmless
    def answered(self, result: Any, *, is_async: bool) -> None:
        self._unparsed = None
        # What `with_raw_response` and `with_streaming_response` return has an `http_response`.
        response = getattr(result, "http_response", None)
        if response is None and not hasattr(result, "_iterator"):
            self._end_with(read_reply, result)
        elif response is None:
            self._watch_closing(result.response, is_async)
            self._watch_items(result)
        elif response.is_closed and not self._streamed:
            self._end_with(read_reply, response.content)
        else:
            self._watch_closing(response, is_async)
            self._watch_bytes(response, is_async)
            self._end_when_dropped(response)
            if self._streamed:
                result.parse = _then(result.parse, self._watch_items)

    def _watch_items(self, stream: Any) -> None:
        items = getattr(stream, "_iterator", None)
        if items is not None and not issubclass(type(items), _Items):
            self._body = None
            kind = _AsyncItems if hasattr(items, "__anext__") else _SyncItems
            stream._iterator = kind(items, self, self._see)
            if self._on_drop is None:
                self._end_when_dropped(stream)

    def _watch_bytes(self, response: Any, is_async: bool) -> None:
        self._body = []
        name, kind = ("aiter_bytes", _AsyncItems) if is_async else ("iter_bytes", _SyncItems)
        read = getattr(response, name)

        def iter_bytes(*args: Any, **kwargs: Any) -> Any:
            chunks, body = read(*args, **kwargs), self._body
            return chunks if body is None else kind(chunks, self, body.append)

        setattr(response, name, iter_bytes)

    def _watch_closing(self, response: Any, is_async: bool) -> None:
        # Every way of closing a stream or a helper comes here, but so does reading to the end.
        name = "aclose" if is_async else "close"
        close = getattr(response, name)

        def closing() -> Any:
            if not self._reads_in_progress:
                self.leave()
            return close()

        setattr(response, name, closing)

    def _end_when_dropped(self, holder: object) -> None:
        self._on_drop = weakref.finalize(holder, self.leave)

    @harmless
    def _see(self, item: object) -> None:
        self._feed.item = item
        next(self._tap)

    def leave(self) -> None:
        self.end(GeneratorExit())

    def end(self, error: BaseException | None) -> None:
        """The source has ended, or has raised."""
        if self._body is None:
            self._end_with(self._stop_tap, error)
        else:
            self._end_with(self._read_body, error)

    def _stop_tap(self, error: BaseException | None, turn: Any) -> None:
        self._feed.item = error or StopIteration()
        with contextlib.suppress(StopIteration), _keeping(error):
            next(self._tap or tap(self._feed, turn))

    def _read_body(self, error: BaseException | None, turn: Any) -> None:
        body, self._body = b"".join(self._body or ()), None
        if self._streamed and body:
            # The caller reads the bytes itself, so nothing has parsed them so far.
            chunks = _raising_after(body, error)
            with _keeping(error):
                read_sse(chunks, turn)
        elif error is None:
            read_reply(body, turn)
        else:
            self._stop_tap(error, turn)

    @harmless
    def _end_with(
        self, read: Callable[[Any, Any], object], source: Any, error: BaseException | None = None
    ) -> None:
        try:
            self._open.pop()
        except IndexError:
            return
        if self._on_drop is not None:
            self._on_drop.detach()
        turn = self._turn
        outcome: tuple[Any, Any] = error, None
        try:
            if not turn.ended:
                read(source, turn)
            if error is None:
                outcome = turn._default_outcome  # how the tap found that the reply ended
        except StreamError as failure:
            outcome = failure, None
        finally:
            turn.end(*outcome)
            if self._own_run is not None:
                self._own_run.end(*outcome)


@contextlib.contextmanager
def _keeping(error: object) -> Iterator[None]:
    """Catch the error that we passed through a reader, and leave no trace of that in it."""
    traceback = getattr(error, "__traceback__", None)
    try:
        yield
    except BaseException as raised:
        if raised is not error:
            raise
        raised.__traceback__ = traceback


def _raising_after(body: bytes, error: BaseException | None) -> Iterator[bytes]:
    yield body
    if error is not None:
        raise error


def _then(method: Callable[..., Any], follow_up: Callable[[Any], None]) -> Callable[..., Any]:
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


class _Items:
    """Stands in for a generator inside the SDK, where helpers such as `text_stream` read too."""

    def __init__(self, items: Any, call: ClientCall, see: Callable[[Any], object]) -> None:
        self._items = items
        self._call = call
        self._see = see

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
        call = self._call
        call._reads_in_progress += 1
        try:
            item = next(self._items)
        except BaseException as error:
            call.end(None if isinstance(error, StopIteration) else error)
            raise
        finally:
            call._reads_in_progress -= 1
        self._see(item)
        return item


class _AsyncItems(_Items):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        call = self._call
        call._reads_in_progress += 1
        try:
            item = await self._items.__anext__()
        except BaseException as error:
            call.end(None if isinstance(error, StopAsyncIteration) else error)
            raise
        finally:
            call._reads_in_progress -= 1
        self._see(item)
        return item
