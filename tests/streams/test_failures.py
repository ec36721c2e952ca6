"""A reply that its provider says went wrong is a failure by every path, and keeps its usage."""

import contextlib

import pytest

from pyobserver.streams import StreamError, is_failure, read_reply, read_sse, tap
from tests.model_server import sse
from tests.streams.paths import STREAMED, Paths, announced, billed, of
from tests.streams.sdks import LiteLLM
from tests.streams.wire import (
    block,
    chat,
    gemini,
    message_end,
    message_start,
    responses,
    text_reply,
)
from tests.support import require

USAGE = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}
CALL = {"index": 0, "id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
RESPONSE = {"id": "r", "object": "response", "model": "m", "output": []}
RESPONSE_USAGE = {"usage": {"input_tokens": 5, "output_tokens": 7}}
GEMINI_USAGE = {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 7}}
EVERY_WAY = [*STREAMED, "observe_client, async", "observe_client, as bytes"]


def chat_ending(**choice):
    last = chat()
    last["choices"][0] |= choice
    return sse(chat(tool_calls=[CALL]), last, chat(usage=USAGE) | {"choices": []}, done=True)


def responses_ending(*before, kind, **response):
    last = responses(kind, response=RESPONSE | RESPONSE_USAGE | response)
    return sse(responses("created", response=RESPONSE), *before, last)


def gemini_ending(finish, **candidate):
    last = gemini({"functionCall": {"name": "f"}}, finish=finish, **GEMINI_USAGE)
    last["candidates"][0] |= candidate
    return sse(last)


FAILED = {
    "openai-chat": {
        "'error'": chat_ending(finish_reason="error"),
        "'abort'": chat_ending(finish_reason="abort"),
        "server_error": chat_ending(finish_reason="stop", native_finish_reason="server_error"),
        "'failed'": chat_ending(native_finish_reason="failed", delta={"content": ""}),
        "MALFORMED_FUNCTION": chat_ending(
            finish_reason="stop", native_finish_reason="MALFORMED_FUNCTION_CALL"
        ),
        "MALFORMED_RESPONSE": chat_ending(
            finish_reason="stop",
            provider_specific_fields={"native_finish_reason": "MALFORMED_RESPONSE"},
        ),
        "function_call_filter": chat_ending(
            finish_reason="function_call_filter: MALFORMED_FUNCTION_CALL"
        ),
        "Busy": chat_ending(finish_reason="stop", error={"message": "Busy"}),
        "Lost": sse(chat("stop"), chat("error", usage=USAGE) | {"error": {"message": "Lost"}}),
        "No credit": sse(
            chat("stop", usage=USAGE)
            | {"base_resp": {"status_code": 1008, "status_msg": "No credit"}}
        ),
    },
    "openai-responses": {
        "'failed'": responses_ending(kind="failed", status="in_progress"),
        "'cancelled'": responses_ending(kind="completed", status="cancelled"),
        "upstream_error": responses_ending(
            kind="incomplete", status="incomplete", incomplete_details={"reason": "upstream_error"}
        ),
        "Busy": responses_ending(
            {"type": "error", "message": "Busy", "code": "server_error"}, kind="failed"
        ),
    },
    "anthropic": {
        "schema_enforcement_failed": sse(
            message_start(),
            block(0, "tool_use", id="a", name="f", input={}),
            *message_end("schema_enforcement_failed"),
        ),
        "Busy": sse(
            message_start(),
            message_end()[0],
            {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}},
        ),
    },
    "gemini": {
        "Bad call": gemini_ending("MALFORMED_FUNCTION_CALL", finishMessage="Bad call"),
        "UNEXPECTED_TOOL_CALL": gemini_ending("UNEXPECTED_TOOL_CALL"),
        "Busy": gemini_ending("STOP") + b'{"error": {"code": 503,\n"message": "Busy"}}\n',
    },
}


@pytest.mark.parametrize("format", FAILED)
def test_a_failure_announces_no_call_and_is_billed(format, server):
    paths = Paths(format, server)
    for says, body in FAILED[format].items():
        events = paths.agreed(body, STREAMED if format == "gemini" else EVERY_WAY)
        (failure,) = of(events, "stream.failure")
        assert says in failure.error
        assert (announced(events), billed(events)) == ([], [("m", 5, 7)]), says


@pytest.mark.parametrize(
    "reason",
    ["stop", "length", "MAX_TOKENS", "content_filter", "refusal", "server_timeout", "", None],
)
def test_a_limit_or_a_filter_is_no_failure(reason):
    assert not is_failure(reason)


@pytest.mark.parametrize(("done", "outcome"), [(True, "success"), (False, "failure")])
def test_without_a_finish_reason_only_done_completes_a_chat(done, outcome, server):
    body = sse(chat(content="data: [DONE]"), chat(usage=USAGE) | {"choices": []}, done=done)
    assert of(Paths("openai-chat", server).agreed(body, EVERY_WAY), f"stream.{outcome}")


@pytest.mark.parametrize("format", FAILED)
def test_a_connection_that_drops_after_the_finish_reason_is_no_failure(format, server):
    before, after = text_reply(format, ["a"])
    events = [*before, *after[: 2 if format == "anthropic" else 1]]
    paths = Paths(format, server)
    queue = server.queue
    server.queue = lambda body: queue(body, drop_after=len(events))
    assert of(paths.agreed(sse(*events)), "stream.success")


@pytest.mark.parametrize("is_reported", [True, False], ids=["error", "drop"])
def test_litellm_passes_on_an_error_after_the_finish_reason(is_reported, server, turn, log):
    body = sse(chat(content="a"), chat("stop"), {"error": {"message": "Lost"}})
    server.queue(body, drop_after=None if is_reported else 2)
    with contextlib.suppress(require("openai").APIError):
        list(tap(LiteLLM(server.url).stream(), turn))
    assert log.kinds[1] == ("stream.failure" if is_reported else "stream.success")


@pytest.mark.parametrize("ending", [b"\n\n", b"\n", b""])
def test_the_name_of_an_error_may_follow_its_data(ending, turn):
    body = sse(chat("stop")) + b'data: {"message": "Busy"}\nevent: error' + ending
    with pytest.raises(StreamError, match="Busy"):
        read_sse(body, turn)


def test_the_type_of_an_event_may_follow_its_data(turn):
    late = b'data: {"delta": {"stop_reason": "end_turn"}}\nevent: message_delta\n\n'
    assert read_sse(sse(message_start()) + late, turn).stop_reason == "end_turn"


def test_a_repeated_start_of_the_same_message_is_harmless(server):
    before, after = text_reply("anthropic", ["a"])
    events = Paths("anthropic", server).agreed(sse(*before, message_start(), *after))
    assert (len(of(events, "stream.success")), billed(events)) == (1, [("m", 5, 7)])


@pytest.mark.parametrize("kind", ["response", "interaction"])
@pytest.mark.parametrize("status", ["queued", "in_progress"])
def test_a_job_that_is_not_finished_is_no_reply_yet_and_may_be_polled(kind, status, host, log):
    job = {"object": kind, "id": "r", "usage": {"input_tokens": 5, "total_input_tokens": 5}}
    with host.run() as run, run.turn() as turn:
        assert read_reply(job | {"status": status}, turn).stop_reason == status
        assert (log.kinds[2:], turn.outcome[1]) == (["stream.failure", "response"], "queued")
        read_reply(job | {"status": "completed"}, turn)
    assert (log.kinds.count("usage"), turn.outcome) == (1, (None, None))
