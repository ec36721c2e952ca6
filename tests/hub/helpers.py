from pyobserver import TextDeltaContext

# The start of a script that has `hub`, `host` and `turn`, and has published nothing.
PRODUCER = """
import os, sys, time
from pyobserver import *
host = ObserverHost()
turn = host.run().turn()
hub = EventHub(name="chat", arena_bytes=1 << 18)
host.register(hub)
"""


def publish(turn, numbers):
    for number in numbers:
        turn.text(str(number))


def numbers(events):
    return [int(seen.event.delta) for seen in events if type(seen.event) is TextDeltaContext]


def drain(sub):
    return list(iter(sub.try_recv, None))
