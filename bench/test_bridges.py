"""A hub's events stored in JetStream and read back, beside one message for each event."""

from __future__ import annotations

import asyncio
import itertools
import pydoc_data.topics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from bench.race import Race
from pyobserver import EventHub, ObservedEvent, ObserverHost, Subscription
from tests.integrations.bridges.nats_server import NatsServer
from tests.support import require

nats = require("nats")

from pyobserver.integrations.nats import Forwarder, subscribe  # noqa: E402

EVENTS = 50_000
# The peers get fewer, or a round would take them seconds. Costs are for each event.
PIPELINED_EVENTS, AWAITED_EVENTS = 4000, 1000
ROUNDS = 7
# English prose, since how well the tokens compress decides the bytes and much of the time.
WORDS = [f" {word}" for word in " ".join(pydoc_data.topics.topics.values()).split()]


@pytest.fixture
def server(tmp_path: Path) -> Iterator[NatsServer]:
    server = NatsServer(tmp_path)
    yield server
    server.kill()


class Agent:
    """Twenty runs that stream side by side into a hub."""

    def __init__(self, hub: EventHub) -> None:
        host = ObserverHost()
        host.register(hub)
        self._turns = itertools.cycle([host.run().turn() for _ in range(20)])
        self._words = itertools.cycle(WORDS)
        self._subscription: Subscription = hub.subscribe()

    def stream(self, count: int) -> Iterator[list[ObservedEvent]]:
        """Publish now, and give the batches that a bridge would then read."""
        for _ in range(count):
            next(self._turns).text(next(self._words))
        return iter(lambda: self._subscription.recv_batch(timeout=0), [])


@pytest.fixture
def agent() -> Iterator[Agent]:
    with EventHub() as hub:
        yield Agent(hub)


class Peer:
    """nats-py on a stream like ours, with the ledger row of one event in each message."""

    def __init__(self, url: str) -> None:
        self.loop = asyncio.new_event_loop()
        self.client = self.loop.run_until_complete(nats.connect(url))
        self.js = self.client.jetstream()
        self.loop.run_until_complete(self.js.add_stream(name="peer", subjects=["peer"]))

    def cost(self, work: Any, count: int) -> float:
        began = time.perf_counter_ns()
        self.loop.run_until_complete(work)
        return (time.perf_counter_ns() - began) / count

    async def publish_awaited(self, batches: Iterator[list[ObservedEvent]]) -> None:
        for seen in itertools.chain.from_iterable(batches):
            await self.js.publish("peer", seen.to_json().encode())

    async def publish_pipelined(self, batches: Iterator[list[ObservedEvent]]) -> None:
        for seen in itertools.chain.from_iterable(batches):
            await self.js.publish_async("peer", seen.to_json().encode())
        await self.js.publish_async_completed()

    async def read(self, count: int) -> None:
        subscription = await self.js.subscribe("peer", ordered_consumer=True)
        async for message in subscription.messages:
            ObservedEvent.from_json(message.data)
            if not (count := count - 1):
                break
        await subscription.unsubscribe()


@pytest.fixture
def peer(server: NatsServer) -> Iterator[Peer]:
    peer = Peer(server.url)
    yield peer
    peer.loop.run_until_complete(peer.client.close())
    peer.loop.close()


def forward(forwarder: Forwarder, batches: Iterator[list[ObservedEvent]]) -> None:
    for batch in batches:
        forwarder.send(batch)
    forwarder.flush()


def test_bridge_to_jetstream(race: Race, server: NatsServer, agent: Agent, peer: Peer) -> None:
    def ours() -> float:
        batches = agent.stream(EVENTS)
        began = time.perf_counter_ns()
        forward(forwarder, batches)
        return (time.perf_counter_ns() - began) / EVENTS

    peers = {
        "a publish for each, pipelined": lambda: peer.cost(
            peer.publish_pipelined(agent.stream(PIPELINED_EVENTS)), PIPELINED_EVENTS
        ),
        "a publish for each, awaited": lambda: peer.cost(
            peer.publish_awaited(agent.stream(AWAITED_EVENTS)), AWAITED_EVENTS
        ),
    }
    with Forwarder(server.url, "bench") as forwarder:
        targets = dict.fromkeys(peers, 0.1)
        race("a delta from a hub into JetStream", ours, peers, targets=targets, rounds=ROUNDS)
    assert forwarder.forwarded == EVENTS * (ROUNDS + 1)


def test_reading_from_jetstream(race: Race, server: NatsServer, agent: Agent, peer: Peer) -> None:
    with Forwarder(server.url, "bench") as forwarder:
        forward(forwarder, agent.stream(EVENTS))
    peer.cost(peer.publish_pipelined(agent.stream(PIPELINED_EVENTS)), 1)

    def ours() -> float:
        began, count = time.perf_counter_ns(), 0
        with subscribe(server.url, "bench", "oldest") as subscription:
            while count < EVENTS:
                count += len(subscription.recv_batch())
            return (time.perf_counter_ns() - began) / EVENTS

    peers = {"a message for each": lambda: peer.cost(peer.read(PIPELINED_EVENTS), PIPELINED_EVENTS)}
    race("a delta out of JetStream", ours, peers, rounds=ROUNDS)


def test_small_batches(race: Race, server: NatsServer, agent: Agent, peer: Peer) -> None:
    """What 1,000 events a second come to with a linger of 100 ms: the figures of docs/nats.md."""
    size, messages = 100, 300

    def stored_bytes(stream: str) -> int:
        return int(server.jetstream(lambda js: js.stream_info(stream)).state.bytes)

    def ours() -> float:
        before = stored_bytes("pyobserver_bench")
        for _ in range(messages):
            forward(forwarder, agent.stream(size))
        return (stored_bytes("pyobserver_bench") - before) / (size * messages)

    def theirs() -> float:
        before = stored_bytes("peer")
        peer.cost(peer.publish_pipelined(agent.stream(1000)), 1)
        return (stored_bytes("peer") - before) / 1000

    with Forwarder(server.url, "bench") as forwarder:
        work = "a delta stored in JetStream, in batches of 100"
        race(work, ours, {"a message for each": theirs}, unit="bytes", rounds=3, warm_up=False)


@pytest.mark.parametrize("whose", ["server", "subscriber"])
def test_cpu_for_small_batches(race: Race, server: NatsServer, agent: Agent, whose: str) -> None:
    """CPU time for each message of 100 deltas. The server's covers storing it and one delivery."""
    psutil = require("psutil")
    size, messages = 100, 1000
    names = map("bench{}".format, itertools.count())

    def server_ns() -> float:
        return float(sum(psutil.Process(server.process.pid).cpu_times()[:2])) * 1e9

    def ours() -> float:
        name, began = next(names), server_ns()
        with Forwarder(server.url, name) as forwarder:
            for _ in range(messages):
                forward(forwarder, agent.stream(size))
        count, reading_began = 0, time.process_time_ns()
        with subscribe(server.url, name, "oldest") as subscription:
            while count < size * messages:
                count += len(subscription.recv_batch())
        spent = server_ns() - began if whose == "server" else time.process_time_ns() - reading_began
        return spent / messages

    race(f"CPU of the NATS {whose} for a message of 100 deltas", ours, {}, rounds=3, warm_up=False)
