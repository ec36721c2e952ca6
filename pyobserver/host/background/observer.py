"""Runs any observer off the run's path."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pyobserver.events.observed import ObservedEvent
from pyobserver.events.table import KINDS, UNKNOWN
from pyobserver.host.background.backlog import Item, Order, ProducerEnd
from pyobserver.host.background.mailbox import Mailbox
from pyobserver.host.background.worker import Job
from pyobserver.host.observers import EventObserver
from pyobserver.host.recipient import Recipient, is_async

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class BackgroundObserver(EventObserver):
    """Calls `obs` on a thread of its own, in order, so that the run never waits for it.

    Events are copied and stamped as they enter. Beyond `max_queue` the oldest are dropped, and
    `obs` is told by `on_missed` and `missed`. Callbacks may be async: they run on `loop`, or else
    on a private one. Calls never overlap, unless one outlasts `call_timeout` seconds: then it is
    no longer awaited, and is cancelled if it is async. What `obs` raises is logged.
    """

    def __init__(
        self,
        obs: object,
        *,
        max_queue: int = 10_000,
        call_timeout: float | None = None,
        loop: AbstractEventLoop | None = None,
    ) -> None:
        if loop is not None and not hasattr(loop, "call_soon_threadsafe"):
            raise TypeError(f"loop must be an asyncio event loop, not {type(loop).__name__}")
        recipient = Recipient(obs)
        jobs = _Jobs(recipient)
        self.observer = obs
        self.only_kinds = _wanted_kinds(recipient)
        self._wants_ends = recipient.on_producer_end is not None
        self._mailbox = Mailbox(
            recipient.name,
            jobs.jobs_for,
            max_queue=max_queue,
            call_timeout=call_timeout,
            loop=loop,
            has_async=bool(jobs.async_ids),
        )
        self._mailbox.owner = weakref.ref(self)
        if isinstance(obs, EventObserver):
            self._mailbox.loss_grace_s = obs._loss_grace_s
        self._enter = self._mailbox.inbox.entrance(self._numbering())
        # Closing the inbox takes no lock and only wakes the worker, so a finaliser may do it.
        weakref.finalize(self, self._mailbox.inbox.close, Order.STOP).atexit = False

    @property
    def dropped(self) -> int:
        """How many events `obs` will never get.

        Events are dropped when the queue is full or closed, or when the event loop has closed.
        """
        return self._mailbox.dropped

    def _inline(self) -> Callable[[Any], object]:
        return self._enter

    def on_event(self, seen: ObservedEvent, /) -> None:
        """Queue an event that already has its envelope."""
        self._mailbox.inbox.relay(seen)

    def on_missed(self, count: int, /) -> None:
        """Pass on a loss from before this queue, in its place among the events."""
        self._mailbox.inbox.announce_missed(count)

    def on_producer_end(self, producer: str, /) -> None:
        """Tell `obs` after the events that are queued now. Like a reset, it is never dropped."""
        if self._wants_ends:
            self._mailbox.put(ProducerEnd(producer))

    def reset(self) -> None:
        """Have `obs` reset after the events that are queued now. A reset is never dropped."""
        self._mailbox.put(Order.RESET)

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until `obs` has handled what is queued now. False if the time ran out.

        Called from a callback of `obs`, or on the loop that runs the callbacks, it cannot wait and
        returns at once. It also returns False while a host still has undelivered events for this
        observer.
        """
        return self._mailbox.flush(timeout)

    def close(self, timeout: float | None = 2.0) -> None:
        """Drain the queue and close `obs`. What is left after `timeout` is dropped and counted.

        Where `flush` cannot wait, this returns at once too, and the queue drains in the background.
        Closing twice is harmless. Later events are counted in `dropped`.
        """
        self._mailbox.close(timeout)

    async def aflush(self, timeout: float | None = None) -> bool:
        """`flush` that leaves the event loop running."""
        import asyncio

        return await asyncio.to_thread(self.flush, timeout)

    async def aclose(self, timeout: float | None = 2.0) -> None:
        """`close` that leaves the event loop running."""
        import asyncio

        await asyncio.to_thread(self.close, timeout)

    def __enter__(self) -> BackgroundObserver:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> BackgroundObserver:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<BackgroundObserver of {self._mailbox.name}>"


class _Jobs:
    """Turns items into jobs.

    This is a class of its own so that the worker holds no reference to the `BackgroundObserver`,
    which can then be collected.
    """

    def __init__(self, recipient: Recipient) -> None:
        self._recipient = recipient
        self.async_ids = {id(method) for method in recipient.methods.values() if is_async(method)}

    def jobs_for(self, item: Item) -> Iterator[Job]:
        if isinstance(item, ObservedEvent):
            for method, argument in self._recipient.calls(item):
                is_event = type(argument) is not int
                yield Job(
                    method, (argument,), is_async=id(method) in self.async_ids, is_event=is_event
                )
            return
        args: tuple[object, ...]
        if isinstance(item, ProducerEnd):
            name, args = "on_producer_end", (item.producer,)
        else:
            name, args = (item.value, ()) if isinstance(item, Order) else ("on_missed", (item,))
        if (own := self._recipient.methods.get(name)) is not None:
            yield Job(own, args, is_async=id(own) in self.async_ids)


def _wanted_kinds(recipient: Recipient) -> frozenset[str] | None:
    """The kinds that the observer has a method for, or None for all.

    Other kinds then cost no time, and no room in the queue.
    """
    kinds = frozenset(kind for kind, row in KINDS.items() if row.callback in recipient.methods)
    if UNKNOWN in kinds:
        return None
    if recipient.on_event is None:
        return kinds
    return None if recipient._kinds is None else kinds | recipient._kinds
