"""The app of docs/encoders.md under uvicorn, with the real clients and producers that die."""

import contextlib
import socket
import threading

import pytest

from pyobserver import AttemptResetContext, EventHub, ObserverHost
from pyobserver.tools import Ask, ToolCall, ToolContext, ToolGate
from tests.encoders.readers import QUESTION
from tests.feed.test_run_feed import speak
from tests.integrations.web.client import Reply
from tests.integrations.web.conftest import serve  # noqa: F401
from tests.support import doc_examples, require, wait_until

PRODUCER = """
    import sys
    from pyobserver import EventHub, ObserverHost

    host = ObserverHost()
    host.register(EventHub(name="chat"))
    with host.run(run_id="r1") as run, run.turn() as turn:
        turn.text("Hel")
        print(flush=True)
        sys.stdin.read()
"""


@pytest.fixture
def host():
    host = ObserverHost(raise_errors=True)
    with EventHub(name="chat", capacity=64) as hub:
        host.register(hub)
        yield host


@contextlib.contextmanager
def serving(app):
    uvicorn = require("uvicorn")
    config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            app.port = listener.getsockname()[1]
            app.url = f"http://127.0.0.1:{app.port}"
            yield app
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def app():
    """Each POST gets the run r1, which the test itself starts."""
    require("fastapi")
    exec(doc_examples("docs/encoders.md")[1], example := {})
    with serving(example["create_app"](lambda messages, session_id: "r1")) as app:
        yield app


@pytest.fixture
def own_app():
    """An app whose `EventStream` the test can reach."""
    web, fastapi = require("pyobserver.integrations.web"), require("fastapi")
    app = fastapi.FastAPI()
    app.events = events = web.EventStream("chat")

    async def answer(request):
        return await events.response(request, run_id="r1", format=request.path_params["format"])

    async def narrow(request):
        return await events.response(request, session_id="s1", kinds=["text.delta"])

    async def stop(request):
        await events.aclose()
        return fastapi.Response()

    app.add_route("/stop", stop)
    app.add_route("/narrow", narrow)
    app.add_route("/{format}/{rest:path}", answer, ["POST"])
    with serving(app):
        yield app
        Reply(app.port, "/stop").text()


@pytest.fixture
def turn(host):
    """A turn of r1 that has said "Hel"."""
    turn = host.run(run_id="r1", session_id="s1").turn()
    turn.thinking("Hm")
    turn.text("Hel")
    return turn


def finish(turn):
    turn.text("lo")
    turn.usage(3, 2)
    turn.run.end()


def test_a_run_streams_live_with_its_calls(client, app, turn):
    def go_on():
        gate = ToolGate(lambda call: Ask("sure?"), confirm=lambda call, reason: False)
        gate.run(lambda ctx: 1, ToolCall("c1", "pay", {}), ToolContext("s1"), turn=turn)
        with turn.run.host.run(parent=turn.run, session_id="s1") as child:
            child.turn().text("Not the answer")
        finish(turn)

    shown = client.ask(app.url + client.path, at="Hel", then=go_on)
    assert (shown.text, shown.thinking, shown.to_run) == ("Hello", "Hm", [])
    assert (shown.finish_reason, shown.usage) == ("stop", (3, 2))
    headers = shown.raw["headers"]
    assert headers["content-type"].startswith("text/event-stream")
    wanted = "v1" if client.format == "ai-sdk" else None
    assert headers.get("x-vercel-ai-ui-message-stream") == wanted


def test_a_cancel_says_who_and_why(client, app, turn):
    def cancel():
        turn.run.end(error="Cancelled: by ada: the user left", stop_reason="cancelled")

    shown = client.ask(app.url + client.path, at="Hel", then=cancel)
    assert (shown.text, shown.finish_reason) == ("Hel", None)
    assert "ada" in shown.error
    assert "the user left" in shown.error


def test_a_killed_producer_is_an_error(client, app, start_process):
    producer = start_process(PRODUCER)
    producer.stdout.readline()
    shown = client.ask(app.url + client.path, at="Hel", then=producer.kill)
    assert (shown.text, shown.finish_reason) == ("Hel", None)
    assert shown.error.startswith("ProducerLost: ")


def test_a_gap_is_an_error(client, app, turn):
    def overrun():
        # One step is published at once, and this one is larger than the ring.
        turn.run.host.text_batch([turn] * 1000, ["x"] * 1000)
        finish(turn)

    shown = client.ask(app.url + client.path, at="Hel", then=overrun)
    assert shown.finish_reason is None
    assert shown.error.startswith("EventsLost: ")


def test_a_server_that_stops_is_an_error(client, own_app, turn):
    def stop():
        Reply(own_app.port, "/stop").text()

    shown = client.ask(f"{own_app.url}/{client.format}/", at="Hel", then=stop)
    assert (shown.text, shown.finish_reason) == ("Hel", None)
    assert shown.error.startswith("HubClosed: ")


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_reconnect_shows_the_run_once(client, app, turn, has_ended):
    turn.tool("look", {}).result("seen")
    turn.text("-")
    assert client.ask(app.url + client.path, at="Hel-", drop=True).finish_reason is None
    if has_ended:
        finish(turn)
        shown = client.ask(app.url + client.path, again=True)
    else:
        turn.text("+")
        shown = client.ask(app.url + client.path, again=True, at="+", then=lambda: finish(turn))
    assert shown.text == ("Hel-lo" if has_ended else "Hel-+lo")
    assert (shown.thinking, shown.finish_reason) == ("Hm", "stop")
    if client.format == "ag-ui":
        roles = [one["role"] for one in shown.raw["messages"]]
        assert roles == ["user", "reasoning", "assistant", "tool", "assistant"]
    elif client.format == "ai-sdk":
        kinds = [part["type"] for part in shown.raw["parts"]]
        assert kinds == ["step-start", "reasoning", "text", "tool-look", "text"]


def test_a_retry_keeps_the_messages_that_ag_ui_posted(ag_ui, app, turn):
    def retry():
        turn.emit(AttemptResetContext(0))
        finish(turn)

    shown = ag_ui.ask(app.url + ag_ui.path, at="Hel", then=retry)
    assert (shown.text, shown.finish_reason) == ("lo", "stop")
    assert shown.raw["messages"][0] == QUESTION[0]


def test_openais_options_come_from_its_post(openai_chat, app, host):
    with host.run(run_id="r1") as run, run.turn() as turn:
        turn.token("a", 7, -0.5)
    shown = openai_chat.ask(app.url + openai_chat.path, logprobs=True)
    assert shown.raw["completion"].model == "m"
    assert shown.raw["completion"].choices[0].logprobs.content[0].logprob == -0.5


def test_a_resume_with_nothing_to_give_leaves_the_chat_ready(ai_sdk, app, host):
    shown = ai_sdk.ask(app.url + ai_sdk.path, resume=True)
    assert (shown.raw["status"], shown.raw["messages"], shown.error) == (204, [], None)


def test_a_query_cannot_widen_a_route(own_app, host, turn):
    finish(turn)
    speak(host, "secret", "xyz")
    rows = Reply(own_app.port, "/narrow?run=secret").rows()
    assert [row["data"]["delta"] for row in rows] == ["Hel", "lo"]
    assert Reply(own_app.port, "/narrow?format=ag-ui").status == 400
    path = "/ai-sdk/?format=ag-ui&run=secret&session=other"
    assert '"messageId":"r1"' in Reply(own_app.port, path, method="POST", body=[]).text()


def test_a_body_that_is_too_large_is_refused(own_app, host, monkeypatch):
    monkeypatch.setattr("pyobserver.integrations.web.formats._MAX_BODY_BYTES", 10)
    reply = Reply(own_app.port, "/ag-ui/", method="POST", body={"messages": QUESTION})
    assert (reply.status, reply.text()) == (400, "the request's body is over 0 MiB\n")


def test_serve_gives_a_run_or_a_sessions_newest(serve, ag_ui, ai_sdk, host):  # noqa: F811
    for run_id in ("old", "new"):
        with host.run(run_id=run_id, session_id="s1") as run:
            run.turn().text(run_id)
    server = serve("chat")
    for client in (ag_ui, ai_sdk):
        url = f"http://127.0.0.1:{server.port}/events?format={client.format}"
        assert client.ask(f"{url}&run=old").text == "old"
        assert client.ask(f"{url}&session=s1").text == "new"
    assert {row["run_id"] for row in Reply(server.port, "/events?session=s1").rows()} == {"new"}
    resumed = Reply(server.port, "/events?run=old&format=openai-chat", {"last-event-id": "99"})
    assert '"content":"old"' in resumed.text()

    for query, status, words in [
        ("run=old&format=openai", 400, "format must be one of"),
        ("format=ag-ui", 400, "give run=ID or session=ID"),
        ("run=old&format=ag-ui&kind=text.delta", 400, "kinds"),
        ("run=unknown&format=ag-ui", 404, "unknown"),
    ]:
        reply = Reply(server.port, f"/events?{query}")
        assert (reply.status, words in reply.text()) == (status, True)
