"""A web worker that serves 10 runs, while the engine steps 1,000 and while it steps those 10."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time

import numpy as np
import pytest

from bench.test_web import MARK, connect, cpu_s
from pyobserver import EventHub, ObserverHost

SERVED, EMITTED = 10, 1000
SECONDS = 2.0
# The other runs end and are replaced after this many tokens, as an engine's do.
RUN_TOKENS = 500
# The engine gets no further ahead, so that a pause of the machine costs no event.
LEAD_STEPS = 40

WORKER = """
import socket, uvicorn
from pyobserver.integrations.web import EventStream

listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(EventStream("worker"), log_level="error")).run([listener])
"""


@contextlib.contextmanager
def worker():
    command = [sys.executable, "-c", WORKER]
    with EventHub(name="worker") as hub, subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            port, host = int(child.stdout.readline()), ObserverHost()
            host.register(hub)
            yield host, child, port
        finally:
            child.kill()


def play(host, process, port, runs, step_s):
    """The worker's share of a core. Every client must get every token of its run."""
    turns = [host.run().turn() for _ in range(runs)]
    deltas, ids, logprobs = [" token"] * runs, np.arange(runs), np.full(runs, -0.5, np.float32)
    steps, counts, tails = int(SECONDS / step_s), [0] * SERVED, [b""] * SERVED

    def receive_until(count):
        while True:
            for index, client in enumerate(clients):
                with contextlib.suppress(BlockingIOError):
                    data = tails[index] + client.recv(1 << 20)
                    tails[index] = data[1 - len(MARK) :]
                    counts[index] += data.count(MARK)
            if min(counts) >= count:
                return
            assert time.perf_counter() < began + 60, f"only {counts} of {steps} tokens came"
            time.sleep(0.001)

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(port, f"run={t.run.id}")) for t in turns[:SERVED]]
        for client in clients:
            client.setblocking(False)
        cpu_before, began = cpu_s(process), time.perf_counter()
        for step in range(steps):
            time.sleep(max(began + step * step_s - time.perf_counter(), 0))
            host.text_batch(turns, deltas, token_ids=ids, logprobs=logprobs)
            for index in range(SERVED + step % RUN_TOKENS, runs, RUN_TOKENS):
                turns[index].run.end()
                turns[index] = host.run().turn()
            receive_until(step - LEAD_STEPS)
        receive_until(steps)
        cost = cpu_s(process) - cpu_before
    for turn in turns:
        turn.run.end()
    return 100 * cost / SECONDS


@pytest.mark.parametrize("step_ms", [20, 5, 1])
def test_a_worker_serves_10_of_1000_runs(race, step_ms):
    peer = f"the engine emits those {SERVED}"
    with worker() as parts:
        race(
            f"a worker serves {SERVED} of {EMITTED:,} runs, a step each {step_ms} ms: its CPU",
            lambda: play(*parts, EMITTED, step_ms / 1000),
            {peer: lambda: play(*parts, SERVED, step_ms / 1000)},
            unit="% of a core",
            targets={peer: 2.0},
            rounds=3,
            warm_up=False,
        )
