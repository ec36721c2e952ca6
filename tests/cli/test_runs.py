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


def test_each_run_of_a_reused_id_can_be_shown_with_its_own_sub_agents(cli, store):
    def attempt(number):
        child = whole_run("child", parent="job")
        child[1:1] = whole_run(f"grandchild-{number}", parent="child")
        return child

    start, failed = po.RunStartContext(run_id="job"), po.RunEndContext(False, run_id="job")
    source = store([start, *attempt(1), *attempt(2), failed, *whole_run("job")])
    assert cli("show", source, "job", "--json").json["sub_agents"] == []
    lines = cli("show", source, "job", "--nth", 1).out.splitlines()
    assert lines[0].split()[:3] == ["run", "job", "failure"]
    assert [line.split()[1] for line in lines if line.split()[0] == "sub-agent"] == [
        *("child", "grandchild-1", "child", "grandchild-2")
    ]
    code, _, err = cli("show", source, "job", "--nth", 3)
    assert (code, "has had 2 runs" in err) == (1, True)


def test_show_says_that_a_system_prompt_was_dropped(cli, store):
    asked = [("be brief", 0), (None, 1), ("", 2)]
    requests = [
        po.RequestContext(n, system=s, messages=("hi",), kept=n, run_id="r") for s, n in asked
    ]
    source = store([po.RunStartContext(run_id="r"), *requests])
    turns = cli("show", source, "r").out.split("turn ")[1:]
    assert ["no system" in turn for turn in turns] == [False, False, True]


def test_runs_and_stats_agree_on_a_run_that_shows_only_deltas(cli, store):
    source = store([po.TextDeltaContext(0, "a", run_id="shy"), *whole_run("whole")])
    assert (
        len(cli("runs", source, "--json").json) == cli("stats", source, "--json").json["runs"] == 2
    )


def test_runs_tells_of_the_usage_that_only_stats_counts(cli, store):
    late, loose = (po.UsageContext(0, 1, 1, cost=1, run_id=run_id) for run_id in ("r", ""))
    source = store([*whole_run("r"), late, loose])
    assert "left out: 2 model calls" in cli("runs", source).err
    assert cli("stats", source, "--json").json["cost"] == 2.25


@pytest.mark.parametrize("command", ["runs", "stats"])
def test_a_total_of_a_ring_that_has_wrapped_is_not_passed_off_as_whole(cli, command):
    host = po.ObserverHost()
    with po.EventHub(name="chat", capacity=64) as hub:
        host.register(hub)
        turn = host.run().turn()
        assert "no longer holds" not in cli(command, "chat", "--snapshot").err
        for _ in range(998):
            turn.text("a")
        held = cli("stats", "chat", "--snapshot", "--json").json["events"]
        assert f"no longer holds {1000 - held} earlier" in cli(command, "chat", "--snapshot").err


@pytest.mark.parametrize("command", ["tail", "stats"])
def test_a_producers_death_is_no_match_for_a_run(cli, store, command):
    source = store([*whole_run("r"), po.ProducerLostContext(7)])
    assert "no event matches" in cli(command, source, "--run", "nothing-here").err


def test_stats_and_audit_leave_out_a_call_that_began_before_the_time(cli, tmp_path):
    call = (
        po.ToolPreContext(0, "c", "t", run_id="r"),
        5000,
        po.ToolPostContext(0, "c", "t", run_id="r"),
    )
    source, since = write_ledger(tmp_path, stamped(*call)), ("--since", "2026-12-25T09:00:01Z")
    assert cli("audit", source, "--json", *since).json == []
    assert cli("stats", source, "--json", *since).json["tool_calls"] == 0


def test_a_run_that_calls_itself_lost_has_still_ended_without_success(cli, store):
    source = store([po.RunEndContext(False, stop_reason="lost", run_id="r")])
    assert cli("stats", source, "--json").json["failed_runs"] == 1
