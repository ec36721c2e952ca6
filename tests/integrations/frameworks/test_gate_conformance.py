"""One policy gives the same audit in every integration as in a loop written by hand."""

import hashlib
import json
import threading

import pytest

from pyobserver import (
    EventHub,
    EventLedgerObserver,
    GateDecisionContext,
    LoopObserver,
    RunStartContext,
    read_ledger,
)
from pyobserver.control import Control
from pyobserver.tools import Allow, Ask, Deny, RemoteConfirm, ToolGate
from tests.integrations.frameworks.checks import assert_nothing_kept, assert_well_formed, outcomes
from tests.integrations.frameworks.gated import EVERYWHERE, FRAMEWORKS, audit, policy, story

everywhere = pytest.mark.parametrize("kind", EVERYWHERE)
each_framework = pytest.mark.parametrize("kind", FRAMEWORKS)

ASKED = "confirmation_requested"
# By tool and port: the outcome, the rule, the verdicts, and part of what the model is told.
EXPECTED = {
    ("look", "Oban"): ("ok", "free", ["allowed", "executed"], "calm at Oban"),
    ("leak", "Oban"): ("error", "free", ["allowed", "failed"], ""),
    ("sink", "Oban"): ("refused", "float", ["denied"], "did not run: boats must float"),
    ("odd", "Oban"): ("refused", "", ["policy_failed"], "the policy that checks it failed"),
    ("pay", "Oban"): ("ok", "money", [ASKED, "confirmed", "executed"], "paid at Oban"),
    ("pay", "Wick"): ("refused", "money", [ASKED, "rejected"], "was rejected"),
}


@pytest.fixture
def make(kind, host, model, tmp_path):
    return lambda gate: kind(host, gate, model, tmp_path)


def digest(port):
    return hashlib.sha256(json.dumps({"port": port}, separators=(",", ":")).encode()).hexdigest()


@everywhere
def test_parallel_calls_in_concurrent_runs_have_the_same_audit(make, log, tmp_path, caplog):
    def confirm(call, reason):
        return call.input == {"port": "Oban"}

    with EventLedgerObserver(tmp_path / "audit") as ledger:
        agent = make(ToolGate(policy, confirm=confirm, audit=ledger))
        # The two runs use the same ids.
        told = agent.run(list(EXPECTED), list(EXPECTED))
    assert {
        record.getMessage()[:22] for record in caplog.records if record.name == "pyobserver"
    } == {"a gate's policy failed"}
    caplog.clear()
    assert sorted(agent.ran) == sorted(["look:Oban", "leak:Oban", "pay:Oban"] * 2)
    for texts in told:
        for text, (*_, part) in zip(texts, EXPECTED.values(), strict=True):
            assert part in text
    for start in log.of(RunStartContext):
        calls = [one for one in audit(log) if one.decisions[0].run_id == start.run_id]
        assert len(calls) == len(EXPECTED)
        for call in calls:
            outcome, rule, verdicts, _ = EXPECTED[call.tool, call.input["port"]]
            assert (call.outcome, [one.verdict for one in call.decisions]) == (outcome, verdicts)
            facts = {(one.rule, one.turn, one.args_digest) for one in call.decisions}
            assert facts == {(rule, 0, digest(call.input["port"]))}
    assert outcomes(log) == ["ok", "ok"]
    assert log.kinds.count("tool.call") == 2 * len(EXPECTED)
    assert len(list(read_ledger(tmp_path / "audit"))) == len(log.of(GateDecisionContext))
    assert_well_formed(log)


@everywhere
def test_questions_are_answered_from_outside(make, host, log):
    class Answering(LoopObserver):
        def on_gate_decision(self, ctx):
            if ctx.verdict == ASKED:
                threads.append(threading.Thread(target=answer, args=(ctx,)))
                threads[-1].start()

    def answer(ctx):
        control = Control(hub.name, timeout=30)
        (asked,) = (one for one in control.pending() if one.call_id == ctx.call_id)
        assert asked.run_id == ctx.run_id
        decide = control.approve if asked.input == {"port": "Oban"} else control.reject
        decide(asked.id, by="ada", reason="I said so")

    threads = []
    with EventHub(control=True) as hub:
        host.register(hub)
        host.register(Answering())
        agent = make(ToolGate(policy, confirm=RemoteConfirm(hub, timeout=60)))
        (told,) = agent.run([("pay", "Oban"), ("pay", "Wick")])
        for thread in threads:
            thread.join()
    assert agent.ran == ["pay:Oban"]
    assert "did not run: I said so" in told[1]
    assert sorted(story(log)) == [
        ("ok", ASKED, "confirmed", "executed"),
        ("refused", ASKED, "rejected"),
    ]
    assert {(one.decisions[1].decided_by, one.decisions[1].reason) for one in audit(log)} == {
        ("ada", "I said so")
    }


@each_framework
@pytest.mark.parametrize(
    ("is_yes", "resumed"),
    [(True, ("ok", "confirmed", "executed")), (False, ("refused", "rejected"))],
)
def test_without_confirm_the_framework_pauses(make, host, log, is_yes, resumed):
    agent = make(ToolGate(policy))
    agent.answers["Oban"] = is_yes
    ((told,),) = agent.run([("pay", "Oban")])
    assert agent.ran == ["pay:Oban"] * is_yes
    assert ("paid" in told) == is_yes
    assert story(log) == [("waiting", ASKED), resumed]
    assert {one.rule for one in log.of(GateDecisionContext)} == {"money"}
    assert outcomes(log) == ["interrupted", "ok"]
    assert_well_formed(log)
    assert_nothing_kept(host)


@each_framework
def test_each_paused_call_gets_its_own_answer(make, log):
    agent = make(ToolGate(policy))
    agent.answers = {"Wick": False, "Oban": True, "Ayr": False}
    calls = [("pay", port) for port in agent.answers]
    for told in agent.run(calls, calls[::-1]):
        assert ["paid" in text for text in told] == [False, True, False]
    assert set(agent.ran) == {"pay:Oban"}
    assert_well_formed(log)


@each_framework
@pytest.mark.parametrize(
    ("is_yes", "later", "verdict"), [(False, Allow(), "rejected"), (True, Deny("no"), "denied")]
)
def test_a_no_stands_though_the_policy_changes_during_the_pause(make, log, is_yes, later, verdict):
    rulings = iter([Ask("sure?"), later])
    agent = make(ToolGate(lambda call: next(rulings)))
    agent.answers["Oban"] = is_yes
    agent.run([("pay", "Oban")])
    assert agent.ran == []
    assert story(log) == [("waiting", ASKED), ("refused", verdict)]
