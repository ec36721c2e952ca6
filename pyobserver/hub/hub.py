"""EventHub: the observer that publishes to other processes."""

from __future__ import annotations

import operator
import os
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pyobserver._core import lib
from pyobserver.events.deadline import Deadline
from pyobserver.events.names import check_name
from pyobserver.events.observed import ObservedEvent
from pyobserver.host.observers import EventObserver
from pyobserver.host.waiting import close_in_turn, flush_in_turn
from pyobserver.hub.cursor import parse_start
from pyobserver.hub.folder import files_of, hub_folder
from pyobserver.hub.members import count_subscribers
from pyobserver.hub.publisher import Publisher
from pyobserver.hub.selection import Selection
from pyobserver.hub.subscription import Subscription, subscribe
from pyobserver.journal.settings import Journal

if TYPE_CHECKING:
    from typing_extensions import Self

    from pyobserver.host.host import ObserverHost


def _size(argument: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an int from {least:,} to {most:,}, not {value!r:.40}")
    if not least <= (size := operator.index(value)) <= most:
        raise ValueError(f"{argument} must be from {least:,} to {most:,}, not {size}")
    return size


class EventHub(EventObserver):
    """Publishes each event into a ring in shared memory, for any number of readers.

    It holds the newest `capacity` events, or as many as fit `arena_bytes` (rounded up to a power
    of two). Publishing never raises and never waits for a reader; one that falls behind is told
    how many events it missed. Several processes may open one `name`, or inherit the hub by `fork`.

    With a `journal`, a folder or a `Journal`, a thread also saves every event, and a reader that
    falls behind loses nothing. With `control`, any process of this user can cancel the runs of
    the hosts that it is registered on, and answer its questions: see `pyobserver.control`.
    """

    def __init__(
        self,
        capacity: int = 65_536,
        *,
        name: str | None = None,
        arena_bytes: int = 4 << 20,
        journal: Journal | str | os.PathLike[str] | None = None,
        control: bool = False,
    ) -> None:
        capacity = _size("capacity", capacity, 1, lib.RING_MAX_CAPACITY)
        arena_bytes = _size(
            "arena_bytes", arena_bytes, lib.RING_MIN_ARENA_BYTES, lib.RING_MAX_ARENA_BYTES
        )
        name = f"hub-{os.urandom(6).hex()}" if name is None else check_name(name)
        if journal is not None and not isinstance(journal, Journal):
            journal = Journal(journal)
        if not isinstance(control, bool):
            raise TypeError(f"control must be True or False, not {control!r:.40}")
        self._publisher = Publisher(
            hub_folder(), name, capacity, 1 << (arena_bytes - 1).bit_length(), journal, control
        )

    @property
    def name(self) -> str:
        return self._publisher.name

    @property
    def capacity(self) -> int:
        return self._publisher.capacity

    @property
    def journal(self) -> Journal | None:
        return self._publisher.journal

    @property
    def control(self) -> bool:
        return self._publisher.has_control

    @property
    def max_event_bytes(self) -> int:
        """The largest payload that crosses whole: a delta's UTF-8, or the other fields as JSON."""
        return self._publisher.max_payload_bytes

    @property
    def dropped(self) -> int:
        """Events that could not be published, such as those after `close`."""
        return self._publisher.dropped

    def _inline(self) -> Callable[[Any], object]:
        return self._publisher if type(self).on_event is EventHub.on_event else super()._inline()

    def _registered_on(self, host: ObserverHost) -> None:
        hosts = self._publisher.hosts
        hosts.append(weakref.ref(host, hosts.remove))

    def _unregistered_from(self, host: ObserverHost) -> None:
        self._publisher.hosts.remove(weakref.ref(host))

    def on_event(self, seen: ObservedEvent, /) -> None:
        """Publish an event that was numbered elsewhere, in its own envelope."""
        self._publisher.relay(seen)

    def on_missed(self, count: int, /) -> None:
        self._publisher.expect_loss(count)

    def subscribe(
        self,
        *,
        start: str = "now",
        kinds: Iterable[str] | None = None,
        run_id: str | None = None,
        poll_interval: float | None = None,
        catch_up: bool = True,
    ) -> Subscription:
        """Read this hub's name, as `attach` does from any process."""
        address = self._publisher.open()
        place, selection = parse_start(start, self.name), Selection.of(kinds, run_id)
        return subscribe(
            address.folder, self.name, place, selection, False, poll_interval, catch_up
        )

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until all that this thread published since its last flush is in the journal.

        It is False after `timeout` seconds, after a loss, at once while the disk fails, and always
        without a journal.
        """
        return flush_in_turn(self, self._publisher.flush, timeout)

    def wait_for_subscribers(self, n: int = 1, timeout: float | None = None) -> bool:
        """Block until `n` subscriptions are attached. False if `timeout` seconds pass first."""
        deadline, pause_s = Deadline(timeout), 0.001
        while True:
            address = self._publisher.open()
            if count_subscribers(address, files_of(address)) >= n:
                return True
            if deadline.has_passed():
                return False
            time.sleep(deadline.at_most(pause_s))
            pause_s = min(pause_s * 1.5, 0.05)

    def close(self) -> None:
        """End this process's ring, and save the rest of it. Closing twice is harmless."""
        close_in_turn(self, lambda _: self._publisher.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned child opens the same name, as a forked one would."""
        settings = self.capacity, self.name, self._publisher.arena_bytes, self.journal
        # An older release can still load the pickle of a hub without control.
        return _reopen, (*settings, True) if self.control else settings

    def __repr__(self) -> str:
        return f"<EventHub {self.name!r}{' (closed)' if self._publisher.closed else ''}>"


def _reopen(
    capacity: int,
    name: str,
    arena_bytes: int,
    journal: Journal | None = None,
    control: bool = False,
) -> EventHub:
    return EventHub(capacity, name=name, arena_bytes=arena_bytes, journal=journal, control=control)
