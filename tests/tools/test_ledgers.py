"""The gate's audit, and ledgers behind the two kinds of queue."""

import threading
import time

import pytest

from pyobserver import (
    BackgroundObserver,
    CustomContext,
    EventHub,
    EventLedgerObserver,
    ObserverHost,
    ToolCallReceivedContext,
    read_events,
    read_ledger,
)
from pyobserver.tools import ActionLedger, Allow, Ask, Deny, ToolCall, ToolContext, ToolGate
from tests.support import run_python

CALL = ToolCall("c1", "work", {})


def verdicts_in(folder):
    return [str(seen.event.verdict) for seen in read_ledger(folder, kinds=["gate.decision"])]


@pytest.fixture
def ledger(tmp_path):
    with EventLedgerObserver(tmp_path) as ledger:
        yield ledger


@pytest.mark.parametrize("is_registered", [True, False])
def test_the_decision_is_in_the_file_once_before_the_tool_runs(run, host, ledger, is_registered):
    if is_registered:
        host.register(ledger)
    gate = ToolGate(lambda call: Ask("?"), confirm=lambda *question: True, audit=ledger)
    result = run(gate, lambda ctx: verdicts_in(ledger.path), CALL, ToolContext("s", host=host))
    assert result.output == ["confirmation_requested", "confirmed"]
    assert verdicts_in(ledger.path) == [*result.output, "executed"]


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_journal_has_the_decision_once_before_the_tool_runs(
    run, host, tmp_path, monkeypatch, is_registered
):
    def stored_verdicts(ctx=None):
        return [str(seen.event.verdict) for seen in read_events(tmp_path, kinds=["gate.decision"])]

    with EventHub(journal=tmp_path) as hub:
        if is_registered:
            host.register(hub)
        # With another folder of hubs, the reader cannot take the decision from the ring.
        monkeypatch.setenv("PYOBSERVER_DIR", str(tmp_path / "hubs"))
        gate = ToolGate(lambda call: Allow(), audit=hub)
        assert run(gate, stored_verdicts, CALL, ToolContext("s", host=host)).output == ["allowed"]
        assert stored_verdicts() == ["allowed", "executed"]
    assert run(gate, pytest.fail, CALL, ToolContext("s", host=host)).is_error


def test_a_hub_without_a_journal_is_no_audit():
    with EventHub() as hub, pytest.raises(ValueError, match="journal=FOLDER"):
        ToolGate(lambda call: Allow(), audit=hub)


def test_a_ledger_has_it_too_for_a_gate_run_by_an_observer_of_the_same_host(host, ledger):
    gate, results = ToolGate(lambda call: Allow(), audit=ledger), []

    class Runner:
        def on_tool_call_received(self, received):
            ctx = ToolContext("s", host=host)
            results.append(gate.run(lambda ctx: verdicts_in(ledger.path), CALL, ctx))

    host.register(ledger)
    host.register(Runner())
    host.emit(ToolCallReceivedContext(0, "c1", "work"))
    assert results[0].output == ["allowed"]


def test_a_denial_is_one_row_with_its_reason_and_rule(ledger):
    gate = ToolGate(lambda call: Deny("too risky", rule="r1"), audit=ledger)
    gate.run(pytest.fail, ToolCall("c1", "delete_file", {}), ToolContext("s"))
    [row] = [seen.event for seen in read_ledger(ledger.path)]
    assert (row.call_id, row.verdict, row.reason, row.rule) == ("c1", "denied", "too risky", "r1")


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_file_that_cannot_grow_stops_tools_until_it_can(tmp_path, is_registered):
    code = """
        import resource, sys
        from pyobserver import EventLedgerObserver, ObserverHost
        from pyobserver.tools import Allow, ToolCall, ToolContext, ToolGate

        host, ledger = ObserverHost(), EventLedgerObserver(sys.argv[1])
        if sys.argv[2] == "True":
            host.register(ledger)
        gate = ToolGate(lambda call: Allow(), audit=ledger)
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for limit in (10, usual[1]), (10, usual[1]), usual:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            ctx = ToolContext("s", host=host)
            print(gate.run(lambda ctx: "ran", ToolCall("c", "work", {}), ctx).output)
    """
    refusal = "The call to work did not run: its audit record could not be written."
    assert run_python(code, tmp_path, is_registered).stdout.splitlines() == [
        refusal,
        refusal,
        "ran",
    ]
    assert verdicts_in(tmp_path) == ["allowed", "stopped"] * 2 + ["allowed", "executed"]


def test_a_closed_ledger_stops_the_tool(host, log, ledger):
    ledger.close()
    gate = ToolGate(lambda call: Allow(), audit=ledger)
    assert gate.run(pytest.fail, CALL, ToolContext("s", host=host)).is_error
    assert log.verdicts == ["allowed", "stopped"]
    assert "it is closed" in log.decisions[1].reason


class Held:
    """A `redact` that keeps a ledger in its first row until it is released."""

    def __init__(self, release):
        self.release, self.entered = release, threading.Event()

    def __call__(self, row):
        self.entered.set()
        self.release.wait()
        return row


def test_a_ledger_behind_a_queue_shows_true_times_and_losses(tmp_path, release):
    host, held = ObserverHost(), Held(release)
    with BackgroundObserver(EventLedgerObserver(tmp_path, redact=held), max_queue=2) as background:
        host.register(background)
        for n in range(10):
            host.emit(CustomContext("n", n))
            assert held.entered.wait(20)
        time.sleep(0.05)
        released = time.time_ns()
        release.set()
        assert background.flush(20)
    rows = list(read_ledger(tmp_path))
    assert [(row.event.data, row.seq, row.missed) for row in rows] == [
        (0, 1, 0),
        (8, 9, 7),
        (9, 10, 0),
    ]
    assert rows[-1].time_ns < released - 40e6


def test_the_action_ledger_shows_true_times_and_losses(tmp_path, observe, release):
    held = Held(release)
    with EventLedgerObserver(tmp_path, redact=held) as ledger:
        handle = observe(ActionLedger(ledger), max_queue=2, timeout=None)
        for _ in range(10):
            ToolGate(lambda call: Deny("no")).run(print, CALL, ToolContext("s"))
            assert held.entered.wait(20)
        release.set()
        handle.remove(20)
    rows = list(read_ledger(tmp_path))
    assert [(row.seq, row.missed) for row in rows] == [(1, 0), (9, 7), (10, 0)]
    assert all(row.time_ns // 1000 == row.event.time_ns // 1000 for row in rows)


def test_the_action_ledger_is_complete_after_an_ordinary_exit(tmp_path):
    code = """
        import sys
        from pyobserver.tools import *

        add_action_observer(ActionLedger(sys.argv[1]))
        for n in range(100):
            ToolGate(lambda call: Allow()).run(id, ToolCall("c", "t", {}), ToolContext("s"))
    """
    run_python(code, tmp_path)
    assert verdicts_in(tmp_path) == ["allowed", "executed"] * 100


def test_the_audit_has_a_decision_that_the_host_filters_out(ledger, tmp_path):
    host = ObserverHost()
    ledger.only_kinds = {"tool.call", "tool.result"}
    host.register(ledger)
    gate = ToolGate(lambda call: Allow(), audit=ledger)
    result = gate.run(lambda ctx: verdicts_in(tmp_path), CALL, ToolContext("s", host=host))
    assert result.output == ["allowed"]


def test_the_audit_has_a_decision_at_which_an_observer_raised(ledger, tmp_path):
    class Interrupted:
        def on_gate_decision(self, ctx):
            raise KeyboardInterrupt

    host = ObserverHost()
    host.register(Interrupted())
    gate = ToolGate(lambda call: Deny("no"), audit=ledger)
    with pytest.raises(KeyboardInterrupt):
        gate.run(print, CALL, ToolContext("s", host=host))
    assert verdicts_in(tmp_path) == ["denied"]


def test_a_tool_does_not_run_when_a_subclass_of_the_ledger_raises(tmp_path):
    class Broken(EventLedgerObserver):
        def on_event(self, seen):
            raise LookupError

    host, ran = ObserverHost(), []
    with Broken(tmp_path) as ledger:
        host.register(ledger)
        gate = ToolGate(lambda call: Allow(), audit=ledger)
        result = gate.run(ran.append, CALL, ToolContext("s", host=host))
    assert (ran, result.is_error) == ([], True)
    assert "audit record could not be written" in result.output
