"""Replies that were not streamed."""

import json

import pytest

from pyobserver.streams import StreamError, read_reply
from tests.streams.sdks import SDKS
from tests.streams.wire import calls, counts, gemini, message_start, output_message

FUNCTION = {"name": "f", "arguments": '{"n":1}'}
MESSAGE = {
    "role": "assistant",
    "content": "ab",
    "reasoning_content": "hm",
    "tool_calls": [{"id": id, "type": "function", "function": FUNCTION} for id in "ab"],
}
CHAT = {
    "object": "chat.completion",
    "model": "m",
    "choices": [{"index": 0, "message": MESSAGE, "finish_reason": "tool_calls"}],
    "usage": {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12},
}
REPLIES = {
    "openai-chat": CHAT,
    "litellm": CHAT,
    "openai-responses": {
        "object": "response",
        "model": "m",
        "status": "completed",
        "error": None,
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            output_message("ab"),
            *({"type": "function_call", "call_id": id, **FUNCTION} for id in "ab"),
        ],
        "usage": {"input_tokens": 5, "output_tokens": 7},
    },
    "anthropic": message_start(
        content=[
            {"type": "thinking", "thinking": "hm", "signature": ""},
            {"type": "text", "text": "ab"},
            *({"type": "tool_use", "id": id, "name": "f", "input": {"n": 1}} for id in "ab"),
        ],
        stop_reason="tool_use",
        usage={"input_tokens": 5, "output_tokens": 7},
    )["message"],
    "gemini": gemini(
        {"text": "hm", "thought": True},
        {"text": "ab"},
        *({"functionCall": {"id": id, "name": "f", "args": {"n": 1}}} for id in "ab"),
        finish="STOP",
        usageMetadata={"promptTokenCount": 5, "candidatesTokenCount": 7},
    ),
}


@pytest.mark.parametrize("form", ["object", "dict", "text"])
@pytest.mark.parametrize("sdk", REPLIES)
def test_a_whole_reply_gives_the_closing_events_and_no_delta(sdk, form, turn, log, server):
    reply = json.dumps(REPLIES[sdk]) if form == "text" else REPLIES[sdk]
    if form == "object":
        server.queue(reply)
        client = SDKS[sdk](server.url)
        reply = client.create()
    response = read_reply(reply, turn)
    assert (response.text, response.thinking, response.model) == ("ab", "hm", "m")
    assert response.stop_reason in ("tool_calls", "completed", "tool_use", "STOP")
    assert calls(response) == [(id, "f", {"n": 1}) for id in "ab"]
    assert log.kinds == ["stream.success", "response", "tool.received", "tool.received", "usage"]
    assert counts(log)[:2] == (5, 7)


@pytest.mark.parametrize(
    ("reply", "says"),
    [
        ({"object": "response", "status": "failed", "error": {"message": "Busy"}}, "Busy"),
        ({"error": {"message": "Bad key", "code": 401}}, r"Bad key \(401\)"),
        ({"data": []}, "not a model reply.*'data'"),
        (None, "not a model reply.*NoneType"),
        (b"<html>", "not a model reply.*HTML"),
    ],
)
def test_a_failed_or_unknown_reply_raises_after_its_events(reply, says, turn, log):
    with pytest.raises(StreamError, match=says):
        read_reply(reply, turn)
    assert log.kinds == ["stream.failure", "response"]
