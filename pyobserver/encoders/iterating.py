"""`encode` and `aencode`: an `Encoder` as an iterator of bytes."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping
from typing import Any

from pyobserver.encoders.encoder import Encoder
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.values import describe_error


def encode(
    events: Iterable[ObservedEvent], format: str, *, request: Mapping[str, Any] | None = None
) -> Generator[bytes, None, None]:
    """The first run of `events` in `ag-ui`, `ai-sdk` or `openai-chat`, as whole messages.

    It reads no further than the run's end, and leaves `events` open. If iterating `events` raises,
    the client is sent an error before the exception passes on. `request` is as for `Encoder`.
    """
    return _chunks(iter(events), Encoder(format, request=request))


def aencode(
    events: AsyncIterable[ObservedEvent] | Iterable[ObservedEvent],
    format: str,
    *,
    request: Mapping[str, Any] | None = None,
) -> AsyncGenerator[bytes, None]:
    """As `encode`, for `async for`. A plain iterable is read in the loop, so it must not block."""
    source = events if isinstance(events, AsyncIterable) else _as_async(iter(events))
    return _achunks(source, Encoder(format, request=request))


def _chunks(events: Iterable[ObservedEvent], encoder: Encoder) -> Generator[bytes, None, None]:
    try:
        for seen in events:
            if chunk := encoder.add(seen):
                yield chunk
            if encoder.ended:
                return
    except Exception as error:
        if chunk := encoder.end(describe_error(error)):
            yield chunk
        raise
    yield encoder.end()


async def _achunks(
    events: AsyncIterable[ObservedEvent], encoder: Encoder
) -> AsyncGenerator[bytes, None]:
    try:
        async for seen in events:
            if chunk := encoder.add(seen):
                yield chunk
            if encoder.ended:
                return
    except Exception as error:
        if chunk := encoder.end(describe_error(error)):
            yield chunk
        raise
    yield encoder.end()


async def _as_async(events: Iterable[ObservedEvent]) -> AsyncGenerator[ObservedEvent, None]:
    for seen in events:
        yield seen
