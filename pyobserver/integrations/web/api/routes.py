"""The routes, and those of their answers that come straight from the index."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pyobserver import HubClosed
from pyobserver.integrations.web.api import cutting, live, sums
from pyobserver.integrations.web.api.asking import PAGE_ITEMS, RUN_FILTERS, Query, Refusal, answer
from pyobserver.integrations.web.api.control import ControlRoutes
from pyobserver.integrations.web.api.following import run_to_follow
from pyobserver.integrations.web.api.search import search
from pyobserver.integrations.web.index.call_table import calls_where
from pyobserver.integrations.web.index.database import OPEN, Where
from pyobserver.integrations.web.index.documents import Data, at
from pyobserver.integrations.web.index.indexed_stream import IndexedStream
from pyobserver.integrations.web.index.run_index import RunIndex
from pyobserver.integrations.web.index.run_table import runs_where
from pyobserver.integrations.web.origin import Origin
from pyobserver.integrations.web.wire import EventResponse
from pyobserver.runs import OUTCOMES
from pyobserver.runs.internal import AUDITED_OUTCOMES

Handler = Callable[[Request], Awaitable[Data | Response]]

_PLACE, _PART = ("before", "limit"), ("offset", "limit")
_CALL_FILTERS = ("verdict", "tool", "actor", "session", "run_id")
_RELATIVES = ("children", "namesakes")


def api_routes(stream: IndexedStream, origin: Origin, title: str, has_control: bool) -> list[Route]:
    outcomes = {"run_outcomes": OUTCOMES, "call_outcomes": AUDITED_OUTCOMES}
    api = _Api(stream, origin, {"title": title, "control": has_control, **outcomes})
    control = ControlRoutes(stream, origin, has_control)
    reading: dict[str, Handler] = {
        "status": api.status,
        "stats": api.stats,
        "rate": api.rate,
        "runs": api.runs,
        "follow": api.follow,
        "runs/{key}": api.run,
        "runs/{key}/live": api.live,
        "runs/{key}/{path:path}": api.part_of_run,
        "sessions": api.sessions,
        "series": api.series,
        "calls": api.calls,
        "calls/{key}/{path:path}": api.part_of_call,
        "lag": api.lag,
        "pending": control.pending,
    }
    acting = {"cancel": control.cancel, "approve": control.approve, "reject": control.reject}
    return [
        *(_route(path, handler, "GET") for path, handler in reading.items()),
        *(_route(path, handler, "POST") for path, handler in acting.items()),
        # A GET of a route that takes only POST must still get its 405.
        *(_route(path, _only_post, "GET") for path in acting),
        _route("{path:path}", _no_route, "GET"),
    ]


async def _only_post(_: Request) -> Response:
    return answer({"error": "this route takes only POST"}, 405, {"allow": "POST"})


async def _no_route(request: Request) -> Data:
    raise Refusal(404, f"the API has no route {request.path_params['path']!r:.80}")


def _route(path: str, handler: Handler, method: str) -> Route:
    async def respond(request: Request) -> Response:
        try:
            result = await handler(request)
        except Refusal as refusal:
            return answer({"error": str(refusal)}, refusal.status)
        except (HubClosed, sqlite3.Error) as error:
            return answer({"error": f"the index cannot be read: {error}"}, 503)
        return result if isinstance(result, Response) else answer(result)

    return Route(f"/api/{path}", respond, methods=[method], name=f"api/{path}")


class _Api:
    def __init__(self, stream: IndexedStream, origin: Origin, settings: Data) -> None:
        self._stream, self._origin, self._settings = stream, origin, settings

    def _index(self) -> RunIndex:
        (index := self._stream.index).sync()
        return index

    async def status(self, _: Request) -> Data:
        index, stream = self._index(), self._stream
        runs = index.database.count("runs", Where())
        return self._settings | {
            "version": f"{index.version}{'-ended' * stream.has_ended}",
            "now": at(time.time_ns()),
            "indexing": index.is_indexing,
            "runs": runs,
            "absent_hub": None if runs else self._origin.absent_hub(),
            "running": index.database.count("runs", runs_where(outcomes=["running"])),
            "let_go": index.runs_let_go,
            "calls_let_go": index.calls_let_go,
            "missed": index.missed,
            "damaged": stream.damaged,
            "ended": stream.has_ended,
            "error": stream.error or index.error,
        }

    async def stats(self, _: Request) -> Data:
        return self._stream.index.report()

    async def rate(self, _: Request) -> Data:
        return self._stream.index.rate.report(time.time_ns())

    async def follow(self, request: Request) -> Data:
        query = Query(request, *RUN_FILTERS, "shown")
        return {"run": run_to_follow(self._index(), query.runs(), query.text("shown"))}

    async def runs(self, request: Request) -> Data:
        index, query = self._index(), Query(request, *RUN_FILTERS, "search", *_PLACE)
        where, before, limit = query.runs(), query.before, query.limit
        if wanted := query.text("search"):
            runs, searched, before = await search(index, wanted, where, before, limit)
            more = query.more("runs", before)
            return {"items": runs, "total": None, "more": more, "searched": searched}
        runs = index.runs.summaries(where.before(before), limit + 1)
        more = query.more("runs", runs[limit - 1]["key"] if len(runs) > limit else None)
        return {"items": runs[:limit], "total": index.database.count("runs", where), "more": more}

    async def sessions(self, request: Request) -> Data:
        query = Query(request, *RUN_FILTERS, *_PLACE)
        asked = query.runs(), query.before, query.limit
        items, total, before = await sums.sessions(self._index().runs, *asked)
        return {"items": items, "total": total, "more": query.more("sessions", before)}

    async def series(self, request: Request) -> Data:
        query = Query(request, *RUN_FILTERS, "points")
        times = query.time_us("since"), query.time_us("until")
        points = query.number("points", 60, 1, 1000)
        return await sums.series(self._index().runs, query.runs(), *times, points)

    def _find(self, request: Request) -> tuple[RunIndex, Data]:
        index, key = self._index(), request.path_params["key"]
        if index.runs.rank(key) in (None, OPEN):
            self._stream.look_ahead(key)
            index.sync()
        if run := index.runs.summary(key):
            return index, run
        if index.is_indexing:
            raise Refusal(503, "that run has not been indexed yet")
        advice = ": it may be among the oldest, which were let go" if index.runs_let_go else ""
        raise Refusal(404, f"there is no such run{advice}")

    @staticmethod
    def _document(index: RunIndex, key: str) -> Data:
        if (document := index.document(key)) is None:
            raise Refusal(503, index.error or "that run has not been indexed yet")
        return document

    async def run(self, request: Request) -> Data:
        index, run = self._find(request)
        return {
            "run": run,
            "family": sums.with_sub_agents(index.runs, run),
            "parent": index.runs.parent_of(run),
            **cutting.cut(self._document(index, run["key"]), f"api/runs/{run['key']}"),
            **{name: _relatives(index, run, name, 0, PAGE_ITEMS) for name in _RELATIVES},
        }

    async def part_of_run(self, request: Request) -> Data:
        (index, run), query = self._find(request), Query(request, *_PART)
        if (path := request.path_params["path"]) in _RELATIVES:
            return _relatives(index, run, path, query.offset, query.limit)
        return cutting.part(
            self._document(index, run["key"]), path, f"api/runs/{run['key']}", query
        )

    async def live(self, request: Request) -> Response:
        key = self._find(request)[1]["key"]

        async def messages() -> AsyncGenerator[bytes, None]:
            # A server that stops only hangs up, since `end` would say that the run is over.
            with contextlib.suppress(HubClosed):
                async for chunk in live.follow(lambda: self._stream.index.open_run(key)):
                    yield chunk

        return EventResponse(messages())

    async def calls(self, request: Request) -> Data:
        index = self._index()
        query = Query(request, "outcome", *_CALL_FILTERS, "since", "until", *_PLACE)
        wanted = {name: query.texts(name) for name in _CALL_FILTERS}
        wanted["outcome"] = query.texts("outcome", AUDITED_OUTCOMES)
        where = calls_where(query.time_us("since"), query.time_us("until"), **wanted)
        keys = index.calls.keys(where.before(query.before), (limit := query.limit) + 1)
        return {
            "items": [
                cutting.cut(index.calls.record(key) or {}, f"api/calls/{key}")
                for key in keys[:limit]
            ],
            "total": index.database.count("calls", where),
            "more": query.more("calls", keys[limit - 1] if len(keys) > limit else None),
        }

    async def part_of_call(self, request: Request) -> Data:
        key, path = request.path_params["key"], request.path_params["path"]
        record = self._index().calls.record(key) or {}
        return cutting.part(record, path, f"api/calls/{key}", Query(request, *_PART))

    async def lag(self, _: Request) -> Data:
        *groups, unsaved = self._origin.lag()
        readers, consumers = (
            [
                {"name": name, "events_behind": one.events_behind}
                | {"seconds_behind": one.seconds_behind}
                for name, one in group.items()
            ]
            for group in groups
        )
        return {"readers": readers, "consumers": consumers, "unsaved_rings": unsaved}


def _relatives(index: RunIndex, run: Data, name: str, offset: int, limit: int) -> Data:
    if name == "children":
        where = index.runs.children_of(run)
    else:
        where = runs_where(run_id=run["id"]).also("key != ?", run["key"])
    items, total = (
        index.runs.summaries(where, limit, "ASC", offset),
        index.database.count("runs", where),
    )
    return cutting.page(items, total, f"api/runs/{run['key']}/{name}", offset, limit)
