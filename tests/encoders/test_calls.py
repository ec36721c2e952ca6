"""Tool calls, user events and sub-agents, as each real client shows them."""

import contextlib
import json
import math

import pytest

from pyobserver import (
    AttemptResetContext,
    CustomContext,
    ResponseContext,
    Structured,
    ToolCall,
    ToolCallReceivedContext,
    ToolPostContext,
    ToolPreContext,
)
from pyobserver.tools import Allow, Ask, Deny, ToolContext, ToolGate
from tests.encoders.readers import QUESTION


def ask_for(turn, *calls, stop_reason="tool_calls"):
    turn.emit(ResponseContext(turn.index, "", tool_calls=calls, stop_reason=stop_reason))
    for call in calls if stop_reason != "error" else ():
        turn.emit(ToolCallReceivedContext(turn.index, call.call_id, call.name, input=call.input))


def run_gated(turn, tool, ruling, confirm=None):
    ask_for(turn, call := ToolCall("c1", "tool", {}))
    ToolGate(lambda call: ruling, confirm=confirm).run(tool, call, ToolContext("s"), turn=turn)


def tool_parts(shown):
    return [part for part in shown.raw["parts"] if part["type"].startswith("tool-")]


def results(shown):
    return [one for one in shown.raw["messages"] if one["role"] == "tool"]


def test_the_client_runs_only_what_the_server_has_not(client, host, log):
    with host.run() as run, run.turn() as turn:
        ask_for(turn, ToolCall("c1", "search", {"q": 1}), ToolCall("c2", "pick", {"of": [1, 2]}))
        turn.tool("search", {"q": 1}, call_id="c1").result("found")
    shown = client.read(log.events)
    assert (shown.to_run, shown.finish_reason) == ([("pick", {"of": [1, 2]})], "tool_calls")


PAY, PICK = ToolCall("c1", "pay", {"sum": 5}), ToolCall("c2", "pick", {})


def gate(ruling, **options):
    asking = ToolGate(lambda call: ruling, confirm=lambda call, reason: False)
    ctx = ToolContext("s", host=options.pop("host", None))
    asking.run(lambda ctx, sum: "paid", PAY, ctx, **options)


TAKING_UP = {
    "run in a later turn": lambda turn: gate(Allow(), turn=turn.run.turn()),
    "rejected in a later turn": lambda turn: gate(Ask("sure?"), turn=turn.run.turn()),
    "without a turn": lambda turn: gate(Allow(), host=turn.run.host),
    "with other input": lambda turn: turn.run.turn().tool("pay", {}, call_id="c1").result(1),
    "without its id": lambda turn: turn.tool("pay", {"sum": 5}).result(1),
    "without its id or input": lambda turn: turn.tool("pay", None).result(1),
}


@pytest.mark.parametrize("how", TAKING_UP)
def test_the_client_runs_no_call_that_the_server_took_up_in_any_way(client, host, log, how):
    with host.run() as run, run.turn() as turn:
        ask_for(turn, PAY, PICK)
        TAKING_UP[how](turn)
    assert client.read(log.events).to_run == [("pick", {})]


def test_a_response_does_not_revive_a_call_that_ran_while_it_streamed(client, host, log):
    with host.run() as run, run.turn() as turn:
        turn.emit(ToolCallReceivedContext(0, "c1", "pay", input=PAY.input))
        turn.tool("pay", PAY.input).result(1)
        ask_for(turn, PAY)
    shown = client.read(log.events)
    assert (shown.to_run, shown.finish_reason) == ([], "stop")


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("has_own_turn", [True, False])
def test_the_client_runs_no_call_that_the_run_went_past(
    client, host, log, is_streamed, has_own_turn
):
    with host.run() as run:
        ask_for(turn := run.turn(), PAY)
        turn = run.turn() if has_own_turn else turn
        if is_streamed:
            turn.text("Paid")
        else:
            ask_for(turn, PICK)
    assert client.read(log.events).to_run == ([] if is_streamed else [("pick", {})])


def test_calls_that_only_look_taken_up_or_passed_are_left_for_the_client(client, host, log):
    with host.run() as run, run.turn() as turn, run.turn() as beside:
        turn.tool("pay", PAY.input).result("before it was asked for")
        turn.emit(ToolCallReceivedContext(0, "c0", "look", input={}))
        turn.text("Paying twice")
        ask_for(turn, PAY, ToolCall("c3", "pay", PAY.input))
        turn.tool("pay", PAY.input, call_id="c1").result("the first of the two")
        turn.tool("pay", {"sum": 6}).result("another sum")
        ask_for(beside, PICK)
    assert client.read(log.events).to_run == [("look", {}), ("pay", PAY.input), ("pick", {})]


def test_a_turn_that_its_tool_fails_keeps_its_text(client, host, log):
    with host.run() as run:
        with contextlib.suppress(OSError), run.turn() as turn:
            turn.text("Looking. ")
            with turn.tool("read", {}):
                raise OSError("no disk")
        run.turn().text("No luck.")
    shown = client.read(log.events)
    assert (shown.text, shown.finish_reason) == ("Looking. No luck.", "stop")


def test_a_failed_run_asks_the_client_to_run_nothing(client, host, log):
    run = host.run()
    ask_for(run.turn(), ToolCall("c1", "pay", {}))
    run.end(error="KeyError: 'pay'")
    shown = client.read(log.events)
    assert (shown.to_run, shown.error) == ([], "KeyError: 'pay'")


@pytest.mark.parametrize("first_stop", ["error", "tool_calls"])
@pytest.mark.parametrize("second", [("c1", 1), ("c1", 2), ("c2", 2)])
@pytest.mark.parametrize("is_run", [False, True])
def test_the_calls_of_a_failed_attempt_are_void(client, host, log, first_stop, second, is_run):
    call = ToolCall(second[0], "pay", {"sum": second[1]})
    with host.run() as run, run.turn() as turn:
        ask_for(turn, ToolCall("c1", "pay", {"sum": 1}), stop_reason=first_stop)
        turn.emit(AttemptResetContext(0))
        ask_for(turn, call)
        if is_run:
            turn.tool("pay", call.input, call_id=call.call_id).result("paid")
    shown = client.read(log.events)
    assert (shown.to_run, shown.error) == ([] if is_run else [("pay", call.input)], None)


def test_outputs_cross_whatever_they_hold(ag_ui, ai_sdk, host, log):
    outputs = [None, "a\n\u2028\ud800", {"x": math.nan}, {"__proto__": 1}]
    outputs.append([{"constructor": {"prototype": 1}}])
    with host.run() as run, run.turn() as turn:
        for output in outputs:
            turn.tool("read", None).result(output)
    texts = ["null", outputs[1], '{"x":"NaN"}', '{"__proto__":1}']
    texts.append('[{"constructor":{"prototype":1}}]')
    assert [one["content"] for one in results(ag_ui.read(log.events))] == texts
    parts = tool_parts(ai_sdk.read(log.events))
    assert [part["output"] for part in parts] == [None, outputs[1], {"x": "NaN"}, *texts[3:]]


@pytest.mark.parametrize("call_id", ["", "call_0"])
def test_calls_of_one_id_stay_apart(ag_ui, ai_sdk, host, log, call_id):
    with host.run() as run:
        for number in range(3):
            with run.turn() as turn:
                turn.emit(ToolPreContext(number, call_id, "echo", input={"n": number}))
                turn.emit(ToolPostContext(number, call_id, "echo", output=number))
    parts = tool_parts(ai_sdk.read(log.events))
    assert [(part["input"]["n"], part["output"]) for part in parts] == [(0, 0), (1, 1), (2, 2)]

    # The second run goes on from the messages of the first.
    history = ag_ui.read(log.events).raw["messages"]
    log.events.clear()
    with host.run() as run, run.turn() as turn:
        turn.tool("echo", {"n": 3}, call_id="call_0").result(3)
    shown = ag_ui.read(log.events, {"messages": history}, messages=history)
    calls = {c["id"]: c["function"] for m in shown.raw["messages"] for c in m.get("toolCalls", ())}
    pairs = [(calls[one["toolCallId"]]["arguments"], one["content"]) for one in results(shown)]
    assert [(json.loads(given)["n"], int(got)) for given, got in pairs] == [
        (n, n) for n in range(4)
    ]


def works(ctx):
    return "done"


def breaks(ctx):
    raise OSError("no disk")


@pytest.mark.parametrize(
    ("tool", "ruling", "answer", "state", "outcome", "words"),
    [
        (works, Allow(), None, "output-available", "ok", "done"),
        (breaks, Allow(), None, "output-error", "error", "no disk"),
        (works, Deny("not today"), None, "output-denied", "refused", "not today"),
        (works, Ask("sure?"), True, "output-available", "ok", "done"),
        (works, Ask("sure?"), False, "output-denied", "refused", "did not run"),
    ],
)
def test_a_gated_call_ends_as_it_did(
    ag_ui, ai_sdk, openai_chat, host, log, tool, ruling, answer, state, outcome, words
):
    with host.run() as run:
        with run.turn() as turn:
            run_gated(turn, tool, ruling, lambda call, reason: answer)
        run.turn().text("Bye")
    shown = [one.read(log.events) for one in (ag_ui, ai_sdk, openai_chat)]
    assert [(one.text, one.to_run, one.finish_reason) for one in shown] == [("Bye", [], "stop")] * 3
    [result], [part] = results(shown[0]), tool_parts(shown[1])
    assert (result["metadata"]["outcome"], part["state"]) == (outcome, state)
    assert words in result["content"]
    waits = [event["value"] for event in shown[0].raw["events"] if event.get("name") == "waiting"]
    assert waits == ([] if answer is None else [{"toolCallId": "c1", "reason": "sure?"}])
    assert ("approval" in part) == (answer is not None)


def test_a_call_whose_end_never_comes_is_not_left_running(ag_ui, ai_sdk, host, log):
    with host.run() as run, run.turn() as turn:
        turn.tool("slow", {})
        events = list(log.events)
    assert results(ag_ui.read(events))[0]["metadata"] == {"outcome": "unfinished"}
    assert tool_parts(ai_sdk.read(events))[0]["errorText"] == "The call ended as unfinished"


@pytest.mark.parametrize("has_call", [True, False])
def test_a_pause_is_an_interrupt(ag_ui, ai_sdk, host, log, has_call):
    run = host.run()
    if has_call:
        run.emit(ToolPreContext(0, "c1", "pay"))
        run.emit(ToolPostContext(0, "c1", "pay", is_error=True, stop_reason="interrupted"))
    run.end(stop_reason="interrupted")
    [interrupt] = ag_ui.read(log.events).raw["events"][-1]["outcome"]["interrupts"]
    assert interrupt.get("toolCallId") == ("c1" if has_call else None)
    shown = ai_sdk.read(log.events)
    assert [part["state"] for part in tool_parts(shown)] == ["approval-requested"] * has_call
    assert (shown.finish_reason, shown.to_run) == ("other", [])


def test_user_events_reach_the_client_and_custom_ones_do_not(ag_ui, ai_sdk, host, log):
    def tool(ctx):
        ctx.emit_progress("looking")
        ctx.emit_partial_result("c1", "half", True)
        ctx.emit_user_event(Structured("chart", None))
        ctx.for_sub_agent("scout").emit_progress("still looking")

    with host.run() as run, run.turn() as turn:
        turn.emit(CustomContext("internal", 1))
        run_gated(turn, tool, Allow())
    scouting = {"toolCallId": "c1", "text": "still looking"}
    expected = [
        ("progress", {"toolCallId": "c1", "text": "looking"}),
        ("partial-result", {"toolCallId": "c1", "content": "half", "isPartial": True}),
        ("chart", None),
        ("sub-agent-event", {"agentId": "scout", "name": "progress", "value": scouting}),
    ]
    events = ag_ui.read(log.events).raw["events"]
    assert [(one["name"], one["value"]) for one in events if one["type"] == "CUSTOM"] == expected
    raw = ai_sdk.read(log.events).raw
    assert [(one["type"].removeprefix("data-"), one["data"]) for one in raw["events"]] == expected
    assert [part["type"] for part in raw["parts"]] == ["step-start", "tool-tool", "data-chart"]


def test_sub_agents_show_beside_the_answer(ag_ui, ai_sdk, openai_chat, host, log):
    with host.run(run_id="top") as run:
        with run.turn() as turn, turn.tool("delegate", {}) as call:
            with host.run(run_id="child", parent=run) as child, child.turn() as its:
                its.text("Found")
                its.emit(ResponseContext(0, "Found", tool_calls=[ToolCall("c", "its", {})]))
                host.run(run_id="grandchild", parent=child).end(error="OSError: no disk")
            call.result("Found")
        with host.run(run_id="stranger") as stranger:
            stranger.turn().text("Not ours")
        host.run(run_id="late", parent="top")
        run.turn().text("Bye")
    shown = [one.read(log.events) for one in (ag_ui, ai_sdk, openai_chat)]
    assert [(one.text, one.to_run, one.finish_reason) for one in shown] == [("Bye", [], "stop")] * 3
    assert shown[0].raw["messages"][0] == QUESTION[0]
    told = [one for one in shown[0].raw["events"] if one["type"].startswith("SUBAGENT")]
    assert [(one["type"].removeprefix("SUBAGENT_"), one["subagentRunId"]) for one in told] == [
        *(("STARTED", "child"), ("STARTED", "grandchild"), ("ERROR", "grandchild")),
        *(("FINISHED", "child"), ("STARTED", "late"), ("ERROR", "late")),
    ]
    assert (told[1]["parentSubagentRunId"], told[3]["result"]) == ("child", "Found")
    parts = [part for part in shown[1].raw["parts"] if part["type"] == "data-sub-agent"]
    assert {part["id"]: part["data"]["outcome"] for part in parts} == {
        "child": "success",
        "grandchild": "failure",
        "late": "unfinished",
    }
