"""Anthropic's Messages, and the gateways that imitate it."""

import pytest

from tests.streams.wire import block, block_delta, calls, counts, message_end, message_start, read


def test_the_input_of_a_server_tool_joins_no_call(turn):
    response = read(
        turn,
        message_start(),
        block(0, "tool_use", id="a", name="f", input={}),
        block(1, "server_tool_use", id="s", name="web_search", input={}),
        block_delta(1, "input_json_delta", partial_json='{"query":"x"}'),
        block_delta(0, "input_json_delta", partial_json='{"n":1}'),
        *message_end("tool_use"),
    )
    assert calls(response) == [("a", "f", {"n": 1})]


def test_content_that_comes_whole_in_a_start_event_counts(turn):
    response = read(
        turn,
        message_start(content=[{"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}]),
        block(1, "thinking", thinking="hm"),
        block(2, "text", text="a"),
        {"type": "an_event_of_the_future"},
        block_delta(2, "text_delta", text="b"),
        {"type": "message_stop"},
    )
    assert (response.thinking, response.text) == ("hm", "ab")
    assert calls(response) == [("a", "f", {"n": 1})]


@pytest.mark.parametrize(
    ("closing", "expected"),
    [
        ({}, (125, 7, 100, 20, None)),
        ({"input_tokens": None, "cache_read_input_tokens": None}, (125, 7, 100, 20, None)),
        ({"input_tokens": 0}, (125, 7, 100, 20, None)),
        (
            {"input_tokens": 9, "output_tokens_details": {"thinking_tokens": 2}},
            (129, 7, 100, 20, 2),
        ),
        (
            {
                "iterations": [
                    {"type": "compaction", "input_tokens": 1000, "output_tokens": 50},
                    {"type": "message", "input_tokens": 5, "output_tokens": 7},
                ]
            },
            (1125, 57, 100, 20, None),
        ),
    ],
)
def test_input_includes_the_cache_and_later_counts_replace_earlier(closing, expected, turn, log):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    read(turn, message_start(usage=usage), *message_end(**closing))
    assert counts(log) == expected


def test_the_model_is_the_one_that_the_server_fell_back_to(turn):
    fallback = block(0, "fallback", to={"model": "other"})
    assert read(turn, message_start(), fallback, *message_end()).model == "other"
