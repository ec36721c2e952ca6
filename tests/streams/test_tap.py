"""`tap` around the real SDKs, which talk to a loopback server."""

import asyncio
import gc
import math
import time
import weakref
from collections.abc import AsyncIterable, Iterable

import pytest

from pyobserver import (
    AttemptResetContext,
    RunEndContext,
    StreamFailureContext,
    ToolCallReceivedContext,
    TurnEndContext,
)
from pyobserver.streams import tap
from tests.model_server import sse
from tests.streams.recorded import recordings
from tests.streams.sdks import SDKS
from tests.streams.wire import chat, counts, gemini, outcome, text_body, text_reply
from tests.support import require, wait_until

PIECES = ["a", "b", "c"]
WHOLE = ["text.delta"] * 3 + ["stream.success", "response", "usage"]
HELPERS = ["openai-chat", "openai-responses", "anthropic"]
every_sdk = pytest.mark.parametrize("sdk", SDKS)


def queue_stalling(server, sdk):
    """The server stops after the text, and waits."""
    return server.queue(text_body(sdk, PIECES), pause_after=len(text_reply(sdk, PIECES)[0]))


def turn_end(log):
    (end,) = log.of(TurnEndContext)
    return end.success, end.stop_reason


@every_sdk
def test_the_reader_gets_the_same_items_as_soon_as_they_come(sdk, server, turn, log):
    client = SDKS[sdk](server.url)
    server.queue(text_body(sdk, PIECES))
    untapped = list(client.stream())
    reply, items = queue_stalling(server, sdk), []
    with tap(client.stream(), turn) as stream:
        for item in stream:
            items.append(item)
            if log.text == "abc":
                reply.resume()
    assert list(map(type, items)) == list(map(type, untapped))
    assert items == untapped or sdk == "litellm"  # which stamps each chunk
    assert log.kinds == WHOLE
    assert counts(log)[:2] == (5, 7)


@every_sdk
def test_an_async_stream_gives_the_same_events(sdk, server, turn, log):
    async def main():
        async with tap(await SDKS[sdk](server.url, is_async=True).stream(), turn) as stream:
            return [await anext(stream)] + [item async for item in stream]

    server.queue(text_body(sdk, PIECES))
    assert len(asyncio.run(main())) > 3
    assert log.kinds == WHOLE


def test_the_stream_keeps_its_class_attributes_and_way_of_reading(server, turn):
    server.queue(text_body("openai-chat", PIECES))
    stream = SDKS["openai-chat"](server.url).stream()
    tapped = tap(stream, turn)
    tapped.note = 1
    assert isinstance(tapped, require("openai").Stream)
    assert (tapped.response, stream.note) == (stream.response, 1)
    assert isinstance(tapped, Iterable)
    assert not isinstance(tapped, AsyncIterable)
    tapped.close()
    assert stream.response.is_closed


@pytest.mark.parametrize("sdk", HELPERS)
@pytest.mark.parametrize("when", ["before entering", "after entering", "after one event"])
def test_events_flow_through_a_helper(sdk, when, server, turn, log):
    server.queue(text_body(sdk, PIECES))
    manager = SDKS[sdk](server.url).helper()
    with tap(manager, turn) if when == "before entering" else manager as helper:
        if when == "after one event":
            next(helper)
            list(tap(helper, turn))
        else:
            (helper if when == "before entering" else tap(helper, turn)).until_done()
        assert log.text == "abc"
    assert log.kinds == WHOLE


@pytest.mark.parametrize("sdk", HELPERS)
def test_events_flow_through_an_async_helper(sdk, server, turn, log):
    async def main():
        async with tap(SDKS[sdk](server.url, is_async=True).helper(), turn) as helper:
            await helper.until_done()

    server.queue(text_body(sdk, PIECES))
    asyncio.run(main())
    assert log.kinds == WHOLE


def test_a_text_stream_may_be_left_for_the_final_message(server, turn, log):
    server.queue(text_body("anthropic", PIECES))
    with SDKS["anthropic"](server.url).helper() as stream:
        assert next(tap(stream, turn).text_stream) == log.text == "a"
        assert stream.get_final_message().content[0].text == "abc"
    assert log.kinds == WHOLE


@pytest.mark.parametrize("sdk", HELPERS)
def test_leaving_a_helper_early_cancels_the_reply(sdk, server, host, log):
    reply = queue_stalling(server, sdk)
    with host.run() as run, run.turn() as turn:
        with tap(SDKS[sdk](server.url).helper(), turn) as helper:
            while log.text != "a":
                next(helper)
        assert outcome(log) == ("a", "cancelled")
    assert reply.hung_up.wait(20)


@every_sdk
def test_a_break_closes_the_stream_and_cancels_the_reply(sdk, server, host, log):
    reply = queue_stalling(server, sdk)
    client = SDKS[sdk](server.url)
    with host.run() as run, run.turn() as turn:
        stream = client.stream()
        for _ in tap(stream, turn):
            if log.text == "ab":
                break
        assert outcome(log) == ("ab", "cancelled")
    wait_until(lambda: reply.hung_up.is_set() or gc.collect() < 0)  # Gemini's waits for this
    assert turn_end(log) == (False, "cancelled")


@pytest.mark.parametrize("sdk", HELPERS)
@pytest.mark.parametrize("how", ["break", "cancel while waiting", "cancel in the body"])
def test_an_async_reader_that_stops_ends_the_reply_before_the_turn(sdk, how, server, host, log):
    async def read(kept):
        with host.run() as run, run.turn() as turn:
            kept.append(tap(await SDKS[sdk](server.url, is_async=True).stream(), turn))
            async for _ in kept[0]:
                if log.text == "abc":
                    if how == "break":
                        break
                    asyncio.current_task().cancel()
                    if how == "cancel in the body":
                        await asyncio.sleep(60)

    async def main():
        kept = []
        await asyncio.wait([asyncio.create_task(read(kept))])
        assert await asyncio.to_thread(reply.hung_up.wait, 20)

    reply = queue_stalling(server, sdk)
    asyncio.run(main())
    kinds = [kind for kind in log.kinds[5:] if kind != "usage" or sdk != "anthropic"]
    assert kinds == ["stream.failure", "response", "turn.end", "run.end"]
    assert outcome(log) == ("abc", "cancelled")
    assert turn_end(log) == (False, "cancelled")
    assert log.of(RunEndContext)[0].stop_reason == (None if how == "break" else "cancelled")


def test_a_stream_may_be_closed_from_another_task(server, host, log):
    async def agent():
        with host.run() as run, run.turn() as turn:
            stream = await SDKS["openai-chat"](server.url, is_async=True).stream()
            async for chunk in tap(stream, turn):
                yield chunk

    async def main():
        chunks = agent()
        for _ in range(2):
            await asyncio.ensure_future(anext(chunks))
        await asyncio.ensure_future(chunks.aclose())
        assert await asyncio.to_thread(reply.hung_up.wait, 20)

    reply = queue_stalling(server, "openai-chat")
    asyncio.run(main())
    assert outcome(log) == ("a", "cancelled")
    assert log.kinds[-3:] == ["response", "turn.end", "run.end"]
    assert len({seen.run_id for seen in log.events}) == 1


@every_sdk
def test_the_sdks_own_error_passes_unchanged(sdk, server, turn, log):
    def error_of(wrap):
        server.queue(text_body(sdk, PIECES), drop_after=len(text_reply(sdk, PIECES)[0]))
        try:
            list(wrap(client.stream()))
        except Exception as error:
            return type(error)

    client = SDKS[sdk](server.url)
    kind = error_of(lambda stream: stream)
    assert error_of(lambda stream: tap(stream, turn)) is kind
    assert log.of(StreamFailureContext)[0].error.startswith(f"{kind.__name__}: ")
    assert outcome(log) == ("abc", "error")


def test_a_helper_whose_request_is_refused_fails_the_reply(server, turn, log):
    server.queue({"error": {"message": "Slow down"}}, status=429)
    refusal = pytest.raises(require("anthropic").RateLimitError)
    with refusal, tap(SDKS["anthropic"](server.url).helper(), turn):
        pass
    assert "Slow down" in log.of(StreamFailureContext)[0].error


def test_a_reply_that_fails_quietly_raises_nothing_but_fails_its_turn(host, log):
    with host.run() as run, run.turn() as turn:
        assert list(tap([chat(content="a")], turn)) == [chat(content="a")]
    assert outcome(log) == ("a", "error")
    assert "broke off" in log.of(TurnEndContext)[0].error


@pytest.mark.parametrize("retry", ["tapped", "by hand"])
def test_a_retry_in_the_same_turn_can_still_succeed(retry, host, log):
    with host.run() as run, run.turn() as turn:
        list(tap([chat(content="a")], turn))
        if retry == "tapped":
            list(tap([chat("stop", content="b")], turn))
        else:
            turn.emit(AttemptResetContext(turn.index))
    assert turn_end(log) == (True, None)


def test_a_second_loop_takes_up_where_the_first_stopped(turn, log):
    before, after = text_reply("gemini", PIECES)
    stream = tap(before + after, turn)
    for _ in stream:
        break
    assert list(stream) == before[1:] + after
    assert log.kinds == WHOLE


def test_a_stream_that_outlives_its_turn_is_left_to_its_reader(host, log):
    with host.run() as run, run.turn() as turn:
        stream = tap((chat(content=piece) for piece in PIECES), turn)
        next(stream)
    assert len(list(stream)) == 2
    assert (log.text, log.kinds[-1]) == ("a", "run.end")


def test_an_open_turn_keeps_nothing_of_a_finished_stream(turn):
    source = (event for event in [chat("stop")])
    alive = weakref.ref(source)
    list(tap(source, turn))
    del source
    assert alive() is None


def test_the_calls_that_googles_sdk_makes_itself_add_up(server, turn, log):
    def double(n: int) -> int:
        return 2 * n

    usage = {"usageMetadata": {"promptTokenCount": 5, "candidatesTokenCount": 7}}
    call = {"functionCall": {"name": "double", "args": {"n": 2}}}
    server.queue(sse(gemini(call, finish="STOP", responseId="1", **usage)))
    server.queue(sse(gemini({"text": "4"}, finish="STOP", responseId="2", **usage)))
    client = SDKS["gemini"](server.url)
    list(tap(client.stream(config={"tools": [double]}), turn))
    assert outcome(log) == ("4", "STOP")
    assert [event.input for event in log.of(ToolCallReceivedContext)] == [{"n": 2}]
    assert counts(log)[:2] == (10, 14)


def test_litellm_reads_another_providers_stream(server, turn, log):
    server.queue(text_body("anthropic", PIECES))
    list(tap(SDKS["litellm"](server.url, model="anthropic/m").stream(), turn))
    assert log.kinds == WHOLE
    assert counts(log)[:2] == (5, 7)


def test_litellms_responses_stream_is_read_too(server, turn, log):
    SDKS["litellm"](server.url)  # keeps it offline
    row = next(r for r in recordings() if r.format == "openai-responses" and r.tool_calls)
    server.queue(row.body)
    request = {
        "model": "openai/gpt-4o",
        "input": "Hello",
        "api_base": server.url,
        "api_key": "test",
    }
    list(tap(require("litellm").responses(**request, stream=True), turn))
    row.check([seen.event for seen in log.events])


def test_what_is_no_stream_is_refused_with_the_remedy(server, turn):
    server.queue({"choices": []})
    for whole in (SDKS["openai-chat"](server.url).create(), chat(), b"data: {}", None):
        with pytest.raises(TypeError, match="read_reply"):
            tap(whole, turn)
    unawaited = asyncio.sleep(0)
    with pytest.raises(TypeError, match="await it first"):
        tap(unawaited, turn)
    unawaited.close()


@pytest.mark.parametrize("clock", [time.time, time.perf_counter_ns, lambda: math.nan])
def test_a_time_of_sending_by_another_clock_is_refused_at_once(host, clock):
    with host.run() as run, run.turn() as turn, pytest.raises(ValueError, match="perf_counter"):
        tap([], turn, sent_at=clock())
