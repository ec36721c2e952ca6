"""Deciding without running anything, and the call of a framework that a gate adds to."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobserver import EventLedgerObserver, GateDecisionContext, ObserverHost, ToolPreContext
from pyobserver.testing import EventLog
from pyobserver.tools import (
    Allow,
    Answer,
    Ask,
    Deny,
    ToolCall,
    ToolContext,
    ToolGate,
)
from pyobserver.tools.framework_call import FrameworkCall

CALL = ToolCall("c1", "add", {"x": 1})
ASKED = "confirmation_requested"


@pytest.fixture
def log():
    return EventLog()


@pytest.fixture
def host(log):
    host = ObserverHost()
    host.register(log)
    return host


@pytest.fixture(params=["judge", "ajudge"])
def judge(request):
    def call(gate, *args, **options):
        found = getattr(gate, request.param)(*args, **options)
        return found if request.param == "judge" else asyncio.run(found)

    return call


def verdicts(log):
    return [one.verdict for one in log.of(GateDecisionContext)]


def allowing():
    return ToolGate(lambda call: Allow())


@pytest.mark.parametrize(
    ("ruling", "reply", "expected"),
    [
        (Allow(), None, ["allowed"]),
        (Deny("no"), None, ["denied"]),
        (Ask("sure?"), True, [ASKED, "confirmed"]),
        (Ask("sure?"), False, [ASKED, "rejected"]),
        (Ask("sure?"), "yes", [ASKED, "rejected"]),
        ("yes", None, ["policy_failed"]),
    ],
)
def test_only_decisions_are_emitted_and_the_last_is_returned(
    judge, host, log, ruling, reply, expected
):
    gate = ToolGate(lambda call: ruling, confirm=lambda call, reason: reply)
    with host.run(session_id="s1") as run, run.turn() as turn:
        last = judge(gate, CALL, turn=turn, actor="ada")
    assert log.kinds[2:-2] == ["gate.decision"] * len(expected)
    assert verdicts(log) == expected
    assert last == log.of(GateDecisionContext)[-1]
    assert (last.run_id, last.turn, last.actor, last.session_id) == (run.id, 0, "ada", "s1")


def test_without_a_context_it_reports_to_the_current_run(judge, host, log):
    assert judge(allowing(), CALL).verdict == "allowed"
    with host.run() as run:
        judge(allowing(), CALL)
    assert [one.run_id for one in log.of(GateDecisionContext)] == [run.id]


def test_nothing_is_allowed_that_is_cancelled_unreadable_or_unaudited(judge, tmp_path):
    ctx = ToolContext("s1")
    ctx.cancel_token.cancel()
    assert judge(allowing(), CALL, ctx).verdict == "stopped"
    assert judge(allowing(), ToolCall("c1", "add", "{")).verdict == "failed"
    with EventLedgerObserver(tmp_path) as ledger:
        gate = ToolGate(lambda call: Allow(), audit=ledger)
    assert judge(gate, CALL).verdict == "stopped"


def test_a_turn_that_ends_during_the_question_stops_the_call(judge, host):
    with host.run() as run, run.turn() as turn:
        gate = ToolGate(lambda call: Ask("sure?"), confirm=lambda *_: turn.end() or True)
        assert judge(gate, CALL, turn=turn).verdict == "stopped"


def test_bad_arguments_are_named(judge):
    with pytest.raises(TypeError, match="call must be a ToolCall"):
        judge(allowing(), "add")
    with pytest.raises(TypeError, match="ctx must be a ToolContext"):
        judge(allowing(), CALL, "s1")


@pytest.mark.parametrize(
    ("end", "last"),
    [((), ["executed"]), (("KeyError: x",), ["failed"]), ((None, "unfinished"), ["stopped"])],
)
def test_a_frameworks_call_gets_one_last_verdict(host, log, end, last):
    call = FrameworkCall(CALL, host=host)
    call.judge(allowing())
    assert (call.may_run, call.refusal) == (True, None)
    call.end(*end)
    call.end("again")
    assert verdicts(log) == ["allowed", *last]


def test_a_pause_is_neither_leave_nor_refusal(host, log):
    gate, call = ToolGate(lambda call: Ask("sure?")), FrameworkCall(CALL, host=host)
    call.judge(gate, pause=lambda question: None)
    assert (call.may_run, call.refusal) == (False, None)
    call.conclude(None, "interrupted")
    assert call.judge(gate, answer=Answer(True, by="ada")).decided_by == "ada"
    assert verdicts(log) == [ASKED, "confirmed"]


def test_a_frameworks_yes_does_not_stand_in_for_confirm():
    gate, call = ToolGate(lambda call: Ask("?"), confirm=lambda *_: False), FrameworkCall(CALL)
    assert call.judge(gate, answer=Answer(True)).verdict == "rejected"


def test_a_gate_inside_joins_only_the_call_with_its_id_and_host(host, log):
    def add(ctx, x):
        return x

    with host.run() as run:
        outer = FrameworkCall(CALL, run=run, turn=3)
        outer.enter()
        allowing().run(add, CALL, ToolContext("s1"))
        allowing().run(add, ToolCall("c2", "add", {"x": 2}), ToolContext("s1"))
        allowing().run(add, CALL, ToolContext("s1", host=ObserverHost()))
        outer.end()
        allowing().run(add, CALL, ToolContext("s1", host=host))
    assert [(one.call_id, one.turn) for one in log.of(ToolPreContext)] == [("c2", 3), ("c1", None)]
    assert [one.turn for one in log.of(GateDecisionContext)] == [3, 3, 3, 3, None, None]


def test_a_thread_without_the_context_joins_by_id_and_never_guesses(host, log):
    def judged_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(allowing().judge, CALL, ToolContext("s1", host=host)).result()

    calls = [FrameworkCall(CALL, run=host.run(), turn=turn) for turn in (1, 2)]
    turns = []
    for call in calls:
        thread = threading.Thread(target=call.enter)
        thread.start()
        thread.join()
        turns.append(judged_elsewhere().turn)
    for call in calls:
        call.end()
        call.run.end()
    assert turns == [1, None]
