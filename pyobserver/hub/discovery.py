"""Finding hubs from another process: by name, or all of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from pyobserver._log import logger
from pyobserver.events.deadline import Deadline
from pyobserver.events.errors import HubError, HubNotFound
from pyobserver.hub.folder import RING, Address, check_name, hub_folder, list_files, pid_of
from pyobserver.hub.members import Ring, count_subscribers
from pyobserver.hub.subscription import Subscription
from pyobserver.hub.sweep import sweep_folder


@dataclass(frozen=True)
class ProducerInfo:
    """One ring. `pid` is as its own process sees it, which in another container may differ."""

    producer: str
    pid: int
    state: Literal["live", "closed", "lost"]
    published: int
    capacity: int
    arena_bytes: int


@dataclass(frozen=True)
class HubInfo:
    name: str
    subscribers: int
    producers: tuple[ProducerInfo, ...]


def list_hubs() -> list[HubInfo]:
    """This user's hubs that have a live producer, by name. Stale segments are removed."""
    folder = hub_folder()
    sweep_folder(folder)
    hubs = []
    for address, files in list_files(folder).items():
        producers = tuple(_describe(address, sorted(files[RING])))
        if any(producer.state == "live" for producer in producers):
            hubs.append(HubInfo(address.name, count_subscribers(address, files), producers))
    return hubs


def _describe(address: Address, producers: list[str]) -> Iterator[ProducerInfo]:
    for producer in producers:
        try:
            ring = Ring.open(address, producer)
        except FileNotFoundError:
            continue
        except HubError as error:
            logger.warning("%s", error)
            continue
        with ring.file:
            yield ProducerInfo(
                producer,
                pid_of(producer),
                "lost" if ring.died else "closed" if ring.has_ended else "live",
                ring.head,
                ring.capacity,
                ring.arena_bytes,
            )


def attach(
    name: str,
    *,
    start: str = "now",
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    timeout: float | None = 5.0,
    follow: bool = False,
    poll_interval: float | None = None,
) -> Subscription:
    """Subscribe to a hub from any process of the same user.

    `start` is "now", "oldest" or a `cursor`; a ring that opens later is read from its first event.
    `kinds` and `run_id` filter before decoding. It waits `timeout` seconds for a producer, then
    raises `HubNotFound`; with `follow` none need exist, and reading outlasts them all.
    With a `poll_interval`, in seconds, the reader never makes a producer pay for waking it.
    """
    with _attaching(name, start, kinds, run_id, timeout, follow, poll_interval) as (sub, pauses):
        for seconds in pauses:
            time.sleep(seconds)
    return sub


async def aattach(
    name: str,
    *,
    start: str = "now",
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    timeout: float | None = 5.0,
    follow: bool = False,
    poll_interval: float | None = None,
) -> Subscription:
    """As `attach`, without blocking the event loop while it waits."""
    import asyncio

    with _attaching(name, start, kinds, run_id, timeout, follow, poll_interval) as (sub, pauses):
        for seconds in pauses:
            await asyncio.sleep(seconds)
    return sub


@contextlib.contextmanager
def _attaching(
    name: str,
    start: str,
    kinds: Iterable[str] | None,
    run_id: str | None,
    timeout: float | None,
    follow: bool,
    poll_interval: float | None,
) -> Iterator[tuple[Subscription, Iterator[float]]]:
    """It joins before it waits, so that even a producer that comes and goes meanwhile is read."""
    check_name(name)
    deadline = Deadline(timeout)
    sub = Subscription(hub_folder(), name, start, kinds, run_id, follow, poll_interval)

    def pauses() -> Iterator[float]:
        seconds = 0.001
        while not follow and not sub._has_producer():
            if deadline.has_passed():
                names = ", ".join(repr(hub.name) for hub in list_hubs()) or "none"
                where = f"in {hub_folder()} after {timeout} s"
                raise HubNotFound(f"no hub named {name!r} {where}; hubs there: {names}")
            yield deadline.at_most(seconds)
            seconds = min(seconds * 1.5, 0.02)

    try:
        yield sub, pauses()
    except BaseException:
        sub.close()
        raise
