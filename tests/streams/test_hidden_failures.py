"""Failures that an SDK hides, or that a later event seems to undo, and the usage around them."""

import asyncio
import contextlib
import json

import pytest

from pyobserver import StreamFailureContext, TurnEndContext
from pyobserver.integrations import observe_client
from pyobserver.streams import StreamError, read_reply, read_sse, reply, tap
from tests.model_server import aws_frames, sse
from tests.streams import test_bedrock as bedrock
from tests.streams import test_interactions as interactions
from tests.streams.paths import STREAMED, Paths, announced, billed, of
from tests.streams.sdks import Anthropic, Gemini, LiteLLM, Responses
from tests.streams.test_failures import EVERY_WAY, GEMINI_USAGE, USAGE, responses_ending
from tests.streams.wire import (
    chat,
    counts,
    gemini,
    message_end,
    message_start,
    outcome,
    output_message,
    text_body,
)
from tests.support import require

TEXT = sse(chat(content="a"), chat(content="b"))
DONE = sse(done=True)
BILL = chat(usage=USAGE) | {"choices": []}
LLAMA_CPP = b'error: {"code": 400, "message": "Lost"}\n\n'
MINIMAX = {"base_resp": {"status_code": 1013, "status_msg": "Lost"}}
HIDDEN = {
    "an error field": TEXT + LLAMA_CPP,
    "an error field first": LLAMA_CPP,
    "an error field after the finish reason": TEXT + sse(chat("stop")) + LLAMA_CPP,
    "a named event": TEXT + b'event: error\ndata: {"code": "x", "message": "Lost"}\n\n',
    "a name after its data": TEXT + b'data: {"message": "Lost"}\r\nevent:error\r\n\r\n',
    "MiniMax's status beside text": TEXT + sse(chat(content="c") | MINIMAX),
    "Databricks' body": TEXT + sse({"error_code": "INTERNAL_ERROR", "message": "Lost"}),
    "a second choice": TEXT
    + sse(chat("stop"), {"choices": [{"index": 1, "error": {"message": "Lost"}}]}),
}


def test_an_error_before_done_is_a_failure_by_every_path(server):
    paths = Paths("openai-chat", server)
    for name, body in HIDDEN.items():
        paths.agreed(body + DONE, EVERY_WAY if name == "an error field" else STREAMED)
        for path in ("read_sse", "tap"):
            (failure,) = of(paths.read(path, body + DONE), "stream.failure")
            assert "Lost" in failure.error, name


def test_text_that_speaks_of_an_error_is_none_wherever_it_is_cut(turn, log):
    body = sse(chat(content="\nerror: {}\nevent: error\n"), done=True)
    start = body.index(b"error:")

    class Stream:
        """It has what we use of the SDK's stream, and gets its bytes in small pieces."""

        __module__ = "openai"

        class Decoder:
            def iter_bytes(self, chunks):
                return [b"".join(chunks)]

        def __init__(self, single_bytes):
            self._decoder, cut = self.Decoder(), len(body) - single_bytes
            self.chunks = [body[:start], body[start:cut], *(bytes([b]) for b in body[cut:])]

        def __iter__(self):
            self._decoder.iter_bytes(iter(self.chunks))
            yield chat(content="a")

    for single_bytes in range(16, 20):
        list(tap(Stream(single_bytes), turn))
    assert log.kinds.count("stream.success") == 4


def test_the_usage_after_an_error_is_counted_by_every_path(server):
    error = {"error": {"type": "server_error", "message": "Lost"}}
    for format, body in {
        "openai-chat": TEXT + sse(chat("error") | error, BILL, done=True),
        "openai-responses": responses_ending({"type": "error", **error}, kind="failed"),
    }.items():
        events = Paths(format, server).agreed(body, EVERY_WAY)
        assert (len(of(events, "stream.failure")), billed(events)) == (1, [("m", 5, 7)])


def test_litellm_keeps_the_error_of_a_choice_apart(server, turn):
    choice = {"index": 0, "message": {"content": "a"}, "error": {"message": "Lost"}}
    server.queue({"object": "chat.completion", "choices": [choice], "usage": USAGE})
    with pytest.raises(StreamError, match="Lost"):
        read_reply(LiteLLM(server.url).create(), turn)


UNDONE = {
    "chat": sse(chat("error"), chat("stop")),
    "anthropic": sse(message_start(), message_end("schema_enforcement_failed")[0], *message_end()),
    "gemini": sse(gemini(finish="MALFORMED_FUNCTION_CALL"), gemini(finish="STOP")),
    "gemini's second candidate": sse(
        {"candidates": [{"finishReason": "STOP"}, {"index": 1, "finishReason": "NO_IMAGE"}]}
    ),
    "interactions": sse(
        interactions.event("interaction.status_update", status="failed"), interactions.completed()
    ),
    "bedrock": aws_frames(bedrock.stop("malformed_tool_use")[0], *bedrock.stop()),
}


@pytest.mark.parametrize("format", UNDONE)
def test_no_other_finish_reason_undoes_a_failing_one(format, turn):
    if format == "bedrock":
        require("botocore")
    with pytest.raises(StreamError, match="stopped with the finish reason"):
        read_sse(UNDONE[format], turn)


def test_an_interaction_that_closes_while_in_progress_is_no_success(server):
    body = sse(*interactions.HEAD, interactions.completed("in_progress"), done=True)
    assert of(Paths("gemini-interactions", server).agreed(body), "stream.failure")


def add(a: int) -> int:
    return a


def read_with_automatic_calls(server, turn, is_async, is_chat):
    sdk, config = Gemini(server.url, is_async=is_async), {"tools": [add]}
    chats = (sdk.client.aio if is_async else sdk.client).chats
    if is_chat:
        stream = chats.create(model="m").send_message_stream("Hello", config)
    else:
        stream = sdk.stream(config=config)

    async def read():
        return [chunk async for chunk in tap(await stream, turn)]

    with contextlib.suppress(require("httpx").TransportError):
        asyncio.run(read()) if is_async else list(tap(stream, turn))


@pytest.mark.parametrize("is_chat", [False, True], ids=["models", "chat"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_the_last_request_of_automatic_calls_decides(is_async, is_chat, server, turn, log):
    call = {"functionCall": {"name": "add", "args": {"a": 1}}}
    without_content = sse({"candidates": [{"finishReason": "STOP"}]})
    for second, options, expected in [
        (without_content, {"drop_after": 0}, "stream.failure"),
        (b"", {}, "stream.failure"),
        (without_content, {}, "stream.success"),
    ]:
        log.reset()
        server.queue(sse(gemini(call, finish="STOP", **GEMINI_USAGE)))
        server.queue(second, **options)
        read_with_automatic_calls(server, turn, is_async, is_chat)
        assert (log.kinds[0], counts(log)[:2]) == (expected, (5, 7))


def test_a_call_that_the_sdk_leaves_to_its_caller_is_a_success(server, turn, log):
    server.queue(sse(gemini({"functionCall": {"name": "f"}}, finish="STOP")))
    sdk = Gemini(server.url)
    list(tap(sdk.stream(), turn))
    assert log.kinds == ["stream.success", "response", "tool.received"]


def test_a_damaged_frame_after_the_stop_is_a_failure_by_every_path(server):
    damaged = bedrock.BODY[:-1] + bytes([bedrock.BODY[-1] ^ 1])
    assert of(Paths("bedrock-converse", server).agreed(damaged), "stream.failure")


@pytest.mark.parametrize("path", STREAMED)
def test_the_loss_of_bedrocks_usage_is_logged(path, server, caplog, monkeypatch):
    monkeypatch.setattr(reply, "_throttle", type(reply._throttle)())
    paths = Paths("bedrock-converse", server)
    paths.read(path, bedrock.BODY)
    assert "not counted" not in caplog.text
    assert of(paths.read(path, bedrock.BODY[:-3]), "stream.success")
    assert "its tokens are not counted" in caplog.text


def test_an_error_that_is_raised_after_the_last_event_fails_the_turn(server, host, log):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
    server.queue(text_body("anthropic", ["a"]) + sse(error))
    sdk = Anthropic(server.url)
    observe_client(sdk.client, host)
    with pytest.raises(require("anthropic").APIError):
        list(sdk.stream())
    assert "Busy" in log.of(TurnEndContext)[0].error
    assert (counts(log)[:2], log.of(StreamFailureContext)) == ((5, 7), [])


CALL = {"type": "function_call", "id": "i", "call_id": "a", "name": "f", "arguments": "{}"}


def test_a_call_that_responses_marks_incomplete_is_not_announced(server):
    cut = CALL | {"id": "j", "call_id": "b", "arguments": '{"pa', "status": "incomplete"}
    response = {"status": "incomplete", "output": [CALL, cut]}
    paths = Paths("openai-responses", server)
    whole = json.dumps({"object": "response", **response}).encode()
    for body in (responses_ending(kind="incomplete", **response), whole):
        assert announced(paths.agreed(body)) == [("a", "f", {})]


def test_a_compaction_is_billed_and_its_history_is_no_reply(server, host, log):
    usage = {"input_tokens": 5, "output_tokens": 7}
    history = [output_message("earlier"), CALL]
    server.queue({"object": "response.compaction", "output": history, "usage": usage})
    observe_client(Responses(server.url).client, host).responses.compact(model="m", input="Hello")
    assert log.kinds[2:-2] == ["stream.success", "response", "usage"]
    assert (outcome(log), counts(log)[:2]) == (("", None), (5, 7))
