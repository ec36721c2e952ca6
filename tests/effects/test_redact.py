import dataclasses
import datetime
import json
import re
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import EffectContext, Redactor
from pyobserver.effects import (
    Cassette,
    Dispatcher,
    Effect,
    Recording,
    Replayer,
    ReplayMismatch,
    http_client,
    recorded,
)
from pyobserver.effects.censor import Censor
from pyobserver.tools import ToolContext
from tests.model_server import sse
from tests.support import require, shared

SECRET = 'kélp"4471'
REDACTOR = Redactor(values=[SECRET], fields=["ssn"])
TEXT = f"Use {SECRET} or sk-abcdef0123456789, € {SECRET}"
CLEAN = "Use [redacted] or [redacted], € [redacted]"
ASK = Effect("model", {"prompt": "Hi"})
URL = "http://127.0.0.1/"


@dataclasses.dataclass
class Person:
    name: str
    ssn: object


def cut(whole, size):
    return [whole[at : at + size] for at in range(0, len(whole), size)]


def replayed(items, **options):
    recording = Recording(redact=REDACTOR, **options)
    assert list(Dispatcher(lambda *_: iter(items), recording=recording).stream(ASK)) == items
    return list(Dispatcher(Replayer(recording)).stream(ASK))


def answering(source, chunks, **response):
    httpx2 = require("httpx2")
    reply = httpx2.MockTransport(lambda _: httpx2.Response(200, content=iter(chunks), **response))
    return http_client(source, transport=reply)


@given(st.sets(st.integers(0, len(TEXT))), st.booleans())
def test_a_text_is_redacted_however_it_is_cut(cuts, keep_events):
    ends = sorted(cuts)
    pieces = [TEXT[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    assert "".join(replayed(pieces, keep_events=keep_events)) == CLEAN


@pytest.mark.parametrize("size", [1, 4, 7])
def test_so_are_bytes_and_the_texts_of_interleaved_objects(size):
    assert b"".join(replayed(cut(TEXT.encode(), size))) == CLEAN.encode()
    items = replayed([{"index": n, "text": part} for part in cut(TEXT, size) for n in (0, 1)])
    assert ["".join(item["text"] for item in items[n::2]) for n in (0, 1)] == [CLEAN, CLEAN]


def test_items_that_are_no_pieces_of_one_text_are_redacted_each_alone():
    assert replayed(["Bob", "sk-abcdef0123456789"]) == ["Bob", "[redacted]"]


@pytest.mark.parametrize("size", [1, 5, 1000])
def test_a_secret_across_the_events_of_a_reply_is_gone_and_the_sdk_reads_it(reloaded, size):
    def event(delta, **more):
        return {"id": "c", "choices": [{"index": 0, "delta": delta, **more}]}

    def ask(source):
        sdk = require("openai").OpenAI(
            base_url=URL, api_key="k", http_client=answering(source, cut(body, size))
        )
        messages = [{"role": "user", "content": TEXT}]
        stream = sdk.chat.completions.create(model="m", messages=messages, stream=True)
        deltas = [chunk.choices[0].delta for chunk in stream]
        calls = [call.function.arguments for one in deltas for call in one.tool_calls or ()]
        return "".join(one.content or "" for one in deltas), json.loads("".join(calls))

    arguments = {"ssn": 78051120, "note": SECRET}
    body = sse(
        *(event({"content": one}, logprobs={"bytes": list(one.encode())}) for one in cut(TEXT, 3)),
        *(
            event({"tool_calls": [{"index": 0, "function": {"arguments": one}}]})
            for one in cut(json.dumps(arguments), 3)
        ),
        done=True,
    )
    recording = Recording(redact=REDACTOR)
    assert ask(recording) == (TEXT, arguments)
    loaded = reloaded(recording)
    assert ask(Replayer(loaded)) == (CLEAN, {"ssn": "[redacted]", "note": "[redacted]"})
    [record] = loaded.records
    assert "4471" not in repr(record.effect)
    tokens = re.findall(rb'"bytes": ?(\[.*?])', record.outcome[1])
    spelled = bytes(byte for token in tokens for byte in json.loads(token))
    assert spelled.startswith(b"Use")
    assert b"44" not in spelled


def test_real_replies_without_a_secret_are_stored_as_they_came():
    for provider in "openai", "anthropic":
        body = min(sorted(shared("streams", provider).glob("*.sse")), key=str).read_bytes()
        recording = Recording(redact=Redactor())
        answering(recording, cut(body, 100)).get(URL)
        assert recording.records[0].items[1:] == cut(body, 100)


def test_urls_headers_forms_and_json_are_redacted_and_our_own_names_are_no_fields(reloaded):
    def post(source):
        client = answering(source, [b'{"ssn": 4471, "n": 1}'], headers={"ssn": "4471"})
        return client.post(f"{URL}{quote(SECRET)}?ssn=4471&n=1", data={"ssn": 4471, "q": SECRET})

    recording = Recording(redact=Redactor([SECRET], fields=["ssn", "status", "url", "body"]))
    post(recording)
    assert "4471" not in repr(recording.records)
    response = post(Replayer(reloaded(recording)))
    assert (response.status_code, response.json()) == (200, {"ssn": "[redacted]", "n": 1})


def test_values_keep_their_types(reloaded):
    day = datetime.date(2020, 1, 2)
    answer = (Person(SECRET, day), {1: SECRET.encode(), "ssn": b"\xff1"}, {SECRET: day})
    recording = Recording(redact=REDACTOR)
    Dispatcher(lambda *_: answer, recording=recording).call(ASK)
    assert reloaded(recording).records[0].outcome == (
        Person("[redacted]", "[redacted]"),
        {1: b"[redacted]", "ssn": b"[redacted]"},
        {"[redacted]": day},
    )


def test_errors_the_witness_and_what_a_tool_showed_are_redacted(reloaded, host, log):
    def tool(ctx):
        for piece in cut(TEXT, 3):
            ctx.emit_partial_result("c1", piece, True)
        raise ValueError(TEXT) from OSError(2, SECRET)

    recording, shown = Recording(redact=REDACTOR), []
    with pytest.raises(ValueError, match="4471"):
        recorded(recording, witness=host)(tool)(ToolContext.for_test())
    with pytest.raises(ValueError, match="redacted") as caught:
        recorded(Replayer(reloaded(recording)))(tool)(ToolContext("s", user_event_tx=shown.append))
    assert (str(caught.value), caught.value.__cause__.strerror) == (CLEAN, "[redacted]")
    assert "".join(event.content for event in shown) == CLEAN
    assert log.of(EffectContext)[0].error == f"ValueError: {CLEAN}"


@pytest.mark.parametrize("redact", [REDACTOR, None])
def test_a_conversation_replays_with_or_without_the_redactor(tmp_path, redact):
    look_up = recorded(name="look_up")(lambda query: {"ssn": 78051120})
    chat = recorded(name="chat")(lambda prompt: prompt[-1])

    def converse():
        return chat(f"Mine is {SECRET}?"), chat(f"Found {look_up(SECRET)}!")

    with Cassette(tmp_path / "c", record=True, redact=REDACTOR):
        converse()
    with Cassette(tmp_path / "c", redact=redact) as cassette:
        with pytest.raises(ReplayMismatch, match=r"input\.prompt"):
            chat(f"Yours is {SECRET}?")
        cassette.mismatches.clear()
        assert converse() == ("?", "!")
        with pytest.raises(ReplayMismatch, match="replayed already"):
            look_up(SECRET)
        cassette.mismatches.clear()


def test_the_closest_record_answers_and_the_redactor_makes_matching_exact(reloaded):
    recording = Recording(redact=REDACTOR)
    for prompt in f"A {SECRET}", f"A {SECRET} again":
        recorded(recording, name="echo")(lambda text: text)(prompt)
    loose = recorded(Replayer(reloaded(recording)), name="echo")(lambda text: None)
    assert loose(f"A {SECRET} again") == "A [redacted] again"
    with pytest.raises(ReplayMismatch) as caught:
        recorded(Replayer(recording), name="echo")(lambda text: None)(f"A {SECRET} more")
    assert "4471" not in str(caught.value)


def test_anything_but_a_redactor_is_refused():
    with pytest.raises(TypeError, match="redact must be a Redactor, not list"):
        Recording(redact=[SECRET])


@pytest.mark.parametrize("depth", [70, 300, 5000])
def test_json_that_is_too_deep_to_open_is_redacted_as_text(tmp_path, depth):
    deep, recording = (
        "[" * depth + '"sk-abcdef0123456789"' + "]" * depth,
        Recording(redact=REDACTOR),
    )
    recorded(recording, name="deep")(lambda: deep)()
    recording.save(tmp_path / "deep.jsonl")
    replayed = recorded(Replayer(Recording.load(tmp_path / "deep.jsonl")), name="deep")(lambda: 0)()
    assert replayed == deep.replace("sk-abcdef0123456789", "[redacted]")


def test_streamed_arguments_with_a_secret_number_are_still_json():
    pieces = ['{"ssn": 12345', '6789, "a": 1}']
    sent = Censor(REDACTOR).stream([{"arguments": piece} for piece in pieces])
    assert json.loads("".join(item["arguments"] for item in sent)) == {"ssn": "[redacted]", "a": 1}
