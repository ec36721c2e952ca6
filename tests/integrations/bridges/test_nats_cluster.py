# ruff: noqa: E402
"""A cluster of three real servers. It is one test, because each election takes seconds."""

import json
import threading

import pytest

from pyobserver import EventHub, HubError, ObserverHost, TextDeltaContext
from tests.integrations.bridges.nats_server import start_cluster
from tests.support import require

require("nats")

from pyobserver.integrations.nats import Forwarder, subscribe


def test_nothing_is_lost_or_repeated_when_the_leader_is_killed(start_server, start_bridge):
    servers = start_cluster(start_server)
    every = ",".join(server.url for server in servers.values())
    # These start during the first election. The bucket is made with one replica, before the stream.
    subscribe(every, "chat", durable="early").close()
    Forwarder(every, "chat", replicas=3).close()
    with pytest.raises(HubError, match=r"cannot create the stream .*(peers|insufficient)"):
        Forwarder(every, "other", replicas=5)
    leader = servers.pop(servers["a"].stream().cluster.leader)
    survivor = next(iter(servers.values()))
    host, stop, published, events = ObserverHost(), threading.Event(), [], []

    def publish():
        while not stop.wait(0.005):
            host.on_text_delta(TextDeltaContext(0, text := str(len(published))))
            published.append(text)

    def read(count):
        while len(events) < count:
            events.append(reader.recv(90))

    # Both know only the leader's URL, and must learn of the others from the cluster.
    with subscribe(leader.url, "chat", durable="d") as reader:
        with EventHub(name="chat") as hub:
            host.register(hub)
            bridge = start_bridge("chat", "--nats", leader.url, "--replicas", 3, "--json")
            publisher = threading.Thread(target=publish)
            publisher.start()
            try:
                read(100)
                leader.kill()
                read(len(published) + 100)
            finally:
                stop.set()
                publisher.join()
        assert bridge.wait(90) == 0, bridge.stderr.read()
        read(len(published))
        assert reader.try_recv() is None
    assert json.load(bridge.stdout) == {"events": len(published), "missed": 0}
    assert ([seen.event.delta for seen in events], reader.missed) == (published, 0)
    assert list(subscribe(every, "chat", "oldest", follow=False)) == events
    assert list(subscribe(survivor.url, "chat", "oldest", durable="d", follow=False)) == []
