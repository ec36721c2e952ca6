"""One model call of an observed client, from its request to the end of its turn."""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pyobserver import (
    AttemptResetContext,
    Cancelled,
    ObserverHost,
    StreamFailureContext,
    current_run,
    describe_error,
)
from pyobserver._later import holding_events
from pyobserver.integrations._common import harmless
from pyobserver.integrations.client.reads import Feed, See, is_inside_read, then, watched
from pyobserver.streams import CancelGuard, StreamError, read_reply, tap


class ClientModelCall:
    def __init__(
        self, host: ObserverHost, query: str, model: str, provider: str | None, streamed: bool
    ) -> None:
        outer = current_run()
        run = outer if outer is not None and outer.host is host else host.run(parent=outer)
        self._own_run = None if run is outer else run
        self._turn = run.turn(query)
        # Its retries pass through `_reported_retry`, which stops them.
        self.guard = CancelGuard(run.cancel_token, cuts_requests=True)
        self._close: Any = None
        self._model = model
        self._provider = provider
        self._streamed = streamed
        self._attempt = 1
        self._feed = Feed()
        self._tap: Any = tap(self._feed, self._turn, provider=provider) if streamed else None
        self._unparsed: object = None
        self._is_read_as_items = False
        self._bytes = bytearray()  # a whole body, or the unfinished line of a stream
        self._finalizer: Any = None
        self._open = [True]  # popping is atomic, so of two threads that end it only one does

    @harmless
    def report_request(self, options: Any) -> None:
        self._turn.request(**{**options.json_data, **(options.extra_json or {})})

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
        self._end(self._unparsed, error)

    @harmless
    def answered(self, result: Any, *, is_async: bool) -> None:
        self._unparsed = None
        # What `with_raw_response` and `with_streaming_response` return has an `http_response`.
        response = getattr(result, "http_response", None)
        if response is None and not hasattr(result, "_iterator"):
            self._end(result, None)
        elif response is None:
            self._watch_closing(result, result.response, is_async)
            self._watch_items(result)
        elif response.is_closed and not self._streamed:
            self._end(response.content, None)
        else:
            self._watch_closing(response, response, is_async)
            self._watch_bytes(response, is_async)
            if self._streamed:
                result.parse = then(result.parse, self._watch_items)

    def _watch_closing(self, holder: object, response: Any, is_async: bool) -> None:
        name = "aclose" if is_async else "close"
        close = self._close = getattr(response, name)
        self.guard.hold(source=SimpleNamespace(close=close), is_async=is_async)

        def closing() -> Any:
            # Every way of closing a stream or a helper comes here, but so does reading to the end.
            if not is_inside_read():
                self._end(None, GeneratorExit())
            return close()

        setattr(response, name, closing)
        self._finalizer = weakref.finalize(holder, holding_events, self._end, None, GeneratorExit())

    def _watched(self, items: object, see: See) -> Any:
        return watched(items, see, self._source_ended, self.guard, self._close)

    def _watch_items(self, stream: Any) -> None:
        if hasattr(stream, "_iterator") and not self._is_read_as_items:
            self._is_read_as_items = True
            stream._iterator = self._watched(stream._iterator, self._see)

    def _watch_bytes(self, response: Any, is_async: bool) -> None:
        name = "aiter_bytes" if is_async else "iter_bytes"
        read = getattr(response, name)

        def iter_bytes(*args: Any, **kwargs: Any) -> Any:
            chunks = read(*args, **kwargs)
            if self._is_read_as_items:
                return chunks
            return self._watched(chunks, self._see_bytes)

        setattr(response, name, iter_bytes)

    @harmless
    def _see(self, item: object) -> None:
        if self._open:
            self._feed.item = item
            # The next read raises it, where the caller gets it.
            with contextlib.suppress(Cancelled):
                next(self._tap)

    def _see_bytes(self, chunk: bytes) -> None:
        """The caller reads the body itself, as a proxy does. These APIs put an event on a line."""
        self._bytes += chunk
        if self._streamed and b"\n" in chunk:
            *lines, self._bytes = self._bytes.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    with contextlib.suppress(ValueError, RecursionError):  # such as [DONE]
                        self._see(json.loads(line[5:]))

    def _source_ended(self, error: BaseException | None) -> None:
        if self._streamed:
            self._see_bytes(b"\n")
        self._end(None if self._streamed or error else bytes(self._bytes), error)

    @harmless
    def _end(self, whole_reply: object, error: BaseException | None) -> None:
        try:
            self._open.pop()
        except IndexError:
            return
        if self._finalizer is not None:
            self._finalizer.detach()
        self.guard.release()
        self._bytes = bytearray()
        turn = self._turn
        outcome: tuple[Any, Any] = error, None
        try:
            # A reply that comes after its turn has ended is paid for all the same.
            if whole_reply is not None:
                read_reply(whole_reply, turn, provider=self._provider)
            elif self._streamed or not turn.ended:
                self._feed.stop(self._tap or tap(self._feed, turn), error)
                outcome = turn.outcome  # how the tap found that the reply ended
        except StreamError as failure:
            outcome = failure, None
        finally:
            turn.end(*outcome)
            if self._own_run is not None:
                self._own_run.end(*outcome)
