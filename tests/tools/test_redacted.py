"""A gate on a host with a Redactor: who gets the real input, and who does not."""

import hashlib
import hmac
import types

import pytest

import pyobserver as po
from pyobserver.control import Control, RemoteConfirm
from pyobserver.testing import EventLog
from pyobserver.tools import Allow, Ask, ToolContext, ToolGate, add_action_observer
from tests.support import run_python

CALL = po.ToolCall("c1", "login", {"as": "hunter2"})
CANONICAL = b'{"as":"hunter2"}'


def login(ctx, **given):
    return given


def ask(call):
    return Ask(f"may it use {call.input}?")


@pytest.fixture
def redacting():
    return po.ObserverHost(redact=po.Redactor(["hunter2"], key="k"))


@pytest.mark.parametrize("store", ["ledger", "journal"])
@pytest.mark.parametrize("way", ["registered", "turn", "context", "current run"])
def test_only_the_policy_confirm_and_the_tool_get_the_secret(redacting, way, store, tmp_path):
    def confirm(call, reason):
        asked.append((call, reason))
        return True

    asked, announced = [], []
    action = types.SimpleNamespace(on_decision=lambda one, token: announced.append(one))
    audit = po.EventLedgerObserver(tmp_path) if store == "ledger" else po.EventHub(journal=tmp_path)
    with audit, add_action_observer(action) as handle, redacting.run() as run:
        if way == "registered":
            redacting.register(audit)
        ctx = ToolContext("of hunter2", host=redacting if way == "context" else None)
        turn = run.turn() if way in ("registered", "turn") else None
        result = ToolGate(ask, confirm=confirm, audit=audit).run(login, CALL, ctx, turn=turn)
        assert handle.flush(10)
    assert (result.output, asked) == (CALL.input, [(CALL, ask(CALL).reason)])
    audited = [seen.event for seen in po.read_events(tmp_path, kinds="gate.decision")]
    assert audited == announced
    assert "hunter2" not in repr(audited)
    assert audited[0].reason == "may it use {'as': '[redacted]'}?"
    assert {one.args_digest for one in audited} == {hmac.digest(b"k", CANONICAL, "sha256").hex()}


@pytest.mark.parametrize("has_turn", [True, False])
def test_a_pending_question_is_redacted_and_the_approved_call_is_not(redacting, has_turn):
    def approve(decision):
        if decision.verdict == "confirmation_requested":
            listed.extend(control.pending())
            control.approve(listed[0].id, by="ada")

    control, listed = Control("chat", timeout=30), []
    redacting.register(types.SimpleNamespace(on_gate_decision=approve))
    with po.EventHub(name="chat", control=True) as hub:
        gate = ToolGate(ask, confirm=RemoteConfirm(hub, timeout=30))
        turn = redacting.run().turn() if has_turn else None
        result = gate.run(login, CALL, ToolContext("s", host=redacting), turn=turn)
    assert result.output == CALL.input
    assert (listed[0].call_id, listed[0].input) == ("c1", {"as": "[redacted]"})
    assert "hunter2" not in repr(listed)


def test_a_plain_digest_from_another_host_gets_the_key_too(redacting):
    plain = po.ObserverHost()
    plain.register(redacting)
    redacting.register(log := EventLog())
    ToolGate(lambda call: Allow()).run(login, CALL, ToolContext("s", host=plain))
    digest = hashlib.sha256(CANONICAL).hexdigest().encode()
    keyed = hmac.digest(b"k", digest, "sha256").hex()
    assert {one.args_digest for one in log.of(po.GateDecisionContext)} == {keyed}


def test_without_a_key_each_process_has_one_of_its_own():
    done = run_python("""
        import os
        from pyobserver import GateDecisionContext, ObserverHost, Redactor, ToolCall
        from pyobserver.testing import EventLog
        from pyobserver.tools import Allow, ToolContext, ToolGate

        def digest():
            host = ObserverHost(redact=Redactor())
            host.register(log := EventLog())
            gate = ToolGate(lambda call: Allow())
            gate.run(lambda ctx: 1, ToolCall("c", "t", {}), ToolContext("s", host=host))
            print(log.of(GateDecisionContext)[0].args_digest, flush=True)

        digest()
        digest()
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            digest()
    """)
    first, second, childs = done.stdout.split()
    assert first == second != childs


def test_the_log_of_a_policy_that_fails_quotes_no_secret(redacting, caplog):
    gate = ToolGate(lambda call: int(call.input["as"]))
    assert gate.run(login, CALL, ToolContext("s", host=redacting)).is_error
    assert "ValueError: invalid literal for int() with base 10: '[redacted]'" in caplog.text
    assert "hunter2" not in caplog.text
