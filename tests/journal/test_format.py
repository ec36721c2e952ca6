"""The stored sample of version 1, and the format's page against a reader of its own."""

import itertools
import json
import shutil

import pytest

from pyobserver import EventHub, ObserverHost, read_events
from tests.hub.helpers import numbers, publish
from tests.journal import plain_reader
from tests.journal.helpers import PRODUCER, deaths, read_all, snapshot, write
from tests.ledger.helpers import one_of_each_kind
from tests.support import ROOT, run_python

SAMPLE = ROOT / "tests/journal/samples/format-1"
KINDS_IN_SAMPLE = 32
LONG_RUN, LONG = "a-run-with-an-index", [f"{number:0400}" for number in range(100)]


def make_sample(folder):
    """A relay of every kind, a run long enough for an index, a lost producer, and a consumer."""
    with EventHub(name="relay", journal=folder) as hub:
        for seen in one_of_each_kind()[:KINDS_IN_SAMPLE]:
            hub.on_event(seen)
        hub.on_missed(3)
    with read_events(folder, consumer="billing") as reader:
        list(itertools.islice(reader, 10))
        reader.commit()
    host = ObserverHost(raise_errors=True)
    turn = host.run(run_id=LONG_RUN).turn()
    with EventHub(name="chat", journal=folder) as hub:
        host.register(hub)
        publish(turn, LONG)
    lost = "turn.text('100'); hub.flush(); turn.text('101'); os._exit(0)"
    run_python(PRODUCER + lost, folder)
    read_all(folder)


@pytest.fixture(params=["stored", "new"])
def sample(request, folder):
    if request.param == "stored":
        return shutil.copytree(SAMPLE, folder)
    make_sample(folder)
    return folder


def test_the_sample_opens_whole(sample, caplog):
    before = snapshot(sample)
    events, reader = read_all(sample)
    assert events[:KINDS_IN_SAMPLE] == one_of_each_kind()[:KINDS_IN_SAMPLE]
    rest = events[KINDS_IN_SAMPLE:]
    assert [seen.event.delta for seen in rest[:-1]] == [*LONG, "100", "101"]
    assert (rest[-1].kind, deaths(rest), reader.missed) == ("producer.lost", 1, 3)
    assert read_all(sample, consumer="billing")[0] == events[10:]
    assert numbers(read_all(sample, run_id=LONG_RUN)[0]) == list(range(100))
    assert (snapshot(sample), caplog.text) == (before, "")


def test_a_producer_can_add_to_the_sample(sample):
    cursor = read_all(sample)[1].cursor
    write(sample, [102])
    assert numbers(read_all(sample, start=cursor)[0]) == [102]


def without_nulls(data):
    return {key: value for key, value in data.items() if value is not None}


def test_a_reader_written_from_the_page_agrees_with_ours(sample):
    assert plain_reader.crc(b"123456789") == 0xE3069283
    parts = sorted(sample.glob("*.journal"))
    records = [record for part in parts for record in plain_reader.records(part)]
    assert sum(record.missed for record in records) == 3
    *events, _ = read_all(sample)[0]
    for record, seen in zip([one for one in records if one.kind], events, strict=True):
        turn = getattr(seen.event, "turn", None)
        assert record[:6] == (seen.producer, seen.seq, seen.time_ns, seen.run_id, turn, seen.kind)
        is_delta = seen.kind in ("text.delta", "thinking.delta")
        data = {"delta": record.payload} if is_delta else json.loads(record.payload)
        assert without_nulls(data) == without_nulls(json.loads(seen.to_json())["data"])
    assert list(plain_reader.catalog(sample)) == [(KINDS_IN_SAMPLE + 1, 1), (100, 1), (2, 2)]
    labels = [plain_reader.label(part) for part in parts]
    assert {(label.version, label.journal) for label in labels} == {(1, labels[0].producer)}
    assert [label.hub for label in labels] == ["relay", "chat", "chat", "chat"]


def test_the_index_is_as_the_page_says(sample):
    part = sample / "000002-000000.journal"
    latest_ns = max(record.time_ns for record in plain_reader.records(part))
    keys = tuple(sorted(plain_reader.keys_of(LONG_RUN)))
    whole = 512, part.stat().st_size, 0, 100, latest_ns, 0, keys
    assert list(plain_reader.index(part.with_suffix(".index"))) == [whole]
