import contextlib
import gc
import os
import sys
import threading
import time
import types
import weakref

import pytest

from pyobserver import (
    AttemptResetContext,
    CustomContext,
    EventObserver,
    LoopObserver,
    ObservedEvent,
    ObserverHost,
    TextDeltaContext,
    ThinkingDeltaContext,
    Unknown,
    deliver,
)
from pyobserver.events.table import KIND_OF_TYPE
from pyobserver.testing import EventLog
from tests.samples import EVERY_KIND
from tests.support import require

DELTA = TextDeltaContext(0, "a")


def on_delta(callback):
    return types.SimpleNamespace(on_text_delta=callback)


def raising(error):
    def callback(_):
        raise error

    return on_delta(callback)


def host_of(*observers, **options):
    host = ObserverHost(**options)
    for observer in observers:
        host.register(observer)
    return host


@pytest.mark.parametrize("ctx", EVERY_KIND, ids=lambda ctx: str(ctx.kind))
def test_each_kind_reaches_its_own_callback_alone(ctx):
    calls = []
    methods = {
        row.callback: lambda got, name=row.callback: calls.append((name, got))
        for row in KIND_OF_TYPE.values()
    }
    host = host_of(types.SimpleNamespace(**methods))
    name = KIND_OF_TYPE[type(ctx)].callback
    host.emit(ctx)
    getattr(host, name)(ctx)
    assert calls == [(name, ctx)] * 2


def test_order_is_that_of_registration_and_twice_registered_is_twice_called():
    calls = []
    first, second = on_delta(lambda _: calls.append(1)), on_delta(lambda _: calls.append(2))
    host = host_of(first, second, first)
    host.on_text_delta(DELTA)
    host.unregister(first)
    host.on_text_delta(DELTA)
    assert (calls, len(host)) == ([1, 2, 1, 1, 2], 2)


def test_an_empty_host_is_truthy():
    host = ObserverHost()
    assert (bool(host), host.is_empty(), len(host)) == (True, True, 0)


def test_a_wrong_context_is_refused_even_with_no_observer():
    with pytest.raises(TypeError, match="takes a TextDeltaContext, not ThinkingDeltaContext"):
        ObserverHost().on_text_delta(ThinkingDeltaContext(0, "a"))
    with pytest.raises(TypeError, match=r"expected a context.*not str"):
        ObserverHost().emit("a")


def test_an_error_is_counted_and_logged_once_and_the_rest_are_notified(caplog):
    log = EventLog()
    host = host_of(raising(ValueError("boom")), log)
    for _ in range(100):
        host.on_text_delta(DELTA)
    assert (host.errors, len(log.events), len(caplog.records)) == (100, 100, 1)
    assert "SimpleNamespace raised in on_text_delta" in caplog.text
    assert "boom" in caplog.text


@pytest.mark.parametrize(("error", "raise_errors"), [(KeyboardInterrupt, False), (KeyError, True)])
def test_what_must_be_raised_is_raised_after_the_rest_were_notified(error, raise_errors):
    log = EventLog()
    host = host_of(raising(error()), raising(ValueError()), log, raise_errors=raise_errors)
    for _ in range(2):
        with pytest.raises(error):
            host.on_text_delta(DELTA)
    assert log.text == "aa"


def test_registering_in_a_callback_takes_effect_from_the_next_event():
    late, leaving = EventLog(), EventLog()

    def swap(_):
        host.unregister(leaving)
        host.unregister(swapper)
        host.register(late)

    host = host_of(swapper := on_delta(swap), leaving)
    host.emit(TextDeltaContext(0, "1"))
    host.emit(TextDeltaContext(0, "2"))
    assert (leaving.text, late.text) == ("1", "2")


def test_an_event_from_a_callback_waits_until_the_current_one_has_reached_everyone():
    before, after = EventLog(), EventLog()
    host = host_of(before, on_delta(lambda _: host.emit(CustomContext("echo", 1))), after)
    host.emit(DELTA)
    assert before.kinds == after.kinds == ["text.delta", "custom"]


def test_an_observer_that_answers_itself_for_ever_is_stopped(caplog):
    host = host_of(on_delta(lambda ctx: (host.emit(ctx), host.emit(ctx))))
    host.emit(DELTA)
    assert "seem to be in a loop" in caplog.text


def test_a_thread_inside_a_callback_holds_up_no_other():
    inside, release, log = threading.Event(), threading.Event(), EventLog()
    host = host_of(on_delta(lambda _: (inside.set(), release.wait(20))), log)
    thread = threading.Thread(target=host.emit, args=[DELTA])
    thread.start()
    assert inside.wait(20)
    host.emit(CustomContext("other", 1))
    assert log.kinds == ["custom"]
    release.set()
    thread.join()


def test_order_holds_for_each_of_many_threads():
    log = EventLog()
    host = host_of(on_delta(lambda _: time.sleep(0)), log)

    def emit(turn):
        for number in range(500):
            host.emit(TextDeltaContext(turn, str(number)))

    threads = [threading.Thread(target=emit, args=[turn]) for turn in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for turn in range(8):
        assert [int(c.delta) for c in log.of(TextDeltaContext) if c.turn == turn] == [*range(500)]


def test_an_async_callback_is_refused():
    class Async:
        async def on_response(self, ctx): ...

    with pytest.raises(TypeError, match=r"on_response is async.*BackgroundObserver"):
        host_of(Async())


@pytest.mark.parametrize(
    ("typo", "meant"), [("on_text_detla", "on_text_delta"), ("on_tool_result", "on_tool_post")]
)
def test_a_near_miss_gets_a_warning(typo, meant):
    with pytest.warns(UserWarning, match=f"{typo} is never called: did you mean {meant}"):
        host_of(type("Typo", (LoopObserver,), {typo: lambda self, ctx: None})())


@pytest.mark.parametrize(
    ("wrong", "words"), [(EventLog, "not its class"), (print, "function"), (None, "not None")]
)
def test_what_is_no_observer_is_refused(wrong, words):
    with pytest.raises(TypeError, match=words):
        host_of(wrong)


def test_reset_all_reaches_everyone_despite_an_error():
    log = EventLog()
    host = host_of(types.SimpleNamespace(reset=lambda: 1 / 0), log)
    host.emit(DELTA)
    host.reset_all()
    assert (log.events, host.errors) == ([], 1)


def test_an_inline_event_observer_numbers_and_stamps_events():
    log = EventLog()
    host = host_of(log)
    for _ in range(300):
        before = time.time_ns()
        host.emit(DELTA)
        assert before - 1_000_000 <= log.events[-1].time_ns <= time.time_ns() + 1_000_000
        time.sleep(0.0003 * (len(log.events) % 3 == 0))
    log.on_text_delta(DELTA)
    assert [seen.seq for seen in log.events] == [*range(1, 302)]
    assert {seen.producer.partition("-")[0] for seen in log.events} == {str(os.getpid())}


def test_only_kinds_spares_an_event_observer_the_others():
    class Picky(EventLog):
        only_kinds = ("custom", "new.kind")

    inline, delivered, everything = Picky(), Picky(), EventLog()
    host = host_of(inline, everything)
    for ctx in [*EVERY_KIND, Unknown("other.kind", {})]:
        host.emit(ctx)
    deliver(everything.events, delivered)
    assert inline.kinds == delivered.kinds == ["custom", "new.kind"]


def test_deliver_tells_of_a_loss_first_and_outlives_an_error(caplog):
    calls = []
    observer = types.SimpleNamespace(on_missed=calls.append, on_text_delta=lambda _: 1 / 0)
    events = [ObservedEvent(DELTA, "p", 4, 0, missed=3), ObservedEvent(DELTA, "p", 7, 0, missed=2)]
    deliver(events, observer)
    assert calls == [3, 2]
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(ZeroDivisionError):
        deliver(events, observer, raise_errors=True)


def test_deliver_gives_an_event_observer_the_original_envelope():
    class Keeper(EventObserver):
        def on_event(self, seen):
            self.seen = seen

    seen = ObservedEvent(DELTA, "p", 9, 5)
    deliver([seen], keeper := Keeper())
    assert keeper.seen is seen


def test_an_event_log_keeps_copies_and_drops_voided_text():
    log = EventLog()
    host = host_of(log)
    data = [1]
    for ctx in CustomContext("n", data), DELTA, AttemptResetContext(0), TextDeltaContext(0, "b"):
        host.emit(ctx)
    data.append(2)
    assert (log.of(CustomContext)[0].data, log.text) == ([1], "b")


def test_a_host_in_a_cycle_with_its_observer_is_collected():
    log = EventLog()
    log.host = host_of(log)
    log.turn = log.host.run().turn()
    alive = weakref.ref(log)
    del log
    gc.collect()
    assert alive() is None


def test_dispatch_leaks_no_reference():
    delta = "".join(["de", "lta"])
    host = host_of(raising(ValueError), on_delta(lambda _: None), EventObserver())
    with host.run() as run, run.turn() as turn:
        turn.text(delta)
        gc.collect()
        counts = sys.getrefcount(delta), sys.getrefcount(run.id), sys.getrefcount(TextDeltaContext)
        for _ in range(1000):
            turn.text(delta)
            host.emit(TextDeltaContext(0, delta))
            host.text_batch([turn], [delta])
        gc.collect()
        after = sys.getrefcount(delta), sys.getrefcount(run.id), sys.getrefcount(TextDeltaContext)
    assert after == counts


def test_an_event_that_has_to_wait_is_copied_at_once():
    def count_up(_):
        state = {}
        for state["count"] in range(3):
            host.emit(CustomContext("n", state))

    host = host_of(on_delta(count_up), log := EventLog())
    host.emit(DELTA)
    assert [ctx.data["count"] for ctx in log.of(CustomContext)] == [0, 1, 2]


def test_a_greenlet_that_yields_inside_a_callback_holds_up_no_other():
    greenlet = require("greenlet")
    main, log = greenlet.getcurrent(), EventLog()
    host = host_of(on_delta(lambda _: main.switch()), log)

    def agent():
        with host.run():
            host.emit(DELTA)

    other = greenlet.greenlet(agent)
    other.switch()
    host.emit(CustomContext("meanwhile", 1))
    assert log.kinds == ["run.start", "custom"]
    other.switch()
    assert log.kinds[2:] == ["text.delta", "run.end"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_many_observers_of_a_busy_route_are_each_notified_once_whoever_raises(error):
    class Numbered:
        def __init__(self, number):
            self.number = number

        def on_text_delta(self, ctx):
            told.append(self.number)
            if ctx.delta == str(self.number):
                raise error

    host, told, observers = ObserverHost(), [], [Numbered(number) for number in range(16)]
    for observer in observers:
        host.register(observer)
    for _ in range(2000):
        host.emit(TextDeltaContext(0, "warm"))
    for culprit in (0, 7, 15):
        told.clear()
        with pytest.raises(error) if error is KeyboardInterrupt else contextlib.nullcontext():
            host.emit(TextDeltaContext(0, str(culprit)))
        assert told == list(range(16))
    assert host.errors == 3 * (error is ValueError)
    host.unregister(observers[0])
    told.clear()
    host.emit(TextDeltaContext(0, "a"))
    assert told == list(range(1, 16))
