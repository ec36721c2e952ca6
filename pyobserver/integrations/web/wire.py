"""The bytes of server-sent events, and the response that carries them."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import json
from collections.abc import AsyncGenerator, Awaitable, Mapping
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyobserver import ObservedEvent
from pyobserver.encoders import Encoder

# A stalled client holds on to one chunk.
CHUNK_BYTES = 256 << 10
_HEARTBEAT_S = 15.0
# This format has only the headers that any stream of server-sent events needs.
_HEADERS = Encoder("ag-ui").headers


@functools.lru_cache(maxsize=1024)
def word(producer: str) -> str:
    """A producer's name as it can stand in an id. That of a foreign ledger may hold anything."""
    return quote(producer, safe="", errors="surrogatepass")


def frame(event_id: str, row: bytes) -> bytes:
    return b"id: %s\ndata: %s\n\n" % (event_id.encode(), row)


def loss_notice(event_id: str, count: int) -> bytes:
    """It has an id, so that a client which resumes after it is not told again."""
    return b'id: %s\nevent: missed\ndata: {"missed":%d}\n\n' % (event_id.encode(), count)


def add_missed(text: bytes, count: int) -> bytes:
    """A frame that tells of `count` more lost events."""
    if not count:
        return text
    head, _, row = text.partition(b"\ndata: ")
    if head.endswith(b"\nevent: missed"):
        row = b'{"missed":%d}' % (json.loads(row)["missed"] + count)
    else:
        seen = ObservedEvent.from_json(row)
        missed = min(seen.missed + count, 2**63 - 1)
        row = dataclasses.replace(seen, missed=missed).to_json().encode()
    return b"%s\ndata: %s\n\n" % (head, row)


class EventResponse(Response):
    """Unlike Starlette's StreamingResponse, it notices a client that leaves a silent stream."""

    def __init__(
        self, chunks: AsyncGenerator[bytes, None], headers: Mapping[str, str] = _HEADERS
    ) -> None:
        self._chunks = chunks
        self.status_code, self.background = 200, None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def write(body: bytes) -> Awaitable[None]:
            return send({"type": "http.response.body", "body": body, "more_body": True})

        async def relay() -> None:
            # The first bytes make proxies and browsers hand the response on.
            await write(b": connected\n\n")
            async for chunk in self._chunks:
                if chunk:
                    await write(chunk)

        async def beat() -> None:
            while True:
                await asyncio.sleep(_HEARTBEAT_S)
                await write(b":\n\n")

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with contextlib.aclosing(self._chunks):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            jobs = (relay, beat, watch) if scope["method"] != "HEAD" else (_nothing,)
            tasks = [asyncio.create_task(job()) for job in jobs]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            # Since version 2.4 of ASGI, sending to a client that has left raises OSError.
            with contextlib.suppress(OSError):
                for task in done:
                    task.result()
                await send({"type": "http.response.body", "body": b""})
        if self.background is not None:
            await self.background()


async def _nothing() -> None:
    pass
