"""Text and reasoning, and what a retry does to them, as each real client shows it."""

import math

import pytest

from pyobserver import AttemptResetContext, ResponseContext, StreamFailureContext
from tests.encoders.readers import QUESTION

ODD = 'a\nb\r\n\ndata: [DONE]\n\n\u2028\u2029\x85\x00"\\ é 🙂 \ud83d.'
HISTORY = [
    {"id": "u0", "role": "user", "content": "Hi"},
    {"id": "a0", "role": "assistant", "content": "Earlier. "},
    *QUESTION,
]


def fail_and_reset(turn):
    turn.emit(StreamFailureContext(turn.index, "Overloaded: try again"))
    turn.emit(AttemptResetContext(turn.index, attempt=1))


def test_text_stays_text_and_empty_deltas_are_harmless(client, host, log):
    with host.run() as run, run.turn() as turn:
        for say in (turn.thinking, turn.text):
            for delta in ("", ODD, "", *ODD):
                say(delta)
        turn.usage(3, 4)
    shown = client.read(log.events)
    assert (shown.text, shown.thinking, shown.error) == (ODD * 2, ODD * 2, None)
    assert (shown.finish_reason, shown.usage) == ("stop", (3, 4))


def test_a_run_without_a_reply_is_an_empty_answer(client, host, log):
    host.run().end()
    shown = client.read(log.events)
    assert (shown.text, shown.finish_reason, shown.usage) == ("", "stop", (None, None))


@pytest.mark.parametrize("streamed", ["", "Hel", "Hello"])
def test_a_response_gives_what_the_deltas_left_out(client, host, log, streamed):
    with host.run() as run, run.turn() as turn:
        turn.text(streamed)
        turn.emit(ResponseContext(0, "Hello", thinking="Hm"))
    shown = client.read(log.events)
    assert (shown.text, shown.thinking, shown.finish_reason) == ("Hello", "Hm", "stop")


@pytest.mark.parametrize(
    ("streamed", "whole", "text"),
    [
        (" Hel", "Hello world", " Hello world"),
        ("\nHello ", "Hello world", "\nHello world"),
        ("Hello", "\nHello world", "Hello world"),
        (" ", "Hello", " Hello"),
        (" Hello\n", "Hello", " Hello\n"),
        ("pin=1234 ok", "pin=[redacted] ok", "pin=1234 ok"),
        ("One <call/> two", "One two", "One <call/> two"),
    ],
)
def test_a_response_may_be_tidier_than_its_deltas(client, host, log, streamed, whole, text):
    with host.run() as run, run.turn() as turn:
        turn.text(streamed)
        turn.emit(ResponseContext(0, whole))
    shown = client.read(log.events)
    assert (shown.text, shown.finish_reason) == (text, "stop")


def test_a_response_after_a_tool_call_may_leave_out_the_earlier_text(client, host, log):
    with host.run() as run, run.turn() as turn:
        turn.text("Let me look. ")
        turn.tool("look", {}).result("seen")
        turn.emit(ResponseContext(0, "42"))
    shown = client.read(log.events)
    assert (shown.text, shown.finish_reason) == ("Let me look. 42", "stop")


def test_deltas_that_a_longer_response_belies_are_replaced_or_an_error(client, host, log):
    with host.run() as run, run.turn() as turn:
        turn.text("Yes")
        turn.emit(ResponseContext(0, "No, never"))
    shown = client.read(log.events)
    expected = ("No, never", "stop") if client.format == "ag-ui" else ("Yes", None)
    assert (shown.text, shown.finish_reason) == expected


def test_turns_that_stream_at_once_do_not_mix(client, host, log):
    with host.run() as run, run.turn() as first, run.turn() as second:
        for one, other in zip("abc", "xyz", strict=True):
            first.text(one)
            second.thinking("?")
            second.text(other)
        first.end()
        second.text("!")
    shown = client.read(log.events)
    assert (shown.text, shown.thinking, shown.error) == ("abcxyz!", "???", None)


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [(["max_tokens"], "length"), (["length", None], "stop"), (["SAFETY"], "content_filter")],
)
def test_the_last_turn_gives_the_finish_reason(client, host, log, reasons, expected):
    with host.run() as run:
        for reason in reasons:
            turn = run.turn()
            turn.text("a")
            turn.usage(1, 2)
            turn.end(stop_reason=reason)
    shown = client.read(log.events)
    assert (shown.finish_reason, shown.usage) == (expected, (len(reasons), 2 * len(reasons)))


def test_a_retry_before_any_text_goes_on(client, host, log):
    with host.run() as run, run.turn() as turn:
        turn.thinking("Hm")
        turn.text("")
        turn.emit(ResponseContext(0, "never streamed", thinking="Hm", stop_reason="error"))
        fail_and_reset(turn)
        turn.text("Hello")
    shown = client.read(log.events)
    assert (shown.text, shown.finish_reason) == ("Hello", "stop")
    assert shown.thinking == ("" if client.format == "ag-ui" else "Hm")


def by_reset(run, turn):
    fail_and_reset(turn)
    turn.text("Right")


def by_reset_of_a_whole_reply(run, turn):
    turn.emit(ResponseContext(turn.index, "Wrong", stop_reason="stop"))
    turn.emit(AttemptResetContext(turn.index))
    turn.text("Right")


def without_a_reset(run, turn):
    turn.emit(StreamFailureContext(turn.index, "Overloaded: try again"))
    turn.emit(ResponseContext(turn.index, "Wrong", stop_reason="error"))
    turn.text("Right")


def without_streaming(run, turn):
    turn.emit(StreamFailureContext(turn.index, "Overloaded: try again"))
    turn.emit(ResponseContext(turn.index, "Right", stop_reason="stop"))


def in_another_turn(run, turn):
    turn.end(error="Overloaded: try again")
    run.turn().text("Right")


@pytest.mark.parametrize(
    "retry",
    [by_reset, by_reset_of_a_whole_reply, without_a_reset, without_streaming, in_another_turn],
)
def test_a_retry_after_text_takes_it_back_or_is_an_error(client, host, log, retry):
    with host.run() as run:
        with run.turn() as turn:
            turn.text("First. ")
            turn.tool("look", {}).result("seen")
        with run.turn() as turn:
            turn.thinking("Hm")
            turn.text("Wrong")
            retry(run, turn)
    if client.format == "ag-ui":
        shown = client.read(log.events, {"messages": HISTORY}, messages=HISTORY)
        assert (shown.text, shown.thinking) == ("Earlier. First. Right", "")
        assert shown.finish_reason == "stop"
        assert shown.raw["messages"][:3] == HISTORY
        assert shown.raw["messages"][3]["toolCalls"][0]["function"]["name"] == "look"
        assert shown.raw["messages"][4]["content"] == "seen"
    else:
        shown = client.read(log.events)
        assert (shown.text, shown.finish_reason) == ("First. Wrong", None)
        assert shown.error.startswith("Retried: ")


def test_a_call_without_streaming_may_complete_a_broken_stream(client, host, log):
    with host.run() as run, run.turn() as turn:
        turn.text("Hel")
        turn.emit(StreamFailureContext(0, "ReadError: reset"))
        turn.emit(ResponseContext(0, "Hello", stop_reason="stop"))
    shown = client.read(log.events)
    assert (shown.text, shown.finish_reason) == ("Hello", "stop")


def test_openai_gets_token_ids_and_logprobs_if_it_asks(openai_chat, host, log):
    with host.run() as run, run.turn() as turn:
        turn.token("", 7, -0.5)
        turn.token("é", 8, -math.inf)
        host.text_batch([turn], ["ab"], token_ids=[9, 10], logprobs=[-1.0, -2.0], counts=[2])
        turn.token("c", 11)
    shown = openai_chat.read(log.events, {"logprobs": True, "return_token_ids": True})
    choices = [chunk.choices[0] for chunk in shown.raw["chunks"]]
    assert [one for c in choices for one in getattr(c, "token_ids", ())] == [7, 8, 9, 10, 11]
    logprobs = shown.raw["completion"].choices[0].logprobs.content
    assert [(one.token, one.logprob) for one in logprobs] == [
        *(("", -0.5), ("é", -9999.0), ("", -1.0), ("ab", -2.0))
    ]
    plain = openai_chat.read(log.events)
    assert shown.text == plain.text == "éabc"
    assert not any(c.choices[0].logprobs or c.choices[0].model_extra for c in plain.raw["chunks"])


def test_openai_gets_a_chunk_without_choices_only_if_it_asks(openai_chat, host, log):
    with host.run() as run, run.turn() as turn:
        turn.usage(10, 5, cached_input_tokens=8, reasoning_tokens=2, model="small")
    plain = openai_chat.read(log.events).raw["chunks"][-1]
    request = {"model": "alias", "stream_options": {"include_usage": True}}
    asked = openai_chat.read(log.events, request).raw["chunks"][-1]
    assert (plain.model, len(plain.choices), asked.model, asked.choices) == (
        "small",
        1,
        "alias",
        [],
    )
    assert plain.usage == asked.usage
    assert asked.usage.total_tokens == 15
    assert asked.usage.prompt_tokens_details.cached_tokens == 8
    assert asked.usage.completion_tokens_details.reasoning_tokens == 2
