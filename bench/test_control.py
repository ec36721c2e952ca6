"""How soon a cancel from another process takes effect."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import statistics
import time

import orjson
import zmq

from pyobserver import EventHub, ObserverHost
from pyobserver.control import Control

FORK = multiprocessing.get_context("fork")
REQUESTS = 200
# Cancels are rare, so each finds the other side asleep.
PAUSE_S = 0.001
PEER = "a ZeroMQ request and reply over ipc"


def produce(pipe):
    """For each round, opens the runs and then tells when each token's callback was called."""
    host = ObserverHost()
    with EventHub(name="bench", control=True) as hub:
        host.register(hub)
        while pipe.recv():
            times = []
            with contextlib.ExitStack() as stack:
                runs = [stack.enter_context(host.run()) for _ in range(REQUESTS)]
                for run in runs:
                    stack.enter_context(run.cancel_token.on_cancel(stamping(times)))
                pipe.send([run.id for run in runs])
                runs[-1].cancel_token.wait()
            pipe.send(times)


def stamping(times):
    return lambda: times.append(time.monotonic_ns())


def reply(address):
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.bind(address)
        while message := socket.recv():
            orjson.loads(message)
            socket.send(b"true")


def test_from_cancel_to_the_token(race):
    address, (ours, theirs) = f"ipc://{os.environ['PYOBSERVER_DIR']}/peer", FORK.Pipe()
    children = [
        FORK.Process(target=produce, args=[theirs], daemon=True),
        FORK.Process(target=reply, args=[address], daemon=True),
    ]
    for child in children:
        child.start()
    control = Control("bench")

    def cancel():
        ours.send(True)
        starts = []
        for run_id in ours.recv():
            time.sleep(PAUSE_S)
            starts.append(time.monotonic_ns())
            assert control.cancel(run_id, by="ada", reason="the user left")
        pairs = zip(starts, ours.recv(), strict=True)
        return statistics.median(end - start for start, end in pairs)

    def request():
        costs = []
        for _ in range(REQUESTS):
            time.sleep(PAUSE_S)
            start = time.monotonic_ns()
            socket.send(
                orjson.dumps(["cancel", "0123456789abcdef01234567", "ada", "the user left"])
            )
            socket.recv()
            costs.append(time.monotonic_ns() - start)
        return statistics.median(costs)

    # The peer connects once and stays connected.
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(address)
        work = "from `cancel` to the token being set and its callback called, p50"
        race(work, cancel, {PEER: request}, targets={PEER: 2}, rounds=9)
        socket.send(b"")
    ours.send(False)
    for child in children:
        child.join()
