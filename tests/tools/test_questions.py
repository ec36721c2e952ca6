"""A `confirm` with `ask`, and the run's token as a parent of the call's."""

import pickle
from types import SimpleNamespace
from unittest import mock

import pytest

from pyobserver.tools import Answer, PatternPolicy, Question, ToolCall, ToolContext, ToolGate

CALL = ToolCall("c1", "deploy", {"version": 1})
ASK, ALLOW = PatternPolicy(ask="*"), PatternPolicy(allow="*")


def deploy(ctx, version):
    return version


def test_ask_gets_the_question_and_its_answer_is_recorded(run, host, log):
    class Person:
        def __call__(self, call, reason):
            return False

        def ask(self, question):
            self.question = question
            question.call.input["version"] = 2
            return Answer(True, "ada", "fine")

    person, turn = Person(), host.run().turn()
    assert run(ToolGate(ASK, confirm=person), deploy, CALL, ToolContext("s"), turn=turn).output == 1
    asked = person.question
    assert isinstance(asked, Question)
    assert (asked.run, asked.run_id, asked.turn) == (turn.run, turn.run.id, 0)
    assert [(one.verdict, one.decided_by, one.reason) for one in log.decisions] == [
        ("confirmation_requested", "", asked.reason),
        ("confirmed", "ada", "fine"),
        ("executed", "", ""),
    ]


@pytest.mark.parametrize(
    "ask", [lambda _: True, lambda _: Answer("no"), lambda _: Answer(False), lambda _: 1 / 0]
)
def test_anything_but_an_approving_answer_is_a_rejection(run, host, log, ask):
    gate = ToolGate(ASK, confirm=SimpleNamespace(ask=ask))
    assert run(gate, deploy, CALL, ToolContext("s", host=host)).is_error
    assert log.verdicts == ["confirmation_requested", "rejected"]


def test_ask_may_be_async_under_arun_only(run, request):
    async def ask(question):
        return Answer(True)

    result = run(ToolGate(ASK, confirm=SimpleNamespace(ask=ask)), deploy, CALL, ToolContext("s"))
    assert result.is_error == (request.node.callspec.id == "run")


def test_a_mock_is_still_a_function(run):
    gate = ToolGate(ASK, confirm=mock.Mock(return_value=True))
    assert run(gate, deploy, CALL, ToolContext("s")).output == 1


@pytest.mark.parametrize("has_turn", [True, False])
def test_no_call_of_a_cancelled_run_starts(run, host, log, has_turn):
    with host.run() as handle:
        handle.cancel_token.cancel()
        turn = handle.turn() if has_turn else None
        run(ToolGate(ALLOW), deploy, CALL, ToolContext("s", host=host), turn=turn)
    assert log.verdicts == ["stopped"]


@pytest.mark.parametrize("first", ["session", "run", "call"])
def test_a_calls_token_follows_both_parents_and_cancels_neither(host, first):
    ctx, turn, calls = ToolContext("s"), host.run().turn(), []
    gate = ToolGate(ALLOW)
    token = gate.run(lambda ctx, version: ctx.cancel_token, CALL, ctx, turn=turn).output
    tokens = {"session": ctx.cancel_token, "run": turn.run.cancel_token, "call": token}
    child = token.child()
    child.child().cancel()
    with child.on_cancel(lambda: calls.append(child.by)):
        assert not child.wait(0)
        tokens[first].cancel("ada")
        assert {name for name, one in tokens.items() if one.cancelled} == {first, "call"}
        token.cancel("bob")
    assert calls == ["ada"]
    assert child.by == pickle.loads(pickle.dumps(child)).by == "ada"
