import json
import pickle
import sys
import threading
import time
import tracemalloc

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import (
    CustomContext,
    EventHub,
    ObservedEvent,
    ResponseContext,
    TextDeltaContext,
    ThinkingDeltaContext,
    ToolCall,
    ToolPostContext,
    ToolPreContext,
    Unknown,
    deliver,
)
from pyobserver.events import records
from pyobserver.events.truncation import cut_fields
from tests.hub.helpers import drain, numbers, publish
from tests.samples import EVERY_KIND


def test_every_kind_crosses_whole(open_hub):
    hub, turn = open_hub()
    sub = hub.subscribe()
    for ctx in EVERY_KIND:
        turn.emit(ctx)
    events = drain(sub)
    assert [seen.event for seen in events] == EVERY_KIND
    assert [seen.seq for seen in events] == [*range(1, len(EVERY_KIND) + 1)]
    assert {(seen.run_id, seen.missed, seen.truncated) for seen in events} == {("run-1", 0, False)}
    assert all(abs(seen.time_ns - time.time_ns()) < 20e9 for seen in events)


any_text = st.text(st.characters() | st.sampled_from("\0\ud800\udc00🙂"), max_size=40)


@given(st.lists(any_text | st.text("ab", max_size=30)), any_text)
def test_any_string_crosses_by_every_way_in(open_hub, deltas, run_id):
    hub, turn = open_hub(arena_bytes=1 << 16)
    turn = turn.run.host.run(run_id=run_id).turn()
    with hub, hub.subscribe() as sub:
        for delta in deltas:
            turn.thinking(delta)
        for delta in deltas:
            turn.emit(TextDeltaContext(0, delta))
        turn.run.host.text_batch([turn] * len(deltas), deltas)
        events = drain(sub)
    texts = [TextDeltaContext(0, delta) for delta in deltas]
    assert [s.event for s in events] == [ThinkingDeltaContext(0, d) for d in deltas] + texts * 2
    assert all(seen.run_id == turn.run.id for seen in events)


def test_values_that_orjson_would_bend_cross_exactly(open_hub):
    hub, turn = open_hub()
    sub = hub.subscribe()
    for data in 2**70 + 1, {"x\udc00y": "\udc00"}, [float("nan")], {"set": {1}}:
        turn.emit(CustomContext("n", data))
    got = [seen.event.data for seen in drain(sub)]
    assert repr(got) == repr([2**70 + 1, {"x\udc00y": "\udc00"}, ["NaN"], {"set": [1]}])


def test_two_hubs_on_one_host_each_get_everything(open_hub):
    first, turn = open_hub()
    second, _ = open_hub(name="other")
    turn.run.host.register(second)
    subs = first.subscribe(), second.subscribe()
    publish(turn, [1, 2])
    turn.run.host.text_batch([turn], ["3"])
    assert [numbers(drain(sub)) for sub in subs] == [[1, 2, 3]] * 2


def test_a_delta_from_a_callback_waits_its_turn(open_hub):
    hub, turn = open_hub()
    host = turn.run.host
    host.unregister(hub)
    host.register(type("Echo", (), {"on_custom": lambda self, ctx: turn.text("1")})())
    host.register(hub)
    sub = hub.subscribe()
    turn.emit(CustomContext("first", None))
    assert [seen.kind for seen in drain(sub)] == ["custom", "text.delta"]


@pytest.mark.parametrize("capacity", [1, 5, 16, 1000])
def test_it_holds_exactly_the_newest_capacity_events(open_hub, capacity):
    hub, turn = open_hub(capacity)
    publish(turn, range(3000))
    assert numbers(drain(hub.subscribe(start="oldest"))) == [*range(3000 - capacity, 3000)]


def test_a_batch_larger_than_the_ring_is_counted(open_hub):
    hub, turn = open_hub(4)
    sub = hub.subscribe()
    turn.run.host.text_batch([turn] * 100, [str(number) for number in range(100)])
    assert (numbers(drain(sub)), sub.missed) == ([96, 97, 98, 99], 96)


def test_a_payload_up_to_the_limit_crosses_whole_and_a_larger_one_is_cut(open_hub):
    hub, turn = open_hub()
    sub = hub.subscribe()
    assert hub.max_event_bytes >= 1 << 20
    for extra in 0, 1:
        turn.text("x" * (hub.max_event_bytes + extra))
        seen = sub.recv(0)
        assert (len(seen.event.delta), seen.truncated) == (hub.max_event_bytes, bool(extra))
    turn.text("€" * hub.max_event_bytes)
    assert sub.recv(0).event.delta == "€" * (hub.max_event_bytes // 3)


def test_cutting_takes_the_largest_values_and_never_ids(open_hub):
    hub, turn = open_hub(arena_bytes=1 << 14)
    sub = hub.subscribe()
    call_id, large = "c" * 3000, {"path": "a.txt", "text": "é\n" * 50_000, "rows": [*range(9999)]}
    turn.emit(ToolPreContext(0, call_id, "write", input=large))
    seen = sub.recv(0)
    assert (seen.truncated, seen.event.call_id, seen.event.input["path"]) == (
        True,
        call_id,
        "a.txt",
    )
    assert large["text"].startswith(seen.event.input["text"])
    assert len(seen.event.input["text"]) > 500
    assert seen.event.input["rows"][:100] == [*range(100)]

    turn.emit(
        ResponseContext(0, "short", tool_calls=[ToolCall(f"c{n}", "t", large) for n in range(9)])
    )
    response = sub.recv(0).event
    assert response.text == "short"
    assert [call.call_id for call in response.tool_calls] == [f"c{n}" for n in range(9)]


values = st.recursive(
    st.none() | st.integers() | st.floats(0, 1) | st.text(max_size=300),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=8), inner),
)


@given(values, values, st.integers(100, 400))
def test_what_is_cut_fits(first, second, max_bytes):
    cut = cut_fields({"call_id": "c1", "input": first, "output": second}, max_bytes)
    assert len(json.dumps(cut, ensure_ascii=False, separators=(",", ":")).encode()) <= max_bytes
    assert cut["call_id"] == "c1"


def test_an_event_that_cannot_fit_is_dropped_and_readers_are_told(open_hub, caplog):
    hub, turn = open_hub(arena_bytes=1024)
    sub = hub.subscribe()
    turn.emit(ToolPreContext(0, "c" * 2000, "t"))
    turn.text("1")
    assert (hub.dropped, sub.recv(0).missed, sub.missed) == (1, 1, 1)
    assert "raise arena_bytes" in caplog.text


def test_publishing_after_close_is_counted_and_never_raises(open_hub):
    hub, turn = open_hub()
    hub.close()
    hub.close()
    turn.text("a")
    turn.emit(CustomContext("n", 1))
    turn.run.host.text_batch([turn], ["b"])
    assert hub.dropped == 3


def test_a_relayed_event_keeps_its_envelope(open_hub):
    hub, _ = open_hub()
    sub = hub.subscribe()
    events = [ObservedEvent(ctx, "far-é", 40, 1000, missed=2, truncated=True) for ctx in EVERY_KIND]
    deliver(events, hub)
    hub.on_missed(5)
    hub.close()
    assert list(sub) == events
    assert (sub.missed, sub.orphaned) == (2 * len(events) + 5, 5)


def test_a_kind_from_a_newer_producer_arrives_as_unknown():
    event = records.decode("new.kind", 2, "r", b'{"a":1}', "p", 9, 0)
    assert type(event) is Unknown
    assert ObservedEvent.from_json(json.dumps(event.envelope)) == ObservedEvent(event, "p", 9, 0)
    assert (event.envelope["data"], event.turn) == ({"a": 1}, 2)


def test_a_pickled_hub_opens_the_same_name(open_hub):
    hub, _ = open_hub(7)
    with pickle.loads(pickle.dumps(hub)) as twin:
        assert (twin.name, twin.capacity) == ("chat", 7)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"capacity": 0}, ValueError, "capacity must be from 1"),
        ({"capacity": 1.5}, TypeError, "capacity must be an int"),
        ({"capacity": "chat"}, TypeError, "capacity must be an int"),
        ({"arena_bytes": 2**40}, ValueError, "arena_bytes must be from"),
        ({"name": "../x"}, ValueError, "cannot name a hub"),
        ({"name": ""}, ValueError, "cannot name a hub"),
        ({"name": "a\n"}, ValueError, "cannot name a hub"),
        ({"name": 3}, TypeError, "must be a str"),
    ],
)
def test_a_bad_argument_says_what_is_wanted(options, error, words):
    with pytest.raises(error, match=words):
        EventHub(**options)


def test_publishing_never_releases_the_gil(open_hub):
    _, turn = open_hub()
    ready, ran = ToolPreContext(0, "c", "t", input={"a": 1}, run_id="r"), []
    interval, go = sys.getswitchinterval(), threading.Event()
    rival = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    sys.setswitchinterval(100)
    try:
        rival.start()
        go.set()
        for _ in range(100_000):
            turn.text("é")
            turn.run.host.on_tool_pre(ready)
        assert not ran
    finally:
        sys.setswitchinterval(interval)
        rival.join()


def test_memory_stays_flat_over_50_million_events(open_hub):
    hub, turn = open_hub()
    sub, turns, deltas = hub.subscribe(), [turn] * 50_000, ["token"] * 50_000

    def rounds(count):
        for number in range(count):
            turn.run.host.text_batch(turns, deltas)
            turn.emit(CustomContext("n", {"number": number}))
            sub.recv_batch(1000)
            sub.recv_columns(1000)
        memory = psutil.Process().memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    warm, references = rounds(20), sys.getrefcount(deltas[0])
    assert rounds(1000) - warm < 2 << 20
    after = sys.getrefcount(deltas[0])
    assert after == references


def test_a_loss_stays_counted_when_the_record_that_told_of_it_is_overwritten(open_hub):
    hub, _ = open_hub(4)
    sub = hub.subscribe()
    delta = TextDeltaContext(0, "a")
    deliver(
        [ObservedEvent(delta, "far", 501 + n, 0, missed=500 * (n == 0)) for n in range(10)], hub
    )
    assert (len(drain(sub)), sub.missed) == (4, 506)


def test_a_subclass_sees_each_event_before_it_is_published(open_hub):
    class Hushed(EventHub):
        def on_event(self, seen):
            super().on_event(seen.__replace__(event=TextDeltaContext(0, "***")))

    _, turn = open_hub()
    with Hushed() as hub, hub.subscribe() as sub:
        turn.run.host.register(hub)
        turn.text("secret")
        assert sub.recv(0).event.delta == "***"


def test_a_batch_has_one_time_in_every_hub(open_hub):
    (first, turn), (second, _) = open_hub(), open_hub()
    turn.run.host.register(second)
    sub = first.subscribe()
    turn.run.host.text_batch([turn] * 100, ["a"] * 100)
    events = drain(sub)
    assert (len(events), len({seen.time_ns for seen in events})) == (200, 1)


def test_cutting_needs_memory_for_what_is_kept_and_not_for_what_was_given(open_hub):
    hub, turn = open_hub()
    sub, output = hub.subscribe(), {"pages": ["x" * 1_000_000] * 300, "count": 300}
    tracemalloc.start()
    try:
        turn.emit(ToolPostContext(0, "c", "t", output=output, is_error=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    event = sub.recv(0).event
    assert (event.is_error, event.output["count"], peak < 100 << 20) == (True, 300, True)
