import collections
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import (
    CustomContext,
    ObservedEvent,
    Structured,
    UserEventContext,
    Verdict,
    to_json_value,
)
from pyobserver.events import jsontext
from pyobserver.events.payload import snapshot
from pyobserver.events.timestamps import format_time, parse_time
from tests.samples import KNOWN
from tests.support import require


@dataclasses.dataclass
class Point:
    x: float
    tags: frozenset


class Colour(enum.Enum):
    RED = "red"


class Hostile:
    def __repr__(self):
        raise RuntimeError


def cycle():
    value = [1]
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (b"\xff\0", "base64:/wA="),
        ({3, 1, 2}, [1, 2, 3]),
        ((1, (2,)), [1, [2]]),
        ([float("nan"), float("inf"), -float("inf")], ["NaN", "Infinity", "-Infinity"]),
        (Point(float("nan"), frozenset("a")), {"x": "NaN", "tags": ["a"]}),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02T03:04:00"),
        (datetime.timedelta(minutes=1), 60.0),
        (decimal.Decimal("1.10"), "1.10"),
        (pathlib.PurePosixPath("/a"), "/a"),
        (Colour.RED, "red"),
        (Verdict.DENIED, "denied"),
        (KeyError("k"), "KeyError: 'k'"),
        (collections.OrderedDict(a=collections.deque([1])), {"a": [1]}),
        ({1: "a", None: "b", (1, 2): "c"}, {"1": "a", "null": "b", "[1,2]": "c"}),
        (np.array([[1.0, np.nan]]), [[1.0, "NaN"]]),
        (np.int8(3), 3),
        (cycle(), [1, "<cycle>"]),
        (Hostile(), "<Hostile>"),
        pytest.param(1 << 20_000, "0x1" + "0" * 5000, id="huge int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_json_cannot_hold_is_converted_by_the_rule(value, expected):
    assert to_json_value(value) == expected
    assert json.loads(jsontext.dumps({"deep": [value]})) == {"deep": [expected]}


def test_a_model_becomes_an_object_of_its_fields():
    pydantic = require("pydantic")

    class Query(pydantic.BaseModel):
        limit: float
        key: pydantic.SecretStr

    converted = to_json_value(Query(limit=float("inf"), key="hunter2"))
    assert converted["limit"] == "Infinity"
    assert "hunter2" not in converted["key"]


def test_keys_that_print_alike_both_stay():
    converted = to_json_value({1: "int", "1": "str"})
    assert converted["1"] == "str"
    assert sorted(converted.values()) == ["int", "str"]


def test_a_value_that_is_used_twice_is_no_cycle():
    shared = {1}
    assert to_json_value([shared, shared]) == [[1], [1]]


def test_nesting_is_cut_at_the_limit():
    value = []
    for _ in range(5000):
        value = [value]
    assert jsontext.dumps(value) == b"[" * 200 + b'"<too deep>"' + b"]" * 200


def test_a_generator_is_not_consumed():
    numbers = iter([1, 2])
    to_json_value(numbers)
    assert list(numbers) == [1, 2]


# A high surrogate is left out: beside a low one, JSON makes them one character.
texts = st.text(st.characters() | st.sampled_from("\udc00\u2028\u2029\x85"))
near_64_bits = st.builds(
    lambda edge, by: edge + by, st.sampled_from([2**63, -(2**63), 2**64]), st.integers(-2, 2)
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | near_64_bits
    | texts
    | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
)


@given(json_values)
def test_json_values_come_back_exactly_from_one_line(value):
    text = jsontext.dumps(value)
    assert len(text.decode().splitlines()) == 1
    assert repr(jsontext.loads(text)) == repr(value)


@pytest.mark.parametrize("number", [2**70 + 1, 2**64, -(2**63) - 1])
def test_a_long_integer_is_exact_wherever_it_stands(number):
    for padding in range(40):
        assert repr(jsontext.loads(b" " * padding + b"[%d]" % number)) == repr([number])


@pytest.mark.parametrize("ctx", KNOWN, ids=lambda ctx: str(ctx.kind))
def test_an_event_equals_what_its_row_reads_back_as(ctx):
    seen = ObservedEvent(ctx, "p", 7, 1_798_189_200_123_456_789, missed=2, truncated=True)
    assert ObservedEvent.from_json(seen.to_json()) == seen
    assert json.loads(seen.to_json())["ts"] == "2026-12-25T09:00:00.123456Z"


def row(**changes):
    base = ObservedEvent(CustomContext("n", 1), "p", 1, 0).to_json()
    return json.dumps(json.loads(base) | changes)


def test_what_a_newer_writer_added_is_no_error():
    assert ObservedEvent.from_json(row(data={"name": "n", "data": 1, "new": 2})).event.data == 1
    newer = row(kind="user.event", data={"event": {"type": "chart", "x": 1}})
    assert ObservedEvent.from_json(newer).event.event == Structured("chart", {"x": 1})


def test_a_row_of_an_unknown_kind_is_written_again_whole():
    text = row(kind="new.kind", extra=[1], turn=4)
    seen = ObservedEvent.from_json(text)
    assert (seen.kind, seen.turn) == ("new.kind", 4)
    assert json.loads(seen.to_json()) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[]", "must be a JSON object"),
        ("{}", "has no 'kind'"),
        (row(v=2, data={}), "format version 2"),
        (row(data={}), "has no 'name'"),
        (row(ts="yesterday"), "ts must be a time"),
        (row(seq="1"), "wrong type"),
        (row(turn=-1), "turn must be from 0"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_refused_with_the_cause(text, words):
    with pytest.raises(ValueError, match=words):
        ObservedEvent.from_json(text)


@pytest.mark.parametrize(
    "text",
    ["2026-12-25T09:00:00.5Z", "2026-12-25 10:30:00,5000000+01:30", "2026-12-25T04:00:00.500-05"],
)
def test_other_spellings_of_a_time_are_read(text):
    assert format_time(parse_time(text)) == "2026-12-25T09:00:00.500000Z"


def test_a_snapshot_keeps_our_wrappers_around_what_cannot_be_copied():
    data = {"lock": threading.Lock(), "items": [1]}
    copy = snapshot(UserEventContext(Structured("s", data), run_id="r"))
    data["items"].append(2)
    assert (copy.run_id, copy.event.name, copy.event.data["items"]) == ("r", "s", [1])


def test_a_value_past_the_limit_costs_no_later_field(monkeypatch):
    monkeypatch.setattr("pyobserver.events.convert.MAX_JSON_VALUES", 100)
    row = to_json_value({"data": {"output": [*range(1000)], "is_error": True}, "missed": 2})
    assert (row["data"]["output"][-1], row["data"]["is_error"], row["missed"]) == (
        "<too large>",
        True,
        2,
    )


def test_each_node_of_a_graph_is_written_once():
    nodes = [{"id": number} for number in range(30)]
    for node in nodes:
        node["peers"] = [other for other in nodes if other is not node]
    assert jsontext.dumps(nodes[0]).count(b'"id"') == 30


def test_a_value_that_doubles_at_each_level_is_cut_at_the_limit():
    value = [1]
    for _ in range(60):
        value = [value, value]
    assert b"<too large>" in jsontext.dumps(value)
