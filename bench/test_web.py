"""`pyobserver serve` feeds 200 clients at 1,000 events/s each, beside a fan-out written by hand."""

from __future__ import annotations

import contextlib
import selectors
import socket
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import psutil
import pytest

from pyobserver import EventHub, ObserverHost

CLIENTS = 200
RATE = 1000
EVENTS = 1500
# It stands once in the message of each delta, whatever the format.
MARK = b'" token"'

# The usual recipe at its best: one subscription, each row encoded once, a queue for each client,
# and all that is queued sent in one write after a pause. It keeps no history and counts no loss.
QUEUES = """
import asyncio, contextlib, socket, sys, uvicorn
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route
from pyobserver import attach

queues, name, pause_s = set(), sys.argv[1], float(sys.argv[2])

async def fan_out(subscription):
    while True:
        batch = await subscription.arecv_batch()
        text = "".join(f"id: {seen.seq}\\ndata: {seen.to_json()}\\n\\n" for seen in batch).encode()
        for queue in queues:
            queue.put_nowait(text)

async def chunks():
    queues.add(queue := asyncio.Queue())
    try:
        yield b": connected\\n\\n"
        while True:
            first = await queue.get()
            yield b"".join([first, *(queue.get_nowait() for _ in range(queue.qsize()))])
            await asyncio.sleep(pause_s)
    finally:
        queues.discard(queue)

async def events(request):
    return StreamingResponse(chunks(), media_type="text/event-stream")

@contextlib.asynccontextmanager
async def lifespan(app):
    task = asyncio.create_task(fan_out(attach(name, follow=True)))
    yield

listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"serving at http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
app = Starlette(routes=[Route("/events", events)], lifespan=lifespan)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
"""
SERVERS = {
    "pyobserver": ["-m", "pyobserver", "serve", "pyobserver", "--port", "0"],
    "queues": ["-c", QUEUES, "queues", "0.025"],
    "slow-queues": ["-c", QUEUES, "slow-queues", "0.06"],
}


class Outcome(NamedTuple):
    cpu_percent: float
    p99_ms: float


@contextlib.contextmanager
def server(name):
    """Gives a function that plays one round against it."""
    command = [sys.executable, *SERVERS[name]]
    with EventHub(name=name) as hub, subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline().rsplit(b":", 1)[1].strip(b"/\n"))
            host = ObserverHost()
            host.register(hub)
            yield lambda query: play(host, process, port, query)
        finally:
            process.kill()


def cpu_s(process):
    """On Linux this is the process's CPU clock, which is finer than the ticks that psutil has."""
    if sys.platform == "linux":
        return time.clock_gettime(~process.pid << 3 | 2)
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def connect(port, query):
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(f"GET /events?{query} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    greeting = b""
    while b": connected" not in greeting:
        more = client.recv(4096)
        assert more, greeting
        greeting += more
    return client


def play(host, process, port, query):
    """Every client must get every event, or the round does not end."""
    with host.run() as run, run.turn() as turn, contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for index in range(CLIENTS):
            client = stack.enter_context(connect(port, query.format(run=run.id)))
            selector.register(client, selectors.EVENT_READ, index)
        sent_at, received_at = np.zeros(EVENTS), np.zeros((CLIENTS, EVENTS))
        counts, tails = [0] * CLIENTS, [b""] * CLIENTS
        sent, due = 0, CLIENTS * EVENTS
        cpu_before, began = cpu_s(process), time.perf_counter()

        def publish():
            nonlocal sent
            while sent < EVENTS and (now := time.perf_counter()) >= began + sent / RATE:
                turn.text(" token")
                sent_at[sent] = now
                sent += 1

        while due:
            assert time.perf_counter() < began + 60, f"{due} events never came"
            publish()
            for key, _ in selector.select(1 / RATE):
                index = key.data
                data = tails[index] + key.fileobj.recv(1 << 20)
                tails[index], count = data[1 - len(MARK) :], data.count(MARK)
                received_at[index, counts[index] : counts[index] + count] = time.perf_counter()
                counts[index] += count
                due -= count
                publish()
        cost = cpu_s(process) - cpu_before
    assert counts == [EVENTS] * CLIENTS
    return Outcome(100 * cost * RATE / EVENTS, 1000 * np.percentile(received_at - sent_at, 99))


@pytest.mark.parametrize(
    ("work", "query", "figure", "unit"),
    [
        ("server CPU, all events", "start=now", "cpu_percent", "% of a core"),
        ("server CPU, one run", "run={run}", "cpu_percent", "% of a core"),
        ("server CPU, one run as ai-sdk", "run={run}&format=ai-sdk", "cpu_percent", "% of a core"),
        ("p99 delay", "run={run}", "p99_ms", "ms"),
    ],
    ids=["cpu-all", "cpu-run", "cpu-format", "delay"],
)
def test_200_clients_at_1000_events_a_second(race, work, query, figure, unit):
    peer, slow_peer = (f"Starlette with a queue for each client, {ms} ms pauses" for ms in (25, 60))
    with server("pyobserver") as ours, server("queues") as queues, server("slow-queues") as slow:
        race(
            f"serve {CLIENTS} clients {RATE:,} events/s each: {work}",
            lambda: getattr(ours(query), figure),
            {
                peer: lambda: getattr(queues(query), figure),
                slow_peer: lambda: getattr(slow(query), figure),
            },
            # Pauses save CPU, so only the peer that pauses as long as we do is a fair measure.
            targets={slow_peer: 0.5} if work == "server CPU, one run" else None,
            unit=unit,
            rounds=3,
            warm_up=False,
        )
