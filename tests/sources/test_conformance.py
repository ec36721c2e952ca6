"""What every EventReader does, whatever its source."""

import asyncio
import math
import threading
import time
from datetime import datetime, timezone

import pytest

import pyobserver as po
from tests.ledger.helpers import NOON_NS, one_of_each_kind
from tests.sources.drivers import DRIVERS

PATIENCE_S = 20
PRODUCER = "7-0123456789ab"


@pytest.fixture(params=DRIVERS, ids=lambda driver: driver.__name__.lower())
def source(request, tmp_path):
    driver = request.param(tmp_path / "source")
    with driver.cleanup:
        yield driver


def event(seq, missed=0):
    """Even numbers are deltas and odd ones notes. Each third is of the run "b"."""
    run_id = "a" if seq % 3 else "b"
    context = (
        po.CustomContext("note", seq, run_id=run_id)
        if seq % 2
        else po.TextDeltaContext(0, f"é{seq}", run_id=run_id)
    )
    return po.ObservedEvent(context, PRODUCER, seq, NOON_NS + seq * 10**9, missed)


def events(first, last):
    return [event(seq) for seq in range(first, last + 1)]


def numbers(received):
    return [(seen.seq, seen.missed) for seen in received]


def take(reader, count):
    return [reader.recv(PATIENCE_S) for _ in range(count)]


def read_whole(source, stored, **filters):
    source.store(stored)
    reader = source.open(follow=False, **filters)
    source.finish()
    return reader


def rows_of(columns):
    return [columns.event(row) for row in range(len(columns))]


def until_closed(receive):
    received = []
    while True:
        try:
            received += receive()
        except po.HubClosed:
            return received


async def in_async_for(reader):
    async with reader:
        return [seen async for seen in reader]


WAYS = {
    "for": list,
    "next": lambda reader: list(iter(lambda: next(reader, None), None)),
    "async for": lambda reader: asyncio.run(in_async_for(reader)),
    "recv": lambda reader: until_closed(lambda: [reader.recv()]),
    "try_recv": lambda reader: until_closed(lambda: filter(None, [reader.try_recv()])),
    "recv_batch": lambda reader: until_closed(lambda: reader.recv_batch(7)),
    "recv_columns": lambda reader: until_closed(lambda: rows_of(reader.recv_columns(7))),
    "arecv": lambda reader: until_closed(lambda: [asyncio.run(reader.arecv())]),
    "arecv_batch": lambda reader: until_closed(lambda: asyncio.run(reader.arecv_batch(7))),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_reading_gives_every_kind_and_then_ends(source, way):
    stored = [seen.__replace__(producer=PRODUCER) for seen in one_of_each_kind()]
    reader = read_whole(source, stored)
    assert isinstance(reader, po.EventReader)
    assert WAYS[way](reader) == stored
    assert (reader.missed, reader.orphaned, list(reader)) == (0, 0, [])


def test_the_ways_can_be_mixed_and_a_batch_keeps_to_its_limit(source):
    reader = read_whole(source, events(1, 40))
    received = []
    for seen in reader:
        received += [seen, reader.recv(), *(batch := reader.recv_batch(2))]
        assert 1 <= len(batch) <= 2
        if len(received) > 20:
            break
    assert [*received, *reader] == events(1, 40)


def test_columns_hold_the_same_arrays(source):
    source.store([event(1), event(2), event(6, missed=3)])
    columns = source.open().recv_columns(timeout=PATIENCE_S)
    assert (columns.seq.tolist(), columns.missed.tolist()) == ([1, 2, 6], [0, 0, 3])
    assert columns.time_ns.tolist() == [NOON_NS + seq * 10**9 for seq in (1, 2, 6)]
    assert [columns.kinds[code] for code in columns.kind] == ["custom", "text.delta", "text.delta"]
    assert [columns.runs[code] for code in columns.run] == ["a", "a", "b"]
    assert [columns.producers[code] for code in columns.producer] == [PRODUCER] * 3
    assert (columns.turn.tolist(), columns.truncated.any()) == ([-1, 0, 0], False)
    assert (columns.deltas, columns.offsets.tolist()) == ("é2é6".encode(), [0, 0, 3, 6])


def test_tokens_come_through_typed_and_as_columns(source):
    logprobs = [(), (-0.5, -2.0), (-math.inf, math.nan), (-0.25,), ()]
    ids = [(1,), (2, 3), (4, 5), (), ()]
    stored = [
        event(seq).__replace__(event=po.TextDeltaContext(0, "", token_ids=its, logprobs=theirs))
        for seq, (its, theirs) in enumerate(zip(ids, logprobs, strict=True), 1)
    ]
    source.store(stored)
    assert take(source.open(), 5) == stored
    reader, rows, found = source.open(), [], []
    while len(rows) < 5:
        rows += rows_of(columns := reader.recv_columns(timeout=PATIENCE_S))
        found += columns.token_ids.tolist()
    assert (rows, found) == (stored, [1, 2, 3, 4, 5, -1])


def test_a_quiet_source_times_out_and_can_be_read_afterwards(source):
    reader = source.open()
    began = time.monotonic()
    with pytest.raises(TimeoutError, match=r"no event came from .* within 0\.05 s"):
        reader.recv(0.05)
    assert time.monotonic() - began >= 0.05
    with pytest.raises(TimeoutError):
        asyncio.run(reader.arecv(0.01))
    assert reader.try_recv() is None
    assert reader.recv_batch(timeout=0.01) == asyncio.run(reader.arecv_batch(timeout=0.01)) == []
    assert len(reader.recv_columns(timeout=0.01)) == 0
    source.store(events(1, 2))
    assert take(reader, 2) == events(1, 2)


def test_a_waiting_reader_gets_what_comes_and_cancelling_loses_nothing(source):
    reader = source.open()

    async def wait():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(reader.arecv(), 0.02)
        asyncio.get_running_loop().call_later(0.02, source.store, [event(1)])
        return await reader.arecv(PATIENCE_S)

    assert asyncio.run(wait()) == event(1)
    (later := threading.Timer(0.02, source.store, [[event(2)]])).start()
    assert reader.recv(PATIENCE_S) == event(2)
    later.join()


def test_now_leaves_out_what_was_there(source):
    source.store(events(1, 30))
    reader = source.open("now")
    source.store(events(31, 32))
    assert (take(reader, 2), reader.missed) == (events(31, 32), 0)


def test_kinds_and_run_id_filter_and_their_holes_are_no_loss(source):
    reader = read_whole(source, events(1, 20), kinds=[po.EventKind.TEXT_DELTA], run_id="b")
    assert (numbers(reader), reader.missed) == ([(6, 0), (12, 0), (18, 0)], 0)


def test_a_filter_and_the_death_of_a_producer(source):
    death = po.ObservedEvent(po.ProducerLostContext(7), PRODUCER, 3, NOON_NS)
    reader = read_whole(source, [*events(1, 2), death], kinds="custom")
    assert list(reader) == [event(1), *[death] * source.spares_lost]


@pytest.mark.parametrize("form", [float, lambda s: datetime.fromtimestamp(s, timezone.utc)])
def test_since_filters_each_event_by_its_own_time(source, form):
    stored = [*events(1, 4), event(5).__replace__(time_ns=NOON_NS), event(6)]
    reader = read_whole(source, stored, since=form(NOON_NS // 10**9 + 3))
    assert numbers(reader) == [(3, 0), (4, 0), (6, 0)]


def test_losses_are_counted(source):
    stored = [event(1), event(4, missed=2), event(5), event(9, missed=3)]
    reader = read_whole(source, stored)
    assert (list(reader), reader.missed, reader.orphaned) == (stored, 5, 0)


def test_a_filter_hides_no_loss(source):
    stored = [event(1), event(4, missed=2), event(5), event(10, missed=4)]
    reader = read_whole(source, stored, kinds="custom")
    assert (numbers(reader), reader.missed, reader.orphaned) == ([(1, 0), (5, 2)], 6, 4)


@pytest.mark.parametrize("kinds", [None, "custom"])
def test_a_cursor_resumes_after_each_event(source, kinds):
    stored = [*events(1, 14), event(18, missed=3), event(19), event(23, missed=3), event(25, 1)]
    source.store(stored[:5])
    source.store(stored[5:])
    count = sum(kinds in (None, seen.kind) for seen in stored)
    whole = take(source.open(kinds=kinds), count)
    assert sum(seen.missed for seen in whole) == 7
    cursor, resumed = source.open().cursor, []
    for _ in whole:
        with source.open(cursor, kinds=kinds) as reader:
            resumed += take(reader, 1)
        cursor = reader.cursor
    assert resumed == whole
    source.store([event(27, missed=1)])
    assert take(source.open(cursor, kinds=kinds), 1) == [event(27, missed=1)]


def test_the_cursor_of_a_source_that_was_empty_is_before_its_first_event(source):
    cursor = source.open("now").cursor
    source.store(events(1, 30))
    assert take(source.open(cursor), 30) == events(1, 30)


def test_wrong_arguments_are_refused(source):
    for start in (source.foreign_cursor, "newest", ""):
        with pytest.raises(ValueError, match="start must be"):
            source.open(start)
    for options in ({"start": 3}, {"kinds": [3]}, {"run_id": 3}):
        with pytest.raises(TypeError, match="must be"):
            source.open(**options)
    with pytest.raises(ValueError, match="max_events must be at least 1"):
        source.open().recv_batch(0)


@pytest.mark.parametrize("way", ["for", "async for", "recv_batch"])
def test_closing_from_another_thread_ends_a_wait(source, way):
    reader = source.open()
    (closer := threading.Timer(0.05, reader.close)).start()
    assert WAYS[way](reader) == []
    closer.join()


def test_with_closes_at_once_and_leaves_the_place_readable(source):
    source.store(events(1, 5))
    with source.open() as reader:
        take(reader, 2)
    reader.close()
    with pytest.raises(po.HubClosed, match="no more events will come from"):
        reader.try_recv()
    assert (list(reader), reader.missed) == ([], 0)
    assert take(source.open(reader.cursor), 1) == [event(3)]


def test_commit_is_refused_without_a_consumer(source):
    with pytest.raises(po.HubError, match="no place to commit to"):
        source.open().commit()


def test_a_producer_that_closed_is_told_once_and_after_its_events(source):
    source.store(events(1, 3))
    reader = source.open()
    take(reader, 2)
    assert reader.take_ended() == []
    source.finish()
    assert (reader.take_ended(), take(reader, 1)) == ([], [event(3)])
    deadline = time.monotonic() + PATIENCE_S
    while not (ended := reader.take_ended()) and time.monotonic() < deadline:
        assert reader.recv_batch(timeout=0.02) == []
    assert ended == [source.ring_producer or PRODUCER]
    assert (reader.recv_batch(timeout=0.02), reader.take_ended()) == ([], [])
