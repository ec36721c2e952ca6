"""Puts given events into each kind of source, and opens its readers. A new source adds a class."""

import contextlib

import pyobserver as po
from tests.integrations.bridges.nats_server import NatsServer
from tests.support import require


class Driver:
    """One source, with one stream. What `store` was given is there when it returns."""

    spares_lost = True
    """Whether `kinds` and `run_id` let `producer.lost` pass."""
    foreign_cursor = "jsonl:1-0000abcd.0.0_1.0.1.0.0"
    ring_producer = None
    """A hub that relays events knows only of its own end."""

    def __init__(self, folder):
        self.folder, self.cleanup = folder, contextlib.ExitStack()

    def store(self, events):
        raise NotImplementedError

    def finish(self):
        """Close the producers, which ends a reading that does not follow."""

    def reader(self, **options):
        raise NotImplementedError

    def open(self, start="oldest", follow=True, **filters):
        return self.cleanup.enter_context(self.reader(start=start, follow=follow, **filters))


class Ring(Driver):
    def __init__(self, folder, **options):
        super().__init__(folder)
        self.hub = self.cleanup.enter_context(po.EventHub(name="chat", **options))
        self.ring_producer = po.list_hubs()[0].producers[0].producer

    def store(self, events):
        po.deliver(events, self.hub, raise_errors=True)

    def finish(self):
        self.hub.close()

    def reader(self, **options):
        return po.read_events("chat", **options)


class LappedRing(Ring):
    """Nearly all that its readers get has left the ring, and comes from the journal."""

    def __init__(self, folder):
        super().__init__(folder, capacity=4, journal=folder)

    def reader(self, **options):
        # With a filter by time, "oldest" is the journal's first event.
        return super().reader(**{"since": 0} | options)


class Journal(Ring):
    def __init__(self, folder):
        super().__init__(folder, capacity=64, journal=folder)

    def reader(self, **options):
        return po.read_events(self.folder, **options)


class Jsonl(Driver):
    spares_lost = False
    foreign_cursor = "chat@0123456789ab.1"

    def __init__(self, folder):
        super().__init__(folder)
        self.ledger = self.cleanup.enter_context(po.EventLedgerObserver(folder, max_bytes=2000))
        self.producers = set()

    def store(self, events):
        self.producers |= {seen.producer for seen in events}
        po.deliver(events, self.ledger, raise_errors=True)
        self.ledger.flush()

    def finish(self):
        for producer in self.producers:
            self.ledger.on_producer_end(producer)
        self.ledger.close()

    def reader(self, **options):
        return po.read_events(self.folder, **options)


class Nats(Driver):
    def __init__(self, folder):
        super().__init__(folder)
        self.nats = require("nats") and require("pyobserver.integrations.nats")
        self.server = NatsServer(folder)
        self.cleanup.callback(self.server.kill)
        self.forwarder = self.cleanup.enter_context(self.nats.Forwarder(self.server.url, "chat"))
        self.producers = set()

    def store(self, events):
        self.producers |= {seen.producer for seen in events}
        self.forwarder.send(events)
        self.forwarder.flush()

    def finish(self):
        self.forwarder.send([], ended=self.producers)
        self.forwarder.close()

    def reader(self, **options):
        return po.read_events(f"{self.server.url}/chat", **options)


DRIVERS = [Ring, LappedRing, Journal, Jsonl, Nats]
