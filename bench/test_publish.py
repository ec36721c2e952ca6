"""What publishing costs the producer."""

import contextlib
import subprocess
import threading
import time
from pathlib import Path

import orjson
import pytest

from bench.tokens import EMPTY, empty_method, looping, tokens
from bench.transports import Hub, Zmq, link
from pyobserver import ToolPreContext
from tests.evidence.toolchain import build

COUNT = 200_000


@pytest.fixture
def turn():
    with Hub().sending(readers=0) as turn:
        yield turn


def test_a_token_into_a_hub(race, turn, tmp_path):
    items = tokens(COUNT)
    floor = build("cc", Path(__file__).with_name("ring_floor.c"), tmp_path / "floor")
    alone = {"the C ring alone": lambda: float(subprocess.check_output(floor))}
    work = "`turn.text(token)` into a hub"
    ours = looping("text", turn, items)
    race(work, ours, alone | empty_method(items), per=COUNT, targets={EMPTY: 1.0}, rounds=21)


def test_a_token_into_a_hub_that_is_being_read(race):
    items = tokens(COUNT * 5)
    with link(Hub()) as (turn, _):
        work = "`turn.text(token)` into a hub, with a reader process draining"
        ours = looping("text", turn, items)
        race(work, ours, empty_method(items), per=len(items), targets={EMPTY: 1.4}, rounds=31)


def test_text_batch(race, turn):
    host, items = turn.run.host, tokens(256 * 800)
    turns = [host.run().turn() for _ in range(256)]
    steps = [items[start : start + 256] for start in range(0, len(items), 256)]

    def ours():
        for deltas in steps:
            host.text_batch(turns, deltas)

    work = "`text_batch` for 256 runs, each token"
    race(work, ours, empty_method(items), per=len(items), targets={EMPTY: 0.5}, rounds=41)


def test_a_tool_call_into_a_hub(race, turn):
    values = ["a short sentence", 123456789, "another few words here", 0.25, True]
    arguments = {f"argument_{number:02}": values[number % 5] for number in range(40)}
    assert 950 < len(orjson.dumps(arguments)) < 1100
    ready = [ToolPreContext(0, "call_1", "search", input=arguments, run_id=turn.run.id)] * 20_000
    race(
        "a `tool.call` with a 1 KB input of 40 fields",
        looping("on_tool_pre", turn.run.host, ready),
        {"`orjson.dumps` of the input": looping("dumps", orjson, [arguments] * len(ready))},
        per=len(ready),
        targets={"`orjson.dumps` of the input": 2},
    )


@contextlib.contextmanager
def busy_thread():
    def spin():
        while busy:
            pass

    busy = True
    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        busy = False
        thread.join()


def test_beside_a_busy_thread(race, turn):
    """Whatever lets go of the GIL waits 5 ms to get it back."""
    items, few = tokens(COUNT * 10), tokens(100)
    with link(Zmq()) as (sender, _), busy_thread():
        by_zmq = looping("text", sender, few)

        def zmq_cost():
            began = time.perf_counter_ns()
            by_zmq()
            return (time.perf_counter_ns() - began) / len(few)

        peers = empty_method(items) | {"pyzmq PUB": zmq_cost}
        work = "`turn.text(token)` beside a busy thread"
        race(work, looping("text", turn, items), peers, per=len(items), rounds=5)


def burst_cpu_ns(transport, items, readers=1):
    """CPU time of the whole process, so a library's own threads count."""
    with link(transport, readers=readers) as (sender, _):
        loop = looping("text", sender, items)
        began = time.process_time_ns()
        loop()
    return (time.process_time_ns() - began) / len(items)


def test_cpu_in_a_burst(race):
    many, few = tokens(10_000_000), tokens(300_000)
    race(
        "a burst with a reader: the producer's CPU for a token",
        lambda: burst_cpu_ns(Hub(), many),
        {"pyzmq PUB": lambda: burst_cpu_ns(Zmq(), few)},
        targets={"pyzmq PUB": 1 / 40},
        rounds=5,
    )


@pytest.mark.parametrize("readers", [1, 2, 4, 8, 16])
def test_cpu_against_readers(race, readers):
    items = tokens(5_000_000)
    race(
        f"CPU for a token in a burst with {readers} reader{'s' * (readers > 1)}",
        lambda: burst_cpu_ns(Hub(), items, readers),
        {"one reader": lambda: burst_cpu_ns(Hub(), items)} if readers > 1 else {},
        targets={"one reader": 1.3} if readers == 8 else {},
        rounds=5 if readers == 8 else 3,
        warm_up=False,
        point=("readers", readers),
    )


@pytest.mark.parametrize("size", [1, 32, 1 << 10, 1 << 15, 1 << 20])
def test_cost_against_event_size(race, turn, size):
    items = ["x" * size] * min(COUNT, (64 << 20) // size)
    race(
        f"a delta of {size:,} B",
        looping("text", turn, items),
        {"`str.encode`": looping("encode", str, items)},
        per=len(items),
        rounds=7,
        point=("bytes in a delta", size),
    )
