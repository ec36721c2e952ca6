import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobserver.effects import (
    CutShort,
    Dispatcher,
    Effect,
    Recording,
    ReplayCutShort,
    Replayer,
    ReplayMismatch,
    WorldObserver,
    replayer,
)

ASK = Effect("model", {"q": "hi"})


def numbered(*requests, family="model"):
    """A recording whose answers count from 0."""
    recording, answers = Recording(), iter(range(len(requests)))
    for request in requests:
        Dispatcher(lambda *_: next(answers), recording=recording).call(Effect(family, request))
    return recording


def ask(replay, request, family="model"):
    return Dispatcher(replay).call(Effect(family, request))


def test_a_stream_that_stays_open_gives_its_chunk_at_once_and_closing_marks_it(recording, reloaded):
    def stays_open(effect, dispatch):
        dispatch.origin("acme", "m1")
        yield "chunk"
        pytest.fail("read ahead of the consumer")

    with Dispatcher(stays_open, recording=recording).stream(ASK) as stream:
        assert next(stream) == "chunk"
    loaded = reloaded(recording)
    assert loaded.records[0].outcome == CutShort("chunk")
    replayed = Dispatcher(Replayer(loaded)).stream(ASK)
    assert (next(replayed), replayed.origin) == ("chunk", ("acme", "m1"))
    with pytest.raises(ReplayCutShort, match="record 1 was cut short"):
        next(replayed)
    assert replayed.outcome == CutShort("chunk")


@pytest.mark.parametrize(("keep_events", "items"), [(True, ["a", "b", "c"]), (False, ["abc"])])
def test_three_deltas_and_a_connection_error_replay_as_such(reloaded, keep_events, items):
    def breaks(effect, dispatch):
        yield from "abc"
        raise ConnectionResetError(104, "reset by peer")

    recording, seen = Recording(keep_events=keep_events), []
    with pytest.raises(ConnectionResetError):
        list(Dispatcher(breaks, recording=recording).stream(ASK))
    with pytest.raises(ConnectionResetError, match=r"\[Errno 104\] reset by peer") as caught:
        seen.extend(Dispatcher(Replayer(reloaded(recording))).stream(ASK))
    assert (seen, caught.value.errno) == (items, 104)


def test_integers_beyond_64_bits_match_their_own_records(reloaded):
    replay = Replayer(reloaded(numbered({"n": 2**70}, {"n": 2**70 + 1})))
    assert [ask(replay, {"n": 2**70 + 1}), ask(replay, {"n": 2**70})] == [1, 0]


def test_values_that_python_calls_equal_are_different_requests():
    replay = Replayer(numbered(1, 1.0, True, "1", None, float("nan"), b"1"))
    asked = [b"1", float("nan"), None, "1", True, 1.0, 1]
    assert [ask(replay, request) for request in asked] == [6, 5, 4, 3, 2, 1, 0]


def test_key_order_and_tuples_make_no_difference():
    replay = Replayer(numbered({"a": [1], "b": {1: "x", 2: "y"}}))
    assert ask(replay, {"b": {2: "y", 1: "x"}, "a": (1,)}) == 0


def test_equal_requests_replay_in_recorded_order_and_only_once():
    replay = Replayer(numbered("a", "b", "a"))
    assert [ask(replay, request) for request in "baa"] == [1, 0, 2]
    with pytest.raises(ReplayMismatch, match="replayed already"):
        ask(replay, "a")


def test_threads_each_get_a_record_of_their_own():
    replay = Replayer(numbered(*["same"] * 200))
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: ask(replay, "same"), range(200))) == list(range(200))


def test_a_mismatch_shows_the_first_path_against_the_nearest_record_and_uses_none():
    near = {"model": "b", "messages": [{"role": "user", "content": "x" * 500 + "Paris"}]}
    replay = Replayer(numbered({"model": "a", "messages": []}, near))
    with pytest.raises(ReplayMismatch, match=r'recorded …x+Paris", asked …x+Rome"') as caught:
        ask(replay, {"model": "b", "messages": [{"role": "user", "content": "x" * 500 + "Rome"}]})
    assert (caught.value.nearest, caught.value.path) == ("2", "messages[0].content")
    assert replay.mismatches == [caught.value]
    assert ask(replay, near) == 1


def test_matching_by_order_looks_at_the_family_alone():
    replay = Replayer(numbered("a", "b"), match="order")
    with pytest.raises(ReplayMismatch, match="is of family 'model'"):
        ask(replay, "a", family="tool")
    assert [ask(replay, "x"), ask(replay, "y")] == [0, 1]


@pytest.mark.parametrize(
    "ignore", [["user", "messages.*.id"], ["user", "messages[0].id"], ["user", "**.id"]]
)
def test_ignored_fields_may_differ_or_be_absent(ignore):
    replay = Replayer(numbered({"user": 1, "messages": [{"id": 1, "text": "a"}]}), ignore=ignore)
    with pytest.raises(ReplayMismatch, match=r"messages\[0\].text"):
        ask(replay, {"messages": [{"id": 2, "text": "b"}]})
    assert ask(replay, {"messages": [{"id": 2, "text": "a"}]}) == 0


def test_unused_records_can_be_asserted():
    replay = Replayer(numbered("a", "b"))
    ask(replay, "a")
    with pytest.raises(AssertionError, match='record 2: model "b"'):
        replay.assert_all_used()
    ask(replay, "b")
    replay.assert_all_used()


@pytest.mark.parametrize("match", ["request", "order"])
def test_calls_made_inside_a_handler_are_not_expected_again(recording, reloaded, match):
    def nesting(effect, dispatch):
        return dispatcher.call(ASK) if effect.family == "tool" else dispatch.id

    dispatcher = Dispatcher(nesting, recording=recording)
    live = [dispatcher.call(effect) for effect in (Effect("tool", 1), ASK)]
    replay = Replayer(reloaded(recording), match=match)
    assert [ask(replay, 1, "tool"), ask(replay, ASK.request)] == live == ["2", "3"]
    assert replay.unused == []


@pytest.mark.parametrize("keep_events", [True, False])
def test_what_was_resolved_and_published_is_replayed(reloaded, keep_events):
    def painter(effect, dispatch):
        yield "drawing"
        dispatch.publish({"preview": b"\xff"})
        dispatch.resolve({"image": b"\x89PNG"})

    recording, observer = Recording(keep_events=keep_events), WorldObserver()
    list(Dispatcher(painter, recording=recording).stream(ASK))
    stream = Dispatcher(Replayer(reloaded(recording))).stream(ASK, observe=observer)
    assert list(stream) == (["drawing"] if keep_events else [{"image": b"\x89PNG"}])
    assert (stream.outcome, observer.published) == ({"image": b"\x89PNG"}, {"preview": b"\xff"})


def test_an_error_that_was_yielded_is_yielded_again(recording, reloaded):
    list(Dispatcher(lambda *_: ["a", ValueError("odd")], recording=recording).stream(ASK))
    replayed = Dispatcher(Replayer(reloaded(recording))).stream(ASK)
    assert list(map(repr, replayed)) == ["'a'", "ValueError('odd')"]


@pytest.fixture
def slow_recording(recording):
    def slow(effect, dispatch):
        yield "a"
        time.sleep(0.05)
        yield "b"

    list(Dispatcher(slow, recording=recording).stream(ASK))
    return recording


def test_a_stream_replays_without_waiting_unless_asked(slow_recording, monkeypatch):
    monkeypatch.setattr(replayer.time, "sleep", pytest.fail)
    assert list(Dispatcher(Replayer(slow_recording)).stream(ASK)) == ["a", "b"]


def test_a_paced_stream_keeps_the_recorded_times(slow_recording):
    began = time.monotonic()
    assert list(Dispatcher(Replayer(slow_recording, pace=True)).stream(ASK)) == ["a", "b"]
    assert time.monotonic() - began >= 0.049


def test_a_paced_async_stream_does_not_block_the_loop(slow_recording, monkeypatch):
    async def replay():
        stream = Dispatcher(Replayer(slow_recording, pace=True)).astream(ASK)
        return [item async for item in stream]

    monkeypatch.setattr(replayer.time, "sleep", pytest.fail)
    began = time.monotonic()
    assert asyncio.run(replay()) == ["a", "b"]
    assert time.monotonic() - began >= 0.049


@pytest.mark.parametrize(("returned", "expected"), [("short", "short"), (None, "whole")])
def test_a_call_that_resolved_replays_what_its_caller_got(recording, reloaded, returned, expected):
    def handler(effect, dispatch):
        dispatch.resolve("whole")
        return returned

    again = Recording()
    assert Dispatcher(handler, recording=recording).call(ASK) == expected
    assert Dispatcher(Replayer(reloaded(recording)), recording=again).call(ASK) == expected
    assert recording.records[0].outcome == again.records[0].outcome == "whole"
