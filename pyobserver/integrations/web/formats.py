"""One run for an existing client: an `Encoder` between a feed and a response."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from pyobserver import HubClosed, ObservedEvent, RunEvicted, RunFeed, RunNotFound
from pyobserver.encoders import Encoder
from pyobserver.integrations.web import wire
from pyobserver.integrations.web.shared_encoder import SharedEncoder

Chunks = AsyncGenerator[bytes, None]

_MAX_BODY_BYTES = 64 << 20


def is_clients_post(scope: Scope) -> bool:
    """The clients of all three formats ask by POST."""
    return scope["method"] == "POST" and "format" in Request(scope).query_params


async def respond(
    feed: RunFeed,
    request: Request,
    format: str,
    *,
    run_id: str | None,
    session_id: str | None,
    has_kinds: bool,
    paced: Callable[[Chunks], Chunks],
) -> Response:
    """Always from the run's start. Raises ValueError for a bad request, and what the feed does."""
    body = await _body_of(request)
    new_encoder = functools.partial(Encoder, format, request=body)
    headers = new_encoder().headers
    # A query's format must not show more than the kinds that a route allows.
    if has_kinds:
        raise ValueError("a format needs the whole run, so it cannot be combined with kinds")
    try:
        if run_id is not None:
            found = run_id
        elif session_id is not None:
            found = await feed.newest_run(session_id)
        else:
            raise ValueError("a format is for one run: give run=ID or session=ID")
        batches = feed.batches(found, session_id=session_id)
        first: list[ObservedEvent] = await anext(batches)
    except (RunNotFound, RunEvicted) as error:
        # `useChat` asks to resume whenever a page loads, also for a chat that is new or long over.
        is_resume = format == "ai-sdk" and request.method != "POST"
        if is_resume and (run_id is None or isinstance(error, RunNotFound)):
            return Response(status_code=204)
        if isinstance(error, RunEvicted):
            # The feed's message advises `after=0`, which no format can use.
            raise RunEvicted("a format needs the whole run, and its start is not kept") from error
        raise
    # A client's request shapes its stream, so only those that sent none can share one.
    encoder = SharedEncoder(new_encoder, None if body else (feed, format), first[0])
    return wire.EventResponse(paced(_chunks(encoder, first, batches)), headers)


async def _body_of(request: Request) -> dict[str, Any] | None:
    """A POST's JSON object. A route of the application's may have taken any other body."""
    if request.method != "POST":
        return None
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > _MAX_BODY_BYTES:
                raise ValueError(f"the request's body is over {_MAX_BODY_BYTES >> 20} MiB")
    except (
        RuntimeError,
        ClientDisconnect,
    ):  # the first says that the route has read it as a stream
        return None
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return given if isinstance(given, dict) else None


async def _chunks(
    encoder: SharedEncoder,
    first: list[ObservedEvent],
    rest: AsyncGenerator[list[ObservedEvent], None],
) -> Chunks:
    async with contextlib.aclosing(rest):
        with contextlib.closing(encoder):
            yield encoder.add(first)
            del first
            # These clients take a response that merely ends for a whole answer.
            try:
                while not encoder.ended and (batch := await anext(rest, None)) is not None:
                    yield encoder.add(batch)
            except HubClosed:
                yield encoder.end("HubClosed: the server stopped before the run ended")
            yield encoder.end()
