import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import (
    BackgroundObserver,
    CustomContext,
    ObservedEvent,
    ObserverHost,
    TextDeltaContext,
    Unknown,
    deliver,
)
from pyobserver.testing import EventLog
from tests.support import wait_until


def behind_host(obs, **options):
    host, background = ObserverHost(), BackgroundObserver(obs, **options)
    host.register(background)
    return host, background


def say(host, deltas):
    for delta in deltas:
        host.emit(TextDeltaContext(0, str(delta)))


class HeldLog(EventLog):
    """Stays in its first event until it is released."""

    def __init__(self, release):
        super().__init__()
        self.release, self.entered, self.calls = release, threading.Event(), []

    def on_event(self, seen):
        self.entered.set()
        self.release.wait()
        super().on_event(seen)

    def reset(self):
        self.calls.append(f"reset after {self.text}")

    def close(self):
        self.calls.append(f"close after {self.text}")


def held(release, **options):
    host, background = behind_host(log := HeldLog(release), **options)
    say(host, "_")
    assert log.entered.wait(20)
    return host, background, log


class AsyncKeeper:
    def __init__(self):
        self.calls, self.loops = [], set()

    async def on_text_delta(self, ctx):
        self.loops.add(asyncio.get_running_loop())
        self.calls.append(f"<{ctx.delta}")
        await asyncio.sleep(3600 if ctx.delta == "hang" else 0)
        self.calls.append(f"{ctx.delta}>")

    def reset(self):
        self.calls.append("reset")

    async def close(self):
        self.calls.append("close")


def test_events_are_copied_and_stamped_as_they_enter(release):
    host, background, log = held(release)
    data = {"n": [1]}
    host.emit(CustomContext("x", data))
    data["n"].append(2)
    time.sleep(0.05)
    released = time.time_ns()
    assert not background.flush(0)
    release.set()
    assert background.flush(20)
    assert log.events[1].event.data == {"n": [1]}
    assert log.events[1].time_ns < released - 40e6


def test_a_slow_observer_loses_the_oldest_and_is_told(release, caplog):
    host, background, log = held(release, max_queue=3)
    say(host, range(10))
    release.set()
    assert background.flush(20)
    assert (log.text, log.missed, background.dropped) == ("_789", 7, 7)
    assert [(seen.seq, seen.missed) for seen in log.events] == [(1, 0), (9, 7), (10, 0), (11, 0)]
    assert "queue is full" in caplog.text


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3))), st.integers(1, 5))
def test_losses_from_upstream_and_here_are_each_told_once(stream, max_queue):
    events, last_seq = [], dict.fromkeys("abc", 0)
    for producer, missed in stream:
        last_seq[producer] += missed + 1
        events.append(
            ObservedEvent(TextDeltaContext(0, ""), producer, last_seq[producer], 5, missed)
        )
    _, background, log = held(release := threading.Event(), max_queue=max_queue)
    deliver(events, background)
    background.on_missed(100)
    release.set()
    background.close(20)

    assert len(log.events[1:]) + log.missed == sum(last_seq.values()) + 100
    reached = dict.fromkeys("abc", 0)
    for seen in log.events[1:]:
        assert seen.seq == reached[seen.producer] + seen.missed + 1
        reached[seen.producer] = seen.seq


def test_threads_share_it_and_nothing_is_lost_unannounced():
    host, background = behind_host(log := EventLog(), max_queue=50)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: say(host, range(5000)), range(4)))
    background.close(20)
    assert len(log.events) + log.missed == 20_000
    assert log.missed == background.dropped
    seqs = [0] + [seen.seq for seen in log.events]
    assert [seen.seq - seen.missed - 1 for seen in log.events] == seqs[:-1]


def test_kinds_that_the_observer_ignores_take_no_room(release):
    got = []

    class Picky:
        def on_custom(self, ctx):
            release.wait()
            got.append(ctx.name)

    host, background = behind_host(Picky(), max_queue=2)
    host.emit(CustomContext("a", None))
    host.emit(CustomContext("b", None))
    say(host, range(100))
    release.set()
    assert background.flush(20)
    assert (got, background.dropped) == (["a", "b"], 0)


def test_an_unknown_kind_gets_through():
    got = []

    class Curious:
        def on_unknown(self, ctx):
            got.append(ctx.kind)

    with BackgroundObserver(Curious()) as background:
        deliver([ObservedEvent(Unknown("new.kind", {}), "p", 1, 1)], background)
        assert background.flush(20)
    assert got == ["new.kind"]


@pytest.mark.parametrize(("max_queue", "calls"), [(99, "_ab _abcde"), (2, "_ _de")])
def test_a_reset_keeps_its_place_and_is_never_dropped(release, max_queue, calls):
    host, background, log = held(release, max_queue=max_queue)
    say(host, "ab")
    host.reset_all()
    say(host, "cde")
    release.set()
    background.close(20)
    at_reset, at_close = calls.split()
    assert log.calls == [f"reset after {at_reset}", f"close after {at_close}"]


def test_closing_gives_up_on_a_hung_observer_and_counts_the_rest(release):
    host, background, log = held(release)
    say(host, "abc")
    background.close(0.01)
    background.close(None)
    say(host, "d")
    assert background.dropped == 4
    release.set()
    assert wait_until(lambda: log.calls) == ["close after _"]
    assert log.missed == 3


def test_an_error_is_logged_and_delivery_goes_on(caplog):
    got = []

    class Fragile:
        async def on_text_delta(self, ctx):
            if ctx.delta in "ab":
                raise ValueError if ctx.delta == "a" else asyncio.CancelledError
            got.append(ctx.delta)

    host, background = behind_host(Fragile())
    say(host, "abc")
    background.close(20)
    assert got == ["c"]
    assert "Fragile raised in on_text_delta" in caplog.text


def test_sync_and_async_calls_keep_their_order_and_never_overlap():
    host, background = behind_host(keeper := AsyncKeeper())
    say(host, "ab")
    host.reset_all()
    say(host, "c")
    background.close(20)
    assert keeper.calls == ["<a", "a>", "<b", "b>", "reset", "<c", "c>", "close"]
    assert len(keeper.loops) == 1


def test_async_callbacks_can_run_on_the_loop_of_the_application():
    async def main():
        loop = asyncio.get_running_loop()
        host, background = behind_host(keeper := AsyncKeeper(), loop=loop)
        async with background:
            say(host, "ab")
            assert background.flush() is False  # to wait here would be to wait for ever
            assert await background.aflush(20)
        assert keeper.calls == ["<a", "a>", "<b", "b>", "close"]
        assert keeper.loops == {loop}

    asyncio.run(main())


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # of sockets that other tests left
def test_events_for_a_closed_loop_are_counted(caplog):
    loop = asyncio.new_event_loop()
    host, background = behind_host(keeper := AsyncKeeper(), loop=loop)
    say(host, "ab")
    assert not background.flush(0.02)
    loop.close()
    background.close(20)
    gc.collect()
    assert (keeper.calls, background.dropped) == ([], 2)
    assert "lost its event loop" in caplog.text


def test_an_overdue_async_call_is_cancelled_and_the_next_arrives(caplog):
    host, background = behind_host(keeper := AsyncKeeper(), call_timeout=0.05)
    say(host, ["hang", "b"])
    wait_until(lambda: "<b" in keeper.calls and "was cancelled" in caplog.text)
    background.close(20)


def test_a_callback_may_flush_and_close_its_own_queue():
    closed = threading.Event()

    class Quitter:
        def on_text_delta(self, ctx):
            background.flush()
            background.close(None)

        def close(self):
            closed.set()

    host, background = behind_host(Quitter())
    say(host, "a")
    assert closed.wait(20)


def test_a_forgotten_one_delivers_what_it_has_and_leaves_no_thread():
    before = set(threading.enumerate())
    say(behind_host(keeper := AsyncKeeper(), call_timeout=60)[0], "a")
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert keeper.calls == ["<a", "a>"]


@pytest.mark.parametrize("options", [{"max_queue": 0}, {"call_timeout": 0}, {"loop": True}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises((TypeError, ValueError), match="must be"):
        BackgroundObserver(EventLog(), **options)


@pytest.mark.parametrize(
    ("max_queue", "expected"),
    [(10, ["a1", "a2", "end of a", "b1", "b2"]), (1, [2, "end of a", 1, "b2"])],
)
def test_the_end_of_a_producer_follows_its_events_and_is_never_dropped(
    release, max_queue, expected
):
    class Log(HeldLog):
        def on_event(self, seen):
            super().on_event(seen)
            self.calls.append(seen.event.delta)

        def on_missed(self, count):
            self.calls.append(count)

        def on_producer_end(self, producer):
            self.calls.append(f"end of {producer}")

    def send(producer, count):
        for seq in range(1, count + 1):
            delta = TextDeltaContext(0, f"{producer}{seq}")
            background.on_event(ObservedEvent(delta, producer, seq, 0))

    background = BackgroundObserver(log := Log(release), max_queue=max_queue)
    send("_", 1)
    assert log.entered.wait(20)
    send("a", 2)
    background.on_producer_end("a")
    send("b", 2)
    release.set()
    assert background.flush(20)
    assert log.calls[1:] == expected
