"""An engine's step of 256 requests, with ids and log probabilities, to readers of columns.

The engine has its requests and their texts as lists, and ids and log probabilities as arrays. Each
reader gets the run ids, the texts and the two arrays, and sums the ids to show that it has them.
"""

import contextlib
import functools
import time

import msgspec
import numpy as np
import pytest

from bench.tokens import tokens
from bench.transports import Hub, Zmq, link
from pyobserver import HubClosed

REQUESTS = 256
STEPS = 1000
STEP_S = 0.001
PEER = "msgspec columns over ZeroMQ"


class Step(msgspec.Struct, array_like=True, gc=False):
    """The arrays travel as raw bytes, which costs less than lists of numbers."""

    time_ns: int
    runs: list[str]
    deltas: list[str]
    token_ids: memoryview
    logprobs: memoryview


class HubSteps(Hub):
    def sender(self, turn):
        host = turn.run.host
        turns = [host.run().turn() for _ in range(REQUESTS)]

        def send(deltas, ids, logprobs):
            host.text_batch(turns, deltas, token_ids=ids, logprobs=logprobs)

        return send

    def steps(self, sub):
        with contextlib.suppress(HubClosed):
            while True:
                columns = sub.recv_columns()
                yield columns.runs, columns.run, columns.deltas, columns.token_ids, columns.logprobs
        assert sub.missed == 0


class ZmqSteps(Zmq):
    def received(self, socket):
        return iter(socket.recv, b"")

    def sender(self, json_sender):
        runs, encode = [f"{n:024x}" for n in range(REQUESTS)], msgspec.msgpack.Encoder().encode

        def send(deltas, ids, logprobs):
            json_sender.send(encode(Step(time.time_ns(), runs, deltas, ids.data, logprobs.data)))

        return send

    def steps(self, messages):
        for step in map(msgspec.msgpack.Decoder(Step).decode, messages):
            ids = np.frombuffer(step.token_ids, np.int32)
            yield step.runs, step.deltas, ids, np.frombuffer(step.logprobs, np.float32)


def read(transport, source):
    """The sum of the ids, and the CPU of the whole process."""
    total, began = 0, time.process_time_ns()
    for *_, ids, _ in transport.steps(source):
        total += int(np.add.reduce(ids))
    return total, time.process_time_ns() - began


def cpu_us(transport_type, readers):
    """Of one step: in the producer, without its sleep between steps, and in all the readers."""
    transport, random = transport_type(), np.random.default_rng(0)
    texts = tokens(REQUESTS * STEPS)
    ids = random.integers(0, 150_000, (STEPS, REQUESTS), np.int32)
    logprobs = -random.random((STEPS, REQUESTS), np.float32)
    steps = [(texts[n * REQUESTS : (n + 1) * REQUESTS], ids[n], logprobs[n]) for n in range(STEPS)]
    with link(transport, functools.partial(read, transport), readers) as (sending, outcomes):
        send, due = transport.sender(sending), time.perf_counter()
        producer_ns = time.thread_time_ns() - time.process_time_ns()
        for step in steps:
            due = max(due + STEP_S, time.perf_counter())
            time.sleep(max(due - time.perf_counter(), 0))
            began = time.thread_time_ns()
            send(*step)
            producer_ns += time.thread_time_ns() - began
        # ZeroMQ sends on a thread of its own.
        producer_ns += time.process_time_ns() - time.thread_time_ns()
    assert [total for total, _ in outcomes] == [ids.sum()] * readers
    return producer_ns / STEPS / 1000, sum(cpu_ns for _, cpu_ns in outcomes) / STEPS / 1000


@pytest.mark.parametrize("readers", [1, 4])
@pytest.mark.parametrize(
    ("whose", "part", "target"),
    [("all processes", sum, 0.6), ("the producer", lambda cpu: cpu[0], 0.4)],
)
def test_a_step(race, readers, whose, part, target):
    race(
        f"a step of {REQUESTS} requests with ids each millisecond, to {readers} "
        f"reader{'s' * (readers > 1)} of columns: CPU of {whose}",
        lambda: part(cpu_us(HubSteps, readers)),
        {PEER: lambda: part(cpu_us(ZmqSteps, readers))},
        unit="µs",
        targets={PEER: target},
        headline=(6, PEER) if (readers, whose) == (1, "all processes") else None,
        rounds=5,
        warm_up=False,
    )
