"""EventReader: every way of receiving events, written once over the few methods of a source."""

from __future__ import annotations

import abc
import functools
import itertools
import time
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pyobserver.events.columns import Columns, columns_of
from pyobserver.events.deadline import Deadline
from pyobserver.events.errors import HubClosed, HubError
from pyobserver.events.filters import EventFilter
from pyobserver.events.observed import ObservedEvent

if TYPE_CHECKING:
    from typing_extensions import Self

Taken = TypeVar("Taken")

# This is how long `async for` may keep the event loop while events keep coming.
_TIME_SLICE_S = 0.001
# A source is asked again at least this often, since some changes cannot wake its reader.
LONGEST_PAUSE_S = 0.25


def _at_least_one(max_events: int) -> int:
    if max_events < 1:
        raise ValueError(f"max_events must be at least 1, not {max_events}")
    return max_events


class EventReader(abc.ABC):
    """Reads the events of a hub, a journal, a ledger or NATS, in order for each producer.

    At the end of the events, iteration stops and the `recv` methods raise `HubClosed`. A waiting
    call releases the GIL and can be interrupted by Ctrl-C, or by `close` from another thread.
    """

    # A subclass implements the members from here to `close`. The receiving methods after them are
    # built on those.

    _source_name: str
    """What messages call the source, such as "the hub 'chat'"."""

    _Filter: TypeAlias = EventFilter
    """For a source that chooses among events which it has already decoded."""

    _yield_at = 0.0

    @abc.abstractmethod
    def _take_batch(self, max_events: int, /) -> list[ObservedEvent]:
        """The next events, without waiting for any. It may do a bounded search and find none."""

    def _take(self) -> ObservedEvent | None:
        return next(iter(self._take_batch(1)), None)

    def _at_hand(self) -> Iterator[ObservedEvent]:
        """Events that need no waiting, each taken only when it is asked for."""
        # `iter(take, None)` would compare each event with None, which calls `__eq__` in Python.
        taken: Iterator[Any] = map(type(self)._take, itertools.repeat(self))
        return itertools.takewhile(bool, taken)

    def _take_columns(self, max_events: int, /) -> tuple[Any, ...] | None:
        """What `Columns` is made from, or None if there are no events now."""
        return columns_of(events) if (events := self._take_batch(max_events)) else None

    @abc.abstractmethod
    def _is_over(self) -> bool:
        """Asked after a take that found nothing: whether the reader is closed or has ended."""

    @abc.abstractmethod
    def _backlog(self) -> Callable[[], bool]:
        """A function that says whether some of what the source holds now is still unsearched."""

    @abc.abstractmethod
    def _pause(self, seconds: float) -> None:
        """Wait until there may be new events, but for no longer than `seconds`."""

    def _doze(self, timeout: float | None, /) -> float | None:
        """Wait if no event is there and more will surely come. Returns what is left of `timeout`.

        This is a shortcut for a reader that keeps up: a source can wait here for much less than a
        round of `_wait_for` costs.
        """
        return timeout

    @abc.abstractmethod
    async def _apause(self, seconds: float) -> None:
        """As `_pause`, in an event loop."""

    @property
    @abc.abstractmethod
    def missed(self) -> int:
        """How many events were lost so far, of any kind.

        Without a filter, the events received and `missed` add up to those published.
        """

    @property
    @abc.abstractmethod
    def orphaned(self) -> int:
        """The part of `missed` that no event will carry, because none came after the loss."""

    @property
    @abc.abstractmethod
    def cursor(self) -> str:
        """The place after the last event received. Any reader of this source can start from it."""

    @abc.abstractmethod
    def close(self) -> None:
        """Let go of the source. `missed` and `cursor` stay readable. Closing twice is harmless."""

    def commit(self, cursor: str | None = None) -> None:
        """Store the place after the last event received, for the next reader of this `consumer`.

        If your work lags behind your reading, give the `cursor` that you took at the last finished
        event. Raises `HubError` for a reader that has no `consumer`.
        """
        raise HubError(
            f"this reader of {self._source_name} has no place to commit to: "
            "open a journal with read_events(path, consumer=NAME)"
        )

    def take_ended(self) -> list[str]:
        """Producers now known to be gone, closed or dead, whose events have all been received.

        Each producer is returned once, at the latest by the first call after the reading has ended.
        This never waits. A source that cannot tell returns an empty list.
        """
        return []

    def open_runs(self, producer: str) -> Container[str] | None:
        """The ids of the runs that `producer` has open, for use with `in`. None if unknown."""
        return None

    def try_recv(self) -> ObservedEvent | None:
        """The next event, or None if there is none now."""
        return self._take() or self._wait_for(self._take, 0)

    def recv(self, timeout: float | None = None) -> ObservedEvent:
        """The next event. Raises TimeoutError after `timeout` seconds."""
        return self._take() or self._wait_for(self._take, timeout) or self._time_out(timeout)

    def recv_batch(
        self, max_events: int = 4096, timeout: float | None = None
    ) -> list[ObservedEvent]:
        """Wait for at least one event, and return up to `max_events` of those that are there.

        The list is empty if `timeout` seconds pass first.
        """
        take = functools.partial(self._take_batch, _at_least_one(max_events))
        return self._wait_for(take, timeout)

    def recv_columns(self, max_events: int = 65_536, timeout: float | None = None) -> Columns:
        """As `recv_batch`, but as arrays. A hub or a journal then makes no object per event."""
        # Import numpy before taking events, or Ctrl-C during the import would lose the batch.
        import numpy  # noqa: F401

        take = functools.partial(self._take_columns, _at_least_one(max_events))
        return Columns(self._wait_for(take, timeout))

    async def arecv(self, timeout: float | None = None) -> ObservedEvent:
        """As `recv`. Cancelling it loses nothing."""
        return await self._await_for(self._take, timeout) or self._time_out(timeout)

    async def arecv_batch(
        self, max_events: int = 4096, timeout: float | None = None
    ) -> list[ObservedEvent]:
        """As `recv_batch`. Cancelling it loses nothing."""
        take = functools.partial(self._take_batch, _at_least_one(max_events))
        return await self._await_for(take, timeout)

    def __iter__(self) -> Iterator[ObservedEvent]:
        return self

    def __next__(self) -> ObservedEvent:
        return self._take() or self._wait_for_next()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObservedEvent:
        if time.monotonic() < self._yield_at and (seen := self._take()):
            return seen
        try:
            return await self.arecv()
        except HubClosed:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _wait_for_next(self) -> ObservedEvent:
        try:
            return self.recv()
        except HubClosed:
            raise StopIteration from None

    def _wait_for(self, take: Callable[[], Taken], timeout: float | None) -> Taken:
        timeout = self._doze(timeout)
        if taken := take():
            return taken
        wait = _Wait(self, timeout)
        while not taken and (seconds := wait.next_pause()) is not None:
            if seconds:
                self._pause(seconds)
            taken = take()
        return taken

    async def _await_for(self, take: Callable[[], Taken], timeout: float | None) -> Taken:
        import asyncio

        wait = _Wait(self, timeout)
        while True:
            # Yield to the loop before taking, never after, so that a cancellation drops no event.
            if time.monotonic() >= self._yield_at:
                await asyncio.sleep(0)
                self._yield_at = time.monotonic() + _TIME_SLICE_S
            if (taken := take()) or (seconds := wait.next_pause()) is None:
                return taken
            if seconds:
                await self._apause(seconds)

    def _time_out(self, timeout: float | None) -> ObservedEvent:
        raise TimeoutError(f"no event came from {self._source_name} within {timeout} s")


class _Wait:
    """Decides what one call does after a take that found nothing."""

    __slots__ = ("_deadline", "_is_behind", "_reader")

    def __init__(self, reader: EventReader, timeout: float | None) -> None:
        self._reader, self._deadline = reader, Deadline(timeout)
        self._is_behind: Callable[[], bool] | None = None

    def next_pause(self) -> float | None:
        """The seconds to pause before the next take, or None to give up."""
        if self._reader._is_over():
            raise HubClosed(f"no more events will come from {self._reader._source_name}")
        if not self._deadline.has_passed():
            return self._deadline.at_most(LONGEST_PAUSE_S)
        # The time is up, but a filter may have skipped many events without reaching a match. So the
        # search goes on through all that was published by now.
        self._is_behind = self._is_behind or self._reader._backlog()
        return 0.0 if self._is_behind() else None
