import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobserver.tools import (
    ActionObserver,
    Allow,
    PatternPolicy,
    ToolCall,
    ToolContext,
    ToolGate,
    add_action_observer,
)
from tests.support import wait_until


def decide(*call_ids):
    """One decision for each id."""
    for call_id in call_ids:
        ToolGate(PatternPolicy()).run(print, ToolCall(str(call_id), "t", {}), ToolContext("s"))


class Keeper(ActionObserver):
    def __init__(self, hold=None):
        self.decisions, self.tokens, self.missed, self.closed = [], [], 0, 0
        self.hold = hold

    def on_decision(self, decision, cancel_token):
        self.tokens.append(cancel_token)
        self.decisions.append(decision)
        if self.hold:
            self.hold.wait()

    def on_missed(self, count):
        self.missed += count

    def close(self):
        self.closed += 1

    @property
    def ids(self):
        return [decision.call_id for decision in self.decisions]


def test_all_observers_get_the_decisions_of_all_threads_in_one_order(observe):
    keepers = [Keeper(), Keeper()]
    handles = [observe(keeper) for keeper in keepers]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda t: decide(*(f"{t}-{n}" for n in range(200))), range(4)))

    assert all(handle.flush(20) for handle in handles)
    assert keepers[0].ids == keepers[1].ids
    for thread in "0123":
        own = [one for one in keepers[0].ids if one[0] == thread]
        assert own == [f"{thread}-{n}" for n in range(200)]
    assert not any(token.cancelled for token in keepers[0].tokens)


def test_an_observer_gets_what_the_host_gets(observe, host, log):
    handle = observe(keeper := Keeper())
    with host.run() as run:
        call = ToolCall("c", "t", {})
        ToolGate(lambda c: Allow()).run(lambda ctx: 1, call, ToolContext("s", host=host))
    assert handle.flush(20)
    assert keeper.decisions == log.decisions
    assert [decision.run_id for decision in keeper.decisions] == [run.id] * 2


def test_one_that_hangs_or_raises_starves_no_other(observe, release, caplog):
    class Raises:
        def on_decision(self, decision, cancel_token):
            raise SystemExit(decision.call_id)

    hung = observe(Keeper(release))
    handles = [observe(Raises()), observe(ActionObserver()), observe(keeper := Keeper())]
    decide("a", "b")
    assert all(handle.flush(20) for handle in handles)
    assert keeper.ids == ["a", "b"]
    assert not hung.flush(0.01)
    assert "Raises raised in on_decision" in caplog.text


def test_an_overdue_call_has_its_token_cancelled_and_the_next_arrives(observe, release, caplog):
    handle = observe(keeper := Keeper(release), timeout=0.25)
    decide("a", "b", "c")
    assert handle.flush(20)
    wait_until(lambda: [token.cancelled for token in keeper.tokens] == [True] * 3)
    assert keeper.ids == ["a", "b", "c"]
    assert "no longer awaited" in caplog.text


def test_stuck_threads_are_bounded_and_delivery_resumes(observe, release, caplog):
    before = set(threading.enumerate())
    handle = observe(keeper := Keeper(release), timeout=0.01)
    decide(*range(100))
    wait_until(lambda: "16 calls stuck" in caplog.text)
    assert not handle.flush(0.1)
    assert len(set(threading.enumerate()) - before) == 16 + 1

    release.set()
    wait_until(lambda: len(keeper.ids) == 100)
    handle.remove(20)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_an_async_observer_sees_its_token_cancelled(observe):
    woken = []

    class Patient:
        async def on_decision(self, decision, cancel_token):
            await cancel_token.wait_async()
            await asyncio.sleep(0.01)
            woken.append(decision.call_id)

    observe(Patient(), timeout=0.02)
    decide("a", "b")
    wait_until(lambda: sorted(woken) == ["a", "b"])


def test_an_async_observer_that_always_hangs_keeps_getting_decisions(observe):
    begun = []

    class Deaf:
        async def on_decision(self, decision, cancel_token):
            begun.append(decision.call_id)
            await asyncio.sleep(3600)

    observe(Deaf(), timeout=0.01)
    decide(*range(40))
    wait_until(lambda: len(begun) == 40)


def test_a_full_queue_drops_the_oldest_counts_and_logs(observe, release, caplog):
    handle = observe(keeper := Keeper(release), max_queue=3)
    decide("first")
    wait_until(lambda: keeper.ids)
    decide(*range(10))
    release.set()
    assert handle.flush(20)
    assert (keeper.ids, keeper.missed, handle.dropped) == (["first", "7", "8", "9"], 7, 7)
    assert "queue is full" in caplog.text


def test_removing_drains_and_closes_once():
    with add_action_observer(keeper := Keeper()) as handle:
        decide("a")
        handle.remove(20)
    decide("b")
    assert (keeper.ids, keeper.closed, handle.dropped) == (["a"], 1, 0)


def test_removing_a_hung_observer_cancels_its_token(observe, release):
    handle = observe(keeper := Keeper(release))
    decide("a", "b")
    wait_until(lambda: keeper.ids)
    handle.remove(0.01)
    assert (keeper.tokens[0].cancelled, handle.dropped) == (True, 1)


@pytest.mark.parametrize("obs", [Keeper, print, object()])
def test_what_is_no_action_observer_is_refused(obs):
    with pytest.raises(TypeError, match="on_decision"):
        add_action_observer(obs)


def test_observers_handle_each_decision_in_registration_order(observe, monkeypatch):
    monkeypatch.setattr("pyobserver.tools.actions._PRECEDENCE_S", 60)
    handled = []

    class Sync:
        def __init__(self, place):
            self.place = place

        def on_decision(self, decision, cancel_token):
            handled.append((decision.call_id, self.place))

    class Async(Sync):
        async def on_decision(self, decision, cancel_token):
            await asyncio.sleep(0.001)
            super().on_decision(decision, cancel_token)

    handles = [observe(kind(place)) for place, kind in enumerate([Async, Sync, Async, Sync])]
    decide(*range(30))
    assert all(handle.flush(20) for handle in handles)
    for call_id in map(str, range(30)):
        assert [place for one, place in handled if one == call_id] == [0, 1, 2, 3]


def test_a_hung_cancellation_callback_does_not_hold_up_removal(observe, release):
    entered = threading.Event()

    class Hung:
        def on_decision(self, decision, cancel_token):
            with cancel_token.on_cancel(release.wait):
                entered.set()
                release.wait()

    handle = observe(Hung(), timeout=None)
    ToolGate(lambda call: Allow()).run(lambda ctx: 1, ToolCall("c", "t", {}), ToolContext("s"))
    assert entered.wait(20)
    remover = threading.Thread(target=handle.remove, args=(0.01,))
    remover.start()
    remover.join(5)
    assert not remover.is_alive()
