import csv
import io
import time

import pytest

import pyobserver as po
from pyobserver.cli import audit as audit_module
from pyobserver.tools import PatternPolicy, ToolContext, ToolGate
from tests.cli.helpers import Output, stamped, write_ledger


def call(call_id="c", tool="t", turn=0, run_id="r"):
    return po.ToolPreContext(turn, call_id, tool, run_id=run_id)


def decision(verdict, call_id="c", tool="t", turn=0, run_id="r", **fields):
    return po.GateDecisionContext(turn, call_id, tool, verdict, run_id=run_id, **fields)


def result(output, call_id="c", tool="t", turn=0, run_id="r"):
    return po.ToolPostContext(turn, call_id, tool, output=output, run_id=run_id)


def picked(calls, *names):
    return [tuple(one[name] for name in names) for one in calls]


@pytest.fixture
def audit(cli, tmp_path):
    def run(events, *options):
        return cli("audit", write_ledger(tmp_path, stamped(*events)), "--json", *options).json

    return run


@pytest.mark.parametrize("decisions_only", [False, True])
def test_each_path_of_a_real_gate_is_one_line(cli, decisions_only):
    def tool(ctx, key):
        return {"k": "found"}[key]

    host = po.ObserverHost()
    with po.EventLedgerObserver("runs") as ledger, host.run() as run, run.turn() as turn:
        if not decisions_only:
            host.register(ledger)
        gate = ToolGate(
            PatternPolicy(allow="read", ask="write", deny="delete"),
            confirm=lambda call, reason: call.input["key"] == "k",
            surface="cli",
            audit=ledger if decisions_only else None,
        )
        for name, key in (
            ["read", "k"],
            ["read", "x"],
            ["write", "k"],
            ["write", "x"],
            ["delete", 0],
        ):
            asked = po.ToolCall("same-id", name, {"key": key})
            gate.run(tool, asked, ToolContext("s"), turn=turn, actor="ann")
    calls = cli("audit", "runs", "--json").json
    assert picked(calls, "verdict", "rule", "outcome") == [
        ("allowed", "allow:read", "ok"),
        ("allowed", "allow:read", "error"),
        ("confirmed", "ask:write", "ok"),
        ("rejected", "ask:write", "refused"),
        ("denied", "deny:delete", "refused"),
    ]
    lines = cli("audit", "runs").out.splitlines()
    assert len(lines) == 5
    assert "KeyError" in lines[1]
    for words in "same-id", "ann", "cli", "denied", "not permitted", "deny:delete":
        assert words in lines[4]


def test_ids_that_repeat_across_runs_and_turns_stay_apart(audit):
    events = [call(), call(run_id="s"), call(turn=1), decision("allowed", turn=1)]
    events += [result("third", turn=1), result("second", run_id="s")]
    assert picked(audit(events), "run_id", "turn", "verdict", "output", "outcome") == [
        ("r", 0, "", "", "running"),
        ("s", 0, "", "second", "ok"),
        ("r", 1, "allowed", "third", "ok"),
    ]


def test_a_result_after_its_turn_and_run_still_joins_its_call(audit):
    events = [call(), po.RunEndContext(True, run_id="r"), result("late", turn=3)]
    assert picked(audit(events), "turn", "output") == [(0, "late")]


def test_a_call_that_outlasts_many_others_is_still_joined(audit, monkeypatch):
    monkeypatch.setattr(audit_module, "_REORDER", 4)
    quick = [event for n in range(50) for event in (call(f"q{n}"), result("", f"q{n}"))]
    calls = audit([call("slow"), *quick, result("at last", "slow")])
    assert [one["call_id"] for one in calls if one["call_id"] != "slow"] == [
        f"q{n}" for n in range(50)
    ]
    assert [one["output"] for one in calls if one["call_id"] == "slow"] == ["at last"]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--tool read_*", "ab"),
        ("--tool rm --tool read_b", "bc"),
        ("--verdict denied", "c"),
        ("--verdict executed,denied", "ac"),
        ("--actor bob", "bc"),
        ("--actor bob --tool rm", "c"),
        ("--outcome unfinished", "b"),
        ("--since 2026-12-25T09:01:00Z", "bc"),
        ("--since 2026-12-25T10:01:00.5+0100", "c"),
        ("--until 2026-12-25T09:01", "ab"),
        ("--until 2026-12-25", ""),
        ("--since 90s", "c"),
        ("--run other", ""),
    ],
)
def test_filters(audit, monkeypatch, options, wanted):
    now_ns = stamped(180_000, call())[0].time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now_ns)
    events = [decision("allowed", "a", "read_a", actor="ann"), decision("executed", "a", "read_a")]
    events += [60_000, call("b", "read_b"), decision("allowed", "b", "read_b", actor="bob")]
    events += [120_000, decision("denied", "c", "rm", actor="bob")]
    assert "".join(one["call_id"] for one in audit(events, *options.split())) == wanted


@pytest.mark.parametrize(
    ("reason", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1", "@A1", "\t=1", " =1", "007", "1e5")),
        ("\r=1", "\\r=1"),
        ('a,"b";\n日本', 'a,"b";\n日本'),
        ("12", "12"),
    ],
)
def test_csv_keeps_text_as_text(cli, tmp_path, reason, cell):
    path = write_ledger(tmp_path, stamped(decision("denied", tool=reason, reason=reason)))
    [row] = csv.DictReader(io.StringIO(cli("audit", path, "--csv").out))
    assert (row["reason"], row["tool"], row["turn"]) == (cell, cell, "0")


def test_a_loss_is_told_since_it_may_hide_calls(cli, tmp_path):
    [seen] = stamped(po.TextDeltaContext(0, "x"))
    done = cli("audit", write_ledger(tmp_path, [seen.__replace__(missed=9)]), "--json")
    assert (done.json, "missed 9 events" in done.err) == ([], True)


def test_on_a_hub_each_call_is_printed_once_it_is_over(start_cli):
    with po.EventHub(name="chat") as hub:
        output = Output(start_cli("audit", "chat").stdout.fileno())
        events = stamped(call("open"), call("quick"), result("", "quick"))
        po.deliver(events, hub)
        assert "[open]" not in output.until("[quick]")
    assert "[open]" in output.until("never finished")


def test_calls_that_were_only_asked_for_get_a_notice(cli, tmp_path):
    done = cli("audit", write_ledger(tmp_path, stamped(po.ToolCallReceivedContext(0, "c", "t"))))
    assert (done.code, done.out) == (0, "")
    assert "asked for 1 tool call," in done.err


@pytest.mark.parametrize("verdict", ["confirmed", "rejected"])
@pytest.mark.parametrize(("by", "reason"), [("ada", ""), ("", "it writes")])
def test_the_policys_words_are_not_put_in_an_approvers_mouth(audit, verdict, by, reason):
    question = decision("confirmation_requested", reason="it writes")
    calls = audit([call(), question, decision(verdict, decided_by=by), result("")])
    assert picked(calls, "decided_by", "reason") == [(by, reason)]
