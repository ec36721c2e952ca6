"""The commands `runs` and `show`, names of runs, and the filters that commands share."""

import json
import time

import pytest

import pyobserver as po
from tests.cli.helpers import run_process, stamped, write_ledger
from tests.cli.test_tail import HARMFUL, NASTY, one_of_each_kind

LONG = "0123456789abcdef01234567"
IDS = [LONG, "job-00012", "job-0001", "team-a-night-run", "team-b-night-run"]


def whole_run(run_id, session_id="", parent=None):
    return [
        po.RunStartContext(run_id=run_id, session_id=session_id, parent_run_id=parent),
        po.TurnStartContext(0, query=f"ask {run_id}", run_id=run_id),
        *[po.TextDeltaContext(0, "ab", run_id=run_id)] * 3,
        po.UsageContext(0, 10, 2, cost=0.25, run_id=run_id),
        po.ToolPreContext(0, "c", "t", run_id=run_id),
        po.ToolPostContext(0, "c", "t", run_id=run_id),
        po.RunEndContext(True, run_id=run_id),
    ]


@pytest.fixture(params=["ledger", "journal"])
def store(request, tmp_path):
    def store(events):
        if request.param == "ledger":
            return write_ledger(tmp_path, stamped(*events))
        with po.EventHub(journal=tmp_path / "journal") as hub:
            po.deliver(stamped(*events), hub)
        return tmp_path / "journal"

    return store


@pytest.fixture
def named(store):
    return store([event for run_id in IDS for event in whole_run(run_id)])


@pytest.mark.parametrize(
    ("name", "run_id"),
    [
        (LONG, LONG),
        (LONG[:7], LONG),
        (LONG[-7:], LONG),
        ("job-0001", "job-0001"),
        ("…b-00012", "job-00012"),
    ],
)
def test_a_run_is_named_by_its_id_or_by_either_end(cli, named, name, run_id):
    assert cli("show", named, name, "--json").json["run_id"] == run_id
    assert {row["run_id"] for row in cli("tail", named, "--run", name, "--json").rows} == {run_id}
    assert [one["run_id"] for one in cli("audit", named, "--run", name, "--json").json] == [run_id]
    assert cli("stats", named, "--run", name, "--json").json["events"] == 9


def test_a_name_of_no_run_or_of_several_is_refused(cli, named):
    for name, cause in [(LONG[:6], "7 characters"), ("no such run", "no run of")]:
        code, _, err = cli("show", named, name)
        assert (code, cause in err) == (1, True)
    for command in ["show", named], ["tail", named, "--run"], ["stats", named, "--run"]:
        code, out, err = cli(*command, "night-run")
        assert (code, out, "team-a-night-run, team-b-night-run" in err) == (1, "", True)


def test_each_name_that_runs_prints_will_do(cli, named):
    header, *lines = cli("runs", named).out.splitlines()
    assert header.startswith("STARTED (UTC)")
    assert [cli("show", named, line.split()[2], "--json").json["run_id"] for line in lines] == IDS


def test_a_short_name_works_on_a_pipe_and_on_a_hub(cli):
    events = stamped(*whole_run(LONG), *whole_run("other"))
    rows = "".join(seen.to_json() + "\n" for seen in events)
    assert (
        len(run_process("tail", "-", "--json", "--run", LONG[:8], input=rows).stdout.splitlines())
        == 9
    )
    assert (
        json.loads(run_process("show", "-", "--json", LONG[:8], input=rows).stdout)["cost"] == 0.25
    )
    with po.EventHub(name="chat") as hub:
        po.deliver(events, hub)
        assert cli("stats", "chat", "--snapshot", "--json", "--run", LONG[:8]).json["events"] == 9
        assert "ababab" in cli("show", "chat", LONG[:8]).out


@pytest.fixture
def minutes(store):
    return store([*whole_run("a", "s"), 60_000, *whole_run("b"), 120_000, *whole_run("c", "s")])


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--session s", "ac"),
        ("--since 2026-12-25T09:01", "bc"),
        ("--until 2026-12-25T09:01:30", "ab"),
        ("--session s --since 2026-12-25T09:01", "c"),
        ("--session nobody", ""),
        ("--since 9999-01-01", ""),
    ],
)
def test_the_shared_filters_choose_the_same_runs(cli, minutes, options, wanted):
    done = {
        name: cli(name, minutes, "--json", *options.split()) for name in ("runs", "audit", "stats")
    }
    done["tail"] = cli("tail", minutes, "--json", "--kind", "usage", *options.split())
    for rows in done["runs"].json, done["audit"].json, done["tail"].rows:
        assert "".join(row["run_id"] for row in rows) == wanted
    report, count = done["stats"].json, len(wanted)
    assert (report["outcomes"]["success"], report["runs"], report["tool_calls"]) == (count,) * 3
    assert (report["events"], report["token_gap_ms"]["count"]) == (9 * count, 2 * count)
    assert ["matches the filters" in one.err for one in done.values()] == [not wanted] * 4


def test_a_run_that_a_window_cuts_keeps_its_outcome(cli, minutes):
    report = cli("stats", minutes, "--json", "--until", "2026-12-25T09:00:00.003").json
    assert (report["events"], report["outcomes"]["success"], report["runs"]) == (4, 1, 1)


def test_runs_has_a_limit_a_search_and_an_outcome(cli, minutes):
    def listed(*options):
        return "".join(one["run_id"] for one in cli("runs", minutes, "--json", *options).json)

    assert (listed("--limit", 2), listed("--limit", 1), listed("--outcome", "lost")) == (
        "bc",
        "c",
        "",
    )
    assert (listed("--search", "ASK B"), listed("--search", "babab")) == ("b", "abc")


def test_show_has_requests_decisions_and_sub_agents(cli, store):
    hello = {"role": "user", "content": "hello"}
    *begun, end = whole_run("parent")
    begun += [
        po.RequestContext(0, system="be brief", messages=[hello], run_id="parent"),
        po.RequestContext(1, messages=[{"role": "tool", "content": "4"}], kept=1, run_id="parent"),
        po.GateDecisionContext(1, "d", "rm", "denied", reason="too risky", run_id="parent"),
    ]
    kin = [*whole_run("child", parent="parent"), *whole_run("grandchild", parent="child")]
    path = store([*begun, *kin, *whole_run("stranger"), end])
    lines = [" ".join(line.split()) for line in cli("show", path, "parent").out.splitlines()]
    wanted = ["system be brief", "user hello", "tool 4", "gate denied (too risky)"]
    wanted += ["query ask child", "query ask grandchild"]
    wanted += ["total cost $0.7500 (1 model call could not be priced), with 2 sub-agents"]
    assert [line for line in lines if line in wanted] == wanted
    record = cli("show", path, "parent", "--json").json
    assert record["turns"][1]["request"]["kept"] == 1
    assert [one["run_id"] for one in record["sub_agents"]] == ["child", "grandchild"]


def test_show_takes_the_newest_run_of_an_id_and_survives_a_cycle(cli, store):
    path = store([*whole_run("a", "old"), *whole_run("a", "new", "b"), *whole_run("b", "", "a")])
    done = cli("show", path, "a", "--json")
    assert (done.json["session_id"], len(done.json["sub_agents"])) == ("new", 1)
    assert "2 runs have had this id" in done.err


def test_users_text_cannot_drive_the_terminal(cli, tmp_path):
    events = stamped(*one_of_each_kind(NASTY))
    path = write_ledger(tmp_path, events)
    for command in ["runs", path], ["show", path, events[0].run_id]:
        for done in cli(*command), cli(*command, "--json"):
            assert (done.code, HARMFUL.search(done.out + done.err)) == (0, None)


def test_unknown_counts_read_as_unknown_and_times_as_utc(cli, tmp_path, monkeypatch, request):
    request.addfinalizer(time.tzset)
    path = write_ledger(
        tmp_path, stamped(po.RunEndContext(False, stop_reason="cancelled", run_id="r"))
    )
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        assert cli("tail", path).out.split() == ["09:00:00.000Z", "r", "run", "cancelled"]
    report = " ".join(cli("stats", path).out.split())
    assert "(0 failed, 1 cancelled, 0 lost, 0 running)" in report
    assert "tokens unknown cost unknown" in report
