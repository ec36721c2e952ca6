"""What runs and turns cost, and handing an event to another thread."""

import time

from bench.tokens import EMPTY, empty_method, looping, tokens
from pyobserver import BackgroundObserver, EventHub, ObserverHost

RUNS = 5000


def race_runs(race, work, host, target):
    def ours():
        for _ in range(RUNS):
            with host.run() as run, run.turn() as turn:
                turn.usage(1, 1)

    race(work, ours, empty_method(tokens(RUNS)), per=RUNS, targets={EMPTY: target}, rounds=41)


def test_a_run_on_an_empty_host(race):
    race_runs(race, "a run of five events on an empty host", ObserverHost(), 60)


def test_a_run_into_a_hub(race):
    host = ObserverHost()
    with EventHub() as hub:
        host.register(hub)
        race_runs(race, "a run of five events into a hub", host, 120)
        assert hub.dropped == 0


class Listens:
    def on_text_delta(self, ctx):
        pass


def test_a_delta_to_a_background_observer(race):
    host, items = ObserverHost(), tokens(5000)
    with BackgroundObserver(Listens()) as background:
        host.register(background)
        emit = looping("text", host.run().turn(), items)

        def ours():
            began = time.thread_time_ns()
            emit()
            cost = (time.thread_time_ns() - began) / len(items)
            background.flush()
            return cost

        work = "a delta to a `BackgroundObserver`, CPU of the emitting thread"
        race(work, ours, empty_method(items), per=len(items), targets={EMPTY: 8}, rounds=41)
        assert background.dropped == 0
