# ruff: noqa: E402
import subprocess
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import (
    ObservedEvent,
    RunStartContext,
    TextDeltaContext,
    ThinkingDeltaContext,
    ToolPreContext,
)
from tests.integrations.bridges.helpers import deltas, lost, numbers
from tests.support import python_command, released, require

require("nats")

from pyobserver.integrations.nats import wire
from pyobserver.integrations.nats.consumer import Place, Stored
from pyobserver.integrations.nats.sequencer import Sequencer

ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=8)


def test_a_body_of_version_1_still_reads():
    body = zlib.compress((Path(__file__).parent / "batch_v1.json").read_bytes())
    assert wire.decode(body) == [
        ObservedEvent(RunStartContext(run_id="r1"), "42-ab", 1, 1_000_000_001),
        ObservedEvent(ThinkingDeltaContext(0, "hm", run_id="r1"), "42-ab", 2, 1_000_002_001),
        ObservedEvent(TextDeltaContext(0, "é", run_id="r1"), "42-ab", 3, 1_000_005_001),
    ]
    header = {"Pyobserver": "v=1 after=3 last=9 lost=1 part=ab12.2/3"}
    assert wire.Label.parse(header) == (3, 9, True, "ab12", 2, 3)


@given(st.lists(st.tuples(ANY_TEXT, ANY_TEXT, st.integers(0, 2**63 - 1))), ANY_TEXT)
def test_deltas_cross_exactly(rows, producer):
    events = [
        ObservedEvent(TextDeltaContext(1, text, run_id=run), producer, seq, time_ns)
        for seq, (text, run, time_ns) in enumerate(rows, 1)
    ]
    back = [seen for body, _ in wire.encode(producer, events) for seen in wire.decode(body)]
    assert back == events
    assert [seen.time_ns for seen in back] == [seen.time_ns for seen in events]


def test_the_release_reads_the_text_of_a_batch_with_tokens():
    events = [
        ObservedEvent(TextDeltaContext(0, text, token_ids=[seq], logprobs=[logprob]), "p", seq, 0)
        for seq, (text, logprob) in enumerate([("a", -1), ("b", float("-inf"))], 1)
    ]
    [(body, _)] = wire.encode("p", events)
    assert wire.decode(body) == events
    script = f"""
        from pyobserver.integrations.nats import wire
        print(*(seen.event.delta for seen in wire.decode({body!r})))
    """
    assert subprocess.check_output(python_command(script), **released()) == b"a b\n"


def test_large_integers_and_lone_surrogates_cross_exactly():
    call = ToolPreContext(0, "c", "t", input={"x\udc00": 2**70 + 1})
    events = [ObservedEvent(call, "p", 1, 7, 3, True)]
    [(body, last)] = wire.encode("p", events)
    assert (wire.decode(body), last) == (events, 1)


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"{}", b'{"producer":"p","runs":[],"events":[[1,1,0,0,0,"x"]]}', b"[" * 9999],
)
def test_a_malformed_body_is_a_value_error(text):
    with pytest.raises(ValueError):  # noqa: PT011
        wire.decode(zlib.compress(text))


def stored(ranges, max_bytes):
    """What bridges store that each send the numbers above `after`, up to `last`."""
    messages = []
    for after, last in ranges:
        [(body, _)] = wire.encode("p", deltas(after + 1, last))
        messages += wire.Batch("p", wire.Label(after, last), body).messages(max_bytes)
    return [
        Stored(Place("then", seq), "p", headers, payload, False)
        for seq, (headers, payload) in enumerate(messages, 1)
    ]


@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10))),
    st.sampled_from([wire.HEADER_ROOM + 20, 10_000]),
    st.integers(0, 40),
)
def test_overlapping_batches_add_up_wherever_a_durable_reader_stops(batches, max_bytes, stop):
    ranges = [(0, 1), *((after, after + size) for after, size in batches)]
    messages = stored(ranges, max_bytes)
    sequencer, events = Sequencer("chat", Place("then", 0), {}), []
    for message in messages:
        events += sequencer.read(message)
        if len(events) > stop:
            break
    checkpoint = sequencer.checkpoint(events[stop] if len(events) > stop else None)
    sequencer, events = Sequencer.resume("chat", checkpoint, {}), events[:stop]
    for message in messages[checkpoint["seq"] :]:
        events += sequencer.read(message)
    before = 0
    for place, (seq, missed) in enumerate(numbers(events)):
        assert seq == before + missed + 1 + (checkpoint["carried"] if place == stop else 0)
        before = seq
    assert before == max(last for _, last in ranges)


def test_a_batch_whose_bridge_stopped_half_way_comes_once_from_the_next():
    half = stored([(0, 5)], wire.HEADER_ROOM + 20)[:2]
    assert wire.Label.parse(half[-1].headers).mark == wire.Mark(0)
    [again] = stored([(0, 7)], 10_000)
    sequencer = Sequencer("chat", Place("then", 0), {})
    messages = [*half, again._replace(place=Place("then", 3))]
    assert [seen for one in messages for seen in sequencer.read(one)] == deltas(1, 7)
    assert sequencer.checkpoint(None)["seq"] == 3


def test_producer_lost_stored_twice_is_read_once():
    [(body, _)] = wire.encode("p", [lost()])
    headers = wire.Label(4, 4, True).headers()
    sequencer = Sequencer("chat", Place("then", 0), {})
    reads = [sequencer.read(Stored(Place("then", n), "p", headers, body, False)) for n in (1, 2)]
    assert reads == [[lost()], []]
