"""EventStream in an app of the user's, and the examples of docs/web.md."""

import asyncio
import json

import pytest

from tests.feed.test_run_feed import in_loop, speak
from tests.support import doc_examples, require, run_python

MOUNTING, FEEDING = doc_examples("docs/web.md")


def kinds_in(reply):
    lines = reply.text.splitlines()
    return [json.loads(line[6:])["kind"] for line in lines if line.startswith("data: ")]


@pytest.fixture
def web():
    return require("pyobserver.integrations.web")


def client_of(app):
    httpx = require("httpx")
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app.test")


def test_the_feed_example_prints_what_the_page_says():
    assert [run_python(FEEDING).stdout] == doc_examples("docs/web.md", "output")


@in_loop
async def test_the_mounting_example_serves_and_a_query_cannot_widen_a_route(web, host):
    require("fastapi")
    exec(MOUNTING, example := {})
    app = example["app"]
    speak(host, "mine", "a")
    speak(host, "secret", "xyz")
    for _ in range(2):
        async with app.router.lifespan_context(app), client_of(app) as client:
            for query, kinds in [
                ("", ["text.delta", "run.end"]),
                ("?run=secret", ["text.delta", "run.end"]),
                ("?kind=turn.start,run.end", ["run.end"]),
                ("?kind=turn.start", []),
            ]:
                assert kinds_in(await client.get(f"/answers/mine{query}")) == kinds
            assert len(kinds_in(await client.get("/admin/events?run=secret"))) == 7


@in_loop
async def test_a_mount_without_a_lifespan_starts_at_its_first_request(web, hub, host):
    app, events = require("starlette.applications").Starlette(), web.EventStream(hub.subscribe())
    app.add_route("/runs/{run_id}", events)
    app.mount("/all", events)
    speak(host, "a", "x")
    speak(host, "b", "y")
    async with client_of(app) as client:
        assert len(kinds_in(await client.get("/runs/a?run=b"))) == 5
        hub.close()
        assert len(kinds_in(await client.get("/all/"))) == 10
        await events.aclose()
        assert (await client.get("/runs/a")).status_code == 503


@in_loop
async def test_a_silent_stream_sends_comments(web, hub, monkeypatch):
    monkeypatch.setattr("pyobserver.integrations.web.wire._HEARTBEAT_S", 0.01)
    sent, inbox = asyncio.Queue(), asyncio.Queue()
    scope = {"type": "http", "method": "GET", "query_string": b"", "headers": []}
    async with web.EventStream("chat") as events:
        response = asyncio.create_task(events(scope, inbox.get, sent.put))
        bodies = [(await sent.get()).get("body") for _ in range(4)]
        assert (bodies[2:], events.clients) == ([b":\n\n"] * 2, 1)
        inbox.put_nowait({"type": "http.disconnect"})
        await response
        assert events.clients == 0
