"""EventStream: server-sent events of one source, as an ASGI app."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterable, Callable, Iterable
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from pyobserver import HubClosed, ObservedEvent, RunEvicted, RunFeed, RunNotFound, attach
from pyobserver.integrations.web import formats, wire
from pyobserver.integrations.web.all_runs import AllRuns
from pyobserver.integrations.web.backlog import Backlog
from pyobserver.integrations.web.pace import Pace
from pyobserver.integrations.web.run_frames import Encodings, RunFrames, parse_id

if TYPE_CHECKING:
    from typing_extensions import Self

Source = str | Iterable[ObservedEvent] | AsyncIterable[ObservedEvent]


class EventStream:
    """Serves a hub, by name, or any iterable of `ObservedEvent`s, as server-sent events.

    Add it as a route, or return `await stream.response(request, run_id=...)` from your own.
    It checks nobody's identity: that is for the app around it. It reads from `async with`, or else
    from the first request. Half of `max_bytes` holds runs, and half the newest events of all runs.
    """

    def __init__(
        self,
        source: Source,
        *,
        max_bytes: int = 128 << 20,
        keep_s: float = 300.0,
        on_batch: Callable[[list[ObservedEvent]], object] | None = None,
    ) -> None:
        if not max_bytes >= 2:
            raise ValueError(f"max_bytes must be a size in bytes, not {max_bytes!r}")
        self.skipped = 0
        """Events that clients of all runs came too late for, summed over the clients."""
        self._given, self._on_batch = source, on_batch
        self._half_bytes, self._keep_s = max_bytes // 2, keep_s
        self._pace = Pace()
        self._missed_before = 0
        self._feed: RunFeed | None = None
        self._reset()

    def _reset(self) -> None:
        self._source, self._missed_before = self._given, self.missed
        self._closed = False
        self._backlog = Backlog(self._half_bytes, self._count_skipped)
        self._feed = None
        self._ending: asyncio.Task[None] | None = None
        self._encodings = Encodings()

    @property
    def clients(self) -> int:
        """How many are connected now."""
        return self._pace.clients

    @property
    def missed(self) -> int:
        """Events that were lost before they got here."""
        return self._missed_before + (self._feed.missed if self._feed else 0)

    @property
    def damaged(self) -> int:
        """Lines of a ledger that were skipped."""
        return int(getattr(self._source, "damaged", 0))

    @property
    def feed(self) -> RunFeed:
        """The feed behind it, which is made on first use: after a server has forked."""
        if self._feed is None:
            self._feed = self._make_feed()
        return self._feed

    def _make_feed(self) -> RunFeed:
        if isinstance(self._source, str):
            self._source = attach(self._source, start="oldest", follow=True)
        half = self._half_bytes
        feed = RunFeed(self._source, max_bytes=half, keep_s=self._keep_s, backlog_bytes=half)
        self._all_runs = AllRuns(feed, self._backlog, self._untold, self._on_batch)
        return feed

    def _start(self) -> None:
        if self._ending is None or self._ending.cancelled():
            self._ending = asyncio.create_task(self._end_with(self.feed))

    async def _end_with(self, feed: RunFeed) -> None:
        try:
            await feed.wait_ended()
        except Exception as error:  # The feed has logged it.
            self._end(error)
        else:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        self._backlog.end()

    def _untold(self) -> int:
        return int(getattr(self._source, "orphaned", 0)) + self.damaged

    def _count_skipped(self, count: int) -> None:
        self.skipped += count

    async def response(
        self,
        request: Request,
        *,
        run_id: str | None = None,
        session_id: str | None = None,
        kinds: Iterable[str] | None = None,
        format: str | None = None,
    ) -> Response:
        """Answer a request. What is given here, its query can neither replace nor widen.

        `session_id` stands for that session's newest run, and never gives another session's.
        `format` is one of `pyobserver.encoders`.
        """
        self._start()
        query = request.query_params
        if run_id is None and session_id is None:
            run_id, session_id = query.get("run", query.get("run_id")), query.get("session")
        format = query.get("format") if format is None else format
        last_id = request.headers.get("last-event-id") or query.get("after") or None
        wanted = _kinds(query.getlist("kind") + query.getlist("kinds"), kinds)
        try:
            if (start := query.get("start", "oldest")) not in ("oldest", "now"):
                raise ValueError("start must be oldest or now")
            if format is not None:
                return await formats.respond(
                    self.feed,
                    request,
                    format,
                    run_id=run_id,
                    session_id=session_id,
                    has_kinds=wanted is not None,
                    paced=self._pace.paced,
                )
            if run_id is None and session_id is not None:
                run_id = await self.feed.newest_run(session_id)
            if run_id is None:
                chunks = await self._all_runs.read(last_id, start == "now", wanted)
            else:
                after = await self._places(run_id, last_id)
                batches = self.feed.batches(run_id, after, session_id=session_id)
                if (first := await anext(batches, None)) is None:
                    return Response(status_code=204)  # a browser's sign to stop reconnecting
                places = {self.feed.producer_of(run_id) or "": 0} | (after or {})
                chunks = RunFrames(places, wanted, self._encodings).chunks(first, batches)
        except (ValueError, RunNotFound, RunEvicted, HubClosed) as error:
            status = {RunNotFound: 404, RunEvicted: 410, HubClosed: 503}.get(type(error), 400)
            return PlainTextResponse(f"{error}\n", status, {"x-content-type-options": "nosniff"})
        return wire.EventResponse(self._pace.paced(chunks))

    async def _places(self, run_id: str, last_id: str | None) -> dict[str, int] | None:
        """A bare seq says that the client has nothing yet of the run's other producers."""
        if not isinstance(after := parse_id(last_id), int):
            return after
        if self.feed.producer_of(run_id) is None:
            async with contextlib.aclosing(self.feed.batches(run_id, 0)) as search:
                await anext(search, None)
        return {self.feed.producer_of(run_id) or "": after}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            async with self:
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif scope["method"] not in ("GET", "HEAD") and not formats.is_clients_post(scope):
            await PlainTextResponse("use GET\n", 405, {"allow": "GET, HEAD"})(scope, receive, send)
        else:
            request = Request(scope, receive)
            response = await self.response(request, run_id=request.path_params.get("run_id"))
            await response(scope, receive, send)

    async def aclose(self) -> None:
        """Stop reading, close the source and end every response. Closing twice is harmless."""
        self._closed = True
        if self._feed is not None:
            await self._feed.aclose()
        if self._ending is not None:
            await asyncio.wait([self._ending])

    async def __aenter__(self) -> Self:
        # An app's tests run its lifespan again and again.
        if self._closed and isinstance(self._given, str):
            self._reset()
        self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _kinds(asked: list[str], allowed: Iterable[str] | None) -> frozenset[str] | None:
    wanted = frozenset(kind.strip() for text in asked for kind in text.split(",")) - {""}
    if allowed is None:
        return wanted or None
    limit = frozenset(map(str, [allowed] if isinstance(allowed, str) else allowed))
    return wanted & limit if wanted else limit
