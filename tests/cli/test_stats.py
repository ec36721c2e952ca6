import json
import signal
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyobserver as po
from pyobserver.cli import reporting
from pyobserver.cli.stats import tally
from pyobserver.runs import measures, totals
from tests.cli.helpers import Output, stamped, write_ledger
from tests.support import shared


@pytest.fixture
def stats(cli, tmp_path):
    return lambda events: cli("stats", write_ledger(tmp_path, events), "--json").json


def delta(run_id="r", turn=0):
    return po.TextDeltaContext(turn, "x", run_id=run_id)


def asked(call_id="c", turn=0, run_id="r", input=None):
    return po.ToolCallReceivedContext(turn, call_id, "t", input=input, run_id=run_id)


def called(call_id="c", turn=0, run_id="r"):
    return po.ToolPreContext(turn, call_id, "t", run_id=run_id)


def ended(call_id="c", turn=0, run_id="r", **fields):
    return po.ToolPostContext(turn, call_id, "t", run_id=run_id, **fields)


def test_an_empty_ledger_has_zeros_and_no_times(stats, cli):
    report = stats([])
    assert (report["events"], report["runs"], report["input_tokens"]) == (0, 0, 0)
    assert report["first_token_ms"] == {"count": 0, "p50": None, "p99": None, "max": None}
    assert cli("stats", ".").out.split()[:2] == ["events", "0"]


def test_tokens_are_summed_by_model_and_unknown_is_not_zero(stats, cli):
    report = stats(
        stamped(
            po.UsageContext(0, 10, 1, cached_input_tokens=4, model="a", run_id="r"),
            po.UsageContext(1, 2000, None, model="a", run_id="r"),
            po.StreamContext(0, model="b", run_id="s"),
            po.UsageContext(0, None, 5, run_id="s"),
        )
    )
    assert (report["input_tokens"], report["output_tokens"], report["runs"]) == (2010, 6, 2)
    assert [report["models"][model]["input_tokens"] for model in "ab"] == [2010, None]
    lines = [" ".join(line.split()) for line in cli("stats", ".").out.splitlines()]
    assert {"a 2 2,010 1 4 - - -", "b 1 - 5 - - - -"} <= set(lines)


@pytest.mark.parametrize(
    ("events", "count"),
    [
        ([asked()], 1),
        ([called()], 1),
        ([asked(), called(), ended()], 1),
        ([called(), asked(), ended()], 1),
        ([called(), ended(), asked()], 1),
        ([asked(), called(turn=None)], 1),
        ([asked(), asked(), called()], 1),
        ([asked(input=1), asked(input=2)], 2),
        ([asked(""), asked(""), called(""), called("")], 2),
        ([asked(), asked(run_id="s"), called(), called(run_id="s")], 2),
        ([asked(), called(turn=1)], 2),
        ([asked(), called(), ended(), asked(turn=1), called(turn=1)], 2),
        ([asked(), called(), ended(), asked(), called(), ended()], 2),
        ([called(), ended(), called(), ended()], 2),
        ([ended()], 1),
        ([asked("")] * 100 + [called(""), ended("")] * 100, 100),
    ],
)
def test_each_tool_call_counts_once(stats, events, count):
    assert stats(stamped(*events))["tool_calls"] == count


def test_tool_times_are_as_reported_or_else_from_the_rows(stats):
    events = [asked("a"), 90, called("a"), 100, ended("a")]
    events += [called("b"), ended("b", is_error=True, duration_ms=30)]
    tool = stats(stamped(*events))["tools"]["t"]
    assert (tool["calls"], tool["errors"]) == (2, 1)
    assert tool["duration_ms"] == {"count": 2, "p50": 20, "p99": 29.8, "max": 30}


def test_times_are_taken_within_each_turn_of_interleaved_runs(stats):
    starts = [po.TurnStartContext(0, run_id=run) for run in "ab"]
    events = [*starts, 100, delta("a"), 105, delta("b"), 110, delta("a"), 135, delta("b")]
    events += [po.StreamContext(0, first_token_ms=50, run_id="b"), 9000, delta("a", turn=1)]
    report = stats(stamped(*events))
    assert report["first_token_ms"] == {"count": 2, "p50": 75, "p99": 99.5, "max": 100}
    assert report["token_gap_ms"] == {"count": 2, "p50": 20, "p99": 29.8, "max": 30}


def test_no_gap_spans_a_loss_or_a_retry(stats):
    retry = po.AttemptResetContext(0, run_id="r")
    events = stamped(delta(), 500, delta(), 502, delta(), retry, 900, delta())
    events[1] = events[1].__replace__(missed=40, truncated=True)
    report = stats(events)
    assert (report["missed"], report["truncated"]) == (40, 1)
    assert (report["token_gap_ms"]["count"], report["token_gap_ms"]["max"]) == (1, 2)


@given(
    st.lists(st.just(0.0) | st.floats(0.01, 1e7), min_size=1, max_size=200),
    st.sampled_from([3, 1000]),
)
def test_percentiles_agree_with_numpy(values, exact):
    distribution = measures.Distribution(exact)
    for value in values:
        distribution.add(value)
    summary = distribution.summary()
    wanted = pytest.approx(np.percentile(values, [50, 99]), 5e-4 if exact == 3 else 1e-9, 1e-6)
    assert [summary["p50"], summary["p99"]] == wanted
    assert (summary["count"], summary["max"]) == (len(values), max(values))


def test_runs_that_never_end_cost_a_few_bytes_each(monkeypatch):
    monkeypatch.setattr(totals, "MAX_OPEN_RUNS", 50)
    sums, runs = tally.Tally(), 3000
    tracemalloc.start()
    try:
        for number in [*range(runs), 0]:
            sums.add_all(stamped(delta(f"r{number}"), called(run_id=f"r{number}")))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 200_000 + 100 * runs
    assert sums.report()["runs"] == runs


def test_a_loopctl_ledger_is_summed(cli):
    path = shared("ledgers", "loopctl", "events.jsonl")
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    report = cli("stats", path.parent, "--json").json
    ends = [row["data"] for row in rows if row["kind"] == "turn.ended"]
    assert report["input_tokens"] == sum(end["input_tokens"] for end in ends)
    assert report["tool_calls"] == sum(row["kind"] == "tool.call" for row in rows)


@pytest.mark.parametrize("ending", ["close", "ctrl-c"])
def test_a_hub_is_read_until_it_ends_or_ctrl_c(start_cli, ending):
    with po.EventHub(name="chat") as hub:
        process = start_cli("stats", "chat", "--json")
        assert "until Ctrl-C" in process.stderr.readline()
        po.deliver([seen.__replace__(time_ns=1) for seen in stamped(delta(), delta())], hub)
        if ending == "ctrl-c":
            process.send_signal(signal.SIGINT)
            process.wait(60)
    assert json.load(process.stdout)["events"] == 2
    assert process.wait() == 0


def test_a_snapshot_does_not_wait_for_the_hub_to_end(cli):
    host = po.ObserverHost()
    with po.EventHub(name="chat") as hub:
        host.register(hub)
        host.text_batch([host.run().turn()] * 5000, ["x"] * 5000)
        assert cli("stats", "chat", "--snapshot", "--json").json["events"] == 5002


def test_a_snapshot_does_not_wait_for_a_replay_to_end(cli, start_cli, tmp_path):
    old = [seen.__replace__(time_ns=seen.seq * 10**7) for seen in stamped(*[delta()] * 9000)]
    replay = start_cli("replay", write_ledger(tmp_path, old), "--hub", "chat")
    with po.attach("chat", start="oldest", timeout=60) as sub:
        sub.recv(60)
    assert 0 < cli("stats", "chat", "--snapshot", "--json").json["events"] < 9000
    assert replay.poll() is None


def test_an_absent_hub_is_an_error_that_lists_the_others(cli, monkeypatch):
    monkeypatch.setattr(reporting, "_HUB_TIMEOUT_S", 0.01)
    with po.EventHub(name="chat"):
        code, _, err = cli("stats", "chta")
    assert (code, "'chat'" in err) == (1, True)


def test_long_work_shows_a_bar_on_a_terminal(start_cli, terminal):
    ours, theirs = terminal
    process = start_cli("stats", "-", "--json", stderr=theirs)
    process.stdin.write(stamped(delta())[0].to_json() + "\n")
    process.stdin.flush()
    Output(ours).until("B/s")
    process.stdin.close()
    assert json.load(process.stdout)["events"] == 1
