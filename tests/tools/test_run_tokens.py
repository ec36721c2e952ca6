"""The token of a gated call follows that of its run."""

from pyobserver import ToolCall
from pyobserver.tools import Allow, ToolContext, ToolGate

GATE, CALL = ToolGate(lambda call: Allow()), ToolCall("c", "tool", {})


def test_a_call_that_knows_its_run_only_by_the_host_does_not_run_after_a_cancel(host):
    ran = []
    run = host.run()
    run.cancel_token.cancel(by="ada")
    result = GATE.run(ran.append, CALL, ToolContext("s", host=host))
    assert (ran, result.is_error) == ([], True)


def test_a_call_inside_another_keeps_who_cancelled_it_and_why(host):
    seen = []

    def inner(ctx):
        ctx.cancel_token.cancel(by="me", reason="why")
        seen.append((ctx.cancel_token.by, ctx.cancel_token.reason))

    def outer(ctx):
        GATE.run(inner, CALL, ctx)
        seen.append(ctx.cancel_token.cancelled)

    with host.run() as run, run.turn() as turn:
        GATE.run(outer, CALL, ToolContext("s"), turn=turn)
    assert seen == [("me", "why"), False]
