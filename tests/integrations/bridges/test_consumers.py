# ruff: noqa: E402
"""`bridge --consumer`, over outages of real servers and over its own death."""

import json
import signal

import pytest

import pyobserver as po
from pyobserver.cli import main
from pyobserver.cli.bridge.commits import SafePlace
from tests.integrations.bridges.helpers import run_cli
from tests.support import require, wait_until

require("nats")
require("opentelemetry.exporter.otlp.proto.http")

from pyobserver.integrations.nats import subscribe
from tests.integrations.bridges.collector import Collector, attributes


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    return tmp_path / "runs"


@pytest.fixture
def hub(journal):
    with po.EventHub(64, name="chat", journal=journal) as hub:
        yield hub


@pytest.fixture
def agent(hub):
    host = po.ObserverHost()
    host.register(hub)
    return host


def talk(host, runs):
    for _ in range(runs):
        with host.run() as run, run.turn("q") as turn:
            turn.text("a")
            turn.tool("search", {}).result("found")


def behind(journal):
    [consumer] = po.list_consumers(journal)
    return consumer.events_behind


def await_notice(bridge, words):
    assert any(words in line for line in bridge.stderr)


def ids(spans):
    return {(span.trace_id, span.span_id) for span in spans}


@pytest.mark.parametrize("by", ["name", "path"])
def test_nats_gets_each_event_once_over_an_outage_and_a_kill(
    by, server, start_bridge, journal, hub, agent
):
    source = "chat" if by == "name" else journal
    command = source, "--nats", server.url, "--name", "chat", "--consumer", "out", "-f"
    bridge = start_bridge(*command)
    talk(agent, 20)
    wait_until(lambda: behind(journal) == 0)

    server.kill()
    talk(agent, 100)
    await_notice(bridge, "trying again")
    assert behind(journal) == 700
    server.start()
    wait_until(lambda: behind(journal) == 0)

    server.kill()
    talk(agent, 100)
    await_notice(bridge, "works again")
    await_notice(bridge, "trying again")
    bridge.kill()
    bridge.wait()
    # This producer comes and goes while no bridge is there.
    with po.EventHub(64, name="chat", journal=journal) as other:
        host = po.ObserverHost()
        host.register(other)
        talk(host, 30)
    server.start()
    start_bridge(*command)
    wait_until(lambda: behind(journal) == 0)

    with subscribe(server.url, "chat", "oldest", follow=False) as stored:
        got = list(stored)
        assert stored.missed == 0
    assert len(got) == 250 * 7
    assert sorted(got, key=lambda seen: seen.time_ns) == list(po.read_events(journal))


def test_nats_learns_of_a_producer_that_closed_between_two_bridges(server, journal, hub, agent):
    command = ["bridge", str(journal), "--nats", server.url, "--name", "chat", "--consumer", "out"]
    talk(agent, 1)
    assert main(command) == 0
    hub.close()
    assert main(command) == 0
    with subscribe(server.url, "chat", "oldest", follow=False) as stored:
        assert [*{seen.producer for seen in stored}] == stored.take_ended()


def test_the_collector_gets_every_span_over_an_outage(start_bridge, journal, agent):
    with Collector() as first:
        bridge = start_bridge(journal, "--otlp", first.url, "--consumer", "out", "-f", "--json")
        talk(agent, 10)
        wait_until(lambda: behind(journal) == 0)
    # These are more spans than the bridge queues.
    talk(agent, 2000)
    await_notice(bridge, "trying again")
    assert behind(journal) == 2000 * 7
    with Collector(first.server_port) as second:
        wait_until(lambda: behind(journal) == 0, 60)
        bridge.terminate()
        counts = json.loads(bridge.communicate(timeout=30)[0])
    assert (len(first.spans), len(second.spans)) == (30, 6000)
    assert len(ids(first.spans + second.spans)) == counts["spans"] == 6030
    assert (counts["missed"], counts["spans_failed"]) == (0, 0)


@pytest.mark.parametrize(("how", "by"), [(signal.SIGKILL, "path"), (signal.SIGTERM, "name")])
def test_spans_that_are_open_when_the_bridge_ends_come_whole_from_the_next(
    how, by, start_bridge, journal, hub, agent
):
    with Collector() as collector:
        command = journal, "--otlp", collector.url, "--consumer", "out"
        bridge = start_bridge("chat" if by == "name" else journal, *command[1:], "-f")
        talk(agent, 5)
        wait_until(lambda: behind(journal) == 0)
        with agent.run() as run, run.turn("q") as turn:
            turn.text("a")
            call = turn.tool("slow", {})
            turn.tool("quick", {}).result("done")
            wait_until(lambda: len(collector.spans) == 16)
            bridge.send_signal(how)
            bridge.wait(30)
            assert behind(journal) == 6
            call.result("done")
        assert run_cli("bridge", *command).returncode == 0
    assert behind(journal) == 0
    names = [span.name for span in collector.spans[15:]]
    assert names == [*["execute_tool quick"] * 2, "execute_tool slow", "chat", "invoke_agent"]
    assert len(ids(collector.spans)) == 19
    assert len({span.trace_id for span in collector.spans[15:]}) == 1
    for span in collector.spans:
        assert not {"error.type", "pyobserver.start_unseen"} & set(attributes(span))


def test_spans_that_were_refused_when_the_bridge_was_killed_come_from_the_next(
    start_bridge, journal, agent
):
    talk(agent, 10)
    with Collector() as collector:
        command = journal, "--otlp", collector.url, "--consumer", "out"
        collector.status = 401
        bridge = start_bridge(*command)
        await_notice(bridge, "trying again")
        bridge.kill()
        bridge.wait()
    with Collector(collector.server_port) as second:
        assert run_cli("bridge", *command).returncode == 0
    assert (len(ids(second.spans)), behind(journal)) == (30, 0)


@pytest.mark.parametrize("run_id", ["", "never-started"])
def test_a_span_outside_any_run_holds_the_commit_until_its_producer_ends(
    run_id, journal, hub, agent
):
    agent.emit(po.TextDeltaContext(0, "a", run_id=run_id))
    with Collector() as collector:
        command = ["bridge", str(journal), "--otlp", collector.url, "--consumer", "out"]
        assert (main(command), behind(journal), collector.spans) == (0, 1, [])
        hub.close()
        assert (main(command), behind(journal)) == (0, 0)
    assert collector.spans[0].name == "chat"


def test_the_safe_place_moves_on_though_runs_always_overlap():
    place = SafePlace()
    assert place.advance("1", {"a"}, 0, 0) is None
    assert place.advance("2", {"a", "b"}, 0, 0) is None
    assert place.advance("3", {"b"}, 1, 0) is None
    assert place.advance("4", {"b", "c"}, 1, 1) == "1"
    assert place.advance("5", {"c"}, 2, 2) == "3"
    assert place.advance("6", set(), 3, 2) is None
    assert place.advance("6", set(), 3, 3) == "6"


def test_a_cursor_of_another_journal_cannot_be_committed(journal, agent, tmp_path):
    talk(agent, 1)
    with po.EventHub(journal=tmp_path / "other") as other, other.subscribe() as elsewhere:
        po.deliver(po.read_events(journal), other)
        elsewhere.recv_batch()
        with po.read_events(journal, consumer="out") as reader:
            for cursor in elsewhere.cursor, "now":
                with pytest.raises(ValueError, match="not from the journal"):
                    reader.commit(cursor)
    assert behind(journal) == 7


def test_what_cannot_be_a_consumer_gets_one_line(journal, hub, tmp_path, capsys):
    (tmp_path / "events.jsonl").touch()
    cases = {
        journal: "already has a live reader",
        tmp_path: "only a journal keeps consumers",
        tmp_path / "absent": "there is no journal",
        "plain": "has none",
    }
    with Collector() as to, po.read_events(journal, consumer="out"), po.EventHub(name="plain"):
        for source, cause in cases.items():
            command = "bridge", source, "--otlp", to.url, "--no-metrics", "--consumer", "out"
            assert main([*map(str, command)]) == 1
            [line] = capsys.readouterr().err.splitlines()
            assert cause in line
