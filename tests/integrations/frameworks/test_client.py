import asyncio
import contextlib
import gc
import json
import weakref

import pytest

from pyobserver import (
    AttemptResetContext,
    Cancelled,
    ObserverHost,
    ResponseContext,
    StreamContext,
    StreamFailureContext,
    TurnStartContext,
    UsageContext,
)
from pyobserver.integrations import observe_client
from tests.integrations.frameworks.checks import assert_well_formed, outcomes, turn_outcomes, until
from tests.integrations.frameworks.drivers import resource, sdk_client
from tests.integrations.frameworks.scripted import Refuse, Say, chat
from tests.model_server import sse
from tests.streams.sdks import Chat, http_library
from tests.streams.wire import text_reply
from tests.support import require, run_python, shared, wait_until

each_wire = pytest.mark.parametrize("wire", ["chat", "responses", "anthropic"])
HELLO = Say(("Hel", "lo"))
ASKED = {"model": "m", "messages": [], "stream": True}


@pytest.fixture
def api(model, host):
    """Make the calling part of an observed client, and the arguments that get `replies`."""

    def make(wire, *replies, sync=True, retries=0):
        client = observe_client(sdk_client(wire, sync=sync, retries=retries), host)
        return resource(client, wire, model.script("Hi", *replies))

    return make


def in_memory(host, chunks):
    """The chat calls of a client whose one reply has these chunks, observed if `host` is given."""
    http = http_library("openai")
    transport = http.MockTransport(lambda request: http.Response(200, content=iter(chunks)))
    client = Chat("http://127.0.0.1:1", http_client=http.Client(transport=transport)).client
    return (client if host is None else observe_client(client, host)).chat.completions


def raw_stream(api, arguments):
    list(api.with_raw_response.create(**arguments, stream=True).parse())


def helper(api, arguments):
    with api.stream(**arguments) as stream:
        stream.until_done()


def streaming_response(read, stream):
    def call(api, arguments):
        with api.with_streaming_response.create(**arguments, stream=stream) as response:
            read(response)

    return call


WAYS = {
    "whole": lambda api, arguments: api.create(**arguments),
    "parse": lambda api, arguments: api.parse(**arguments),
    "raw": lambda api, arguments: api.with_raw_response.create(**arguments),
    "body, parsed": streaming_response(lambda response: response.parse(), False),
    "body, as json": streaming_response(lambda response: response.json(), False),
    "stream": lambda api, arguments: list(api.create(**arguments, stream=True)),
    "stream helper": helper,
    "stream, raw": raw_stream,
    "stream, parsed": streaming_response(lambda response: list(response.parse()), True),
    "stream, as lines": streaming_response(lambda response: list(response.iter_lines()), True),
}


@each_wire
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_calling_is_one_run(way, wire, api, log):
    WAYS[way](*api(wire, HELLO))
    deltas = ["text.delta"] * 2 if way.startswith("stream") else []
    ending = ["stream.success", "response", "usage", "turn.end", "run.end"]
    assert log.kinds == ["run.start", "turn.start", *deltas, *ending]
    assert log.of(TurnStartContext)[0].query == "Hi"
    assert log.of(ResponseContext)[0].text == "Hello"
    assert outcomes(log) == ["ok"]


@each_wire
def test_async_helpers_and_raw_responses_are_observed(wire, api, log):
    async def main():
        calls, arguments = api(wire, *[HELLO] * 4, sync=False)
        async with calls.stream(**arguments) as stream:
            await stream.until_done()
        async with calls.with_streaming_response.create(**arguments, stream=True) as response:
            assert [item async for item in await response.parse()]
        async with calls.with_streaming_response.create(**arguments, stream=True) as response:
            assert [line async for line in response.iter_lines()]
        await calls.with_raw_response.create(**arguments)
        await calls._client.close()

    asyncio.run(main())
    assert log.text == "Hello" * 3
    assert outcomes(log) == ["ok"] * 4


def test_a_delta_is_emitted_before_the_caller_gets_it(api, log):
    messages, arguments = api("anthropic", Say(("Hel",), stall=True))
    with messages.stream(**arguments) as stream:
        assert next(stream.text_stream) == log.text == "Hel"


def test_deltas_flow_while_the_caller_reads_bytes(api, log):
    calls, arguments = api("chat", Say(("日本🙂",), stall=True))
    with calls.with_streaming_response.create(**arguments, stream=True) as response:
        next(byte for byte in response.iter_bytes(1) if log.text)
    assert (log.text, outcomes(log)) == ("日本🙂", ["cancelled"])


@each_wire
@pytest.mark.parametrize("use_helper", [False, True])
def test_leaving_early_cancels_the_turn_and_its_own_run(use_helper, wire, api, log):
    calls, arguments = api(wire, Say(("Hel",), stall=True))
    with calls.stream(**arguments) if use_helper else calls.create(**arguments, stream=True) as it:
        next(item for item in it if log.text)
    assert [(r.text, r.stop_reason) for r in log.of(ResponseContext)] == [("Hel", "cancelled")]
    assert turn_outcomes(log) == outcomes(log) == ["cancelled"]


def test_a_stream_that_is_dropped_unread_ends_its_run(api, log):
    calls, arguments = api("chat", HELLO)
    calls.create(**arguments, stream=True)
    gc.collect()
    # Where the SDK's stream is in a cycle, the collector frees it, and its events come soon after.
    assert wait_until(lambda: outcomes(log)) == ["cancelled"]


def test_a_raw_response_that_is_dropped_unread_ends_its_run(host, log):
    in_memory(host, []).with_raw_response.create(**ASKED)
    gc.collect()
    assert wait_until(lambda: outcomes(log)) == ["cancelled"]


def test_a_finished_response_is_freed_as_soon_as_one_that_nobody_observes(host):
    def is_freed(host):
        stream = in_memory(host, [sse(*text_reply("openai-chat", "ab")[0])]).create(**ASKED)
        response = weakref.ref(stream.response)
        list(stream)
        del stream
        return response() is None

    gc.disable()
    try:
        assert is_freed(host) == is_freed(None)
    finally:
        gc.enable()


def test_the_chunk_in_hand_at_a_cancellation_is_still_counted(host, log):
    def chunks():
        before, after = text_reply("openai-chat", "ab")
        yield sse(*before)
        run.cancel_token.cancel()
        yield sse(after[-1])

    with host.run() as run, pytest.raises(Cancelled):
        list(in_memory(host, chunks()).create(**ASKED))
    assert [one.input_tokens for one in log.of(UsageContext)] == [5]


def test_a_stream_left_open_ends_with_the_callers_run(api, host, log):
    calls, arguments = api("chat", HELLO)
    with host.run():
        stream = calls.create(**arguments, stream=True)
        next(item for item in stream if log.text)
    assert list(stream)
    assert (turn_outcomes(log), outcomes(log)) == (["cancelled"], ["ok"])
    assert log.kinds[-3:] == ["turn.end", "run.end", "usage"]
    assert log.text == "Hel"


@each_wire
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_in_flight_when_its_run_ends_still_reports_its_usage(stream, wire, api, host, log):
    async def main():
        calls, arguments = api(wire, HELLO, HELLO, sync=False)

        async def call():
            reply = await calls.create(**arguments, stream=stream)
            return [item async for item in reply] if stream else reply

        await call()
        with host.run(run_id="left"):
            task = asyncio.create_task(call())
            while len(log.of(TurnStartContext)) < 2:
                await asyncio.sleep(0)
        await task
        await calls._client.close()

    asyncio.run(main())
    timely, late = log.of(UsageContext)
    assert (late.run_id, log.kinds[-1]) == ("left", "usage")
    assert (late.input_tokens, late.output_tokens) == (timely.input_tokens, timely.output_tokens)


def test_the_text_parts_of_a_query_stay_apart(api, log):
    calls, arguments = api("chat", HELLO)
    parts = [{"type": "text", "text": text} for text in ("two", "words")]
    with contextlib.suppress(Exception):  # the scripted model need not know this question
        calls.create(**arguments | {"messages": [{"role": "user", "content": parts}]})
    assert log.of(TurnStartContext)[0].query == "two words"


@each_wire
@pytest.mark.parametrize("is_being_read", [False, True])
def test_a_stream_can_be_closed_from_another_task(is_being_read, wire, api, host, log):
    async def main():
        calls, arguments = api(wire, Say(("Hel",), stall=True), sync=False)
        stream = await asyncio.create_task(calls.create(**arguments, stream=True))

        async def read():
            async for _ in stream:
                if log.text and not is_being_read:
                    return

        reader = asyncio.create_task(read())
        await until(lambda: log.text)
        await stream.close()
        await asyncio.gather(reader, return_exceptions=True)
        await calls._client.close()

    asyncio.run(main())
    assert turn_outcomes(log) == outcomes(log) == ["cancelled"]
    assert_well_formed(log)


def test_a_stream_that_stops_quietly_before_its_end_is_a_failure(api, model, log):
    calls, arguments = api("chat")
    model.queue(sse(*chat(HELLO)[1][:2]))
    assert len(list(calls.create(**arguments, stream=True))) == 2
    assert turn_outcomes(log) == outcomes(log) == ["StreamError"]


@each_wire
def test_the_sdks_retries_are_attempts_of_one_turn(wire, api, log):
    calls, arguments = api(wire, Refuse(429), Refuse(500), HELLO, retries=2)
    list(calls.create(**arguments, stream=True))
    assert [failure.error[-3:] for failure in log.of(StreamFailureContext)] == ["429", "500"]
    assert [reset.attempt for reset in log.of(AttemptResetContext)] == [2, 3]
    assert (turn_outcomes(log), log.text) == (["ok"], "Hello")
    assert log.of(StreamContext)[0].first_token_ms >= 2  # the clock began before the request


def test_a_reply_that_parse_refuses_keeps_its_usage(api, log):
    pydantic = require("pydantic")
    calls, arguments = api("chat", HELLO)
    with pytest.raises(pydantic.ValidationError):
        calls.parse(**arguments, response_format=pydantic.create_model("Sum", total=int))
    assert log.of(UsageContext)[0].output_tokens == 7
    assert outcomes(log) == ["ValidationError"]


def test_only_that_client_and_its_copies_are_observed_and_only_once(model, host, log):
    client, other = sdk_client("chat", sync=True), sdk_client("chat", sync=True)
    model.script("Hi", *[HELLO] * 3)
    made_before, arguments = resource(client, "chat", "Hi")
    assert observe_client(observe_client(client, host), host) is client
    with host.run():
        made_before.create(**arguments)
        client.with_options(timeout=30).chat.completions.create(**arguments)
        other.chat.completions.create(**arguments)
        model.queue({"object": "list", "data": [{"embedding": [0.5], "index": 0}]})
        client.embeddings.create(model="e", input="Hi")
    assert (turn_outcomes(log), outcomes(log)) == (["ok", "ok"], ["ok"])
    with pytest.raises(ValueError, match="another host"):
        observe_client(client, ObserverHost())


def test_messages_given_as_a_generator_reach_the_server(api, model):
    calls, arguments = api("anthropic", HELLO)
    calls.create(**arguments | {"messages": iter(arguments["messages"])})
    assert model.requests[0].json["messages"] == arguments["messages"]


def test_wrong_arguments_are_named(model, host):
    with pytest.raises(TypeError, match="OpenAI or Anthropic client, not object"):
        observe_client(object(), host)
    with pytest.raises(TypeError, match="ObserverHost, not str"):
        observe_client(sdk_client("chat"), "host")


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_recorded_streams_give_their_known_answers(provider, model, host, log):
    rows = map(json.loads, shared("streams", "expected.jsonl").read_bytes().splitlines())
    rows = [row for row in rows if row["file"].startswith(provider) and row["sdk_confirmed"]]
    assert rows
    client = observe_client(sdk_client(provider, sync=True), host)
    for row in rows[::3]:
        log.reset()
        model.queue(shared("streams", row["file"]))
        calls, arguments = resource(client, row["format"].removeprefix("openai-"), "Hi")
        list(calls.create(**arguments, stream=True))
        (reply,) = log.of(ResponseContext)
        assert (log.text, reply.thinking) == (row["text"], row["thinking"]), row["file"]
        assert [{"name": c.name, "input": c.input} for c in reply.tool_calls] == row["tool_calls"]
        assert outcomes(log) == ["ok"]


def test_importing_the_integrations_loads_no_sdk_or_framework():
    code = "import sys, pyobserver.integrations; print(*{m.split('.')[0] for m in sys.modules})"
    heavy = {"openai", "anthropic", "agents", "langchain_core", "pydantic_ai", "pydantic", "httpx"}
    assert not set(run_python(code).stdout.split()) & {*heavy, "numpy", "psutil", "asyncio"}


@pytest.mark.parametrize(
    ("module", "package"),
    [("langchain", "langchain_core"), ("openai_agents", "agents"), ("pydantic_ai", "pydantic_ai")],
)
def test_a_missing_framework_names_its_extra(module, package):
    code = f"""
        import sys
        sys.modules["{package}"] = None
        try:
            import pyobserver.integrations.{module}
        except ModuleNotFoundError as error:
            print(error)
    """
    assert f".[{module.replace('_', '-')}]" in run_python(code).stdout
