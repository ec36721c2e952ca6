"""The app of `pyobserver serve`: the page, its API, the events and the metrics behind one guard."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import AsyncIterator, Iterable

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pyobserver.integrations.web.files import INDEX, PageFiles
from pyobserver.integrations.web.guard import Guard
from pyobserver.integrations.web.origin import Origin
from pyobserver.integrations.web.stream import Source
from pyobserver.runs import Prices
from pyobserver.sources import Location


def create_app(
    source: Source,
    *,
    title: str | None = None,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    max_bytes: int = 128 << 20,
    origin: str | os.PathLike[str] | Location | None = None,
    prices: Prices | None = None,
    control: bool = False,
) -> Starlette:
    """`/`, `/api`, `/events` and `/metrics` for a hub's name or any iterable of `ObservedEvent`s.

    Without a `token` it answers on loopback only. `allowed_hosts` are the names, beside
    `localhost`, by which it may be asked for. Its `EventStream` is `app.state.events`.
    If `source` is a reader, `origin` is the name, path or URL that it reads from the oldest event.
    `control` lets clients stop runs and answer waiting calls, and needs a token.
    """
    # These are imported here, so that an app with only an EventStream does not load them.
    from prometheus_client.exposition import choose_encoder

    from pyobserver.integrations.web.api.routes import api_routes
    from pyobserver.integrations.web.index.indexed_stream import IndexedStream
    from pyobserver.integrations.web.lag import LagCollector
    from pyobserver.integrations.web.metrics import Metrics

    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the token must be one or more printable ASCII characters, with no space")
    place = Origin(
        Location("hub", source) if origin is None and isinstance(source, str) else origin
    )
    if control and token is None:
        raise ValueError("control needs a token, since any user of this machine can reach loopback")
    if control and (place.where is None or place.where.kind not in ("hub", "journal")):
        raise ValueError("control needs a hub's name or a journal's path, to find the agents by")
    metrics, files = Metrics(), PageFiles()
    events = IndexedStream(source, place, prices, max_bytes, metrics.add)
    metrics.watch(events)
    if place.where is not None:
        metrics.registry.register(LagCollector(place))
    title = title or (source if isinstance(source, str) else "events")

    async def show_page(_: Request) -> Response:
        return files.response(INDEX)

    async def show_file(request: Request) -> Response:
        return files.response(request.path_params["name"])

    async def show_metrics(request: Request) -> Response:
        events.hand_on()
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers={"content-type": content_type})

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with events:
            yield

    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    app = Starlette(
        routes=[
            Route("/", show_page),
            Route("/page/{name:path}", show_file),
            Route("/events", events),
            Route("/metrics", show_metrics),
            *api_routes(events, place, title, control),
        ],
        middleware=[Middleware(Guard, token, hosts, files)],
        lifespan=lifespan,
    )
    app.state.events = events
    return app
