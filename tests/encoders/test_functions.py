"""`encode`, `aencode` and `Encoder` themselves. These need no client."""

import asyncio
import json

import pytest

from pyobserver import EventHub, ObserverHost, RunFeed, TextDeltaContext
from pyobserver.encoders import Encoder, aencode, encode
from tests.feed.test_run_feed import collect, in_loop, speak
from tests.support import ROOT, doc_examples, run_python

every_format = pytest.mark.parametrize("format", ["ag-ui", "ai-sdk", "openai-chat"])


def test_the_example_prints_what_its_page_says():
    example = doc_examples("docs/encoders.md")[0]
    assert [run_python(example).stdout] == doc_examples("docs/encoders.md", "output")


@pytest.mark.parametrize("function", [encode, aencode])
def test_bad_arguments_are_refused_at_the_call(function):
    with pytest.raises(ValueError, match="one of ag-ui, ai-sdk, openai-chat, not 'openai'"):
        function([], "openai")
    with pytest.raises(TypeError, match="JSON body, as a dict, not bytes"):
        function([], "ag-ui", request=b"{}")
    with pytest.raises(TypeError, match="not iterable"):
        function(None, "ag-ui")


def test_a_bare_context_is_refused():
    with pytest.raises(TypeError, match=r"must be ObservedEvents.*not TextDeltaContext"):
        list(encode([TextDeltaContext(0, "a")], "ai-sdk"))


@every_format
def test_a_request_of_any_shape_is_harmless(host, log, format):
    speak(host, "r1", "ab")
    plain = list(encode(log.events, format))
    for odd in (None, 0, "", [], [1, {"id": 2}]):
        request = {"messages": odd, "stream_options": odd}
        assert list(encode(log.events, format, request=request)) == plain


@every_format
def test_each_delta_goes_out_at_once_and_nothing_is_read_past_the_end(host, log, format):
    speak(host, "r1", "αβ")
    speak(host, "r2", "γ")
    encoder = Encoder(format)
    chunks = [encoder.add(seen) for seen in log.events]
    assert "α".encode() in chunks[2]
    assert "β".encode() in chunks[3]
    assert encoder.ended
    assert b"".join(chunks[6:]) + encoder.end() == b""

    events = iter(log.events)
    assert list(encode(events, format)) == list(filter(None, chunks))
    assert next(events) is log.events[6]
    assert chunks[5].endswith(b"data: [DONE]\n\n") == (format != "ag-ui")


@every_format
@in_loop
async def test_aencode_gives_the_same_from_a_feed_or_a_list(format):
    host = ObserverHost()
    with EventHub() as hub:
        host.register(hub)
        async with RunFeed(hub.subscribe()) as feed:
            speak(host, "r1", "ab")
            events = await collect(feed.stream("r1"))
            expected = list(encode(events, format))
            assert await collect(aencode(feed.stream("r1"), format)) == expected
    assert await collect(aencode(events[:3], format)) == list(encode(events[:3], format))


@every_format
def test_a_source_that_raises_tells_the_client_first(host, log, format):
    def breaking():
        yield from log.events[:3]
        raise OSError("no disk")

    async def read_async(chunks):
        async for chunk in aencode(breaking(), format):
            chunks.append(chunk)

    speak(host, "r1", "ab")
    chunks, async_chunks = [], []
    with pytest.raises(OSError, match="no disk"):
        chunks.extend(encode(breaking(), format))
    with pytest.raises(OSError, match="no disk"):
        asyncio.run(read_async(async_chunks))
    assert chunks == async_chunks
    assert b'"OSError: no disk"' in chunks[-1]


def test_the_clients_lock_file_suits_any_registry():
    lock = json.loads((ROOT / "tests/encoders/clients/package-lock.json").read_bytes())
    assert "node_modules/ai" in lock["packages"]
    assert [name for name, package in lock["packages"].items() if "resolved" in package] == []
