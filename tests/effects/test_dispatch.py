import asyncio
import threading
from types import SimpleNamespace

import pytest

from pyobserver import EffectContext
from pyobserver.effects import (
    CutShort,
    Decide,
    Dispatcher,
    Effect,
    Failure,
    Observe,
    Patch,
    Recording,
    WorldObserver,
)
from tests.support import run_python

ASK = Effect("model", {"q": "hi"})


def layer(name, before):
    return SimpleNamespace(name=name, before=before)


def echo(effect, dispatch):
    return effect.request


def letters(effect, dispatch):
    dispatch.origin("acme", "m1")
    yield from "abc"


class Heard(Observe):
    def __init__(self):
        self.calls = []

    def origin(self, origin):
        self.calls.append(("origin", origin))

    def event(self, item):
        self.calls.append(("event", item))

    def stream_error(self, error):
        self.calls.append(("error", str(error)))

    def outcome(self, outcome):
        self.calls.append(("outcome", outcome))

    def discard(self, layer):
        self.calls.append(("discard", layer))


def test_a_record_keeps_the_original_answer_whatever_the_caller_does_to_it(recording):
    request = {"messages": ["hi"]}
    answer = Dispatcher(echo, recording=recording).call(Effect("model", request))
    answer["messages"].append("changed")
    recording.records[0].outcome["messages"].clear()
    [record] = recording.records
    assert record.effect.request == record.outcome == {"messages": ["hi"]}


def test_an_error_is_the_outcome_and_still_reaches_the_caller(recording):
    with pytest.raises(KeyError):
        Dispatcher(lambda effect, _: {}["x"], recording=recording).call(ASK)
    assert recording.records[0].outcome == Failure(KeyError("x"))


def test_items_are_kept_as_they_were_when_pulled(recording):
    def reusing(effect, dispatch):
        item = {}
        for item["n"] in range(2):
            yield item
        yield ValueError("skipped one")
        yield "end"

    assert len(list(Dispatcher(reusing, recording=recording).stream(ASK))) == 4
    [record] = recording.records
    assert record.items == [{"n": 0}, {"n": 1}, Failure(ValueError("skipped one")), "end"]
    assert record.outcome == record.items


def test_without_keep_events_only_the_fold_is_kept():
    recording = Recording(keep_events=False)
    assert list(Dispatcher(letters, recording=recording).stream(ASK)) == ["a", "b", "c"]
    [record] = recording.records
    assert (record.items, record.outcome, record.origin) == ([], "abc", ("acme", "m1"))


def test_an_observer_hears_the_origin_then_the_items_then_one_outcome():
    heard = Heard()
    with Dispatcher(letters).stream(ASK, observe=heard) as stream:
        list(stream)
    events = [("event", letter) for letter in "abc"]
    assert heard.calls == [("origin", ("acme", "m1")), *events, ("outcome", "abc")]


def test_an_observer_cannot_leave_out_origin():
    with pytest.raises(TypeError, match="origin"):
        type("Forgetful", (Observe,), {})()


def test_an_origin_after_the_first_item_is_too_late(recording):
    def late(effect, dispatch):
        yield "a"
        dispatch.origin("acme", "m1")

    list(Dispatcher(late, recording=recording).stream(ASK))
    assert recording.records[0].origin is None


def test_a_failing_observer_harms_neither_the_run_nor_the_record(recording, caplog):
    class Broken(Heard):
        def event(self, item):
            raise RuntimeError("broken")

    stream = Dispatcher(letters, recording=recording).stream(ASK, observe=Broken())
    assert list(stream) == recording.records[0].items == ["a", "b", "c"]
    assert "Broken.event failed" in caplog.text


def test_the_first_resolved_outcome_stays_and_comes_with_the_next_item(recording):
    def painter(effect, dispatch):
        yield "drawing"
        dispatch.resolve({"image": b"\x89PNG"})
        dispatch.resolve("second")
        yield "done"
        yield "usage"

    heard = Heard()
    stream = Dispatcher(painter, recording=recording).stream(ASK, observe=heard)
    next(stream)
    assert recording.records[0].cut_short
    next(stream)
    assert recording.records[0].outcome == stream.outcome == {"image": b"\x89PNG"}
    list(stream)
    assert recording.records[0].items == ["drawing", "done", "usage"]
    assert [call for call in heard.calls if call[0] == "outcome"] == [("outcome", stream.outcome)]


def test_a_snapshot_has_both_an_item_and_its_outcome_or_neither(recording):
    snapshots = []
    reader = threading.Thread(target=lambda: snapshots.extend(recording.records))

    class Slow:
        def __repr__(self):  # runs between the two halves of the step
            reader.start()
            reader.join(0.05)
            return "outcome"

    WorldObserver(ASK, recording=recording).stream_item("last", Slow())
    reader.join()
    assert (snapshots[0].items, snapshots[0].outcome) == (["last"], "outcome")


def test_the_record_holds_the_request_that_the_handler_served(recording, host, log):
    layers = [
        layer("quiet", lambda effect: None),
        layer("cheap", lambda effect: Patch(Effect("model", effect.request | {"model": "s"}))),
    ]
    dispatcher = Dispatcher(echo, layers=layers, recording=recording, witness=host)
    run = host.run()
    host.run()  # with two open, the host could not guess the run
    assert dispatcher.call(ASK, turn=run.turn(), call_id="c1") == {"q": "hi", "model": "s"}
    [record] = recording.records
    assert record.effect.request == {"q": "hi", "model": "s"}
    assert log.of(EffectContext) == [
        EffectContext(record.id, "model", "patched", layer="cheap", turn=0, call_id="c1"),
        EffectContext(record.id, "model", "answered", turn=0, call_id="c1"),
    ]
    assert {event.run_id for event in log.of(EffectContext)} == {run.id}


@pytest.mark.parametrize(
    ("word", "error", "message"),
    [
        (Patch(Effect("tool", {})), ValueError, "must keep the family"),
        ("yes", TypeError, "must return None, Patch"),
        (Decide(PermissionError("denied")), PermissionError, "denied"),
    ],
)
def test_a_layer_that_fails_leaves_no_record(recording, word, error, message):
    with pytest.raises(error, match=message):
        Dispatcher(echo, layers=[layer("odd", lambda _: word)], recording=recording).call(ASK)
    assert recording.records == []


@pytest.mark.parametrize("recording", [Recording(), None])
def test_a_decision_discards_the_record_and_tells_the_witness(recording, host, log):
    cache, heard = layer("cache", lambda effect: Decide("cached")), Heard()
    dispatcher = Dispatcher(pytest.fail, layers=[cache], recording=recording, witness=host)
    assert dispatcher.call(ASK, observe=heard) == "cached"
    assert list(dispatcher.stream(ASK)) == ["cached"]
    assert heard.calls == [("discard", "cache")]
    assert [(e.action, e.layer) for e in log.of(EffectContext)] == [("discarded", "cache")] * 2
    assert recording is None or recording.records == []


def test_adapter_and_published_work_without_a_recording():
    def tool(effect, dispatch):
        dispatch.publish({"for": dispatch.adapter})

    observer = WorldObserver()
    Dispatcher(tool).call(ASK, adapter="ui", observe=observer)
    assert observer.published == observer.published == {"for": "ui"}
    assert observer.adapter_context() == "ui"
    with pytest.raises(ValueError, match="one dispatch"):
        Dispatcher(tool).call(ASK, observe=observer)


@pytest.mark.parametrize("leave", [list, lambda stream: stream.close()])
def test_nothing_changes_a_record_once_its_observation_has_closed(recording, leave):
    kept, observer = [], WorldObserver()

    def handler(effect, dispatch):
        kept.append(dispatch)
        return iter("ab")

    leave(Dispatcher(handler, recording=recording).stream(ASK, observe=observer))
    before = recording.records
    kept[0].origin("late", "late")
    kept[0].publish("late")
    kept[0].resolve("late")
    observer.stream_item("late", "late")
    observer.stream_error(ValueError())
    observer.patch(Effect("model", "late"))
    observer.discard("late")
    assert recording.records == before
    assert (observer.published, observer.observed.origin) == (None, None)


def test_an_item_that_arrives_after_another_thread_closed_is_not_recorded(recording):
    waiting, go = threading.Event(), threading.Event()

    def slow(effect, dispatch):
        yield "a"
        waiting.set()
        go.wait(20)
        yield "late"

    stream = Dispatcher(slow, recording=recording).stream(ASK)
    consumer = threading.Thread(target=list, args=(stream,))
    consumer.start()
    waiting.wait(20)
    stream.close()
    go.set()
    consumer.join()
    assert recording.records[0].outcome == CutShort("a")


def test_dropping_a_stream_ends_its_dispatch(host, log):
    next(Dispatcher(letters, witness=host).stream(ASK))
    assert [event.error for event in log.of(EffectContext)] == [
        "Cancelled: the dispatch was cut short"
    ]


def test_cancelling_a_task_marks_its_records_cut_short(recording):
    async def stalls(effect, dispatch):
        yield "a"
        await asyncio.Event().wait()

    async def consume():
        async for _ in Dispatcher(stalls, recording=recording).astream(ASK):
            pass

    async def main():
        never = Dispatcher(lambda *_: asyncio.Event().wait(), recording=recording)
        tasks = [asyncio.create_task(work) for work in (consume(), never.acall(ASK))]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)

    asyncio.run(main())
    assert [record.outcome for record in recording.records] == [CutShort("a"), CutShort()]


def test_records_are_in_the_order_in_which_tasks_began(recording):
    async def slower_first(effect, dispatch):
        for _ in range(20 - effect.request):
            await asyncio.sleep(0)
        return effect.request

    async def main():
        dispatcher = Dispatcher(slower_first, recording=recording)
        await asyncio.gather(*(dispatcher.acall(Effect("tool", n)) for n in range(20)))

    asyncio.run(main())
    assert [record.outcome for record in recording.records] == list(range(20))


def test_records_are_in_the_order_in_which_threads_began(recording):
    began, gates = threading.Semaphore(0), [threading.Event() for _ in range(8)]

    def held(effect, dispatch):
        began.release()
        gates[effect.request].wait(20)
        return effect.request

    call = Dispatcher(held, recording=recording).call
    threads = [threading.Thread(target=call, args=(Effect("tool", n),)) for n in range(8)]
    for thread in threads:
        thread.start()
        began.acquire()
    for gate, thread in zip(gates[::-1], threads[::-1], strict=True):
        gate.set()
        thread.join()
    assert [record.outcome for record in recording.records] == list(range(8))


def test_an_async_handler_is_refused_by_call():
    async def handler(effect, dispatch):
        pass

    with pytest.raises(TypeError, match="use acall"):
        Dispatcher(handler).call(ASK)


def test_a_request_that_a_layer_changed_in_place_is_recorded_as_served(recording):
    class Seeding:
        name = "seeding"

        def before(self, effect):
            effect.request["seed"] = 1

    dispatcher = Dispatcher(
        lambda effect, _: effect.request, layers=[Seeding()], recording=recording
    )
    assert (
        dispatcher.call(Effect("model", {})) == recording.records[0].effect.request == {"seed": 1}
    )


def test_a_child_can_record_though_it_was_forked_while_a_thread_did():
    run_python("""
    import os, signal, threading, time
    from pyobserver.effects import Dispatcher, Effect, Recording

    class SlowToCopy(dict):
        def items(self):
            copying.set()
            time.sleep(0.3)
            return super().items()

    copying = threading.Event()
    dispatcher = Dispatcher(lambda effect, _: effect.request or SlowToCopy(), recording=Recording())
    threading.Thread(target=dispatcher.call, args=[Effect("model", None)]).start()
    assert copying.wait(20)
    if not os.fork():
        signal.alarm(20)
        os._exit(dispatcher.call(Effect("model", "child")) != "child")
    assert os.wait()[1] == 0
    """)
