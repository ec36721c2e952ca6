"""An exception, or a signal handler, at each bytecode of ours in turn."""

import asyncio
import contextlib
import signal
import sys
import threading
import types
from collections import Counter

import pytest

from pyobserver import (
    BackgroundObserver,
    CustomContext,
    EventHub,
    ObserverHost,
    RequestContext,
    RunEndContext,
    TextDeltaContext,
    current_run,
    deliver,
)
from pyobserver.events.table import KINDS
from pyobserver.testing import EventLog
from tests.interrupting import every_point, timeouts
from tests.support import run_python

ENDS = {"run.start": "run.end", "turn.start": "turn.end", "tool.call": "tool.result"}


def witnessed():
    """`list.append` runs no bytecode, so nothing can interrupt this observer."""
    host, told = ObserverHost(), []
    host.register(types.SimpleNamespace(**{row.callback: told.append for row in KINDS.values()}))
    return host, told


def assert_each_start_has_its_end(told):
    counts = Counter(ctx.kind for ctx in told)
    assert {end: counts[end] for end in ENDS.values()} == {
        end: counts[start] for start, end in ENDS.items()
    }


def work(host):
    with host.run(metadata={"a": [1]}) as run, run.turn("q") as turn:
        turn.text("a")
        with turn.tool("add", {"x": [1]}) as call:
            call.result([2])
        turn.tool("left open", {})
        turn.usage(1, 1)
        raise KeyError("k")


def test_each_start_gets_its_end_and_no_run_stays_current():
    for interruption in every_point():
        host, told = witnessed()
        host.register(EventLog())
        with contextlib.suppress(KeyError), interruption:
            work(host)
            pytest.fail("an exception was swallowed")
        assert told[-1].kind == "run.end"
        assert_each_start_has_its_end(told)
        assert current_run() is None


def test_the_exception_may_come_where_no_with_covers_it():
    def loop(host):
        with host.run() as run, run.turn() as turn, turn.tool("t", {}):
            pass

    for interruption in every_point(within=lambda frame: frame.f_code is loop.__code__):
        host, told = witnessed()
        with interruption:
            loop(host)
        assert current_run() is None, interruption
        host.emit(CustomContext("next", None))
        assert_each_start_has_its_end(told)


def test_an_event_that_waits_its_turn_is_not_lost():
    for interruption in every_point():
        host, told = witnessed()
        echo = CustomContext("echo", {"n": [1]})
        host.register(types.SimpleNamespace(on_text_delta=lambda _, h=host, e=echo: h.emit(e)))
        with interruption:
            host.emit(TextDeltaContext(0, "a"))
        assert told == [TextDeltaContext(0, "a"), echo], interruption


def test_an_observer_is_registered_for_all_kinds_or_none():
    for interruption in every_point(step=7):
        host, told = ObserverHost(), []
        observer = types.SimpleNamespace(on_run_start=told.append, on_run_end=told.append)
        with interruption:
            host.register(observer)
            host.unregister(observer)
        host.run().end()
        assert len(told) == 2 * len(host), interruption


def test_a_handler_may_register_in_the_middle_of_registering():
    def register():
        host.register(types.SimpleNamespace(on_custom=told.append))

    for interruption in every_point(register, step=7):
        host, told = ObserverHost(), []
        with interruption:
            register()
        host.emit(CustomContext("x", None))
        assert len(told) == len(host) == 1 + bool(interruption.where)


def test_the_request_after_an_interrupted_one_leans_only_on_what_was_told():
    ObserverHost().run().turn().request("loads the module")
    for interruption in every_point(step=3):
        host, told = witnessed()
        turn = host.run().turn()
        with interruption:
            turn.request(["a"])
        # On another thread, since this one could take a lock that it has left held.
        other = threading.Thread(target=turn.request, args=[["a", "b"]], daemon=True)
        other.start()
        other.join(10)
        messages = []
        for request in (ctx for ctx in told if type(ctx) is RequestContext):
            messages = messages[: request.kept] + list(request.messages)
        assert messages == ["a", "b"], interruption


@pytest.mark.parametrize("max_queue", [1, 100])
def test_a_background_queue_delivers_or_counts_each_event_and_goes_on(max_queue):
    for interruption in every_point(step=2):
        host, told = witnessed()
        with BackgroundObserver(log := EventLog(), max_queue=max_queue) as background:
            host.register(background)
            with interruption:
                for number in range(2):
                    host.emit(CustomContext("x", {"n": [number]}))
                background.flush(20)
            host.emit(TextDeltaContext(0, "next"))
            assert background.flush(20), interruption
            assert log.text == "next"
            assert len(log.events) + log.missed == len(told), interruption
            assert background.dropped == log.missed


def time_out():
    def handler(signum, frame):
        raise TimeoutError

    handler(signal.SIGALRM, sys._getframe())


def test_a_timeout_reaches_the_loop_and_its_event_the_queue():
    for interruption in every_point(time_out):
        host, timed_out = ObserverHost(), False
        with BackgroundObserver(log := EventLog()) as background:
            host.register(background)
            try:
                with interruption:
                    host.emit(CustomContext("x", {"n": (1, [2])}))
            except TimeoutError:
                timed_out = True
            assert background.flush(20)
        assert (timed_out, host.errors) == (bool(interruption.where), 0), interruption
        assert [seen.event.data for seen in log.events] == [{"n": (1, [2])}]


def test_an_interrupted_close_can_be_repeated():
    for interruption in every_point():
        closed = []
        background = BackgroundObserver(types.SimpleNamespace(close=lambda c=closed: c.append(1)))
        with interruption:
            background.close(20)
        background.close(20)
        assert closed == [1], interruption


def test_async_callbacks_on_the_interrupted_loop_are_made_or_counted():
    class Keeper:
        async def on_text_delta(self, ctx):
            got.append(ctx.delta)

    def in_the_queue(frame):
        return frame.f_code.co_filename.endswith(("mailbox.py", "backlog.py"))

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    for interruption in every_point(within=in_the_queue):
        host, got = ObserverHost(), []
        host.register(background := BackgroundObserver(Keeper(), loop=loop))
        for delta in "abc":
            host.emit(TextDeltaContext(0, delta))
        flushing = loop.create_task(background.aflush(20))
        with interruption:
            loop.run_until_complete(flushing)
        assert loop.run_until_complete(flushing), interruption
        assert len(got) + background.dropped == 3, interruption
        assert got == sorted(set(got))
        loop.run_until_complete(background.aclose(20))
    loop.close()


@pytest.mark.parametrize("leave", ["flush", "close"])
def test_a_handler_may_end_the_run_and_flush_or_close_a_queue(leave):
    def handler():
        run.end(stop_reason="terminated")
        if getattr(background, leave)(20):
            assert log.of(RunEndContext)

    for interruption in every_point(handler, step=3):
        host = ObserverHost()
        host.register(EventLog())
        host.register(background := BackgroundObserver(log := EventLog()))
        run = host.run()
        with interruption:
            run.emit(CustomContext("x", {"n": [1]}))
            background.flush(20)
        background.close(20)
        assert len(log.of(RunEndContext)) == bool(interruption.where), interruption


def test_within_an_observer_flush_fails_and_close_waits_for_the_events(tmp_path):
    def on_signal(*_):
        run.end()
        answers.extend([background.flush(20), hub.flush(20)])
        background.close(20)
        hub.close()

    host, answers = ObserverHost(raise_errors=True), []
    host.register(types.SimpleNamespace(on_custom=lambda _: signal.raise_signal(signal.SIGUSR1)))
    host.register(background := BackgroundObserver(log := EventLog()))
    host.register(hub := EventHub(journal=tmp_path))
    subscription, run = hub.subscribe(), host.run()
    before = signal.signal(signal.SIGUSR1, on_signal)
    try:
        run.emit(CustomContext("x", None))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert answers == [False, False]
    assert log.kinds == [seen.kind for seen in subscription] == ["run.start", "custom", "run.end"]


def test_real_signals_neither_stall_a_queue_nor_lose_an_end():
    run_python("""
        import gc, random, signal
        from pyobserver import BackgroundObserver, ObserverHost, current_run
        from pyobserver.testing import EventLog

        def ctrl_c(*_):
            if armed:
                raise KeyboardInterrupt

        gc.disable()
        random.seed(1)
        signal.signal(signal.SIGALRM, ctrl_c)
        host, log = ObserverHost(), EventLog()
        host.register(background := BackgroundObserver(log, max_queue=10**6))
        for _ in range(300):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1e-4))
                while True:
                    with host.run() as run, run.turn() as turn:
                        turn.tool("t", {"a": [1]})
            except KeyboardInterrupt:
                armed = False
            assert current_run() is None
            host.run().end()
            assert background.flush(20)
            assert log.kinds.count("run.start") == log.kinds.count("run.end")
            log.events.clear()
    """)


def test_deliver_lets_a_handlers_timeout_pass_while_it_waits(monkeypatch):
    observer = types.SimpleNamespace(on_producer_end=lambda producer: None)
    with EventHub() as hub, hub.subscribe() as subscription, timeouts() as handler:

        def recv(self, timeout):
            self.close()
            monkeypatch.undo()
            handler()

        monkeypatch.setattr(type(subscription), "recv", recv)
        with pytest.raises(TimeoutError):
            deliver(subscription, observer)
