"""The app of `pyobserver serve`: the page, the events and the metrics behind one guard."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import html
import math
import os
import re
from collections.abc import AsyncIterator, Iterable
from importlib import resources

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from pyobserver.integrations.web.guard import Guard
from pyobserver.integrations.web.stream import EventStream, Source
from pyobserver.sources import Location

_SCRIPTS = ("dom.js", "model.js", "plot.js", "run.js", "main.js")


def create_app(
    source: Source,
    *,
    title: str | None = None,
    token: str | None = None,
    allowed_hosts: Iterable[str] = (),
    max_bytes: int = 128 << 20,
    lag_of: str | os.PathLike[str] | Location | None = None,
) -> Starlette:
    """`/`, `/events` and `/metrics` for a hub's name or any iterable of `ObservedEvent`s.

    Without a `token` it answers on loopback only. `allowed_hosts` are the names, beside
    `localhost`, by which it may be asked for. Its `EventStream` is `app.state.events`.
    `/metrics` shows the lag of the readers of `lag_of`, a hub's name or a journal's path, which by
    default is the hub that `source` names.
    """
    # Here, so that mounting an EventStream does not load it.
    from prometheus_client.exposition import choose_encoder

    from pyobserver.integrations.web.lag import LagCollector
    from pyobserver.integrations.web.metrics import Metrics

    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ValueError("the token must be one or more printable ASCII characters, with no space")
    metrics = Metrics()
    events = EventStream(source, max_bytes=max_bytes, keep_s=math.inf, on_batch=metrics.add)
    metrics.watch(events)
    if lag_of is None and isinstance(source, str):
        lag_of = Location("hub", source)
    if lag_of is not None:
        metrics.registry.register(LagCollector(lag_of))
    page, policy = _page(title or (source if isinstance(source, str) else "events"))

    async def show_page(_: Request) -> Response:
        return HTMLResponse(page, headers={"content-security-policy": policy})

    async def show_metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), headers={"content-type": content_type})

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        async with events:
            yield

    hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
    app = Starlette(
        routes=[Route("/", show_page), Route("/events", events), Route("/metrics", show_metrics)],
        middleware=[Middleware(Guard, token, hosts)],
        lifespan=lifespan,
    )
    app.state.events = events
    return app


def _page(title: str) -> tuple[bytes, str]:
    """One document, so that a token in its address is all it needs; and a policy for it alone."""

    def read(name: str) -> str:
        return (resources.files(__package__) / "page" / name).read_text(encoding="utf-8")

    def digest(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    style, script = read("page.css"), "\n".join(map(read, _SCRIPTS))
    parts = {
        "title": html.escape(title),
        "style": f"<style>{style}</style>",
        "script": f'<script type="module">{script}</script>',
    }
    page = re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], read("index.html"))
    policy = (
        f"default-src 'none'; script-src {digest(script)}; style-src {digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return page.encode(errors="replace"), policy
