"""The fold gives the truth of a made-up story, and so does everything that is built on it."""

import asyncio
import collections
import json
import os

import pytest

import pyobserver as po
from pyobserver.cli.stats.tally import Tally
from pyobserver.cli.top.board import Board
from pyobserver.integrations import LoopDetector
from pyobserver.runs import RunTracker
from tests.cli.helpers import write_ledger
from tests.runs.story import Story
from tests.support import require

Counter = collections.Counter


@pytest.fixture(params=range(int(os.environ.get("STORIES", "25"))))
def story(request):
    return Story(request.param)


def outcomes(story):
    return Counter(run.outcome for run in story.runs)


def calls(story):
    return [call for run in story.runs for call in run.calls]


def failures(story):
    return sum(call.outcome in ("error", "refused", "stopped") for call in calls(story))


def test_the_stories_hold_every_outcome():
    stories = [Story(seed) for seed in range(25)]
    assert len({run.outcome for story in stories for run in story.runs}) == 5
    assert len({call.outcome for story in stories for call in calls(story)}) == 8


def folded(events, **options):
    runs = []
    po.deliver(events, tracker := RunTracker(runs.append, **options), raise_errors=True)
    return sorted([*runs, *tracker.open.values()], key=lambda run: run.first_ns)


def test_the_stories_lose_runs_in_every_way():
    runs = [run for seed in range(25) for run in folded(Story(seed).reader())]
    causes = {run.error.partition(":")[0] for run in runs if run.outcome == "lost"}
    assert causes == {"Restarted", "ProducerLost", "ProducerClosed", "EventsLost"}


def test_the_fold_without_history_has_the_same_totals(story):
    runs = folded(story.reader(), keep=None, history=False)
    assert [(run.outcome, run.cost, run.unpriced_calls) for run in runs] == [
        (run.outcome, run.cost or None, run.unpriced) for run in story.runs
    ]


@pytest.mark.parametrize("has_reader", [False, True])
def test_the_fold(story, has_reader):
    runs = folded(story.reader() if has_reader else story.events)
    for run, truth in zip(runs, story.runs, strict=True):
        assert (run.id, run.outcome, run.missed) == (truth.id, truth.outcome, truth.missed)
        assert (run.parent_run_id, run.unpriced_calls) == (truth.parent, truth.unpriced)
        asked = [turn.request for turn in run.turns if turn.request]
        assert [one.kept + len(one.messages) for one in asked] == [*range(1, truth.messages + 1)]
        assert [turn.text for turn in run.turns] == truth.texts
        assert [(c.call_id, c.turn, c.outcome) for c in run.calls] == [
            (c.id, c.turn, c.outcome) for c in truth.calls
        ]
        assert (run.usage.input_tokens, run.cost) == (truth.tokens or None, truth.cost or None)


def test_trajectories(story, tmp_path):
    with po.TrajectoryObserver(tmp_path) as trajectory:
        po.deliver(story.reader(), trajectory, raise_errors=True)
    records = map(json.loads, trajectory.path.read_text().splitlines())
    assert Counter(
        (
            one["run_id"],
            one["outcome"],
            *(c["finished"] for t in one["turns"] for c in t["tool_calls"]),
        )
        for one in records
    ) == Counter(
        (run.id, run.outcome, *(call.has_result for call in run.calls))
        for run in story.runs
        if run.outcome != "running"
    )


@pytest.fixture(params=["ledger", "journal"])
def path(request, story, tmp_path):
    if request.param == "ledger":
        yield write_ledger(tmp_path, story.events)
        return
    with po.EventHub(4096, journal=tmp_path / "journal") as hub:
        po.deliver(story.events, hub)
        hub.flush()
        yield tmp_path / "journal"


def test_stats_audit_and_runs(story, cli, path):
    report = cli("stats", path, "--json").json
    assert (report["runs"], +Counter(report["outcomes"])) == (len(story.runs), outcomes(story))
    assert (report["tool_calls"], report["tool_errors"]) == (len(calls(story)), failures(story))
    assert report["input_tokens"] == sum(run.tokens for run in story.runs)
    assert report["cost"] == sum(run.cost for run in story.runs)
    assert report["unpriced_calls"] == sum(run.unpriced for run in story.runs)
    audited = cli("audit", path, "--json").json
    assert Counter((one["run_id"], one["call_id"], one["outcome"]) for one in audited) == Counter(
        (run.id, call.id, call.outcome)
        for run in story.runs
        for call in run.calls
        if call.outcome != "requested"
    )
    listed = cli("runs", path, "--json").json
    assert [(one["run_id"], one["outcome"], one["tool_calls"], one["cost"]) for one in listed] == [
        (run.id, run.outcome, len(run.calls), run.cost or None) for run in story.runs
    ]
    assert [one["unpriced_calls"] for one in listed] == [run.unpriced for run in story.runs]
    last = story.runs[-1]
    shown = cli("show", path, last.id, "--json").json
    assert (shown["outcome"], shown["unpriced_calls"]) == (last.outcome, last.unpriced)


def test_top_and_stats_by_columns(story):
    board, by_columns, by_events = Board(), Tally(), Tally()
    with po.EventHub(4096) as hub, hub.subscribe() as reader:
        po.deliver(story.events, hub)
        while len(columns := reader.recv_columns(97, 0)):
            board.add_columns(columns)
            by_columns.add_columns(columns)
    by_events.add_all(story.events)
    assert by_columns.report() == by_events.report()
    assert (board.run_count, board.call_count) == (len(story.runs), len(calls(story)))
    assert board.tool_errors == failures(story)
    shown = {run_id: row.state.outcome for run_id, row in board.runs.items()}
    assert shown == {run.id: run.outcome for run in story.runs}


def test_the_feed_and_its_metrics(story):
    require("prometheus_client")
    require("starlette")
    from pyobserver.integrations.web.metrics import Metrics

    async def serve():
        async with po.RunFeed(story.reader(), on_batch=metrics.add) as feed:
            await feed.wait_ended()

    metrics = Metrics()
    asyncio.run(serve())
    # A feed whose source has ended loses the runs that are left.
    ends = Counter("lost" if run.outcome == "running" else run.outcome for run in story.runs)
    counted = collections.defaultdict(Counter)
    for sample in (one for family in metrics.registry.collect() for one in family.samples):
        counted[sample.name][sample.labels.get("outcome")] += sample.value
    assert counted["pyobserver_runs_total"] == ends
    runs = folded(story.events)
    waits = [turn.first_token_ms for run in runs for turn in run.turns if turn.first_token_ms]
    assert counted["pyobserver_first_token_seconds_sum"][None] == pytest.approx(sum(waits) / 1000)
    lengths = [run.duration_ms for run in runs if run.duration_ms]
    assert counted["pyobserver_run_duration_seconds_sum"][None] == pytest.approx(
        sum(lengths) / 1000
    )
    results = counted["pyobserver_tool_calls_total"]
    assert results["error"] == failures(story)
    assert results.total() == sum(call.has_result for call in calls(story))


def test_the_open_runs_of_a_feed(story):
    async def serve():
        with po.EventHub(4096) as hub:
            async with po.RunFeed(hub.subscribe()) as feed:
                po.deliver(story.events, hub)
                await anext(feed.batches(story.runs[-1].id, after=0))
                return feed.open_runs

    assert asyncio.run(serve()) == outcomes(story)["running"]


def test_a_watcher_holds_the_open_runs(story):
    po.deliver(story.reader(), detector := LoopDetector(po.ObserverHost()), raise_errors=True)
    assert set(detector._runs) == {run.id for run in story.runs if run.outcome == "running"}


def test_spans(story):
    require("opentelemetry.sdk")
    from tests.integrations.bridges.test_otel_observer import Scene

    scene = Scene()
    po.deliver(story.reader(), scene.observer, raise_errors=True)
    scene.observer.close()

    def marked(prefix):
        return Counter(span.attributes["pyobserver.outcome"] for span in scene.spans(prefix))

    assert not any("SECRET" in span.to_json() for span in scene.spans())
    assert marked("invoke_agent") == outcomes(story)
    taken_up = (call.outcome for call in calls(story) if call.outcome != "requested")
    assert marked("execute_tool") == Counter(taken_up)
