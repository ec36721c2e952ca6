"""Token ids and log probabilities, from an engine's step to every place that keeps a delta."""

import array
import dataclasses
import json
import math
import pickle
import struct
import sys
import tempfile

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pyobserver as po
from pyobserver import TextDeltaContext
from pyobserver.events.columns import columns_of
from pyobserver.testing import EventLog
from tests.hub.helpers import drain

LARGEST_ID = 2**31 - 1
ROW_VALIDATOR = jsonschema.validators.validator_for(po.row_schema())(po.row_schema())
ids = st.integers(0, LARGEST_ID)
logprobs = st.none() | st.floats(allow_nan=False)
deltas = st.tuples(st.text(max_size=20), st.lists(st.tuples(ids, logprobs), max_size=3))


def float32(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def deltas_of(events):
    return [seen.event for seen in events if seen.kind == "text.delta"]


def test_a_context_has_tuples_and_shows_them_only_if_it_has_tokens():
    plain = TextDeltaContext(0, "a")
    assert (plain.token_ids, plain.logprobs) == ((), ())
    assert repr(plain) == "TextDeltaContext(turn=0, delta='a', run_id='')"
    assert json.loads(po.ObservedEvent(plain, "p", 1, 0).to_json())["data"] == {"delta": "a"}
    rich = TextDeltaContext(0, "a", token_ids=np.array([1, 2]), logprobs=[-0.1, None])
    assert (rich.token_ids, rich.logprobs[0]) == ((1, 2), float32(-0.1))
    assert math.isnan(rich.logprobs[1])
    assert "token_ids=(1, 2), logprobs=(-0.1000" in repr(rich)
    assert plain != rich == pickle.loads(pickle.dumps(rich)) == dataclasses.replace(rich)
    assert hash(rich) == hash(dataclasses.replace(rich))
    assert TextDeltaContext(0, "a", token_ids=[1], logprobs=[math.nan]).logprobs == ()
    del rich
    assert TextDeltaContext(0, "b").token_ids == ()


@given(st.lists(deltas, min_size=1, max_size=6), st.booleans(), st.booleans(), st.booleans())
@example([("", [(0, None)])], False, True, True)
def test_every_view_of_a_step_agrees(step, has_ids, has_logprobs, is_hub_alone):
    tokens = [token for _, its in step for token in its]
    expected = [
        TextDeltaContext(
            0,
            text,
            token_ids=[one for one, _ in its if has_ids],
            logprobs=[one for _, one in its if has_logprobs],
        )
        for text, its in step
    ]
    host, log = po.ObserverHost(raise_errors=True), EventLog()
    with tempfile.TemporaryDirectory() as folder:
        hub = po.EventHub(64, arena_bytes=1 << 16, journal=f"{folder}/journal")
        ledger = po.EventLedgerObserver(f"{folder}/ledger")
        turns = [host.run().turn() for _ in step]
        with hub, ledger, hub.subscribe() as typed, hub.subscribe() as by_columns:
            for observer in [hub] if is_hub_alone else [hub, ledger, log]:
                host.register(observer)
            host.text_batch(
                turns,
                [text for text, _ in step],
                token_ids=[one for one, _ in tokens] if has_ids else None,
                logprobs=[one for _, one in tokens] if has_logprobs else None,
                counts=[len(its) for _, its in step],
            )
            events, columns = drain(typed), by_columns.recv_columns()
        views = [events, columns.events(range(len(step))), po.read_events(f"{folder}/journal")]
        views += (
            [] if is_hub_alone else [po.read_ledger(f"{folder}/ledger", strict=True), log.events]
        )
        assert [deltas_of(view) for view in views] == [expected] * len(views)
    assert [seen.run_id for seen in events] == [turn.run.id for turn in turns]
    in_python = po.Columns(columns_of(events))
    for name in "token_ids", "logprobs", "token_offsets":
        np.testing.assert_array_equal(getattr(columns, name), getattr(in_python, name), strict=True)
    for seen in events:
        ROW_VALIDATOR.validate(json.loads(seen.to_json()))


def test_columns_line_tokens_up_with_their_rows(open_hub):
    hub, turn = open_hub()
    with hub.subscribe() as sub:
        for _ in range(3):
            turn.text("plain")
        for number in range(3):
            turn.token("", number, -number)
        turn.usage(1, 1)
        turn.token(delta="é", token_id=np.int64(LARGEST_ID))
        turn.emit(TextDeltaContext(0, "ab", logprobs=[-1, -2]))
        columns = sub.recv_columns()
    assert columns.token_offsets.tolist() == [0, 0, 0, 0, 1, 2, 3, 3, 4, 6]
    assert columns.token_ids.tolist() == [0, 1, 2, LARGEST_ID, -1, -1]
    expected = np.array([0, -1, -2, np.nan, -1, -2], np.float32)
    np.testing.assert_array_equal(columns.logprobs, expected, strict=True)
    assert columns.deltas.decode() == "plain" * 3 + "éab"
    assert pickle.loads(pickle.dumps(columns)).seq.tolist() == [*range(1, 10)]


def test_columns_give_one_code_to_each_of_many_runs(open_hub):
    hub, turn = open_hub()
    host = turn.run.host
    with hub.subscribe() as sub:
        turns = [host.run().turn() for _ in range(3000)]
        for _ in range(2):
            host.text_batch(turns, ["a"] * 3000, token_ids=range(3000))
        columns = sub.recv_columns()
    assert columns.runs == tuple(one.run.id for one in turns)
    assert columns.run[6000:].tolist() == columns.token_ids.tolist() == [*range(3000)] * 2


@pytest.mark.parametrize(
    "make",
    [
        *(lambda values, dtype=dtype: np.array(values, dtype) for dtype in "hiIlqQ"),
        lambda values: np.array(values, ">i4"),
        lambda values: np.repeat(values, 2)[::2],
        lambda values: np.array(values[::-1])[::-1],
        lambda values: array.array("i", values),
        lambda values: list(np.array(values)),
        tuple,
    ],
)
@pytest.mark.parametrize("float_type", ["float16", "float32", "float64", ">f4"])
def test_a_step_takes_any_sequence_or_buffer(host, log, make, float_type):
    turns, numbers = [host.run().turn()] * 2, np.array([-0.5, -1, -2], float_type)
    host.text_batch(
        turns, ["a", ""], token_ids=make([3, 4, 5]), logprobs=numbers, counts=make([2, 1])
    )
    assert [(one.token_ids, one.logprobs) for one in log.of(TextDeltaContext)] == [
        ((3, 4), (-0.5, -1)),
        ((5,), (-2,)),
    ]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"token_ids": [1]}, ValueError, "1 tokens but 2 deltas"),
        ({"logprobs": [0, 0, 0]}, ValueError, "3 tokens but 2 deltas"),
        ({"token_ids": [1, 2], "logprobs": [0]}, ValueError, "2 token_ids but 1 logprobs"),
        ({"token_ids": [], "logprobs": [0, 0]}, ValueError, "0 token_ids but 2 logprobs"),
        ({"token_ids": [1, 2], "counts": [2]}, ValueError, "2 deltas but 1 counts"),
        ({"token_ids": [1, 2], "counts": [2, 1]}, ValueError, "counts add up to 3"),
        ({"token_ids": [1, 2], "counts": [3, -1]}, ValueError, "counts must be from 0"),
        ({"token_ids": np.array([1, -1], "i")}, ValueError, "from 0 to 2147483647, not -1"),
        ({"token_ids": np.array([1, 2**31], "I")}, ValueError, "not 2147483648"),
        ({"token_ids": [1, 2**70]}, ValueError, "not 1180591620717411303424"),
        ({"token_ids": np.zeros((2, 1), int)}, ValueError, "one dimension"),
        ({"token_ids": np.zeros(2)}, TypeError, "token_ids must be of type int"),
        ({"token_ids": [1, True]}, TypeError, "not bool"),
        ({"token_ids": "12"}, TypeError, "a sequence or an array"),
        ({"token_ids": {1, 2}}, TypeError, "not set"),
        ({"logprobs": [0, "1"]}, TypeError, "logprobs must be of type float"),
    ],
)
def test_a_bad_step_is_refused_whole(open_hub, arguments, error, message):
    hub, turn = open_hub()
    with hub.subscribe() as sub:
        with pytest.raises(error, match=message):
            turn.run.host.text_batch([turn, turn], ["a", "b"], **arguments)
        assert drain(sub) == []


def test_a_bad_token_is_refused_even_if_nobody_listens():
    turn = po.ObserverHost().run().turn()
    with pytest.raises(ValueError, match="token_id must be from 0"):
        turn.token("a", -1)
    with pytest.raises(TypeError, match="delta must be a str"):
        turn.token(1, 1)
    with pytest.raises(ValueError, match="2 token_ids but 1 logprobs"):
        TextDeltaContext(0, "a", token_ids=[1, 2], logprobs=[0])


@pytest.mark.parametrize("hubs", [1, 2])
def test_a_step_goes_on_in_order_after_a_delta_that_needs_python(open_hub, hubs):
    hub, turn = open_hub()
    for _ in range(hubs - 1):
        turn.run.host.register(open_hub(name="second")[0])
    texts = ["a", "\ud800", "c"]
    with hub.subscribe() as sub:
        turn.run.host.text_batch([turn] * 3, texts, token_ids=range(6), counts=[1, 2, 3])
        found = [(one.delta, one.token_ids) for one in deltas_of(drain(sub))]
    assert found == [("a", (0,)), ("\ud800", (1, 2)), ("c", (3, 4, 5))]


@pytest.mark.parametrize(("characters", "count"), [(5000, 2), (3, 5000), (5000, 5000)])
def test_a_delta_that_is_too_large_keeps_the_start_of_both_parts(open_hub, characters, count):
    hub, turn = open_hub(16, arena_bytes=4096)
    with hub.subscribe() as sub:
        turn.run.host.text_batch([turn], ["é" * characters], token_ids=range(count), counts=[count])
        [seen] = drain(sub)
    text, kept = seen.event.delta, seen.event.token_ids
    assert seen.truncated
    assert (text, kept) == ("é" * len(text), tuple(range(len(kept))))
    assert len(text) >= min(characters, 300)
    assert len(kept) >= min(count, 80)
    assert 2 * len(text) + 8 * len(kept) <= hub.max_event_bytes


def test_a_record_that_ends_inside_its_tokens_is_an_error_and_a_loss(open_hub, hub_folder):
    hub, turn = open_hub(16, arena_bytes=1024)
    with hub.subscribe() as typed, hub.subscribe() as by_columns:
        turn.token("", 0x12345678)
        turn.token("b", 2)
        [path] = hub_folder.glob("*.ring")
        with path.open("r+b") as file:
            file.seek(file.read().index(b"\x78\x56\x34\x12") + 3)
            file.write(b"\x92")
        for receive in typed.recv, by_columns.recv_columns:
            with pytest.raises(po.HubError, match="damaged"):
                receive()
        assert (typed.recv().missed, by_columns.recv_columns().token_ids.tolist()) == (1, [2])


def test_tokens_leak_nothing(open_hub):
    hub, turn = open_hub()
    turn.run.host.register(type("Watcher", (), {"on_text_delta": lambda self, ctx: None})())

    def blocks_after(rounds):
        for _ in range(rounds):
            turn.token("a", 1000, -1)
            turn.run.host.text_batch([turn], ["b"], token_ids=[1000, 1001], counts=[2])
            typed.recv_batch()
            by_columns.recv_columns().event(0)
        return sys.getallocatedblocks()

    with hub.subscribe() as typed, hub.subscribe() as by_columns:
        assert -blocks_after(3000) + blocks_after(3000) < 1000


def test_redacting_a_delta_takes_its_ids_too(host, tmp_path):
    with po.EventLedgerObserver(tmp_path, redact=po.redact_secrets) as ledger:
        host.register(ledger)
        turn = host.run().turn()
        turn.token("harmless", 1, -1)
        turn.token("sk-" + "a1B2" * 12, 2, -1)
    found = [(one.delta, one.token_ids) for one in deltas_of(po.read_ledger(tmp_path))]
    assert found == [("harmless", (1,)), ("[redacted]", ())]
