"""Nothing checks the order in which a loop emits, and no order may break a client."""

import random

import pyobserver as po

ERRORS = ("Retried: ", "Ours: ", "StreamError: ")
VERDICTS = ["allowed", "denied", "confirmation_requested", "confirmed", "rejected", "executed"]


def any_event(chance):
    pick = chance.choice
    turn, call_id = pick([0, 0, 1]), pick(["", "c1", "c1", "c2"])
    calls = pick([[], [po.ToolCall(call_id, "tool", pick([None, {"a": 1}, "{"]))]])
    reply = {"thinking": pick(["", "?"]), "stop_reason": pick([None, "stop", "error"])}
    its = pick([turn, turn, None]), call_id, "tool"
    return pick(
        [
            po.TurnStartContext(turn),
            po.TurnEndContext(turn, pick([True, False])),
            *[po.TextDeltaContext(turn, pick(["", "a"]))] * 2,
            *[po.ThinkingDeltaContext(turn, "?")] * 2,
            po.StreamContext(turn),
            po.StreamFailureContext(turn, "Ours: it broke"),
            po.AttemptResetContext(turn),
            po.ResponseContext(turn, pick(["", "a", "ab"]), tool_calls=calls, **reply),
            po.ToolCallReceivedContext(*its),
            po.ToolPreContext(*its),
            po.GateDecisionContext(*its, pick(VERDICTS)),
            po.ToolPostContext(*its, is_error=pick([True, False])),
            po.ToolPostContext(*its, is_error=True, stop_reason="interrupted"),
        ]
    )


def test_any_order_of_events_ends_in_an_answer_or_in_an_error_of_ours(client, host, log):
    for seed in range(200):
        log.events.clear()
        chance, run = random.Random(seed), host.run()
        for _ in range(chance.randrange(16)):
            run.emit(any_event(chance))
        is_cancelled = chance.random() < 0.2
        run.end(*(("Ours: cancelled", "cancelled") if is_cancelled else ()))
        shown = client.read(log.events)
        assert (shown.error is None) == (shown.finish_reason is not None), seed
        assert shown.error.startswith(ERRORS) if shown.error else not is_cancelled, seed
