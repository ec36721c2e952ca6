# ruff: noqa: E402
import json

import pytest

from pyobserver import (
    EventHub,
    EventLedgerObserver,
    ObserverHost,
    StreamContext,
    read_ledger,
)
from pyobserver.cli import main
from tests.integrations.bridges.helpers import DOOMED_AGENT
from tests.support import require, run_python, wait_until

require("opentelemetry.exporter.otlp.proto.http")

from tests.integrations.bridges.collector import Collector, attributes

ERROR = 2


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


def record(folder, runs=1):
    host = ObserverHost()
    with EventLedgerObserver(folder) as ledger:
        host.register(ledger)
        for _ in range(runs):
            with host.run(session_id="s\udc00") as run, run.turn("secret question") as turn:
                turn.text("secret answer \udc00")
                turn.emit(StreamContext(0, model="m1", first_token_ms=250))
                turn.usage(12, 34)
                turn.tool("search", {"q": "secret input", "n": 2**70}).result("secret output")
    return str(folder)


def test_a_ledger_becomes_real_otlp_with_its_own_times(collector, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    assert main(["bridge", record(tmp_path), "--otlp", collector.url, "--service-name", "bot"]) == 0
    spans = {span.name: span for span in collector.spans}
    run, chat, tool = (spans[name] for name in ("invoke_agent", "chat m1", "execute_tool search"))
    times = {seen.kind: seen.time_ns for seen in read_ledger(tmp_path)}
    for span, start, end in (
        (run, "run.start", "run.end"),
        (chat, "turn.start", "stream.success"),
        (tool, "tool.call", "tool.result"),
    ):
        assert (span.start_time_unix_nano, span.end_time_unix_nano) == (times[start], times[end])
    assert chat.parent_span_id == tool.parent_span_id == run.span_id
    assert attributes(chat)["gen_ai.usage.output_tokens"] == 34
    tokens = collector.metrics["gen_ai.client.token.usage"].histogram.data_points
    assert {attributes(p)["gen_ai.token.type"]: p.sum for p in tokens} == {
        "input": 12,
        "output": 34,
    }
    first = collector.metrics["gen_ai.client.operation.time_to_first_chunk"]
    assert (first.unit, first.histogram.data_points[0].sum) == ("s", 0.25)
    assert (collector.resource["service.name"], collector.headers["x-team"]) == ("bot", "blue")
    assert b"secret" not in b"".join(collector.bodies)


def test_content_is_sent_when_asked_for(collector, tmp_path):
    url = f"{collector.url}/v1/traces"
    assert main(["bridge", record(tmp_path), "--otlp", url, "--content", "--no-metrics"]) == 0
    for what in (b"question", b"answer", b"input", b"output"):
        assert b"secret " + what in b"".join(collector.bodies)
    assert collector.metrics == {}


def test_no_span_of_a_large_ledger_is_dropped(collector, tmp_path, capsys):
    assert main(["bridge", record(tmp_path, 1500), "--otlp", collector.url, "--json"]) == 0
    assert len(collector.spans) == json.loads(capsys.readouterr().out)["spans"] == 4500


def test_spans_that_the_collector_refuses_are_counted(collector, tmp_path, capsys):
    collector.status = 401
    assert main(["bridge", record(tmp_path), "--otlp", collector.url]) == 1
    said = capsys.readouterr().err
    assert "3 spans did not reach the collector" in said
    assert "401" in said


def test_the_spans_of_a_killed_producer_end_as_errors(collector, start_bridge, start_process):
    agent = start_process(DOOMED_AGENT)
    agent.stdout.readline()
    start_bridge("chat", "--otlp", collector.url, "--follow")
    agent.kill()
    wait_until(lambda: len(collector.spans) == 3)
    assert {(span.name, span.status.code) for span in collector.spans} == {
        ("invoke_agent", ERROR),
        ("chat", ERROR),
        ("execute_tool slow", ERROR),
    }
    assert {attributes(span)["error.type"] for span in collector.spans} == {"ProducerLost"}
    assert collector.resource["service.name"] == "chat"


def test_sigterm_exports_what_is_open(collector, start_bridge):
    host = ObserverHost()
    with EventHub(name="chat") as hub:
        host.register(hub)
        bridge = start_bridge("chat", "--otlp", collector.url)
        host.run()
        bridge.terminate()
        assert bridge.wait(30) == 143
    assert [attributes(span)["error.type"] for span in collector.spans] == ["EndUnseen"]


def test_a_url_that_is_not_http_is_refused(collector, tmp_path, capsys):
    assert main(["bridge", record(tmp_path), "--otlp", collector.url.replace("http", "grpc")]) == 1
    assert "looks like http://" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "option", "extra"),
    [("opentelemetry", "--otlp", "otel"), ("nats", "--nats", "nats")],
)
def test_a_missing_extra_names_its_install_command(collector, package, option, extra):
    code = """
        import sys
        from pyobserver.cli import main
        sys.modules[sys.argv[1]] = None
        assert main(["bridge", "chat", *sys.argv[2:]]) == 1
    """
    said = run_python(code, package, option, collector.url).stderr
    assert f"pip install '.[{extra}]'" in said
