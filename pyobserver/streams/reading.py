"""Read a reply to its end: from the bytes of a stream, or whole."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, Iterable

from pyobserver.events.contexts import ResponseContext
from pyobserver.events.jsontext import loads
from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import Turn
from pyobserver.streams.billing import litellm_cost, provider_of_source
from pyobserver.streams.body import BodyParser
from pyobserver.streams.closing import aclose_quietly, close_quietly
from pyobserver.streams.diagnosis import looks_like
from pyobserver.streams.guard import CancelGuard
from pyobserver.streams.jobs import BackgroundJob
from pyobserver.streams.reply import NOT_A_MODEL, Reply
from pyobserver.streams.sse import Chunk

_CHUNK_TYPES = (bytes, bytearray, memoryview, str)


def read_sse(
    chunks: Iterable[Chunk] | Chunk,
    turn: Turn,
    format: str | None = None,
    *,
    provider: str | None = None,
    model: str = "",
) -> ResponseContext:
    """Emit the events of a streamed reply as its bytes come, cut anywhere, and return it.

    `format` is `openai-chat`, `openai-responses`, `anthropic`, `gemini`, `gemini-interactions` or
    `bedrock-converse`, and detected when None. Reading stops at the reply's last event; the source
    is the caller's to close. If the reply reports an error or breaks off, what came is emitted and
    `StreamError` is raised. An exception of the source passes, after the same events. `provider`
    goes into the `usage`, and `model` stands in if the reply names none. If the run is cancelled,
    the source is closed and `Cancelled` is raised.
    """
    reply = Reply(turn, format, provider, model=model)
    parser = BodyParser(reply)
    source = iter((chunks,) if isinstance(chunks, _CHUNK_TYPES) else chunks)
    token = turn.run.cancel_token
    guard = CancelGuard(token)
    try:
        with guard:
            guard.hold(reader=sys._getframe(), source=chunks)
            for chunk in source:
                if parser.feed(chunk) or token.cancelled:
                    break
                continue  # Without it, Python 3.14 lets a Ctrl-C here escape the `try`.
            else:
                parser.flush()
            token.raise_if_cancelled()
        return parser.finish()
    except BaseException as error:
        reply.interrupt(error)
        if isinstance(error, ToolCancelled) and token.cancelled:
            for one in _layers(source, chunks):
                close_quietly(one, is_async=False)
        raise
    finally:
        reply.cancel()  # This finishes the closing events if Ctrl-C interrupted them.
        guard.release()


async def aread_sse(
    chunks: AsyncIterable[Chunk],
    turn: Turn,
    format: str | None = None,
    *,
    provider: str | None = None,
    model: str = "",
) -> ResponseContext:
    """`read_sse` for an async source. If the task is cancelled, the response says `cancelled`."""
    reply = Reply(turn, format, provider, model=model)
    parser = BodyParser(reply)
    source = aiter(chunks)
    token = turn.run.cancel_token
    guard = CancelGuard(token)
    try:
        with guard:
            guard.hold(reader=sys._getframe(), source=chunks, is_async=True)
            async for chunk in source:
                if parser.feed(chunk) or token.cancelled:
                    break
                continue  # Without it, Python 3.14 lets a Ctrl-C here escape the `try`.
            else:
                parser.flush()
            token.raise_if_cancelled()
        return parser.finish()
    except BaseException as error:
        reply.interrupt(error)
        if isinstance(error, ToolCancelled) and token.cancelled:
            for one in _layers(source, chunks):
                await aclose_quietly(one)
        raise
    finally:
        reply.cancel()  # This finishes the closing events if Ctrl-C interrupted them.
        guard.release()


def _layers(iterator: object, iterable: object) -> list[object]:
    return [iterator] if iterator is iterable else [iterator, iterable]


def read_reply(
    reply: object,
    turn: Turn,
    *,
    provider: str | None = None,
    model: str = "",
    job: BackgroundJob | None = None,
) -> ResponseContext:
    """Emit the events of a reply that was not streamed: an SDK's object, a dict, or JSON text.

    They are those of `read_sse` without deltas and times. A reply that reports an error, or is no
    model's, raises `StreamError` after its events. One that is still queued is returned, with its
    status as `stop_reason`. It gives a `stream.failure` and its `response`, or with `job` nothing.
    """
    provider = provider or provider_of_source(reply)
    whole = Reply(turn, None, provider, model=model, streamed=False, job=job)
    whole.sdk_cost = litellm_cost(reply)
    if isinstance(reply, bytes | str):
        data = reply.encode("utf-8", "surrogatepass") if isinstance(reply, str) else reply
        try:
            reply = loads(data)
        except ValueError:
            whole.fail(f"{NOT_A_MODEL} reply: {looks_like(data)}")
    try:
        whole.take(reply)
        if whole.fold.is_pending and not whole.fold.error:
            return whole.leave_pending()
        whole.fold.saw_last_event = whole.is_detected
        whole.end()
    except BaseException as error:
        whole.interrupt(error)
        raise
    return whole.result()
