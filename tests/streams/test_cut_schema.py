"""With a schema, the SDKs raise at a reply that was cut at the token limit. It is billed still."""

import asyncio
import contextlib
import threading

import pytest

from pyobserver import TurnEndContext
from pyobserver.integrations import observe_client
from pyobserver.streams import sdk_ends, tap
from tests.model_server import sse
from tests.streams.sdks import SDKS
from tests.streams.wire import (
    chat,
    counts,
    message_end,
    outcome,
    output_message,
    responses,
    text_reply,
)
from tests.support import require

CUT = '{"city": "Os'
REASONS = {
    "openai-chat": "length",
    "openai-responses": "max_output_tokens",
    "anthropic": "max_tokens",
}
ARGUMENTS = {
    "openai-chat": "response_format",
    "openai-responses": "text_format",
    "anthropic": "output_format",
}
RESPONSE = {
    "object": "response",
    "status": "incomplete",
    "incomplete_details": {"reason": "max_output_tokens"},
    "output": [output_message(CUT)],
    "usage": {"input_tokens": 5, "output_tokens": 7},
}


def cut_stream(format):
    """(the events up to the one at which the SDK raises, those after)"""
    before, after = text_reply(format, [CUT])
    if format == "openai-chat":
        return [*before, chat("length")], after[1:]
    if format == "anthropic":
        return [*before, after[0]], message_end("max_tokens")
    done = responses("output_text.done", text=CUT, item_id="i", output_index=0, content_index=0)
    return [*before, done], [responses("incomplete", response=RESPONSE)]


def schema(format):
    return {ARGUMENTS[format]: require("pydantic").create_model("Place", city=(str, ...))}


def raises_as_the_sdk_does():
    errors = require("openai").LengthFinishReasonError, require("pydantic").ValidationError
    return pytest.raises(errors)


def read(manager, way):
    if way == "caught inside":
        with manager as stream, raises_as_the_sdk_does():
            stream.until_done()
        return
    with raises_as_the_sdk_does(), manager as stream:
        list(stream) if way == "loop" else stream.until_done()


async def aread(manager, way):
    inside = way == "caught inside"
    with contextlib.nullcontext() if inside else raises_as_the_sdk_does():
        async with manager as stream:
            with raises_as_the_sdk_does() if inside else contextlib.nullcontext():
                [item async for item in stream] if way == "loop" else await stream.until_done()


def call(format, way, is_async, is_tapped, server, host):
    sdk = SDKS[format](server.url, is_async=is_async)
    with host.run() as run, run.turn() if is_tapped else contextlib.nullcontext() as turn:
        if not is_tapped:
            observe_client(sdk.client, host)
        manager = sdk.helper(**schema(format))
        manager = tap(manager, turn) if is_tapped else manager
        asyncio.run(aread(manager, way)) if is_async else read(manager, way)


@pytest.mark.parametrize("is_tapped", [True, False], ids=["tap", "observe_client"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("way", ["loop", "until_done", "caught inside"])
@pytest.mark.parametrize("format", REASONS)
def test_a_cut_stream_is_a_stop_at_the_limit(format, way, is_async, is_tapped, server, host, log):
    before, after = cut_stream(format)
    server.queue(sse(*before, *after, done=format == "openai-chat"))
    call(format, way, is_async, is_tapped, server, host)
    assert log.kinds[-5:] == ["stream.success", "response", "usage", "turn.end", "run.end"]
    assert (outcome(log), counts(log)[:2]) == ((CUT, REASONS[format]), (5, 7))
    (end,) = log.of(TurnEndContext)
    assert (end.success, end.stop_reason) == (False, None)


@pytest.mark.parametrize("is_tapped", [True, False], ids=["tap", "observe_client"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_server_that_stalls_before_the_usage_is_not_waited_for(
    is_async, is_tapped, server, host, log, monkeypatch
):
    monkeypatch.setattr(sdk_ends, "CLOSING_EVENTS_WAIT_S", 0.05)
    before, after = cut_stream("openai-chat")
    reply = server.queue(sse(*before, *after), pause_after=len(before))
    call("openai-chat", "loop", is_async, is_tapped, server, host)
    assert reply.hung_up.wait(20)
    assert (outcome(log), "usage" in log.kinds) == ((CUT, "length"), False)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("format", ["openai-chat", "openai-responses"])
def test_a_cut_reply_that_parse_refuses_is_billed(format, is_async, server, host, log):
    choice = {"index": 0, "message": {"content": CUT}, "finish_reason": "length"}
    completion = {"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 7}}
    server.queue(completion if format == "openai-chat" else RESPONSE)
    sdk = SDKS[format](server.url, is_async=is_async)
    observe_client(sdk.client, host)
    parse, arguments = sdk.create.func.__self__.parse, sdk.create.keywords | schema(format)
    with raises_as_the_sdk_does():
        asyncio.run(parse(**arguments)) if is_async else parse(**arguments)
    assert (outcome(log), counts(log)[:2]) == ((CUT, REASONS[format]), (5, 7))
    assert not log.of(TurnEndContext)[0].success


def call_over(chunks, format, is_tapped, server, host):
    """The reply's bytes come from an iterator, which has no socket that could be shut down."""
    sdk = SDKS[format](server.url)

    def replace_body(response):
        class Body(type(response.stream).__mro__[-2]):
            def __iter__(self):
                return chunks

        response.close()
        response.stream, response.is_closed, response.extensions = Body(), False, {}

    sdk.client._client.event_hooks["response"].append(replace_body)
    server.queue(b"")
    with host.run() as run, run.turn() if is_tapped else contextlib.nullcontext() as turn:
        if not is_tapped:
            observe_client(sdk.client, host)
        manager = sdk.helper(**schema(format))
        read(tap(manager, turn) if is_tapped else manager, "loop")


@pytest.mark.parametrize("is_tapped", [True, False], ids=["tap", "observe_client"])
@pytest.mark.parametrize("stalls", [False, True])
def test_a_transport_that_cannot_be_woken_is_read_but_not_waited_for(
    stalls, is_tapped, server, host, log, monkeypatch
):
    monkeypatch.setattr(sdk_ends, "CLOSING_EVENTS_WAIT_S", 0.05 if stalls else 20)
    before, after = cut_stream("openai-chat")
    has_returned = threading.Event()

    def chunks():
        yield sse(*before)
        has_returned.wait(20 if stalls else 0)
        yield sse(*after, done=True)

    call_over(chunks(), "openai-chat", is_tapped, server, host)
    has_returned.set()
    assert (outcome(log), "usage" in log.kinds) == ((CUT, "length"), not stalls)


@pytest.mark.parametrize("is_tapped", [True, False], ids=["tap", "observe_client"])
def test_events_that_keep_coming_are_not_waited_for(is_tapped, server, host, log, monkeypatch):
    monkeypatch.setattr(sdk_ends, "CLOSING_EVENTS_WAIT_S", 0.05)
    before, after = cut_stream("openai-chat")
    server.queue(sse(*before) + sse(chat()) * 100_000 + sse(*after))
    call("openai-chat", "loop", False, is_tapped, server, host)
    assert (outcome(log), "usage" in log.kinds) == ((CUT, "length"), False)


@pytest.mark.parametrize("is_tapped", [True, False], ids=["tap", "observe_client"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_call_that_the_caller_never_got_is_not_announced(
    is_streamed, is_tapped, server, host, log
):
    item = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    added = [responses("output_item.added", output_index=1, item=item)] * is_streamed
    end = responses("incomplete", response=RESPONSE | {"output": [item]})
    server.queue(sse(*cut_stream("openai-responses")[0], *added, end))
    call("openai-responses", "loop", False, is_tapped, server, host)
    assert ("tool.received" in log.kinds, "usage" in log.kinds) == (False, not is_streamed)
