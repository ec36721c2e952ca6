import random
import subprocess

from pyobserver import ObservedEvent, ProducerLostContext, TextDeltaContext
from tests.support import cli_command

DOOMED_AGENT = """
    import sys
    from pyobserver import EventHub, ObserverHost
    host = ObserverHost()
    host.register(EventHub(name="chat"))
    turn = host.run().turn()
    turn.text("last words")
    turn.run.turn().tool("slow", {})
    print("ready", flush=True)
    sys.stdin.read()
"""


def deltas(first, last, producer="p", text=str):
    return [
        ObservedEvent(TextDeltaContext(0, text(seq), run_id="r"), producer, seq, seq * 1001)
        for seq in range(first, last + 1)
    ]


def noise(size):
    return lambda seq: random.Random(seq).randbytes(size // 2).hex()


def lost(producer="p"):
    return ObservedEvent(ProducerLostContext(7), producer, 0, 5)


def take(subscription, count):
    return [subscription.recv(20) for _ in range(count)]


def numbers(events):
    return [(seen.seq, seen.missed) for seen in events]


def run_cli(*args, **options):
    return subprocess.run(cli_command(*args), capture_output=True, text=True, timeout=60, **options)
