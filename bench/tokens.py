"""The tokens that every contestant is fed, and the loop that feeds them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from pathlib import Path

from pyobserver import ObserverHost, TextDeltaContext
from pyobserver.streams import StreamError, read_sse
from pyobserver.testing import EventLog

STREAMS = Path(__file__).resolve().parents[2] / "shared" / "streams"
# Some providers send whole paragraphs. Event size has a benchmark of its own.
LONGEST_TOKEN_BYTES = 64
STAND_IN = "Where no recorded streams are at hand, these few words stand in for them, één für 一."


@functools.cache
def _vocabulary() -> list[str]:
    host, log = ObserverHost(), EventLog()
    host.register(log)
    for path in sorted(STREAMS.glob("*/*.sse")):
        with host.run() as run, contextlib.suppress(StreamError):
            read_sse([path.read_bytes()], run.turn())
    deltas = [ctx.delta for ctx in log.of(TextDeltaContext)]
    real = [delta for delta in deltas if len(delta.encode()) <= LONGEST_TOKEN_BYTES]
    return real or [f" {word}" for word in STAND_IN.split()]


def tokens(count: int) -> list[str]:
    return list(itertools.islice(itertools.cycle(_vocabulary()), count))


def looping(method: str, obj: object, items: list) -> functools.partial[None]:
    """`for t in items: obj.method(t)` in code of its own, so the interpreter specialises it."""
    scope: dict = {}
    exec(f"def loop(obj, items):\n for t in items:\n  obj.{method}(t)", scope)
    return functools.partial(scope["loop"], obj, items)


class Empty:
    def method(self, token):
        pass


EMPTY = "an empty Python method"


def empty_method(items: list) -> dict[str, functools.partial[None]]:
    return {EMPTY: looping("method", Empty(), items)}
