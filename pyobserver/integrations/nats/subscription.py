"""NatsSubscription: what a bridge has stored, as a source of events."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from pyobserver import EventReader, ObservedEvent
from pyobserver._later import finalise
from pyobserver.integrations.nats import cursor, wire
from pyobserver.integrations.nats.link import Link
from pyobserver.integrations.nats.reading import Reading


def subscribe(
    url: str,
    name: str,
    start: str = "now",
    *,
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    since: datetime | float | None = None,
    follow: bool = True,
    durable: str | None = None,
    **options: Any,
) -> NatsSubscription:
    """Read what bridges forward of the hub `name`, from `start`: "now", "oldest" or a cursor.

    No bridge need have run yet. With `follow=False` it ends after what is stored at this call.
    With a `durable` name the server keeps its place, and `start` counts only the first time.
    Other `options`, such as `tls` and `user_credentials`, go to `nats.connect`.
    Raises HubError if the server cannot be used now. Later outages are waited out, and a later
    refusal is a HubError from the call that reads.
    """
    token = wire.name_token(name)
    begin = cursor.parse_start(start, name)
    chooser = NatsSubscription._Filter(kinds, run_id, since)
    key = None
    if durable is not None:
        key = f"{token}.reader.{wire.name_token(durable, 'a durable subscription')}"
    link = Link(url, options)
    try:
        return NatsSubscription(Reading(link, name, begin, chooser, follow, key))
    except BaseException:
        link.close()
        raise


async def asubscribe(url: str, name: str, start: str = "now", **options: Any) -> NatsSubscription:
    """As `subscribe`, without blocking the event loop while it connects."""
    return await asyncio.to_thread(subscribe, url, name, start, **options)


class NatsSubscription(EventReader):
    """What `subscribe` returns.

    Events are in order for each producer, and none comes twice. `close`, from any thread, ends
    iteration, after which the `recv` family raises `HubClosed`. If an exception leaves the `with`
    of a durable one, the event or batch that was being handled comes again next time.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._source_name = f"{reading.name!r} on NATS"
        weakref.finalize(self, finalise, reading.close)

    @property
    def missed(self) -> int:
        """Events lost so far, in a ring or past the stream's limits."""
        return self._reading.missed

    @property
    def orphaned(self) -> int:
        """The part of `missed` that no event will carry."""
        return self._reading.orphaned

    @property
    def cursor(self) -> str:
        """The place after the last event received. Any reader of this stream can start from it."""
        return self._reading.cursor()

    def take_ended(self) -> list[str]:
        """Producers that a bridge has reported closed or dead, once their events are received."""
        return self._reading.take_ended()

    def _take_batch(self, max_events: int, /) -> list[ObservedEvent]:
        return self._reading.take(max_events)

    def _is_over(self) -> bool:
        return self._reading.is_over()

    def _backlog(self) -> Callable[[], bool]:
        return self._reading.backlog()

    def _pause(self, seconds: float) -> None:
        news = threading.Event()
        self._reading.wakers.add(news.set)
        try:
            if not self._reading.has_news():
                news.wait(seconds)
        finally:
            self._reading.wakers.discard(news.set)

    async def _apause(self, seconds: float) -> None:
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

    def close(self) -> None:
        """Disconnect, and save the place of a durable subscription. Closing twice is harmless."""
        self._reading.close()

    def __exit__(self, kind: object = None, *_: object) -> None:
        # GeneratorExit is no failure: the `with` is in a generator whose caller stopped early.
        self._reading.close(is_unfinished=kind not in (None, GeneratorExit))

    async def __aexit__(self, kind: object = None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)
