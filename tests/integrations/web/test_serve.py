"""The command: its guards, its mistakes and its end."""

import asyncio
import os
import signal
import socket
import subprocess

import pytest

from tests.integrations.web.client import Reply
from tests.support import cli_command, python_command, require

PATHS = ("/", "/events", "/metrics")


def statuses(server, headers=None, query=""):
    found = set()
    for path in PATHS:
        with Reply(server.port, path + query, headers) as reply:
            assert "access-control-allow-origin" not in reply.headers
            found.add(reply.status)
    return found


def refused(*args):
    require("uvicorn"), require("starlette")
    done = subprocess.run(cli_command("serve", *args), capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr


def test_it_listens_on_loopback_alone(serve):
    server = serve("chat")
    sockets = require("psutil").Process(server.pid).net_connections()
    assert [one.laddr.ip for one in sockets if one.status == "LISTEN"] == ["127.0.0.1"]


def test_only_its_own_host_names_and_origin_are_answered(serve):
    server = serve("chat", "--allow-host", "Agents.Test")
    for host in ("localhost", f"LOCALHOST:{server.port}", "[::1]:9", "agents.test:443"):
        assert statuses(server, {"Host": host}) == {200}, host
    for host in (
        "other.test",
        "localhost.other.test",
        "127.0.0.1.test",
        "a@localhost",
        "192.0.2.1",
    ):
        assert statuses(server, {"Host": host}) == {403}, host
    assert statuses(server, {"Origin": f"http://127.0.0.1:{server.port}"}) == {200}
    for origin in ("http://other.test", "null", "http://127.0.0.1:1", "http://127.0.0.1"):
        assert statuses(server, {"Origin": origin}) == {403}, origin


def test_a_token_is_needed_on_every_path_and_stays_out_of_the_output(serve):
    server = serve("chat", env={**os.environ, "PYOBSERVER_TOKEN": "dummy+token"})
    bearer = {"Authorization": "Bearer dummy+token"}
    assert statuses(server) == {401}
    assert statuses(server, {"Authorization": "Bearer dummy"}) == {401}
    assert statuses(server, query="?token=") == statuses(server, query="?token=%C3%A9") == {401}
    assert statuses(server, bearer) == statuses(server, query="?token=dummy%2Btoken") == {200}
    assert statuses(server, {**bearer, "Host": "192.0.2.1"}) == {200}
    assert statuses(server, {**bearer, "Host": "other.test"}) == {403}
    assert statuses(server, {**bearer, "Origin": "http://other.test"}) == {403}
    server.terminate()
    assert "dummy" not in server.url + "".join(server.communicate(timeout=30))


def test_the_app_without_a_token_refuses_a_connection_that_did_not_come_by_loopback():
    httpx, web = require("httpx"), require("pyobserver.integrations.web")

    async def status(local_address):
        # No socket: the transport only tells the app that this is the address it was reached at.
        transport = httpx.ASGITransport(web.create_app([]))
        async with httpx.AsyncClient(transport=transport) as client:
            reply = await client.get(f"http://{local_address}/", headers={"host": "localhost"})
        return reply.status_code

    assert [asyncio.run(status(one)) for one in ("127.0.0.1", "192.0.2.1")] == [200, 403]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "PYOBSERVER_TOKEN"),
        (["--host", ""], "PYOBSERVER_TOKEN"),
        (["--token", ""], "token must be"),
        (["--port", "70000"], "0 to 65535"),
        (["--history", "nan"], "--history"),
    ],
)
def test_bad_usage_is_refused_before_it_listens(options, cause, monkeypatch):
    monkeypatch.delenv("PYOBSERVER_TOKEN", raising=False)
    code, message = refused("chat", "--port", 0, *options)
    assert code == 2
    assert cause in message.splitlines()[-1]


def test_a_busy_port_and_a_missing_ledger_are_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, message = refused("chat", "--port", port)
    assert code == 1
    assert f"port {port}: Address already in use" in message
    code, message = refused(tmp_path / "gone.jsonl", "--port", 0)
    assert code == 1
    assert "gone.jsonl" in message


def test_a_missing_extra_names_its_install_command():
    code = """
        import sys
        from pyobserver.cli import main
        sys.modules["starlette"] = None
        sys.exit(main(["serve", "chat", "--port", "0"]))
    """
    done = subprocess.run(python_command(code), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "pip install '.[serve]'" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_quietly_with_clients_waiting_and_stalled(serve, host, hub, stop):
    server = serve("chat")
    turn = host.run(run_id="a").turn()
    with (
        Reply(server.port, "/events"),
        Reply(server.port, "/events?run=a&kind=turn.start,run.end") as waiting,
        Reply(server.port, "/events") as quick,
    ):
        quick.rows(2)
        for _ in range(20):
            turn.text("x" * 900_000)
            quick.rows(1)
        server.send_signal(stop)
        assert [row["kind"] for row in waiting.rows()] == ["turn.start"]
        assert server.communicate(timeout=30) == ("", "")
    assert server.returncode == 128 + stop
    assert not hub.wait_for_subscribers(timeout=0)
