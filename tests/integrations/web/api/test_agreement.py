"""The API says what the commands say."""

import collections
import json
from datetime import datetime, timezone

import pytest

import pyobserver as po
from pyobserver.runs import Totals, read_runs
from tests.cli.helpers import write_ledger
from tests.runs.conftest import cli  # noqa: F401
from tests.runs.story import Story
from tests.support import wait_until

SEEDS = range(6)


@pytest.mark.parametrize("seed", SEEDS)
def test_runs_and_sums_are_the_truth_of_a_story(app, seed):
    story = Story(seed)
    api = app(story.reader()).after(len(story.events))
    wait_until(lambda: api.get("api/status")["ended"])
    # The source ends, and with it whatever was still open.
    for run in [run for run in story.runs if run.outcome == "running"]:
        story._close(run, "lost")
    runs = api.all("api/runs", limit=3)[::-1]
    assert [(run["id"], run["outcome"], run["cost"], run["missed"]) for run in runs] == [
        (run.id, run.outcome, run.cost or None, run.missed) for run in story.runs
    ]
    for run, truth in zip(runs, story.runs, strict=True):
        tree = api.get(f"api/runs/{run['key']}")
        calls = [call for turn in api.items(tree["turns"]) for call in api.items(turn["calls"])]
        assert [(c["call_id"], c["outcome"]) for c in calls] == [
            (c.id, c.outcome) for c in truth.calls
        ]
        assert sum(gap["missed"] for gap in api.items(tree["gaps"])) == truth.missed
        for child in api.items(tree["children"]):
            assert api.get(f"api/runs/{child['key']}")["parent"] == run
        if tree["parent"]:
            assert run in api.all(f"api/runs/{tree['parent']['key']}/children")
    stats, series = api.get("api/stats"), api.get("api/series", points=5)
    for name in ("runs", "outcomes", "cost", "unpriced_calls", "input_tokens"):
        assert series["total"][name] == stats[name]
    assert series["total"]["duration_ms"].items() <= stats["run_duration_ms"].items()
    assert len(series["points"]) <= 5
    assert sum(point["runs"] for point in series["points"]) == len(story.runs)
    audited = api.all("api/calls", limit=2)
    assert collections.Counter((c["run_id"], c["call_id"], c["outcome"]) for c in audited) == (
        collections.Counter(
            (run.id, call.id, call.outcome)
            for run in story.runs
            for call in run.calls
            if call.outcome != "requested"
        )
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_stats_audit_and_show_agree(app, cli, tmp_path, seed):  # noqa: F811
    story = Story(seed)
    path = write_ledger(tmp_path, story.events)
    api = app(po.read_events(path, follow=True), origin=path).after(len(story.events))
    assert api.get("api/stats") == cli("stats", path, "--json").json
    for name, value in (("outcome", "unfinished"), ("verdict", "denied"), ("tool", "*")):
        listed = cli("audit", path, "--json", "--full", f"--{name}", value).json
        calls = api.all("api/calls", **{name: value})[::-1]
        texts = [{n: api.whole(c[n]) or "" for n in ("reason", "input", "output")} for c in calls]
        assert [
            {key: (call | text)[key] for key in record if key != "ts"} | {"ts": record["ts"]}
            for call, text, record in zip(calls, texts, listed, strict=True)
        ] == listed

    runs = api.all("api/runs")
    middle_ms = runs[len(runs) // 2]["began_at"]
    middle = datetime.fromtimestamp(middle_ms / 1000, timezone.utc)
    for asked, wanted in (
        ({"since": middle_ms}, {"since": middle}),
        ({"until": middle_ms}, {"until": middle}),
        ({"search": "RUN-1"}, {"search": "RUN-1"}),
    ):
        assert sorted(api.ids(**asked)) == sorted(run.id for run in read_runs(path, **wanted))

    def descendants(key):
        children = api.all(f"api/runs/{key}/children")
        return [one for child in children for one in (child["id"], *descendants(child["key"]))]

    for run_id in {run.id for run in story.runs}:
        shown = cli("show", path, run_id, "--json").json["sub_agents"]
        assert api.run(run_id)["family"]["sub_agents"] == len(shown)
        assert sorted(descendants(api.run(run_id)["run"]["key"])) == sorted(
            one["run_id"] for one in shown
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_asking_for_totals_changes_none(seed):
    asked, left_alone = Totals(), Totals()
    for seen in (events := Story(seed).events):
        asked.add_all([seen])
        asked.report()
    left_alone.add_all(events)
    assert json.dumps(asked.report()) == json.dumps(left_alone.report())
