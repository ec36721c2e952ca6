"""One model call of an OpenAI or Anthropic client, from its request to the end of its turn."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from pyobserver import describe_error
from pyobserver._later import holding_events
from pyobserver.integrations._common import harmless
from pyobserver.integrations.client import background
from pyobserver.integrations.client.reads import (
    ReadGuard,
    Sink,
    closing_helper,
    hook,
    is_inside_read,
    then,
    watched,
)
from pyobserver.integrations.client.turns import CallTurn
from pyobserver.streams.pushing import ReplyFeed


class ClientModelCall:
    def __init__(self, call: CallTurn, streamed: bool) -> None:
        self._call = call
        self._turn = call.turn
        # It may cut a request, since `reported_retry` keeps the SDK from sending that again.
        self.guard = ReadGuard(call.turn.run.cancel_token, cuts_requests=True)
        if streamed:
            self.guard.hold()
        self._unhook: Callable[[], object] = lambda: None
        self._streamed = streamed
        self._feed: Any = self._new_feed() if streamed else None
        self._unparsed: object = None
        self._is_read_as_items = False
        # This gives the SDK's own iterator, without our listening. It is held weakly, since in
        # older SDKs the iterator holds its stream, and a dropped stream would never be freed.
        self._items: Callable[[], object] = lambda: None
        self._bytes = bytearray()  # It gathers a whole body that the caller reads in pieces.
        self._finalizer: Any = None
        self._open = [True]  # Popping is atomic, so of two threads that end it only one does.

    def _new_feed(self) -> ReplyFeed:
        call = self._call
        return ReplyFeed(self._turn, provider=call.provider, model=call.model, job=call.job)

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
        self._call.retried(why)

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
        close = getattr(response, name)
        # Only the response holds `close`, or else the finaliser would keep a dropped one alive.
        self.guard.hold(source=SimpleNamespace(close=weakref.proxy(close)), is_async=is_async)

        def closing() -> Any:
            # Every way of closing a stream or a helper comes here, but so does reading to the end.
            if not self._open or is_inside_read():
                return close()
            if is_async:
                return closing_async()
            try:
                if (items := self._items()) is not None:
                    self._feed.read_closing_events(closing_helper(), items)
            finally:
                self._end(None, GeneratorExit())
            return close()

        async def closing_async() -> None:
            try:
                if (items := self._items()) is not None:
                    await self._feed.aread_closing_events(closing_helper(), items)
            finally:
                self._end(None, GeneratorExit())
            await close()

        self._unhook = hook(response, name, closing)
        self._finalizer = weakref.finalize(holder, holding_events, self._end, None, GeneratorExit())

    def _watched(self, items: object, sink: Sink, response: object) -> Any:
        return watched(items, sink, self._source_ended, self.guard, response)

    def _watch_items(self, stream: Any) -> None:
        if hasattr(stream, "_iterator") and not self._is_read_as_items:
            self._is_read_as_items = True
            self._feed.listen_to_bytes(stream)
            self._items = weakref.ref(stream._iterator)
            stream._iterator = self._watched(stream._iterator, self._feed, stream.response)

    def _watch_bytes(self, response: Any, is_async: bool) -> None:
        name = "aiter_bytes" if is_async else "iter_bytes"
        read = getattr(response, name)

        def iter_bytes(*args: Any, **kwargs: Any) -> Any:
            chunks = read(*args, **kwargs)
            if self._is_read_as_items:
                return chunks
            sink = SimpleNamespace(push=self._see_bytes, end=lambda error: None)
            return self._watched(chunks, sink, response)

        setattr(response, name, iter_bytes)

    @harmless
    def _see_bytes(self, chunk: bytes) -> None:
        """The caller reads the body itself, as a proxy does."""
        if not self._streamed:
            self._bytes += chunk
        elif self._open:
            self._feed.push_bytes(chunk)

    def _source_ended(self, error: BaseException | None) -> None:
        if self._streamed and not self._is_read_as_items:
            self._see_bytes(b"\n\n")  # This ends an event that the body left open.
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
        self._unhook()
        self._bytes, self._items = bytearray(), lambda: None
        if whole_reply is not None:
            background.end_or_keep(self._call, whole_reply, error)
            return
        outcome: tuple[Any, Any] = error, None
        try:
            if self._streamed or not self._turn.ended:
                (self._feed or self._new_feed()).end(error)
                outcome = self._turn.outcome  # The feed has set it to how the reply ended.
        finally:
            self._call.end(*outcome)
            background.keep_if_unfinished(self._call)
