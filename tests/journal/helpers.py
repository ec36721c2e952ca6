from pyobserver import EventHub, ObserverHost, read_events
from tests.hub.helpers import publish

# The start of a script that has `hub`, `host` and `turn`. Its first argument is the journal.
PRODUCER = """
import os, signal, sys, time
from pyobserver import *
host = ObserverHost()
turn = host.run().turn()
hub = EventHub(256, name="chat", arena_bytes=1 << 16, journal=sys.argv[1])
host.register(hub)
"""


def write(journal, numbers, name="chat", **options):
    """One producer's whole life, which is nothing but these deltas."""
    host = ObserverHost(raise_errors=True)
    turn = host.run().turn()
    with EventHub(name=name, arena_bytes=1 << 16, journal=journal, **options) as hub:
        host.register(hub)
        publish(turn, numbers)


def read_all(source, **options):
    with read_events(source, **options) as reader:
        return list(reader), reader


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def deaths(events):
    return sum(seen.kind == "producer.lost" for seen in events)
