"""Who may ask, and the POSTs of `serve --control`."""

import concurrent.futures

import pytest

import pyobserver as po
from pyobserver.control import RemoteConfirm
from pyobserver.tools import PatternPolicy, ToolContext, ToolGate
from tests.integrations.web.api.asking import Api
from tests.integrations.web.test_serve import refused
from tests.support import require, wait_until

BEARER = {"authorization": "Bearer dummy"}
NAMESAKE = """
    import sys
    import pyobserver as po
    host = po.ObserverHost()
    host.register(po.EventHub(name="chat", control=True, journal=sys.argv[1]))
    run = host.run(run_id="job")
    print(flush=True)
    input()
"""


@pytest.fixture
def hub(tmp_path):
    with po.EventHub(name="chat", control=True, journal=tmp_path) as hub:
        yield hub


@pytest.fixture
def api(app, hub):
    api = app("chat", token="dummy", control=True)
    api.client.headers.update(BEARER)
    return api


@pytest.mark.parametrize(("verb", "verdict"), [("approve", "confirmed"), ("reject", "rejected")])
def test_a_waiting_call_is_shown_whole_and_answered_once(api, hub, host, verb, verdict):
    gate = ToolGate(PatternPolicy(ask="deploy"), confirm=RemoteConfirm(hub, timeout=60))
    turn, script = host.run(run_id="r").turn(), "x" * 50_000
    call = po.ToolCall("c", "deploy", {"script": script})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(gate.run, lambda *_, **__: "done", call, ToolContext("s"), turn=turn)
        key = api.run("r")["run"]["key"]
        wait_until(lambda: api.get("api/pending")["items"])
        (waiting,) = api.get("api/pending")["items"]
        order = {"id": waiting["id"], "by": "ada", "reason": "checked"}
        statuses = [api.client.post(f"api/{verb}", json=order).status_code for _ in range(2)]
    assert (waiting["input"]["text"], waiting["run_key"]) == (f'{{"script": "{script}"}}', key)
    assert statuses == [200, 409]
    wait_until(lambda: api.all("api/calls", verdict=verdict))
    (audited,) = api.all("api/calls", verdict=verdict)
    assert (audited["decided_by"], audited["reason"]["text"]) == ("ada", "checked")


def test_a_run_is_stopped_by_its_key_and_never_its_namesake(served, host, tmp_path):
    api = served(tmp_path, "--control", "--token", "dummy")
    api.client.headers.update(BEARER)
    host.run(run_id="r").end()
    run = host.run(run_id="r")
    wait_until(lambda: len(api.ids()) == 2)
    new, old = api.all("api/runs")
    assert api.client.post("api/cancel", json={"key": old["key"]}).status_code == 409
    assert not run.cancel_token.cancelled
    assert api.client.post("api/cancel", json={"key": new["key"]}).json() == {"done": True}
    assert run.cancel_token.cancelled


def test_of_two_hubs_with_one_run_id_only_the_chosen_is_stopped(app, host, tmp_path):
    older, other = host.run(run_id="job"), po.ObserverHost()
    with po.EventHub(name="other", control=True, journal=tmp_path) as hub:
        other.register(hub)
        newer = other.run(run_id="job")
        api = app(
            po.read_events(tmp_path, follow=True), origin=tmp_path, token="dummy", control=True
        )
        api.client.headers.update(BEARER)
        (running,) = api.after(2).all("api/runs", outcome="running")
        assert api.client.post("api/cancel", json={"key": running["key"]}).status_code == 200
        assert (older.cancel_token.cancelled, newer.cancel_token.cancelled) == (False, True)


def test_an_id_that_two_processes_of_a_hub_have_open_stops_neither(
    api, host, start_process, tmp_path
):
    start_process(NAMESAKE, tmp_path).stdout.readline()
    ours = host.run(run_id="job")
    (running,) = api.after(2).all("api/runs", outcome="running")
    reply = api.client.post("api/cancel", json={"key": running["key"]})
    assert (reply.status_code, "same id" in reply.json()["error"]) == (409, True)
    assert not ours.cancel_token.cancelled
    alone = host.run(run_id="alone")
    assert api.client.post("api/cancel", json={"key": api.run("alone")["run"]["key"]}).is_success
    assert alone.cancel_token.cancelled


def test_a_hub_that_cannot_be_asked_for_its_waiting_calls_is_named(app):
    with po.EventHub(name="plain"):
        api = app("plain", token="dummy", control=True)
        (problem,) = api.get("api/pending", token="dummy")["problems"]
    assert "control=True" in problem


def test_no_request_that_another_site_can_make_has_an_effect(api, host):
    run = host.run(run_id="r")
    body = f'{{"key": "{api.run("r")["run"]["key"]}"}}'
    del api.client.headers["authorization"]
    good = BEARER | {"content-type": "application/json"}
    for method, url, headers, status in [
        ("POST", "api/cancel", {"content-type": "application/json"}, 401),
        ("POST", "api/cancel?token=dummy", {"content-type": "text/plain"}, 403),
        ("POST", "api/cancel", BEARER | {"content-type": "text/plain"}, 400),
        ("POST", "api/cancel", good | {"origin": "http://other.test"}, 403),
        ("POST", "api/cancel", good | {"host": "other.test"}, 403),
        ("OPTIONS", "api/cancel", {"origin": "http://other.test"}, 403),
        ("GET", "api/cancel", good, 405),
    ]:
        reply = api.client.request(method, url, headers=headers, content=body)
        assert reply.status_code == status, (method, url, headers)
        assert "access-control-allow-origin" not in reply.headers
    for bad in ("[]", "{", '{"key": 5}', body[:-1] + ', "by": null}', " " * 70_000):
        assert api.client.post("api/cancel", headers=good, content=bad).status_code == 400
    assert not run.cancel_token.cancelled
    assert api.client.post("api/cancel", headers=good, content=body).status_code == 200


def test_control_is_refused_without_a_token_or_a_way_to_the_agents(tmp_path, monkeypatch):
    monkeypatch.delenv("PYOBSERVER_TOKEN", raising=False)
    code, message = refused("chat", "--port", 0, "--control")
    assert (code, "--control needs a token" in message) == (2, True)
    create_app = require("pyobserver.integrations.web").create_app
    with pytest.raises(ValueError, match="needs a token"):
        create_app("chat", control=True)
    with pytest.raises(ValueError, match="hub's name or a journal's path"):
        create_app([], token="dummy", control=True, origin=tmp_path / "events.jsonl")


def test_under_a_prefix_the_files_are_open_and_the_data_needs_the_token(host):
    web, starlette = require("pyobserver.integrations.web"), require("starlette.applications")
    outer = starlette.Starlette()
    outer.mount("/page/api", inner := web.create_app("chat", token="dummy"))
    host.run(run_id="r").turn("x" * 5000)
    with require("starlette.testclient").TestClient(outer, "http://localhost/page/api/") as client:
        page = client.get("http://localhost/page/api", headers={"accept": "text/html"})
        assert (page.status_code, page.text) == (401, client.get("page/index.html").text)
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        assert client.get("page/%2e%2e/app.py").status_code == 404
        for path in ("api/runs", "api/status?token=wrong"):
            assert (reply := client.get(path)).status_code == 401
            assert "token is missing or wrong" in reply.json()["error"]
        assert client.get("events").status_code == 401
        client.headers.update(BEARER)
        api = Api(client).after(2)
        assert api.whole(api.run("r")["turns"]["items"][0]["query"]) == "x" * 5000
        assert client.post("api/cancel", json={"key": "k"}).status_code == 403
        client.portal.call(inner.state.events.aclose)
