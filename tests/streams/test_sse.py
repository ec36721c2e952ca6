"""Framing, endings, and input that is no model stream."""

import asyncio
import contextlib
import gzip
import itertools
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import (
    ObserverHost,
    ResponseContext,
    RunEndContext,
    StreamContext,
    StreamFailureContext,
    TextDeltaContext,
    TurnEndContext,
)
from pyobserver.streams import StreamError, aread_sse, read_sse, tap
from pyobserver.testing import EventLog
from tests.model_server import sse
from tests.streams.recorded import recordings
from tests.streams.wire import (
    FORMATS,
    chat,
    counts,
    gemini,
    outcome,
    read,
    responses,
    text_body,
    text_reply,
)

PIECES = ["日本", "🙂", "a\u2028b\x85"]
TEXT = "".join(PIECES)
SAVED_AS = {
    "as sent": lambda body: body,
    "CRLF": lambda body: body.replace(b"\n", b"\r\n"),
    "CR": lambda body: body.replace(b"\n", b"\r"),
    "BOM": lambda body: b"\xef\xbb\xbf" + body,
    "UTF-16": lambda body: body.replace(b"\n", b"\r\n").decode().encode("utf-16"),
    "no space": lambda body: body.replace(b"data: ", b"data:"),
    "no blank lines": lambda body: body.replace(b"\n\n", b"\n"),
    "no last line end": lambda body: body.removesuffix(b"data: [DONE]\n\n").rstrip(),
    "several data lines": lambda body: body.replace(b', "', b',\r\ndata: "'),
    "curl -i": lambda body: b"HTTP/2 200\r\ncontent-type: text/event-stream\r\n\r\n" + body,
    "keep-alives": lambda body: body.replace(
        b"\n\n", b"\n\n: wait\n\nid: 1\nretry: 9\n\nevent: ping\ndata: now\n\ndata:\n\n", 2
    ),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_body_gives_the_same_events_byte_by_byte_however_it_was_saved(format, way, turn, log):
    body = SAVED_AS[way](text_body(format, PIECES))
    for chunks in ([body], [bytes([byte]) for byte in body]):
        log.reset()
        assert read_sse(chunks, turn).text == TEXT
        assert log.kinds == ["text.delta"] * 3 + ["stream.success", "response", "usage"]
        assert counts(log)[:2] == (5, 7)


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_at_any_byte_splits_no_character(format, turn, log):
    body = text_body(format, PIECES).replace(b"\n", b"\r\n")
    for cut in range(len(body)):
        log.reset()
        read_sse([body[:cut], body[cut:]], turn)
        assert [event.delta for event in log.of(TextDeltaContext)] == PIECES


@pytest.mark.parametrize("kind", [bytearray, memoryview, bytes.decode])
def test_chunks_may_be_any_kind_of_bytes_or_text(kind, turn):
    assert read_sse([kind(text_body("gemini", PIECES))], turn).text == TEXT


DATA = b"data: " + json.dumps(chat(content="x")).encode()


@pytest.mark.parametrize(
    "chunks",
    [
        [DATA + b"\r\n\r\n", DATA + b"\n\n"],
        [DATA + b"\r" + DATA + b"\n\n"],
        [DATA.replace(b", ", b",\r", 1) + b"\n\n"],
        [DATA + b"\r\r", b"\n", DATA + b"\n\n"],
        [b"event: error\n", DATA + b"\n\n"],
        [b"data: [\n", DATA + b"\n\n"],
        [b": ", DATA + b"\n\n"],
        [DATA + b"\n", DATA + b"\n\n", b"event: error\n\n"],
        [DATA[:-1] + b"\n\n"],
        [b"data: [DONE]\r\n\r\n"],
    ],
)
def test_a_chunk_that_looks_like_one_event_reads_as_it_does_within_a_body(chunks):
    def told(source):
        host, log = ObserverHost(), EventLog()
        host.register(log)
        with contextlib.suppress(StreamError):
            read_sse(source, host.run().turn())
        return log.kinds, log.of(ResponseContext), log.of(StreamFailureContext)

    chunks = [sse(chat(content="a")), *chunks, sse(chat("stop"))]
    assert told(chunks) == told(b"".join(chunks))


def test_a_delta_is_emitted_before_the_next_chunk_is_asked_for(turn, log):
    def source():
        yield sse(chat(content="a"))
        assert log.text == "a"
        yield sse(chat("stop"), done=True)
        raise AssertionError("read past the end")

    response = read_sse(source(), turn)
    (success,) = log.of(StreamContext)
    assert (response.model, response.run_id) == ("m", turn.run.id)
    assert 0 <= success.first_token_ms <= success.duration_ms


def test_halves_of_a_character_in_two_deltas_are_joined(turn):
    events = (json.dumps(chat(content=half)) for half in ("\ud83d", "\ude42", "\udc00"))
    body = "".join(f"data: {event}\n\n" for event in events) + "data: [DONE]"
    assert read_sse(body, turn).text == "🙂\udc00"


def test_a_byte_that_is_not_utf8_costs_only_itself(turn):
    assert read_sse(text_body("gemini", ["a?b"]).replace(b"?", b"\xff"), turn).text == "a\ufffdb"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tail", [b"", b'data: {"cho', b"dat"])
def test_a_reply_that_breaks_off_keeps_what_came(format, tail, turn, log):
    with pytest.raises(StreamError, match="broke off") as raised:
        read_sse(sse(*text_reply(format, PIECES)[0]) + tail, turn)
    assert log.kinds[3:5] == ["stream.failure", "response"]
    assert outcome(log) == (TEXT, "error")
    assert [pickle.loads(pickle.dumps(raised.value)).response] == log.of(ResponseContext)


ERROR = {"message": "Overloaded", "type": "busy"}


@pytest.mark.parametrize(
    ("format", "tail"),
    [
        ("openai-chat", sse({"error": ERROR})),
        ("openai-chat", sse({"error": "Overloaded"}, done=True)),
        ("openai-chat", sse({"object": "error", **ERROR})),
        ("openai-chat", sse(chat("error", content="") | {"error": ERROR}, done=True)),
        ("openai-chat", sse({"choices": [{"index": 0, "delta": {"content": ""}, "error": ERROR}]})),
        ("openai-chat", sse(chat(content="") | {"x_groq": {"error": "Overloaded"}})),
        ("openai-chat", sse(chat("stop"), {"error": ERROR})),
        ("openai-chat", b"error: " + json.dumps(ERROR).encode() + b"\n\n"),
        ("openai-chat", b"event: error\ndata: Overloaded\n\n"),
        ("openai-chat", b"event: error\n" + sse({"message": "Overloaded"})),
        ("openai-chat", b"data: Overloaded\n\n" + sse(chat("stop"))),
        ("openai-responses", sse({"type": "error", "code": "busy", "message": "Overloaded"})),
        ("openai-responses", sse(responses("failed", response={"error": ERROR}))),
        ("anthropic", sse({"type": "error", "error": ERROR})),
        ("gemini", sse({"error": ERROR})),
        ("gemini", json.dumps({"error": ERROR}, indent=2).encode()),
    ],
)
def test_an_error_event_fails_the_reply_with_its_message(format, tail, turn, log):
    with pytest.raises(StreamError, match="Overloaded"):
        read_sse(sse(*text_reply(format, PIECES)[0]) + tail, turn)
    (failure,) = log.of(StreamFailureContext)
    assert failure.error.startswith("StreamError: ")
    assert "Overloaded" in failure.error
    assert outcome(log) == (TEXT, "error")


def test_a_failed_reply_announces_no_call_but_shows_it(turn, log):
    call = {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"x'}}
    with pytest.raises(StreamError) as raised:
        read(turn, chat(tool_calls=[call]), chat("error"))
    assert raised.value.response.tool_calls[0].input == '{"x'
    assert log.kinds == ["stream.failure", "response"]


def dropped_after(body):
    yield body
    raise ConnectionResetError("gone")


def test_an_exception_of_the_source_passes_after_the_events(turn, log):
    with pytest.raises(ConnectionResetError):
        read_sse(dropped_after(sse(*text_reply("anthropic", PIECES)[0])), turn)
    assert log.of(StreamFailureContext)[0].error == "ConnectionResetError: gone"
    assert outcome(log) == (TEXT, "error")
    assert counts(log)[:2] == (5, None)


def test_a_reply_stays_complete_if_the_connection_drops_after_its_finish_reason(turn, log):
    with pytest.raises(ConnectionResetError):
        read_sse(dropped_after(sse(chat("stop", content="a"))), turn)
    assert log.kinds == ["text.delta", "stream.success", "response"]


def test_cancelling_says_so_once_at_each_level_and_gives_no_usage(host, log):
    async def source():
        yield sse(*text_reply("openai-chat", PIECES)[0])
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    async def main():
        with host.run() as run, run.turn() as turn:
            await aread_sse(source(), turn)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert log.kinds[5:] == ["stream.failure", "response", "turn.end", "run.end"]
    assert outcome(log) == (TEXT, "cancelled")
    ends = log.of(TurnEndContext) + log.of(RunEndContext)
    assert [end.stop_reason for end in ends] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "empty"),
        (b"hi", "plain text: 'hi'"),
        (b"\x1b[2Jhello\n", r"plain text: '\\x1b"),
        (b"<html><title>502 Bad Gateway</title>", "HTML.*502 Bad Gateway"),
        (json.dumps({"error": ERROR}, indent=1), "JSON error body: Overloaded"),
        (f"HTTP/2 429\r\n\r\n{json.dumps({'error': ERROR})}", "HTTP/2 429.*Overloaded"),
        (json.dumps({"choices": [{"message": {}}]}), "whole openai-chat reply"),
        (json.dumps([gemini({"text": "a"})], indent=1), "alt=sse"),
        (b'{"message":{"content":"a"}}\n{"done":true}\n', "JSON lines"),
        (gzip.compress(text_body("gemini", PIECES), mtime=0), "gzip"),
        (bytes(range(256)), "binary"),
        (sse({"price": 3}), "no known format.*'price'"),
        (b"data: hello\n\n", "not JSON: 'hello'"),
        (itertools.repeat(b"y\n" * 4096), "plain text"),
        (itertools.repeat(bytes(1 << 20)), "binary"),
        (itertools.repeat(sse({"price": "9" * 999})), "no known format"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_input_that_is_no_model_stream_is_described(body, says, turn, log):
    with pytest.raises(StreamError, match=f"not a model stream.*{says}"):
        read_sse(body, turn)
    assert log.kinds == ["stream.failure", "response"]


def test_an_endless_event_is_refused(turn):
    chunks = itertools.chain([b"data: "], itertools.repeat(b"x" * (1 << 20)))
    with pytest.raises(StreamError, match="limit of 64 MiB"):
        read_sse(chunks, turn)


def test_wrong_arguments_say_what_is_wanted(turn):
    with pytest.raises(StreamError, match="format anthropic, but it looks like gemini"):
        read_sse(text_body("gemini", PIECES), turn, "anthropic")
    with pytest.raises(ValueError, match="one of openai-chat"):
        read_sse(b"", turn, "openai")
    with pytest.raises(TypeError, match=r"run\.turn\(\)"):
        read_sse(b"", turn.run)
    with pytest.raises(TypeError, match=r"use tap\(\)"):
        read_sse([chat()], turn)


def places(value):
    """Every (container, key) in parsed JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("format", FORMATS)
@given(chance=st.randoms(use_true_random=True))
def test_values_of_the_wrong_type_never_cost_a_reply_its_end(format, chance):
    row = chance.choice([row for row in recordings() if row.format == format])
    events = [json.loads(line[5:]) for line in row.body.splitlines() if line[:7] == b"data: {"]
    events = events[:4] + events[4:][-8:]
    odd = [None, True, -1, 1.5, 2**70, "", "x", [], [None], [[]], {}, {"type": []}]
    spots = list(places(events))
    for container, key in chance.sample(spots, 1 + len(spots) // 12):
        container[key] = chance.choice(odd)
    host, log = ObserverHost(raise_errors=True), EventLog()
    host.register(log)
    with host.run() as run, run.turn() as turn:
        assert list(tap(events, turn)) == events
    assert log.text == outcome(log)[0]
    assert len(log.of(StreamContext) + log.of(StreamFailureContext)) == 1


def test_lines_without_their_ends_are_named_as_the_cause(turn):
    streams = [row.body for row in recordings() if row.body.count(b"data: {") > 1]
    assert streams
    for body in streams[::10]:
        with pytest.raises(StreamError, match=r"no line ends.*iter_lines"):
            read_sse(body.splitlines(), turn)


def test_one_unended_event_that_quotes_a_stream_is_read(turn):
    choice = {"index": 0, "delta": {"content": "data: {}"}, "finish_reason": "stop"}
    assert read_sse("data: " + json.dumps({"choices": [choice]}), turn).text == "data: {}"
