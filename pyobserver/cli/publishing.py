"""What the commands that publish share: their hub, and the pace."""

from __future__ import annotations

import argparse
import time

from pyobserver import EventHub
from pyobserver.cli import options
from pyobserver.cli.errors import UserError
from pyobserver.cli.terminal import say

# A file is published far faster than a model speaks, so the ring is four times a hub's usual one.
_CAPACITY = 262_144
_ARENA_BYTES_PER_EVENT = 64
_MIN_ARENA_BYTES = 4 << 20
_MAX_CATCH_UP_S = 0.25


def add_hub(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hub", metavar="NAME", help="publish into this hub")
    parser.add_argument("--journal", metavar="DIR", help="keep the hub's events in this folder")
    parser.add_argument("--wait", action="store_true", help="first wait for a subscriber")
    parser.add_argument(
        "--capacity",
        metavar="EVENTS",
        type=options.count,
        default=_CAPACITY,
        help="how many events the hub holds (default: %(default)s)",
    )


def open_hub(name: str | None, capacity: int, journal: str | None) -> EventHub:
    arena_bytes = max(capacity * _ARENA_BYTES_PER_EVENT, _MIN_ARENA_BYTES)
    try:
        return EventHub(capacity, name=name, arena_bytes=arena_bytes, journal=journal)
    except ValueError as error:
        raise UserError(str(error)) from None


def require_saved(hub: EventHub) -> None:
    """Raise if the journal lacks events.

    A hub itself never raises for its disk, but a command that was asked to store events has then
    failed.
    """
    if hub.journal and not hub.flush():
        raise UserError(f"some events did not reach the journal in {hub.journal.directory}")


def await_subscriber(hub: EventHub) -> None:
    if not hub.wait_for_subscribers(timeout=0.5):
        say(f"waiting for a subscriber, such as: pyobserver tail {hub.name}")
        hub.wait_for_subscribers()


class Pace:
    """Sleeps by a schedule, so that the time of the work between sleeps does not add up."""

    def __init__(self) -> None:
        self._due: float | None = None

    def wait(self, seconds: float) -> None:
        now = time.monotonic()
        # After a stall, catch up only a little, so that the events do not come in a rush.
        self._due = (now if self._due is None else max(self._due, now - _MAX_CATCH_UP_S)) + seconds
        while (left := self._due - time.monotonic()) > 0:
            time.sleep(min(left, 3600))
