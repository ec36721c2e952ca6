"""Overhears the provider's own reply to a framework's model call.

LangChain and pydantic-ai drop the fields in which many servers report a failure, and their SDK ends
a stream that broke off just as it ends a whole one. The reply's bytes tell both. Each reply passes
through `_process_response` of the SDK's client class, which is wrapped for that.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from pyobserver.integrations._common import harmless
from pyobserver.integrations._provider_reply import ProviderReply, ReplyReader
from pyobserver.streams import StreamError, read_sse
from pyobserver.streams.pushing import ReplyFeed

BROKE_OFF = ReplyFeed.BROKE_OFF

_SDKS = ("openai", "anthropic", "groq")
_ENDPOINTS = ("/chat/completions", "/responses", "/messages", ":rawPredict", ":streamRawPredict")
_lock = threading.Lock()
_watched_sdks: set[str] = set()
_listeners: dict[Callable[[Body], None], None] = {}


class Body:
    """The bytes of one HTTP response, kept as the SDK reads them."""

    def __init__(self, response: Any, is_stream: bool) -> None:
        self.url = str(response.request.url)
        self._response = response
        self._is_stream = is_stream
        self._chunks: list[bytes] = []
        self._has_ended = not is_stream

    def listen(self) -> Body:
        """Each host that watches the call asks for this, and only the first time counts."""
        response, self._response = self._response, None
        if response is None:
            return self
        if not self._is_stream:
            self._chunks.append(response.content)
            return self
        # The reference is weak so that the response does not wait for the cycle collector.
        owner = weakref.ref(response)
        for name, noting in (("iter_bytes", self._noting), ("aiter_bytes", self._noting_async)):
            read = getattr(type(response), name)
            setattr(response, name, functools.partial(_read, read, owner, noting))
        return self

    def _note(self, chunk: bytes) -> bytes:
        self._chunks.append(chunk)
        return chunk

    def _note_end(self) -> None:
        self._has_ended = True

    def _noting(self, chunks: Iterator[bytes]) -> Iterator[bytes | None]:
        # A generator would put our frame under a blocked read, which a cancellation leaves alone.
        return itertools.chain(map(self._note, chunks), iter(self._note_end, None))

    async def _noting_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for chunk in chunks:
            yield self._note(chunk)
        self._note_end()

    @harmless
    def correct(self, reply: ProviderReply) -> None:
        """Add the failure and the tokens that the framework's `reply` lacks."""
        if reply.is_queued or not self._chunks:
            return
        reader, body = _BodyReader(), b"".join(self._chunks)
        sent = reader.read_stream(body) if self._is_stream else reader.read(body)
        if reply.failure is None and sent.failure and self._is_providers_fault(sent.failure):
            reply.failure = sent.failure
        lacks_input = (reply.tokens.input_tokens or 0) < (sent.tokens.input_tokens or 0)
        if lacks_input or len(reply.other_bills) < len(sent.other_bills):
            reply.tokens, reply.other_bills = sent.tokens, sent.other_bills
            reply.cost = sent.cost if reply.cost is None else reply.cost

    def _is_providers_fault(self, failure: str) -> bool:
        """A model class may stop reading early, or understand a dialect that we do not."""
        if failure == BROKE_OFF:
            return self._has_ended
        return not failure.startswith(ReplyFeed.UNKNOWN_FORMAT)


class _BodyReader(ReplyReader):
    def read_stream(self, body: bytes) -> ProviderReply:
        with contextlib.suppress(StreamError):
            read_sse(body, self._turn)
        return self.finish()


def _read(read: Any, owner: Any, noting: Any, *args: Any, **keywords: Any) -> Any:
    return noting(read(owner(), *args, **keywords))


@harmless
def overhear(listener: Callable[[Body], None]) -> None:
    """From now on, offer `listener` each reply of a model that a loaded SDK gets.

    It is called where the SDK was, and calls `listen` if the reply is to one of its model calls.
    """
    with _lock:
        _listeners[listener] = None
        for sdk in _SDKS:
            if sdk not in _watched_sdks and (module := sys.modules.get(f"{sdk}._base_client")):
                _watched_sdks.add(sdk)
                _watch(module.SyncAPIClient)
                _watch(module.AsyncAPIClient)


def _watch(client_class: Any) -> None:
    original = client_class._process_response

    @functools.wraps(original)
    def watched(*args: Any, **keywords: Any) -> Any:
        _offer(keywords)
        return original(*args, **keywords)

    client_class._process_response = watched


@harmless
def _offer(keywords: dict[str, Any]) -> None:
    response = keywords["response"]
    if response.request.method == "POST" and response.request.url.path.endswith(_ENDPOINTS):
        body = Body(response, keywords["stream"] or not response.is_closed)
        for listener in list(_listeners):
            listener(body)
