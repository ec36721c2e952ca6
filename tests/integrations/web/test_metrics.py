import pytest

import pyobserver as po
from pyobserver.feed.history import History
from tests.cli.helpers import stamped
from tests.integrations.web.client import Reply
from tests.runs.test_fold import in_run
from tests.support import require, wait_until


@pytest.fixture
def scrape(serve, host):
    """The samples, by Prometheus's own parser, once the server has all that was emitted."""
    parser = require("prometheus_client.parser")
    server = serve("chat")

    def samples():
        families = parser.text_string_to_metric_families(Reply(server.port, "/metrics").text())
        found = {
            (one.name.removeprefix("pyobserver_"), *sorted(one.labels.values())): one.value
            for family in families
            for one in family.samples
        }
        return ("events_total", "custom") in found and found

    def scrape():
        host.emit(po.CustomContext("the last event", None))
        return wait_until(samples)

    return scrape


def test_damaged_lines_of_a_ledger_are_counted(serve, tmp_path):
    row = po.ObservedEvent(po.RunStartContext(), "p", 1, 1).to_json()
    (tmp_path / "events.jsonl").write_text(f"{row}\n{row[:30]}\n")
    port = serve(tmp_path).port
    wait_until(lambda: "pyobserver_damaged_lines_total 1.0" in Reply(port, "/metrics").text())


def test_metrics_count_what_happened(scrape, host):
    with host.run() as run, run.turn() as turn:
        turn.text("a"), turn.text("b")
        turn.emit(po.StreamContext(0, model="m", duration_ms=2000, first_token_ms=250))
        turn.usage(100, 20, cached_input_tokens=60, model="m")
        turn.emit(po.GateDecisionContext(0, "c", "rm", po.Verdict.DENIED))
        turn.tool("rm", {}, call_id="c").result("no", is_error=True)
    host.run().end("Boom: it broke")
    host.run().end(stop_reason="cancelled")
    host.run()
    expected = {
        ("events_total", "text.delta"): 2,
        ("runs_total", "success"): 1,
        ("runs_total", "failure"): 1,
        ("runs_total", "cancelled"): 1,
        ("open_runs",): 1,
        ("model_calls_total", "m", "success"): 1,
        ("first_token_seconds_sum", "m"): 0.25,
        ("model_call_duration_seconds_sum", "m"): 2,
        ("tokens_total", "input", "m"): 100,
        ("tokens_total", "m", "output"): 20,
        ("tokens_total", "cached_input", "m"): 60,
        ("tokens_total", "m", "reasoning"): None,
        ("tool_calls_total", "error", "rm"): 1,
        ("gate_decisions_total", "denied", "rm"): 1,
        ("missed_events_total",): 0,
    }
    found = scrape()
    assert {key: found.get(key) for key in expected} == expected


def test_invented_names_make_a_bounded_number_of_series_and_are_all_counted(scrape, host):
    for index in range(1000):
        name = f'{index}"}} 1\n\udc00' + "x" * 500
        host.emit(po.ToolPostContext(0, "c", name))
        host.emit(po.UsageContext(0, 1, None, model=name))
        host.emit(po.Unknown(f"new.kind{index}", {"data": {}}))
    found = scrape()
    for metric in ("tool_calls_total", "tokens_total"):
        series = {key: value for key, value in found.items() if key[0] == metric}
        assert (len(series), sum(series.values())) == (51, 1000)
    assert found["events_total", "unknown"] == 1000
    assert max(len(label) for key in found for label in key) == 100


def test_values_that_are_no_amounts_spoil_no_sum(scrape, host):
    for count in (-5, "many", float("nan"), 10**400, [1], 3):
        host.emit(po.UsageContext(0, count, None, model="m"))
        host.emit(po.ToolPostContext(0, "c", "t", duration_ms=count))
    found = scrape()
    assert found["tokens_total", "input", "m"] == 3
    assert found["tool_duration_seconds_sum", "t"] == 0.003


def measured(events):
    """A way to look up a sample, once the events have gone through a feed's history."""
    require("prometheus_client")
    require("starlette")
    from pyobserver.integrations.web.metrics import Metrics

    history, metrics = History(1 << 30, 60), Metrics()
    history.passed = []
    history.add(events)
    metrics.add(history.passed)
    return lambda name, **labels: metrics.registry.get_sample_value(f"pyobserver_{name}", labels)


def test_each_run_of_a_dead_producer_is_lost_once_and_has_no_duration():
    starts = (po.RunStartContext(run_id=str(number)) for number in range(1100))
    sample = measured(stamped(*starts, po.ProducerLostContext(1)))
    assert sample("runs_total", outcome="lost") == 1100
    assert sample("run_duration_seconds_count") == 0


def test_times_that_nobody_reported_come_from_the_events():
    events = [po.RunStartContext(), po.TurnStartContext(0), 251, po.TextDeltaContext(0, "a")]
    events += [po.TextDeltaContext(0, "b"), po.StreamContext(0, model="m")]
    events += [500, po.ToolPreContext(0, "c", "t"), 1000, po.ToolPostContext(0, "c", "t")]
    events += [po.TurnEndContext(0, True), 2000, po.RunEndContext(True)]
    sample = measured(in_run(*events))
    assert sample("first_token_seconds_sum", model="m") == 0.25
    assert sample("tool_duration_seconds_sum", tool="t") == 0.5
    assert sample("run_duration_seconds_sum") == 2
    assert sample("events_total", kind="text.delta") == 2
