"""Every way of waiting for the events that a bridge has stored, sync and async."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from pyobserver import HubClosed, ObservedEvent
from pyobserver.integrations.nats import wire
from pyobserver.integrations.nats.link import Link
from pyobserver.integrations.nats.reading import Reading

# An idle reader still comes back this often, which is when a durable one saves its place.
_NAP_S = 0.5
_TIME_SLICE_S = 0.001


def subscribe(
    url: str,
    name: str,
    start: str = "now",
    *,
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    follow: bool = True,
    durable: str | None = None,
    **options: Any,
) -> NatsSubscription:
    """Read what bridges forward of the hub `name`, from `start`: "now" or "oldest".

    No bridge need have run yet. With `follow=False` it ends after what is stored at this call.
    With a `durable` name the server keeps its place, and `start` counts only the first time.
    Other `options`, such as `tls` and `user_credentials`, go to `nats.connect`.
    Raises HubError if the server cannot be used now; later outages are waited out.
    """
    token = wire.name_token(name)
    if start not in ("now", "oldest"):
        raise ValueError(f'start must be "now" or "oldest" on NATS, not {start!r:.80}')
    wanted = None if kinds is None else frozenset([kinds] if isinstance(kinds, str) else kinds)
    if not all(isinstance(kind, str) for kind in wanted or ()):
        raise TypeError(f"kinds must be EventKinds or strings like 'text.delta', not {kinds!r}")
    if run_id is not None and not isinstance(run_id, str):
        raise TypeError(f"run_id must be a str, such as run.id, not {type(run_id).__name__}")
    key = None
    if durable is not None:
        key = f"{token}.reader.{wire.name_token(durable, 'a durable subscription')}"
    link = Link(url, options)
    try:
        return NatsSubscription(Reading(link, name, start, wanted, run_id, follow, key))
    except BaseException:
        link.close()
        raise


async def asubscribe(url: str, name: str, start: str = "now", **options: Any) -> NatsSubscription:
    """As `subscribe`, without blocking the event loop while it connects."""
    return await asyncio.to_thread(subscribe, url, name, start, **options)


def _deadline(max_events: int, timeout: float | None) -> float:
    if max_events < 1:
        raise ValueError(f"max_events must be at least 1, not {max_events}")
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a time in seconds or None, not nan")
    return math.inf if timeout is None else time.monotonic() + timeout


class NatsSubscription:
    """What `subscribe` returns. It reads as a hub's `Subscription` does, but has no columns.

    Events are in order for each producer, and none comes twice. `close`, from any thread, ends
    iteration, after which the `recv` family raises `HubClosed`. If an exception leaves the `with`
    of a durable one, the event or batch that was being handled comes again next time.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._yield_at = 0.0
        weakref.finalize(self, reading.close)

    @property
    def missed(self) -> int:
        """Events lost so far, in a ring or past the stream's limits."""
        return self._reading.missed

    @property
    def orphaned(self) -> int:
        """The part of `missed` that no event will carry."""
        return self._reading.orphaned

    def try_recv(self) -> ObservedEvent | None:
        """The next event, or None if none has arrived."""
        return next(iter(self._reading.take(1)), None)

    def recv(self, timeout: float | None = None) -> ObservedEvent:
        """The next event. Raises TimeoutError after `timeout` seconds."""
        return self._only(self._reading.take(1) or self.recv_batch(1, timeout), timeout)

    def recv_batch(
        self, max_events: int = 4096, timeout: float | None = None
    ) -> list[ObservedEvent]:
        """What is there, once there is anything. Empty after `timeout` seconds."""
        deadline, reading = _deadline(max_events, timeout), self._reading
        while not (taken := reading.take(max_events)) and time.monotonic() < deadline:
            news = threading.Event()
            reading.wakers.add(news.set)
            try:
                if not reading.has_news():
                    news.wait(min(deadline - time.monotonic(), _NAP_S))
            finally:
                reading.wakers.discard(news.set)
        return taken

    async def arecv(self, timeout: float | None = None) -> ObservedEvent:
        """As `recv`. Cancelling it loses nothing."""
        return self._only(await self.arecv_batch(1, timeout), timeout)

    async def arecv_batch(
        self, max_events: int = 4096, timeout: float | None = None
    ) -> list[ObservedEvent]:
        deadline = _deadline(max_events, timeout)
        while True:
            # Before taking, never after: a cancellation here must not drop an event.
            if time.monotonic() >= self._yield_at:
                await asyncio.sleep(0)
                self._yield_at = time.monotonic() + _TIME_SLICE_S
            if (taken := self._reading.take(max_events)) or time.monotonic() >= deadline:
                return taken
            await self._nap(min(deadline - time.monotonic(), _NAP_S))

    async def _nap(self, seconds: float) -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # that loop has been closed
                loop.call_soon_threadsafe(news.set)

        timer = loop.call_later(seconds, news.set)
        self._reading.wakers.add(wake)
        try:
            if not self._reading.has_news():
                await news.wait()
        finally:
            self._reading.wakers.discard(wake)
            timer.cancel()

    def _only(self, taken: list[ObservedEvent], timeout: float | None) -> ObservedEvent:
        if not taken:
            raise TimeoutError(f"no event of {self._reading.name!r} came within {timeout} s")
        return taken[0]

    def __iter__(self) -> NatsSubscription:
        return self

    def __next__(self) -> ObservedEvent:
        try:
            return (self._reading.take(1) or self.recv_batch(1))[0]
        except HubClosed:
            raise StopIteration from None

    def __aiter__(self) -> NatsSubscription:
        return self

    async def __anext__(self) -> ObservedEvent:
        try:
            return (await self.arecv_batch(1))[0]
        except HubClosed:
            raise StopAsyncIteration from None

    def close(self) -> None:
        """Disconnect, and save the place of a durable subscription. Closing twice is harmless."""
        self._reading.close()

    def __enter__(self) -> NatsSubscription:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # GeneratorExit comes to a generator around us whose caller has had enough: no failure.
        self._reading.close(is_unfinished=kind not in (None, GeneratorExit))

    async def __aenter__(self) -> NatsSubscription:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)
