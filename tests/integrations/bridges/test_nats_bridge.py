# ruff: noqa: E402
import json
import os
import signal
import subprocess
import threading
import time
import urllib.request

import pytest

from pyobserver import EventHub, EventLedgerObserver, ObserverHost, read_ledger
from pyobserver.cli import main
from tests.integrations.bridges.helpers import DOOMED_AGENT, numbers, run_cli, take
from tests.support import cli_command, require, wait_until

require("nats")

from pyobserver.integrations.nats import Forwarder, subscribe


def open_hub(capacity=65_536):
    host, hub = ObserverHost(), EventHub(capacity, name="chat")
    host.register(hub)
    return hub, host.run().turn()


def stored(server):
    return list(subscribe(server.url, "chat", "oldest", follow=False))


@pytest.fixture
def ledger(tmp_path):
    host = ObserverHost()
    with EventLedgerObserver(tmp_path / "runs") as observer:
        host.register(observer)
        with host.run() as run, run.turn("q") as turn:
            turn.text("four")
            turn.usage(1234, 56)
            turn.tool("search", {}).result("found")
    return tmp_path / "runs"


def test_a_hub_is_forwarded_in_batches_until_it_ends(server, start_bridge):
    hub, turn = open_hub()
    with hub:
        local = hub.subscribe(start="oldest")
        bridge = start_bridge("chat", "--nats", server.url, "--json", "--max-age", "2h")
        for number in range(5000):
            turn.text(str(number))
    assert bridge.wait(20) == 0
    assert json.load(bridge.stdout) == {"events": 5002, "missed": 0}
    assert stored(server) == list(local)
    assert server.stream().state.messages < 500
    assert server.stream().config.max_age == 7200


def test_what_the_ring_overwrote_while_the_bridge_was_dead_is_missed(server, start_bridge):
    hub, turn = open_hub(capacity=64)
    with hub, subscribe(server.url, "chat") as subscription:
        bridge = start_bridge("chat", "--nats", server.url)
        take(subscription, 2)
        bridge.kill()
        bridge.wait()
        for _ in range(100):
            turn.text("x")
        start_bridge("chat", "--nats", server.url)
        assert numbers(take(subscription, 64)) == [(39, 36), *((n, 0) for n in range(40, 103))]


def test_nothing_repeats_when_server_and_bridge_are_killed_mid_stream(server, start_bridge):
    hub, turn = open_hub(capacity=512)
    stop, published, events = threading.Event(), [2], []

    def publish():
        while not stop.is_set():
            for _ in range(10):
                turn.text("x")
            published[0] += 10
            time.sleep(0.001)

    def catch_up():
        goal = published[0]
        while not events or events[-1].seq < goal:
            events.append(subscription.recv(30))

    with hub, subscribe(server.url, "chat") as subscription:
        bridge = start_bridge("chat", "--nats", server.url)
        publisher = threading.Thread(target=publish)
        publisher.start()
        try:
            for _ in range(2):
                catch_up()
                server.kill()
                server.start()
                catch_up()
                bridge.kill()
                bridge = start_bridge("chat", "--nats", server.url)
        finally:
            stop.set()
            publisher.join()
        catch_up()
    assert len(events) + subscription.missed == published[0]
    assert [s.seq - s.missed - 1 for s in events] == [0, *(s.seq for s in events[:-1])]
    assert stored(server) == events


@pytest.mark.parametrize("bridge_sees_it_die", [True, False])
def test_a_dead_producer_is_told_once(server, start_bridge, start_process, bridge_sees_it_die):
    async def has_roll(js):
        return (
            "KV_pyobserver" in [one.config.name for one in await js.streams_info()]
            and (await js.stream_info("KV_pyobserver")).state.messages
        )

    agent = start_process(DOOMED_AGENT)
    agent.stdout.readline()
    with subscribe(server.url, "chat") as subscription:
        bridge = start_bridge("chat", "--nats", server.url, "--follow")
        take(subscription, 5)
        wait_until(lambda: server.jetstream(has_roll))
        for process in (agent,) if bridge_sees_it_die else (bridge, agent):
            process.kill()
            process.wait()
        if not bridge_sees_it_die:
            bridge = start_bridge("chat", "--nats", server.url, "--follow")
        notice = subscription.recv(20)
        assert (notice.kind, notice.seq, notice.event.pid) == ("producer.lost", 0, agent.pid)
        bridge.kill()
        start_bridge("chat", "--nats", server.url, "--follow")
        with open_hub()[0]:
            assert [seen.kind for seen in take(subscription, 2)] == ["run.start", "turn.start"]


def test_sigterm_forwards_what_was_published_first(server, start_bridge):
    hub, turn = open_hub()
    with hub:
        bridge = start_bridge("chat", "--nats", server.url, "--linger", "300")
        turn.text("last")
        bridge.terminate()
        assert bridge.wait(20) == 128 + signal.SIGTERM
    assert stored(server)[-1].event.delta == "last"


def test_a_ledger_forwarded_twice_is_stored_once(server, ledger, capsys):
    for events in (8, 0):
        assert main(["bridge", str(ledger), "--nats", server.url, "--name", "chat"]) == 0
        assert capsys.readouterr().out == f"events: {events}, missed: 0\n"
    assert stored(server) == list(read_ledger(ledger))


def test_damaged_lines_are_in_the_final_counts(server, ledger, tmp_path, capsys):
    row = next(iter(read_ledger(ledger))).to_json()
    (path := tmp_path / "cut.jsonl").write_text(f"{row}\n{row[:30]}\n")
    assert main(["bridge", str(path), "--nats", server.url, "--name", "chat"]) == 0
    assert capsys.readouterr().out == "events: 1, missed: 0, damaged lines: 1\n"


@pytest.fixture
def source(server, ledger):
    with Forwarder(server.url, "chat") as forwarder:
        forwarder.send(read_ledger(ledger))
    return f"{server.url}/chat"


def test_tail_takes_a_nats_url(source, ledger, start_process):
    tail = start_process(cli_command("tail", source, "--json"))
    rows = [json.loads(tail.stdout.readline()) for _ in range(8)]
    assert rows == [json.loads(seen.to_json()) for seen in read_ledger(ledger)]


@pytest.mark.parametrize(("command", "shown"), [("stats", "1234"), ("audit", "search")])
def test_reports_take_a_nats_url_and_end(source, command, shown):
    done = run_cli(command, source, "--json")
    assert done.returncode == 0, done.stderr
    assert shown in done.stdout


def test_top_takes_a_nats_url(source, start_process, monkeypatch):
    require("textual")
    for name, value in {"TERM": "xterm", "COLUMNS": "160", "LINES": "50"}.items():
        monkeypatch.setenv(name, value)
    ours, theirs = os.openpty()
    top = start_process(cli_command("top", source), stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        screen = b""
        while b"search" not in screen:
            screen += terminal.read(65_536)
        top.kill()


def test_a_second_bridge_exports_a_nats_url_by_otlp(source, start_bridge):
    require("opentelemetry.exporter.otlp.proto.http")
    from tests.integrations.bridges.collector import Collector

    with Collector() as collector:
        bridge = start_bridge(source, "--otlp", collector.url)
        wait_until(lambda: len(collector.spans) == 3)
        bridge.kill()


def test_serve_takes_a_nats_url(source, start_process):
    require("uvicorn")
    serve = start_process(cli_command("serve", source, "--port", 0), stderr=subprocess.STDOUT)
    address = next(word for line in serve.stdout for word in line.split() if "http://" in word)
    metrics = address.rstrip("/") + "/metrics"
    wait_until(lambda: b" 1234" in urllib.request.urlopen(metrics, timeout=20).read())


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ([], 2, "is a ledger: give it a name"),
        (["--name", "a b"], 1, "cannot name a hub"),
        (["--name", "a", "--content"], 2, "--content goes with --otlp"),
        (["--name", "a", "--max-bytes", "lots"], 2, "512MiB"),
        (["--name", "a", "--max-age", "0"], 1, "must be from 1"),
        (["--name", "a", "--max-bytes", "9000000TB"], 1, "insufficient storage"),
    ],
)
def test_mistakes_get_a_message(server, ledger, capsys, options, code, message):
    assert main(["bridge", str(ledger), "--nats", server.url, *options]) == code
    assert message in capsys.readouterr().err


def test_the_bridge_tells_of_events_that_are_older_than_those_stored(server, ledger, capsys):
    first, *rest = (ledger / "events.jsonl").read_text().splitlines(keepends=True)
    for rows, is_left_out in [(rest, False), ([first], True)]:
        (part := ledger / "part.jsonl").write_text("".join(rows))
        assert main(["bridge", str(part), "--nats", server.url, "--name", "chat"]) == 0
        assert ("left out: 1," in capsys.readouterr().err) == is_left_out
