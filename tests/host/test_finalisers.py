"""A finaliser runs no observer and takes no lock, and its work is done soon all the same."""

import gc
import threading
import types

import pytest

from pyobserver import (
    BackgroundObserver,
    CustomContext,
    EventHub,
    EventLedgerObserver,
    EventObserver,
    ObserverHost,
    current_run,
    read_ledger,
)
from pyobserver.effects import Dispatcher, Effect, Recording
from pyobserver.streams import tap
from pyobserver.testing import EventLog
from tests.support import run_python, wait_until

CHUNKS = [{"choices": [{"index": 0, "delta": {"content": "a"}}]}] * 2


@pytest.fixture(autouse=True)
def no_collection_unasked():
    thresholds = gc.get_threshold()
    gc.disable()
    yield
    gc.set_threshold(*thresholds)
    gc.enable()


class Locking(EventObserver):
    def __init__(self):
        self.lock, self.seen = threading.Lock(), []

    def on_event(self, seen):
        assert self.lock.acquire(timeout=5), "deadlock"
        self.seen.append((seen.kind, seen.run_id))
        if seen.kind == "custom":
            gc.collect()
        self.lock.release()


def abandon(*things):
    cycle = list(things)
    cycle.append(cycle)


def started(iterator):
    next(iterator)
    return iterator


def agent(host):
    with host.run(run_id="abandoned"):
        yield


def held_by_its_user(observer):
    with observer.lock:
        gc.collect()


def held_by_its_callback(observer):
    other = ObserverHost()
    other.register(observer)
    other.emit(CustomContext("collect", None))


@pytest.mark.parametrize("collect", [held_by_its_user, held_by_its_callback])
def test_the_ends_come_once_though_nothing_more_is_emitted(collect):
    host, observer = ObserverHost(), Locking()
    host.register(observer)
    turn = host.run(run_id="live").turn()
    abandon(started(tap(iter(CHUNKS), turn)), started(agent(host)))
    collect(observer)
    ends = [("response", "live"), ("run.end", "abandoned")]
    wait_until(lambda: set(ends) <= set(observer.seen))
    turn.run.end()
    assert ([observer.seen.count(end) for end in ends], host.errors) == ([1, 1], 0)


def test_a_tap_may_be_dropped_under_the_lock_of_an_observer():
    host, observer = ObserverHost(), Locking()
    host.register(observer)
    tapped = tap(iter(CHUNKS), host.run(run_id="live").turn())
    for _ in tapped:
        break
    with observer.lock:
        del tapped
    wait_until(lambda: ("response", "live") in observer.seen)
    assert host.errors == 0


async def waiting_agent(host):
    with host.run(run_id="abandoned"):
        await types.coroutine(lambda: (yield))()


@pytest.mark.parametrize("make", [agent, waiting_agent])
def test_a_generator_may_be_dropped_under_the_lock_of_an_observer(make):
    host, observer = ObserverHost(), Locking()
    host.register(observer)
    sessions = {"a": make(host)}
    sessions["a"].send(None)
    with observer.lock:
        del sessions["a"]
    wait_until(lambda: ("run.end", "abandoned") in observer.seen)
    assert (host.errors, current_run()) == (0, None)


def test_closing_a_generator_ends_its_run_at_once_on_the_callers_thread():
    host, threads = ObserverHost(), []
    host.register(types.SimpleNamespace(on_run_end=lambda _: threads.append(threading.get_ident())))
    started(agent(host)).close()
    assert threads == [threading.get_ident()]


def test_a_break_ends_the_reply_at_once_on_the_loops_own_thread():
    host, threads = ObserverHost(), []
    host.register(
        types.SimpleNamespace(on_response=lambda _: threads.append(threading.get_ident()))
    )
    for _ in tap(iter(CHUNKS), host.run().turn()):
        break
    assert threads == [threading.get_ident()]


def test_held_events_come_before_later_ones_also_in_a_hub():
    host = ObserverHost()
    with EventHub() as hub:
        host.register(hub)
        turn, subscription = host.run().turn(), hub.subscribe()
        abandon(started(agent(host)))
        gc.collect()
        turn.text("later")
    assert [seen.kind for seen in subscription] == ["run.start", "run.end", "text.delta"]


def test_closing_a_queue_takes_in_what_is_held():
    host = ObserverHost()
    with BackgroundObserver(log := EventLog()) as background:
        host.register(background)
        abandon(started(agent(host)))
        gc.collect()
    assert log.kinds == ["run.start", "run.end"]


def test_a_ledger_gets_the_end_that_was_held_when_it_is_closed(tmp_path):
    def agent_with_ledger():
        with EventLedgerObserver(tmp_path / "inner") as inner:
            host.register(inner)
            yield from agent(host)

    host = ObserverHost()
    with EventLedgerObserver(tmp_path / "outer") as outer:
        host.register(outer)
        abandon(started(agent_with_ledger()))
        gc.collect()
    for name in ("inner", "outer"):
        wait_until(lambda name=name: len(list(read_ledger(tmp_path / name, kinds="run.end"))) == 1)


def test_a_sink_that_an_abandoned_generator_closes_still_gets_its_end():
    def agent_with_sinks():
        with BackgroundObserver(log) as background, hub:
            host.register(background)
            host.register(hub)
            with host.run():
                yield

    host, log, hub = ObserverHost(), EventLog(), EventHub()
    subscription = hub.subscribe()
    abandon(started(agent_with_sinks()))
    gc.collect()
    assert [seen.kind for seen in subscription] == ["run.start", "run.end"]
    wait_until(lambda: log.kinds == ["run.start", "run.end"])


def test_a_collection_at_any_allocation_of_a_first_token(tmp_path):
    ends = {("response", "live"), ("run.end", "abandoned")}
    gc.freeze()
    for moment in range(1, 60):
        host = ObserverHost()
        with EventLedgerObserver(tmp_path / str(moment)) as ledger:
            host.register(ledger)
            with host.run(run_id="live") as run, run.turn() as turn:
                gc.collect()
                silent = [{"choices": [{"index": 0, "delta": {}}]}] * 2
                abandon(started(tap(iter(silent), turn)), started(agent(host)))
                gc.set_threshold(gc.get_count()[0] + moment)
                gc.enable()
                turn.text("first")
                gc.disable()
                gc.collect()
            wait_until(lambda: ends <= {(one.kind, one.run_id) for one in read_ledger(ledger.path)})
    gc.unfreeze()


def test_the_collector_leaves_closing_to_another_thread(hub_folder, monkeypatch):
    class Source(list):
        def close(self):
            closers.append(threading.current_thread())

    closers, hub = [], EventHub()
    for closable in (type(hub._publisher), type(subscription := hub.subscribe())):
        monkeypatch.setattr(closable, "close", noting(closable.close, closers))
    abandon(hub, subscription, started(tap(Source(CHUNKS), ObserverHost().run().turn())))
    del hub, subscription
    gc.collect()
    wait_until(lambda: len(closers) == 3 and not list(hub_folder.glob("*.ring")))
    assert threading.current_thread() not in closers


def noting(close, threads):
    def noted(self):
        close(self)
        threads.append(threading.current_thread())

    return noted


def test_an_abandoned_effect_stream_is_recorded():
    recording = Recording()
    dispatcher = Dispatcher(lambda *_: iter("ab"), recording=recording)
    abandon(started(dispatcher.stream(Effect("model", {}))))
    gc.collect()
    wait_until(lambda: [list(record.items) for record in recording.records] == [["a"]])


def test_what_is_held_at_exit_is_delivered_and_not_again_by_a_forked_child():
    done = run_python("""
        import gc, os, sys
        from pyobserver import ObserverHost

        class Printer:
            def on_run_end(self, ctx):
                os.write(1, f"{ctx.run_id} ".encode())

        def agent():
            with host.run(run_id="abandoned"):
                yield

        host = ObserverHost()
        host.register(Printer())
        cycle = [agent()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        gc.collect()
        if os.fork() == 0:
            host.run(run_id="child").end()
    """)
    assert sorted(done.stdout.split()) == ["abandoned", "child"]
