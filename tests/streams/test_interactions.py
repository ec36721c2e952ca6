"""Gemini's Interactions, and an observed google-genai client."""

import asyncio
import json
import threading

import pytest

from pyobserver import Cancelled, RequestContext, TurnStartContext
from pyobserver.integrations import instrument, observe_client
from tests.model_server import sse
from tests.streams.paths import STREAMED, Paths, announced, billed, of
from tests.streams.sdks import Gemini, Interactions
from tests.streams.wire import counts, outcome, text_body, text_reply

USAGE = {"total_input_tokens": 5, "total_output_tokens": 4, "total_thought_tokens": 3}
OUTPUT = {"type": "model_output", "content": [{"type": "text", "text": "Hi"}]}
CALL = {"type": "function_call", "id": "a", "name": "f", "arguments": {}}
EVERY_WAY = [*STREAMED, "observe_client, async"]


def interaction(status="completed", **fields):
    return {"id": "i", "object": "interaction", "model": "m", "status": status, **fields}


def event(kind, **fields):
    return {"event_type": kind, **fields}


def completed(status="completed", **fields):
    return event("interaction.completed", interaction=interaction(status, usage=USAGE, **fields))


HEAD = [
    event("interaction.created", interaction=interaction("in_progress")),
    event("step.start", index=0, step={"type": "model_output"}),
    event("step.delta", index=0, delta={"type": "text", "text": "Hi"}),
]
WHOLE = interaction(steps=[OUTPUT], usage=USAGE)
BODY = sse(*HEAD, completed(), done=True)


def test_a_failure_is_one_by_every_path(server):
    paths = Paths("gemini-interactions", server)
    error = event("error", error={"code": "internal", "message": "Busy"})
    failed_step = event("step.start", index=2, step=OUTPUT | {"error": {"message": "Lost"}})
    for says, ending in {
        "'failed'": [completed("failed")],
        "'cancelled'": [completed("cancelled")],
        "Busy": [error, completed("failed")],
        "Lost": [failed_step, completed()],
        "broke off": [event("step.stop", index=1, usage=USAGE)],
    }.items():
        body = sse(*HEAD, event("step.start", index=1, step=CALL), *ending, done=True)
        events = paths.agreed(body, EVERY_WAY)
        assert says in of(events, "stream.failure")[0].error
        assert (announced(events), billed(events)) == ([], [("m", 5, 7)]), says
    whole = json.dumps(interaction("failed", errors=[{"message": "Busy"}])).encode()
    assert "Busy" in of(paths.agreed(whole), "stream.failure")[0].error


def test_the_input_and_the_calls_that_the_server_ran_are_left_out(server):
    asked = {"type": "user_input", "content": [{"type": "text", "text": "Again"}]}
    result = {"type": "function_result", "call_id": "a", "result": "ok"}
    steps = [OUTPUT, asked, CALL, result, OUTPUT, CALL | {"id": "b"}]
    body = json.dumps(interaction("requires_action", steps=steps)).encode()
    events = Paths("gemini-interactions", server).agreed(body)
    assert (of(events, "response")[0].text, announced(events)) == ("Hi", [("b", "f", {})])


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_each_part_of_a_continued_reply_is_billed(is_streamed, fails, host, log, server):
    more = {"status": "requires_continuation", "continuation_token": "dA=="}
    server.queue(sse(*HEAD, completed(**more), done=True) if is_streamed else WHOLE | more)
    if not fails:
        server.queue(BODY if is_streamed else WHOLE)
    sdk = Interactions(server.url)
    observe_client(sdk.client, host)
    try:
        list(sdk.stream()) if is_streamed else sdk.create()
    except Exception as error:
        raised = type(error).__name__
    else:
        raised = None
    assert raised == ("ContinuationInterruptedError" if fails else None)
    assert outcome(log) == (("Hi", "error") if fails else ("HiHi", "completed"))
    assert counts(log)[:2] == ((5, 7) if fails else (10, 14))


def test_every_way_of_calling_an_observed_client_is_one_run(host, log, server):
    client = observe_client(Gemini(server.url).client, host, requests=True)
    assert observe_client(client, host) is client
    whole, stream = text_reply("gemini", [])[1][0], text_body("gemini", ["Hi"])
    to_model, to_interact = {"model": "m", "contents": "Hello"}, {"model": "m", "input": "Hello"}

    async def main():
        await client.aio.models.generate_content(**to_model)
        async for _ in await client.aio.models.generate_content_stream(**to_model):
            pass
        await client.aio.interactions.create(**to_interact)
        async with await client.aio.interactions.create(**to_interact, stream=True) as events:
            async for _ in events:
                pass

    for body in (*(whole, stream, WHOLE, BODY) * 2, WHOLE, BODY):
        server.queue(body)
    asyncio.run(main())
    client.chats.create(model="m").send_message("Hello")
    list(client.models.generate_content_stream(**to_model))
    client.interactions.create(model="m", input=[{"type": "text", "text": "Hello"}])
    list(client.interactions.create(**to_interact, stream=True))
    client.interactions.with_raw_response.create(**to_interact)
    with client.interactions.with_streaming_response.create(**to_interact, stream=True) as raw:
        list(raw.parse())
    one = ["run.start", "turn.start", "request", "stream.success", "response", "usage", "turn.end"]
    assert [kind for kind in log.kinds if kind != "text.delta"] == [*one, "run.end"] * 10
    assert {start.query for start in log.of(TurnStartContext)} == {"Hello"}
    assert {(r.model, len(r.messages)) for r in log.of(RequestContext)} == {("m", 1)}


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_cancellation_wakes_a_blocked_read(is_async, host, log, server):
    reply = server.queue(BODY, pause_after=3)
    sdk = Interactions(server.url, is_async=is_async)
    observe_client(sdk.client, host)

    async def aread():
        return [item async for item in await sdk.stream()]

    with host.run() as run:
        canceller = threading.Thread(
            target=lambda: reply.paused.wait(20) and run.cancel_token.cancel()
        )
        canceller.start()
        with pytest.raises(Cancelled):
            asyncio.run(aread()) if is_async else list(sdk.stream())
        canceller.join()
    assert (outcome(log)[1], len(server.requests)) == ("cancelled", 1)


def test_instrument_reports_interactions(host, log, server):
    sdk, handle = Interactions(server.url), instrument(host)
    try:
        server.queue(BODY)
        list(sdk.stream())
    finally:
        handle.remove()
    assert (outcome(log), log.kinds[-1]) == (("Hi", "completed"), "run.end")
