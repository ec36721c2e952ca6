"""Events that wait or are held keep their order and reach their sinks, however slow an observer."""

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
    _later,
    read_ledger,
)
from pyobserver.host import waiting
from pyobserver.testing import EventLog
from tests.support import run_python, wait_until

WHOLE = ["run.start", "turn.start", "turn.end", "run.end"]


class Stuck:
    """Stays in `on_turn_end` until its `with` is left."""

    def __init__(self):
        self.has_entered, self.may_leave = threading.Event(), threading.Event()

    def on_turn_end(self, ctx):
        self.has_entered.set()
        self.may_leave.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.may_leave.set()


def host_of(*observers):
    host = ObserverHost()
    for observer in observers:
        host.register(observer)
    return host


def collect_a_run(host):
    def agent():
        with host.run() as run, run.turn():
            yield

    cycle = [agent()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()


def kinds_in(folder):
    return [seen.kind for seen in read_ledger(folder)]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_later_event_does_not_overtake_those_that_are_being_delivered(comes_back):
    with Stuck() as stuck:
        host = host_of(before := EventLog(), stuck, after := EventLog())
        collect_a_run(host)
        assert stuck.has_entered.wait(10)
        if comes_back:
            threading.Timer(0.02, stuck.may_leave.set).start()
        host.emit(CustomContext("later", None))
        assert before.kinds == after.kinds == [*WHOLE, "custom"]
    wait_until(lambda: not _later._agenda.has_thread and not _later._agenda.shifts)
    assert before.kinds == after.kinds == [*WHOLE, "custom"]


def test_flush_takes_in_what_is_held(tmp_path):
    with EventLedgerObserver(tmp_path) as ledger:
        collect_a_run(host_of(ledger))
        ledger.flush()
        assert kinds_in(tmp_path) == WHOLE


def test_behind_a_stuck_observer_flush_fails_and_close_waits_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "_PATIENCE_S", 0.01)
    ledger, hub = EventLedgerObserver(tmp_path / "ledger"), EventHub(journal=tmp_path / "journal")
    queue, subscription = BackgroundObserver(log := EventLog()), hub.subscribe()
    with Stuck() as stuck:
        collect_a_run(host_of(stuck, hub, queue, host_of(ledger)))
        assert stuck.has_entered.wait(10)
        with pytest.raises(OSError, match="wait their turn"):
            ledger.flush()
        assert (hub.flush(), queue.flush()) == (False, False)
        with EventLedgerObserver(tmp_path / "unrelated") as unrelated:
            unrelated.flush()
        ledger.close()
        queue.close(None)
        hub.close()
    assert [seen.kind for seen in subscription] == WHOLE
    assert kinds_in(tmp_path / "ledger") == log.kinds == WHOLE


def test_the_exit_delivers_past_a_stuck_observer(tmp_path):
    run_python(f"""
        import pyobserver
        from tests.host.test_held_events import Stuck, collect_a_run, host_of

        pyobserver._later._EXIT_PATIENCE_S = 0.01
        ledger = pyobserver.EventLedgerObserver({str(tmp_path)!r})
        collect_a_run(host_of(stuck := Stuck(), ledger))
        stuck.has_entered.wait()
    """)
    assert kinds_in(tmp_path) == WHOLE


def test_an_observer_that_has_emitted_may_flush_a_ledger_of_its_own(tmp_path):
    def on_run_end(ctx):
        host.emit(CustomContext("waits", None))
        ledger.on_custom(CustomContext("own", None))
        ledger.flush()

    with EventLedgerObserver(tmp_path) as ledger:
        host = host_of(types.SimpleNamespace(on_run_end=on_run_end), EventLog())
        host.run().end()
        assert (host.errors, kinds_in(tmp_path)) == (0, ["custom"])


def test_slow_work_holds_up_neither_other_work_nor_other_hosts():
    with Stuck() as stuck:
        _later.leave(lambda: stuck.on_turn_end(None))
        assert stuck.has_entered.wait(10)
        collect_a_run(host_of(log := EventLog()))
        _later.leave((done := threading.Event()).set)
        assert done.wait(10)
        wait_until(lambda: log.kinds == WHOLE)


def test_a_stage_in_the_routes_gets_the_kinds_that_its_sinks_do_not_want():
    class Stage(EventObserver):
        held = ""

        def on_event(self, seen):
            if seen.kind == "text.delta":
                self.held += seen.event.delta
            elif seen.kind == "turn.end":
                sinks.emit(CustomContext("text", self.held.upper()))

    told = []
    sinks = host_of(types.SimpleNamespace(on_custom=told.append))
    host = host_of(Stage())
    with host.run() as run, run.turn() as turn:
        turn.text("a")
        host.text_batch([turn], ["b"])
    assert [ctx.data for ctx in told] == ["AB"]
