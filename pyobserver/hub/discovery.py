"""Finding hubs from another process: by name, or all of them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pyobserver._log import logger
from pyobserver.events.deadline import Deadline
from pyobserver.events.errors import HubError, HubNotFound
from pyobserver.events.names import check_name
from pyobserver.hub.cursor import Start, parse_start
from pyobserver.hub.folder import RING, Address, hub_folder, list_files, pid_of
from pyobserver.hub.journaled.listed import listed_journals, live_links
from pyobserver.hub.journaled.reading import resume_consumer
from pyobserver.hub.lag import ReaderInfo, describe_readers
from pyobserver.hub.members import Ring
from pyobserver.hub.selection import Selection
from pyobserver.hub.subscription import Subscription, subscribe
from pyobserver.hub.sweep import sweep_folder
from pyobserver.journal.folder import JournalFolder

_DEFAULT_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class ProducerInfo:
    """One ring. `pid` is as its own process sees it, which in another container may differ.

    An "unsaved" ring has ended, and has events that nobody could yet save into its journal.
    """

    producer: str
    pid: int
    state: Literal["live", "closed", "lost", "unsaved"]
    published: int
    capacity: int
    arena_bytes: int


@dataclass(frozen=True)
class HubInfo:
    name: str
    subscribers: int
    producers: tuple[ProducerInfo, ...]
    journal: str | None = None
    readers: tuple[ReaderInfo, ...] = field(default=(), compare=False)


def list_hubs(*, unsaved: bool = False) -> list[HubInfo]:
    """This user's hubs that have a live producer, by name. Stale segments are removed.

    With `unsaved`, those of which only unsaved rings are left are listed too.
    """
    folder = hub_folder()
    sweep_folder(folder)
    hubs = []
    for address, files in list_files(folder).items():
        described = dict(_describe(address, sorted(files[RING])))
        wanted = ("live", "unsaved") if unsaved else ("live",)
        if shown := [ring for ring, info in described.items() if info.state in wanted]:
            readers = tuple(describe_readers(address, files, list(described)))
            journal = next((ring.link.folder for ring in shown if ring.link), None)
            producers = tuple(described.values())
            hubs.append(HubInfo(address.name, len(readers), producers, journal, readers))
    return hubs


def is_open(name: str) -> bool:
    return any(True for address in list_files(hub_folder(), name) for _ in live_links(address))


def is_live(address: Address, producer: str) -> bool:
    with contextlib.suppress(FileNotFoundError), (ring := Ring.open(address, producer)).file:
        return not ring.has_ended
    return False


def _describe(address: Address, producers: list[str]) -> Iterator[tuple[Ring, ProducerInfo]]:
    for producer in producers:
        try:
            ring = Ring.open(address, producer)
        except FileNotFoundError:
            continue
        except HubError as error:
            logger.warning("%s", error)
            continue
        with ring.file:
            state = _state_of(ring)
        sizes = ring.head, ring.capacity, ring.arena_bytes
        yield ring, ProducerInfo(producer, pid_of(producer), state, *sizes)


def _state_of(ring: Ring) -> Literal["live", "closed", "lost", "unsaved"]:
    if not ring.has_ended:
        return "live"
    if ring.link and not ring.link.is_saved:
        return "unsaved"
    return "lost" if ring.died else "closed"


def attach(
    name: str,
    *,
    start: str = "now",
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    timeout: float | None = 5.0,
    follow: bool = False,
    poll_interval: float | None = None,
    catch_up: bool = True,
) -> Subscription:
    """Subscribe to a hub from any process of the same user.

    `start` is "now", "oldest" or a `cursor`; a ring that opens later is read from its first event.
    `kinds` and `run_id` filter before decoding. It waits `timeout` seconds for a producer, then
    raises `HubNotFound`; with `follow` none need exist, and reading outlasts them all.
    With a `poll_interval`, in seconds, the reader never makes a producer pay for waking it.
    If the hub has a journal, a lapped reader fills the gap from it, unless `catch_up` is False.
    """
    place, selection = parse_start(start, check_name(name)), Selection.of(kinds, run_id)
    sub = subscribe(hub_folder(), name, place, selection, follow, poll_interval, catch_up)
    return _once_open(sub, name, timeout, follow)


async def aattach(
    name: str,
    *,
    start: str = "now",
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    timeout: float | None = 5.0,
    follow: bool = False,
    poll_interval: float | None = None,
    catch_up: bool = True,
) -> Subscription:
    """As `attach`, without blocking the event loop while it waits."""
    import asyncio

    place, selection = parse_start(start, check_name(name)), Selection.of(kinds, run_id)
    sub = subscribe(hub_folder(), name, place, selection, follow, poll_interval, catch_up)
    with _closing_on_error(sub):
        for seconds in () if follow else _pauses(sub, name, timeout):
            await asyncio.sleep(seconds)
    return sub


def attach_reaching_back(
    name: str,
    start: str,
    selection: Selection,
    follow: bool,
    consumer: str | None,
    reaches_back: bool,
    poll_interval: float | None = None,
) -> Subscription:
    """As `attach`, but "oldest" may be the journal's first event, or a consumer sets the start."""
    place, folder, timeout = parse_start(start, name), hub_folder(), _DEFAULT_TIMEOUT_S
    if consumer is None:
        place = Start("stored") if reaches_back and place.word == "oldest" else place
        sub = subscribe(folder, name, place, selection, follow, poll_interval)
        return _once_open(sub, name, timeout, follow)
    # This extra reader keeps the hub's list of journals from being swept until the real one has
    # joined.
    with attach(name, kinds=(), timeout=timeout, poll_interval=1):
        journals = [one for address in list_files(folder, name) for one in listed_journals(address)]
        if not journals:
            raise ValueError(f"only a journal keeps consumers, and the hub {name!r} has none")
        claimed, place = resume_consumer(JournalFolder(journals[-1].path), consumer, place)
        return subscribe(folder, name, place, selection, follow, poll_interval, consumer=claimed)


def _once_open(sub: Subscription, name: str, timeout: float | None, follow: bool) -> Subscription:
    """The reader has joined before it waits, so even a producer that comes and goes is read."""
    with _closing_on_error(sub):
        for seconds in () if follow else _pauses(sub, name, timeout):
            time.sleep(seconds)
    return sub


def _pauses(sub: Subscription, name: str, timeout: float | None) -> Iterator[float]:
    deadline, seconds = Deadline(timeout), 0.001
    while not sub._has_producer():
        if deadline.has_passed():
            names = ", ".join(repr(hub.name) for hub in list_hubs()) or "none"
            raise HubNotFound(
                f"no hub named {name!r} in {hub_folder()} after {timeout} s (a name leads to its "
                "journal only while the hub is open, so give read_events the journal's path); "
                f"hubs there: {names}"
            )
        yield deadline.at_most(seconds)
        seconds = min(seconds * 1.5, 0.02)


@contextlib.contextmanager
def _closing_on_error(sub: Subscription) -> Iterator[None]:
    try:
        yield
    except BaseException:
        sub.close()
        raise
