"""How many events reach another process, and how soon."""

import contextlib
import functools
import importlib
import itertools
import mmap
import shutil
import statistics
import time

import pytest

from bench.tokens import looping, tokens
from bench.transports import (
    BATCH,
    FORK,
    Hub,
    Iceoryx,
    Pipe,
    Queue,
    Redis,
    Zmq,
    ZmqBatches,
    link,
    redis_server,
)
from pyobserver import HubClosed, attach

HOLD_S = 10
STEP = 1000
JOURNALED = "sleeps, with a journal"


def stream(sender, seconds, rate=None, stop=lambda: False):
    """Send at `rate` events a second, or flat out. Return when it began and how many it sent."""
    step, began = looping("text", sender, tokens(STEP)), time.perf_counter()
    due = began
    for steps in itertools.count(1):
        step()
        if (now := time.perf_counter()) - began >= seconds or stop():
            return began, steps * STEP
        # Time that was lost is not made up for in a burst: the rate that came out is reported.
        due = max(due, now - 0.0005) + STEP / rate if rate else now
        while time.perf_counter() < due:
            pass


def lossless_cost_ns(transport, seconds=HOLD_S):
    """A peer makes the producer wait, or queues without bound. The time to drain counts."""

    def read(events):
        return transport.count(events)[0], time.perf_counter()

    with link(transport, read) as (sender, outcomes):
        began, sent = stream(sender, seconds)
    [(received, ended)] = outcomes
    assert 0 <= sent - received < BATCH
    return (ended - began) * 1e9 / received


def consume(as_columns, sub, on_loss=lambda: None):
    received = 0
    with contextlib.suppress(HubClosed):
        while True:
            if as_columns:
                received += len(sub.recv_columns(8192))
            else:
                for _ in sub.recv_batch(1024):
                    received += 1
            if sub.missed:
                on_loss()
    return received, sub.missed, time.perf_counter()


def attempt(as_columns, rate, seconds):
    """The events a second that were sent, and whether any were missed. A loss ends it at once."""
    lost = mmap.mmap(-1, 1)

    def note_loss():
        lost[0] = bool(rate)

    with link(Hub(), lambda sub: consume(as_columns, sub, note_loss)) as (turn, outcomes):
        began, _ = stream(turn, seconds, rate, stop=lambda: lost[0])
    [(received, missed, ended)] = outcomes
    return (received + missed) / (ended - began), missed > 0


def held_cost_ns(as_columns):
    """Step down from the producer's top speed until a rate holds without a loss."""
    importlib.import_module("numpy")  # or the reader would load it while events come
    rate, _ = attempt(as_columns, None, 0.5)
    for tries in itertools.count(1):
        sent, has_lost = attempt(as_columns, rate, HOLD_S)
        if not has_lost:
            return 1e9 / sent
        rate *= 0.87 if tries < 14 else 0.5


def journaled_cost_ns(as_columns, folder, seconds=HOLD_S):
    """The producer runs flat out, and the time counts until the reader has the last event."""
    importlib.import_module("numpy")
    with link(Hub(journal=folder), functools.partial(consume, as_columns)) as (turn, outcomes):
        began, sent = stream(turn, seconds)
    [(received, missed, ended)] = outcomes
    assert (received, missed) == (sent, 0)
    shutil.rmtree(folder)
    return (ended - began) * 1e9 / received


@pytest.fixture(scope="module")
def peer_costs():
    """Measured once for all rows, as each takes over ten seconds."""
    return {}


@pytest.mark.parametrize(
    ("how", "has_journal", "target"),
    [
        ("as objects", True, 1 / 15),
        ("as columns", True, 1 / 25),
        ("as objects", False, 1 / 15),
        ("as columns", False, 1 / 40),
    ],
)
def test_the_highest_rate_held_without_loss(race, peer_costs, tmp_path, how, has_journal, target):
    if not peer_costs:
        with redis_server() as socket_path:
            peers = {"pyzmq": Zmq(), "iceoryx2": Iceoryx(), "`multiprocessing.Pipe`": Pipe()}
            peers |= {"`multiprocessing.Queue`": Queue(), "Redis pub/sub": Redis(socket_path)}
            peer_costs |= {name: lossless_cost_ns(peer) for name, peer in peers.items()}
    as_columns, means = (
        how == "as columns",
        "with a journal" if has_journal else "by the ring alone",
    )
    race(
        f"events to another process {how}, {means}, held for {HOLD_S} s without loss",
        lambda: (
            journaled_cost_ns(as_columns, tmp_path) if has_journal else held_cost_ns(as_columns)
        ),
        {name: lambda cost=cost: cost for name, cost in peer_costs.items()},
        targets={min(peer_costs, key=peer_costs.get): target},
        rounds=1,
        warm_up=False,
    )


@pytest.mark.parametrize(("how", "place"), [("as objects", 3), ("as columns", 4)])
def test_a_journal_beside_batches(race, tmp_path, how, place):
    as_columns, peer = how == "as columns", f"pyzmq and msgspec, {BATCH} to a message"
    race(
        f"a token to another process {how}, with a journal and none lost",
        lambda: journaled_cost_ns(as_columns, tmp_path / "journal", seconds=2),
        {peer: lambda: lossless_cost_ns(ZmqBatches(as_columns), seconds=2)},
        rounds=5,
        warm_up=False,
        headline=(place, peer),
    )


def test_events_received_in_a_burst(race):
    def cost(transport, count):
        with link(transport) as (sender, outcomes):
            loop, began = looping("text", sender, tokens(count)), time.perf_counter_ns()
            loop()
        return (time.perf_counter_ns() - began) / outcomes[0][0]

    race(
        "typed events received in a burst, losses allowed",
        lambda: cost(Hub(), 10_000_000),
        {"pyzmq": lambda: cost(Zmq(), 300_000)},
        targets={"pyzmq": 1 / 10},
        rounds=5,
    )


def paced(transport):
    """1,000 tokens a second: latencies, and the producer's CPU, with its sleep and without."""

    def consume(events):
        return [time.time_ns() - transport.time_ns_of(event) for event in events]

    def cpu_ns(send):
        began = time.process_time_ns()
        for token in items:
            time.sleep(0.001)
            send(token)
        return (time.process_time_ns() - began) / len(items)

    items = tokens(700)
    with link(transport, consume) as (sender, outcomes):
        sleeping, sending = cpu_ns(len), cpu_ns(sender.text)
    cuts = statistics.quantiles(outcomes[0], n=100)
    return {
        "p50 latency": cuts[49],
        "p99 latency": cuts[98],
        "producer's CPU, its sleep included": sending,
        # A difference of two noisy figures: under a microsecond, it cannot be told from none.
        "producer's CPU": max(sending - sleeping, 1000),
    }


@pytest.fixture(scope="module")
def paced_rounds():
    """Each round gives three figures, so the rounds are run once, interleaved, for all rows."""
    return []


@pytest.mark.parametrize(
    ("reader", "figure", "target"),
    [
        ("sleeps", "p50 latency", 1 / 2),
        ("sleeps", "p99 latency", None),
        ("sleeps", "producer's CPU", 1 / 3),
        ("sleeps", "producer's CPU, its sleep included", None),
        (JOURNALED, "p50 latency", None),
        (JOURNALED, "producer's CPU, its sleep included", None),
        ("polls every 10 ms", "p50 latency", None),
        ("polls every 10 ms", "producer's CPU", None),
    ],
)
def test_a_thousand_tokens_a_second(race, paced_rounds, tmp_path, reader, figure, target):
    while len(paced_rounds) < 7:
        transports = {"sleeps": Hub(), "polls every 10 ms": Hub(0.01), "pyzmq": Zmq()}
        transports[JOURNALED] = Hub(journal=tmp_path / str(len(paced_rounds)))
        paced_rounds.append({name: paced(transport) for name, transport in transports.items()})

    def replay(name):
        return iter([one[name][figure] / 1000 for one in paced_rounds]).__next__

    race(
        f"1,000 tokens/s to a reader that {reader}: {figure}",
        replay(reader),
        {"pyzmq": replay("pyzmq")},
        unit="µs",
        targets={"pyzmq": target} if target else {},
        rounds=len(paced_rounds),
        headline=(5 if figure == "p50 latency" else 8, "pyzmq") if reader == JOURNALED else None,
        warm_up=False,
    )


@pytest.mark.parametrize("producers", [1, 2, 4, 8, 16])
def test_cost_against_producers(race, producers):
    items = tokens(8_000_000 // producers)

    def produce(transport, costs, everyone):
        with transport.sending(readers=1) as turn:
            everyone.wait()
            loop, began = looping("text", turn, items), time.process_time_ns()
            loop()
            costs.put((time.process_time_ns() - began) / len(items))

    def ours():
        arguments = transport, costs, _ = Hub(), FORK.SimpleQueue(), FORK.Barrier(producers)
        children = [FORK.Process(target=produce, args=arguments) for _ in range(producers)]
        for child in children:
            child.start()
        with attach(transport.name, start="oldest", timeout=60) as sub:
            assert sum(transport.count(sub)) == len(items) * producers
        for child in children:
            child.join()
        return statistics.mean(costs.get() for _ in children)

    work = f"CPU for a token with {producers} producer{'s' * (producers > 1)} and one reader"
    race(work, ours, {}, rounds=3, warm_up=False, point=("producers", producers))
