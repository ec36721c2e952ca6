"""What an observer sees from a ledger is what it saw live."""

import json
import tempfile
import typing

from hypothesis import given
from hypothesis import strategies as st

import pyobserver as po
from pyobserver.events.table import KINDS, UNKNOWN
from pyobserver.testing import EventLog
from tests.ledger.helpers import host_of
from tests.support import require

# A high surrogate could meet a low one, and JSON would join the two.
texts = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from('"\\\n\u2028\udc00'))
numbers = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
user_events = st.recursive(
    st.builds(po.Progress, texts)
    | st.builds(po.PartialResult, texts, texts, st.booleans())
    | st.builds(po.Structured, texts, json_values),
    lambda inner: st.builds(po.SubAgent, texts, inner),
    max_leaves=2,
)
BY_ANNOTATION = {
    "None": st.none(),
    "str": texts,
    "int": st.integers(0, 2**31 - 1),
    "float": numbers,
    "bool": st.booleans(),
    "Any": json_values,
    "Sequence[Any]": st.lists(json_values, max_size=2),
    # A delta has as many ids as log probabilities, or none of one of them.
    "Sequence[int]": st.just(()) | st.tuples(*[st.integers(0, 2**31 - 1)] * 2),
    "Sequence[float]": st.just(()) | st.tuples(st.floats(), st.floats()),
    "UserEvent": user_events,
    "Sequence[ToolCall]": st.lists(st.builds(po.ToolCall, texts, texts, json_values), max_size=2),
}


def contexts_of(kind):
    row = KINDS[kind]
    options = {one.name: map(BY_ANNOTATION.get, one.type.split(" | ")) for one in row.fields}
    fields = {name: st.one_of(*each) for name, each in options.items()}
    return st.fixed_dictionaries(fields).map(lambda values: row.context(**values))


deltas = contexts_of("text.delta") | contexts_of("thinking.delta")
any_kind = st.one_of([contexts_of(kind) for kind in KINDS if kind != UNKNOWN])
sequences = st.lists(st.booleans().flatmap(lambda is_delta: deltas if is_delta else any_kind))


@given(sequences, st.sampled_from([None, 600]))
def test_replay_shows_an_observer_what_it_saw_live(events, max_bytes):
    live, replayed = EventLog(), EventLog()
    with tempfile.TemporaryDirectory() as folder:
        with po.EventLedgerObserver(folder, max_bytes=max_bytes) as ledger:
            host = host_of(live, ledger)
            for event in events:
                host.emit(event)
        po.deliver(po.read_ledger(folder, strict=True), replayed, raise_errors=True)
    # repr tells 1 from 1.0 and True, and shows the run.
    assert [(seen.seq, repr(seen.event)) for seen in replayed.events] == [
        (seen.seq, repr(seen.event)) for seen in live.events
    ]


envelopes = st.builds(
    po.ObservedEvent, deltas, texts, st.integers(0, 2**63 - 1), st.integers(-(2**63), 2**63 - 1)
)


@given(st.lists(envelopes, min_size=3))
def test_the_fast_writer_gives_the_bytes_of_to_json(events):
    with tempfile.TemporaryDirectory() as folder:
        with po.EventLedgerObserver(folder) as ledger:
            po.deliver(events, ledger, raise_errors=True)
        assert ledger.path.read_text("utf-8") == "".join(seen.to_json() + "\n" for seen in events)


def validator():
    jsonschema = require("jsonschema")
    return jsonschema.Draft202012Validator(po.row_schema())


@given(any_kind)
def test_every_row_fits_the_schema(event):
    validator().validate(json.loads(po.ObservedEvent(event, "p", 1, 0, 2, True).to_json()))


def test_the_schema_is_valid_and_refuses_wrong_rows():
    check = validator()
    check.check_schema(check.schema)
    row = json.loads(po.ObservedEvent(po.UsageContext(0, 1, None), "p", 1, 0).to_json())
    assert check.is_valid(row)
    assert check.is_valid(row | {"kind": "newer", "data": 1, "more": 2})
    wrong_data = [{"input_tokens": 1}, {"input_tokens": "1", "output_tokens": 1}, None]
    for change in [{"v": 2}, {"seq": "1"}, {"turn": -1}, *({"data": one} for one in wrong_data)]:
        assert not check.is_valid(row | change)
    assert set(po.EventKind) <= check.schema["$defs"].keys()
    assert (
        check.schema["properties"].keys() | {"data"}
        == typing.get_type_hints(po.TrajectoryEvent).keys()
    )
