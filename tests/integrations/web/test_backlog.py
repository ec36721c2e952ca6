"""The history of the stream of all runs: what its clients get, and the memory that it takes."""

import asyncio
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyobserver as po
from tests.support import require

EVENTS = [
    po.TextDeltaContext(0, "é\n\n", run_id="r"),
    po.TextDeltaContext(0, "a", token_ids=[7], run_id="r"),
    po.CustomContext("x", {"a": [1]}, run_id="r"),
    po.ToolPostContext(0, "c", "read", output="x" * 3000, run_id="r"),
]


def new_backlog(max_bytes):
    require("starlette")
    return require("pyobserver.integrations.web.backlog").Backlog(max_bytes, lambda count: None)


def read(backlog, last_id=None, kinds=None):
    """The id and the data of each message of a backlog that has ended."""

    async def text():
        return b"".join([chunk async for chunk in backlog.read(last_id, False, kinds)])

    frames = [frame.split("\n") for frame in asyncio.run(text()).decode().split("\n\n")[:-1]]
    return [(lines[0][4:], json.loads(lines[-1][6:])) for lines in frames]


def counted(messages):
    return sum(("kind" in data) + data.get("missed", 0) for _, data in messages)


@given(
    steps=st.lists(
        st.tuples(st.sampled_from(EVENTS), st.integers(0, 2), st.integers(0, 1), st.booleans()),
        min_size=1,
        max_size=40,
    ),
    max_bytes=st.sampled_from([1, 8000, 30_000, 1 << 20]),
    data=st.data(),
)
def test_each_event_is_received_or_counted_whenever_it_was_encoded(steps, max_bytes, data):
    backlog, rows, seq, total = new_backlog(max_bytes), {}, 0, 0
    backlog.end()
    for event, missed, orphaned, is_read in steps:
        seq, total = seq + 1 + missed, total + 1 + missed + orphaned
        backlog.add([seen := po.ObservedEvent(event, "p q", seq, 0, missed)], orphaned)
        rows[seq] = json.loads(seen.to_json())["data"]
        if is_read:
            assert counted(read(backlog)) == total
    whole = read(backlog)
    assert counted(whole) == total
    got = [(row["seq"], row["data"]) for _, row in whole if "kind" in row]
    assert got == list(rows.items())[len(rows) - len(got) :]
    assert len(got) == len(rows) or max_bytes < 1 << 20
    assert all(name.endswith(f"-{row['seq']}-p%20q") for name, row in whole if "kind" in row)
    place = data.draw(st.integers(0, len(whole) - 1))
    assert read(backlog, whole[place][0]) == whole[place + 1 :]
    others = sum(row.get("kind", "custom") != "custom" for _, row in whole)
    assert counted(read(backlog, kinds=frozenset(["custom"]))) == total - others


def stamped(event, count):
    return [po.ObservedEvent(event, "p", seq, 0) for seq in range(1, count + 1)]


@pytest.mark.parametrize("event", [EVENTS[0], EVENTS[-1]])
def test_events_that_no_client_has_read_are_not_held_a_second_time(event):
    backlog, events = new_backlog(64 << 20), stamped(event, 5000)
    tracemalloc.start()
    try:
        backlog.add(events, 0)
        assert tracemalloc.get_traced_memory()[0] < 100 * len(events)
    finally:
        tracemalloc.stop()


def test_frames_that_were_read_leave_few_small_objects():
    backlog, events = new_backlog(64 << 20), stamped(EVENTS[0], 20_000)
    before = sys.getallocatedblocks()
    backlog.add(events, 0)
    backlog.end()
    assert len(read(backlog)) == len(events)
    # Each keeps two numbers: its place and its seq.
    assert sys.getallocatedblocks() - before < 3 * len(events)


def test_rows_that_outgrow_their_events_still_keep_to_the_budget():
    backlog = new_backlog(1 << 20)
    backlog.add(stamped(po.TextDeltaContext(0, "\0" * 1000), 500), 0)
    backlog.end()
    assert len(read(backlog)) == 500
    backlog.add([], 0)
    assert len(held := read(backlog)) * 6000 < 1 << 20
    assert counted(held) == 500
