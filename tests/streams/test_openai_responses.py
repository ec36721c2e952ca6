"""The Responses API, whose servers differ in which of its repetitions they send."""

import itertools

import pytest

from pyobserver.streams import StreamError
from tests.streams.wire import calls, counts, output_message, read, responses

CALL = {"type": "function_call", "id": "fc", "call_id": "a", "name": "f", "arguments": '{"n":1}'}
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}


def completed(*output, **fields):
    return responses("completed", response={"output": list(output), **fields})


@pytest.mark.parametrize(
    "sent", [s for s in itertools.product([0, 1], repeat=4) if any(s)], ids=str
)
def test_each_piece_comes_once_whichever_events_carry_it(sent, turn, log):
    deltas, parts, whole_items, closing = sent
    thought = {"output_index": 0, "summary_index": 0}
    text = {"output_index": 1, "content_index": 0}
    call = {"output_index": 2, "item_id": "fc"}
    events = [
        *[responses("reasoning_summary_text.delta", delta=c, **thought) for c in "hm" * deltas],
        *[responses("reasoning_summary_text.done", text="hm", **thought)] * parts,
        *[responses("output_item.done", output_index=0, item=THOUGHT)] * whole_items,
        *[responses("output_text.delta", delta=c, **text) for c in "ab" * deltas],
        *[responses("output_text.done", text="ab", **text)] * parts,
        *[responses("output_item.done", output_index=1, item=output_message("ab"))] * whole_items,
        responses("output_item.added", output_index=2, item=CALL | {"arguments": ""}),
        *[responses("function_call_arguments.delta", delta=c, **call) for c in '{"n":1}' * deltas],
        *[responses("function_call_arguments.done", arguments='{"n":1}', **call)] * parts,
        *[responses("output_item.done", output_index=2, item=CALL)] * whole_items,
        completed(*[THOUGHT, output_message("ab"), CALL] * closing),
    ]
    response = read(turn, *events)
    assert (response.thinking, response.text, log.text) == ("hm", "ab", "ab")
    assert calls(response) == [("a", "f", {"n": 1})]


def test_ids_and_indexes_that_change_repeat_nothing(turn):
    response = read(
        turn,
        responses("output_text.delta", delta="ab"),
        responses("output_item.done", output_index=3, item=output_message("ab")),
        responses("output_item.added", output_index=4, item=CALL | {"arguments": ""}),
        responses("function_call_arguments.delta", output_index=4, item_id="x", delta='{"n":1}'),
        completed(output_message("ab"), CALL | {"id": "y", "call_id": "z"}),
    )
    assert (response.text, calls(response)) == ("ab", [("z", "f", {"n": 1})])


def test_a_call_that_only_the_closing_event_has_is_added(turn):
    other = CALL | {"id": "fc2", "call_id": "b"}
    done = responses("output_item.done", output_index=0, item=CALL)
    assert [call[0] for call in calls(read(turn, done, completed(CALL, other)))] == ["a", "b"]


def test_calls_whose_items_share_an_id_stay_apart(turn):
    first, second = CALL, CALL | {"call_id": "b", "arguments": '{"n":2}'}
    pieces = [(0, '{"n"'), (1, '{"n"'), (0, ":1}"), (1, ":2}")]
    streamed = [
        responses("output_item.added", output_index=0, item=first | {"arguments": ""}),
        responses("output_item.added", output_index=1, item=second | {"arguments": ""}),
        *(
            responses("function_call_arguments.delta", item_id="fc", output_index=i, delta=delta)
            for i, delta in pieces
        ),
    ]
    closing = completed(first, second)
    for events in ([*streamed, completed()], [*streamed, closing], [closing]):
        assert calls(read(turn, *events)) == [("a", "f", {"n": 1}), ("b", "f", {"n": 2})]


def test_only_the_tools_that_the_client_runs_are_calls(turn):
    hosted = {"type": "container_reference"}
    response = read(
        turn,
        completed(
            {"type": "web_search_call", "id": "w"},
            {"type": "mcp_call", "name": "m", "arguments": "{}"},
            {"type": "shell_call", "call_id": "s", "action": {}, "environment": hosted},
            {"type": "custom_tool_call", "call_id": "a", "name": "sql", "input": "12"},
            {"type": "computer_call", "call_id": "b", "action": {"type": "wait"}},
        ),
    )
    assert calls(response) == [("a", "sql", "12"), ("b", "computer", {"type": "wait"})]


def test_the_token_limit_is_a_success_with_the_call_so_far(turn, log):
    ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    response = read(
        turn,
        responses("output_item.added", output_index=0, item=CALL | {"arguments": ""}),
        responses("function_call_arguments.delta", output_index=0, item_id="fc", delta='{"n'),
        responses("incomplete", response=ending),
    )
    assert (response.stop_reason, calls(response)) == ("max_output_tokens", [("a", "f", '{"n')])
    assert log.kinds == ["stream.success", "response", "tool.received"]


def test_a_failed_response_keeps_its_usage(turn, log):
    failed = {"status": "failed", "usage": {"input_tokens": 5, "output_tokens": 7}}
    with pytest.raises(StreamError, match="failed"):
        read(turn, responses("failed", response=failed))
    assert counts(log)[:2] == (5, 7)
