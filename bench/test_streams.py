"""Reading a model's stream, beside the providers' own SDKs.

The SDKs read from an in-memory transport, one event a chunk, and their requests are made before
the clock starts (but for Gemini's, which waits for the first read). That leaves out the network,
which would flatter `tap`. An observed client also works on the request, so its rows include that.
"""

import asyncio
import io
import re
import time
from types import SimpleNamespace

import pytest

from pyobserver import EventHub, ObserverHost
from pyobserver.integrations import observe_client
from pyobserver.streams import read_sse, tap
from tests.model_server import aws_frames
from tests.streams.recorded import recordings
from tests.streams.sdks import SDKS, Bedrock
from tests.support import require

STREAMS = 12
ROUNDS = 7
TEXT_DELTA = {
    "openai-chat": rb'"content":"\w',
    "openai-responses": rb"output_text\.delta",
    "anthropic": rb"text_delta",
    "gemini": rb'"text":',
}
BEDROCK = "bedrock-converse"
FORMATS = [*TEXT_DELTA, BEDROCK]
pytestmark = pytest.mark.parametrize("length", ["long", "short"])


@pytest.fixture
def run():
    host = ObserverHost()
    with EventHub() as hub:
        host.register(hub)
        with host.run() as run:
            yield run


def replies(format, length):
    """Recorded replies of the format's own provider, each as its events.

    Those are short, some 30 events. A long one repeats the first text delta of one 500 times.
    """
    if format == BEDROCK:
        return bedrock_replies(length)
    own = format.partition("-")[0]
    rows = [row for row in recordings() if row.format == format and row.file.startswith(own + "/")]
    rows = sorted(rows, key=lambda row: row.body.count(b"data:"))[-STREAMS:]
    bodies = [re.findall(rb".+?\r?\n\r?\n", row.body, re.DOTALL) for row in rows]
    if length == "short":
        return bodies
    events, first = next(
        (events, position)
        for events in bodies
        for position, event in enumerate(events[:-1])
        if re.search(TEXT_DELTA[format], event)
    )
    return [events[:first] + [events[first]] * 500 + events[first:]]


def bedrock_replies(length):
    """Each as its frames. The long one is made up, in the manner of the recorded ones."""
    if length == "short":
        rows = [row for row in recordings("more-streams") if row.file.endswith(".bin")]
        return sorted((frames_of(row.body) for row in rows), key=len)[-STREAMS:]
    text = {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": " word"}}}
    usage = {"inputTokens": 5, "outputTokens": 500, "totalTokens": 505}
    end = {"messageStop": {"stopReason": "end_turn"}}, {"metadata": {"usage": usage}}
    return [frames_of(aws_frames({"messageStart": {"role": "assistant"}}, *[text] * 500, *end))]


def frames_of(body):
    source, frames = io.BytesIO(body), []
    while head := source.read(4):
        frames.append(head + source.read(int.from_bytes(head, "big") - 4))
    return frames


def bedrock_sdk(waiting):
    response = require("botocore.awsrequest").AWSResponse

    def respond(request, **_):
        raw = SimpleNamespace(stream=waiting.pop().__iter__, close=int, url=request.url)
        return response(request.url, 200, {}, raw)

    sdk = Bedrock("http://127.0.0.1:1")
    sdk.client.meta.events.register("before-send", respond)
    return sdk


def sdk_for(format, waiting, is_async):
    """The SDK, with a transport that answers each request with the last body in `waiting`."""
    if format == BEDROCK:
        return bedrock_sdk(waiting)
    http = require("httpx" if format == "gemini" else "httpx2")

    async def slowly(events):
        for event in events:
            yield event

    def respond(request):
        content = (slowly if is_async else iter)(waiting.pop())
        return http.Response(200, headers={"content-type": "text/event-stream"}, content=content)

    client = (http.AsyncClient if is_async else http.Client)(transport=http.MockTransport(respond))
    return SDKS[format]("http://127.0.0.1:1", is_async=is_async, http_client=client)


def opener(format, bodies, *, is_async=False, host=None):
    """A function that gives one SDK stream for each body, and opens each when it is asked for."""
    waiting = []
    sdk = sdk_for(format, waiting, is_async)
    if host is not None:
        observe_client(sdk.client, host)

    def open_all():
        waiting.extend(bodies)
        return (sdk.stream() for _ in bodies)

    return open_all


def timed(open_all, read, events, *, with_requests=False):
    def contestant():
        streams = open_all() if with_requests else list(open_all())
        began = time.thread_time_ns()
        for stream in streams:
            read(stream)
        return (time.thread_time_ns() - began) / events

    return contestant


def drain(stream):
    for _ in stream:
        pass


@pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "anthropic"])
def test_read_sse(race, run, format, length):
    bodies = replies(format, length)
    events = sum(map(len, bodies))
    turn = run.turn()
    peer = f"{format.partition('-')[0]} SDK, only iterated"
    race(
        f"read_sse into a hub, {format}, {length} replies, CPU for an event",
        timed(lambda: bodies, lambda body: read_sse(body, turn), events),
        {peer: timed(opener(format, bodies), drain, events)},
        targets={} if format == "anthropic" else {peer: 0.2},
        rounds=ROUNDS,
    )


@pytest.mark.parametrize("format", FORMATS)
def test_tap(race, run, format, length):
    bodies = replies(format, length)
    events = sum(map(len, bodies))
    open_all = opener(format, bodies)
    turn = run.turn()
    race(
        f"tap into a hub, {format}, {length} replies, CPU for an event",
        timed(open_all, lambda stream: drain(tap(stream, turn)), events),
        {"the SDK's stream alone": timed(open_all, drain, events)},
        targets={"the SDK's stream alone": 1.1},
        headline=(10, "the SDK's stream alone")
        if (format, length) == ("openai-chat", "short")
        else None,
        rounds=ROUNDS,
    )


def test_tap_async(race, run, length):
    bodies = replies("openai-chat", length)
    events = sum(map(len, bodies))
    open_all = opener("openai-chat", bodies, is_async=True)
    turn = run.turn()

    async def read(wrap):
        streams = [await opening for opening in open_all()]
        began = time.thread_time_ns()
        for stream in streams:
            async for _ in wrap(stream):
                pass
        return (time.thread_time_ns() - began) / events

    race(
        f"tap into a hub, openai-chat, async, {length} replies, CPU for an event",
        lambda: asyncio.run(read(lambda stream: tap(stream, turn))),
        {"the SDK's stream alone": lambda: asyncio.run(read(lambda stream: stream))},
        targets={"the SDK's stream alone": 1.1},
        rounds=ROUNDS,
    )


@pytest.mark.parametrize("format", FORMATS)
def test_observe_client(race, run, format, length):
    bodies = replies(format, length)
    events = sum(map(len, bodies))

    def calls(host):
        return timed(opener(format, bodies, host=host), drain, events, with_requests=True)

    race(
        f"observe_client into a hub, {format}, {length} replies, CPU for an event",
        calls(run.host),
        {"the SDK's client alone": calls(None)},
        targets={"the SDK's client alone": 1.1},
        rounds=ROUNDS,
    )


def test_observe_client_async(race, run, length):
    bodies = replies("openai-chat", length)
    events = sum(map(len, bodies))

    def calls(host):
        open_all = opener("openai-chat", bodies, is_async=True, host=host)

        async def read():
            began = time.thread_time_ns()
            for opening in open_all():
                async for _ in await opening:
                    pass
            return (time.thread_time_ns() - began) / events

        return lambda: asyncio.run(read())

    race(
        f"observe_client into a hub, openai-chat, async, {length} replies, CPU for an event",
        calls(run.host),
        {"the SDK's client alone": calls(None)},
        targets={"the SDK's client alone": 1.1},
        rounds=ROUNDS,
    )
