"""EventStream in an app of the user's, and the examples of docs/web.md."""

import asyncio
import contextlib
import json

import pytest

from pyobserver import EventHub, ObservedEvent, ObserverHost
from tests.feed.test_run_feed import catch_up, in_loop, speak
from tests.integrations.web.client import counted, text_of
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


@contextlib.asynccontextmanager
async def listening(events, query):
    """Gives a coroutine function that reads on, up to and with the next `run.end`."""
    sent, inbox = asyncio.Queue(), asyncio.Queue()
    scope = {"type": "http", "method": "GET", "query_string": query.encode(), "headers": []}
    response = asyncio.create_task(events(scope, inbox.get, sent.put))

    async def read_run():
        body = b""
        while b'"run.end"' not in body:
            body += (await sent.get()).get("body", b"")
        return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: ")]

    assert (await sent.get())["status"] == 200
    yield read_run
    inbox.put_nowait({"type": "http.disconnect"})
    await response


@pytest.fixture
def encoded(monkeypatch):
    """The seq of each delta that is made into JSON."""
    to_json, seqs = ObservedEvent.to_json, []

    def spy(seen):
        if seen.kind == "text.delta":
            seqs.append(seen.seq)
        return to_json(seen)

    monkeypatch.setattr(ObservedEvent, "to_json", spy)
    return seqs


@in_loop
async def test_all_runs_are_encoded_only_while_a_client_wants_them(web, host, encoded):
    async with web.EventStream("chat", max_bytes=4 << 20) as events:
        speak(host, "long", "x" * 19_996)
        await catch_up(events.feed)
        assert not encoded
        async with listening(events, "") as read_run:
            rows = await read_run()
            assert len(rows) < 20_000 == counted(rows)
            assert events.skipped == 20_000 - len(rows)
            speak(host, "live", "abc")
            assert text_of(await read_run()) == "abc"
        encoded.clear()
        speak(host, "later", "def")
        await catch_up(events.feed)
        assert not encoded
        async with listening(events, "kind=text.delta,run.end&start=now") as read_run:
            speak(host, "last", "ghi")
            assert text_of(await read_run()) == "ghi"
        assert events.missed == 0


@in_loop
async def test_the_clients_of_a_run_share_the_encoding_of_what_they_get_together(
    web, host, encoded
):
    async with web.EventStream("chat") as events, contextlib.AsyncExitStack() as stack:
        turn = host.run(run_id="a").turn()
        queries = ["run=a"] * 40 + ["run=a&kind=run.end"]
        readers = [await stack.enter_async_context(listening(events, query)) for query in queries]
        for _ in range(100):
            turn.text("x")
            await asyncio.sleep(0.001)
        turn.run.end()
        *streams, ends = [await read_run() for read_run in readers]
        assert streams == [streams[0]] * 40
        assert (text_of(streams[0]), [row["kind"] for row in ends]) == ("x" * 100, ["run.end"])
        assert len(encoded) < 10 * 100


@pytest.mark.parametrize("kept_by", ["ring", "ring and journal", "journal"])
@pytest.mark.parametrize("query", ["", "&after=0", "&format=ag-ui", "&run=reused&format=ag-ui"])
@in_loop
async def test_a_session_never_gets_another_run_of_its_runs_id(web, tmp_path, kept_by, query):
    host = ObserverHost()
    with EventHub(journal=None if kept_by == "ring" else tmp_path / "journal") as hub:
        host.register(hub)
        for session in ("alice", "bob"):
            with host.run(run_id="reused", session_id=session) as run:
                run.turn().text(f"for {session}")
        events = web.EventStream(hub.subscribe(start="now" if kept_by == "journal" else "oldest"))
        async with events, client_of(events) as client:
            alice, bob = [await client.get(f"/?session={who}{query}") for who in ("alice", "bob")]
    assert (alice.status_code, "bob" in alice.text) == (404, False)
    assert ("for bob" in bob.text, "alice" in bob.text) == (True, False)


@in_loop
async def test_only_a_client_of_rows_is_told_to_take_what_is_left(web, hub, host):
    turn = host.run(run_id="a").turn()
    async with web.EventStream(hub.subscribe()) as events, client_of(events) as client:
        turn.text("late")
        replies = [await client.get(f"/?run=a{query}") for query in ("", "&format=ag-ui")]
    assert [(one.status_code, "after=0" in one.text) for one in replies] == [
        (410, True),
        (410, False),
    ]


@in_loop
async def test_clients_of_one_run_get_what_their_own_requests_ask_for(web, hub, host):
    asked = [("openai-chat", {"model": "a"}), ("openai-chat", {"model": "b", "logprobs": True})]
    asked += [("ag-ui", {"threadId": "t"}), ("ag-ui", {}), ("ai-sdk", {}), ("openai-chat", {})]
    async with web.EventStream(hub.subscribe()) as events, client_of(events) as client:
        turn = host.run(run_id="a").turn()
        posts = [client.post(f"/?run=a&format={name}", json=body) for name, body in asked * 2]
        replies = asyncio.gather(*posts)
        while events.clients < len(posts) and not replies.done():
            await asyncio.sleep(0.01)
        turn.token("x", 7, -0.5)
        turn.run.end()
        shared = [reply.text for reply in await replies]
        alone = [(await client.post(f"/?run=a&format={n}", json=body)).text for n, body in asked]
    assert shared == alone * 2
    assert len(set(shared)) == len(asked)
