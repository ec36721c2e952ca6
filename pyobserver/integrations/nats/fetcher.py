"""Pulls the messages of a stream in order, a bounded amount ahead of whoever reads them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from pyobserver.integrations.nats import streams, wire
from pyobserver.integrations.nats.connection import Connection
from pyobserver.integrations.nats.consumer import PULL_BYTES, Consumer, Place, Stored
from pyobserver.integrations.nats.failures import Interruption
from pyobserver.integrations.nats.link import Link

_AHEAD_BYTES = 4 << 20
_MESSAGE_OVERHEAD_BYTES = 1024
_PATIENCE_S = 30.0
_AWAITING_STREAM_S = 0.1
_LOOK_BACK_MESSAGES = 10_000


async def marks_at(
    connection: Connection, stream: Mapping[str, Any], name: str, seq: int
) -> dict[str, wire.Mark]:
    """How far each producer had come at message `seq`, if it has stored nothing since."""
    every = wire.subject_of(name, "*")
    return await _marks(
        connection, stream, seq, deliver_policy="last_per_subject", filter_subject=every
    )


async def marks_before(
    connection: Connection, stream: Mapping[str, Any], seq: int
) -> dict[str, wire.Mark]:
    """How far each producer had come at message `seq`, if it stored something shortly before."""
    first = max(seq - _LOOK_BACK_MESSAGES, 0) + 1
    return await _marks(
        connection, stream, seq, deliver_policy="by_start_sequence", opt_start_seq=first
    )


async def _marks(
    connection: Connection, stream: Mapping[str, Any], seq: int, **config: Any
) -> dict[str, wire.Mark]:
    marks: dict[str, wire.Mark] = {}
    consumer = Consumer(connection, stream)
    try:
        await consumer.open(headers_only=True, **config)
        while consumer.pending:
            async for stored in consumer.pull():
                if stored.place.seq <= seq:
                    with contextlib.suppress(ValueError):
                        mark = wire.Label.parse(stored.headers).mark
                        marks[stored.token] = max(mark, marks.get(stored.token, mark))
                if stored.is_newest or stored.place.seq >= seq:
                    return marks
        return marks
    finally:
        await consumer.close()


class Fetcher:
    """Fetches the messages past `after`, up to the number `until` or for ever.

    It runs on the link's thread. Its public methods and `end` are for the reader's thread.
    """

    def __init__(
        self, link: Link, name: str, after: Place, until: int | None, wake: Callable[[], None]
    ) -> None:
        self.end: BaseException | None = None
        """Set once no more will come: StopIteration, or what went wrong."""
        self._link, self._name, self._place, self._until = link, name, after, until
        self._wake = wake
        self._messages: collections.deque[Stored] = collections.deque()
        # Each count has one writer, so neither needs a lock.
        self._bytes_in = self._bytes_out = 0
        self._has_room = asyncio.Event()
        self._consumer: Consumer | None = None
        self._pull_bytes = PULL_BYTES
        self._task = link.submit(self._run())

    def has_messages(self) -> bool:
        return bool(self._messages)

    def backlog(self) -> Callable[[], bool]:
        """A test of whether some of the messages that have come by now are still to take."""
        arrived = self._bytes_in
        return lambda: self._bytes_out < arrived and self.has_messages()

    def take(self) -> Stored | None:
        if not self._messages:
            return None
        stored = self._messages.popleft()
        self._bytes_out += len(stored.payload) + _MESSAGE_OVERHEAD_BYTES
        if not self._is_full() and not self._has_room.is_set():
            self._link.call_soon(self._has_room.set)
        return stored

    def _is_full(self) -> bool:
        return self._bytes_in - self._bytes_out >= _AHEAD_BYTES

    async def _run(self) -> None:
        patience_s = None if self._until is None else _PATIENCE_S
        try:
            while self._until is None or self._place.seq < self._until:
                self._has_room.clear()
                if not self._is_full():
                    self._has_room.set()
                await self._has_room.wait()
                await self._link.insist(self._fetch, patience_s)
            self.end = StopIteration()
        except Exception as error:
            self.end = error
        self._wake()

    async def _fetch(self, connection: Connection) -> None:
        consumer = self._consumer
        if consumer is None or not consumer.is_usable_on(connection):
            consumer = await self._replace_consumer(connection)
        if consumer is None and self._until is None:
            await asyncio.sleep(_AWAITING_STREAM_S)
        elif consumer is None:
            self._until = 0
        elif self._until is None or consumer.pending:
            await self._pull(consumer)
        elif await self._has_more(connection, self._until):
            # In a cluster, the consumer may be on a replica that has not caught up yet.
            before = self._place
            await self._pull(consumer)
            if self._place == before:
                await self._drop_consumer(connection)
                raise Interruption("a replica of the stream is behind")
        else:
            self._until = 0

    async def _pull(self, consumer: Consumer) -> None:
        # A server hangs up if a pull is larger than its max_pending, and does not say why. So the
        # next pull is smaller unless this one ends well.
        max_bytes, self._pull_bytes = self._pull_bytes, max(self._pull_bytes // 4, 1)
        async for stored in consumer.pull(max_bytes):
            if stored.place.seq <= self._place.seq:
                continue  # A replica that is behind starts earlier than we asked it to.
            self._place = stored.place
            self._bytes_in += len(stored.payload) + _MESSAGE_OVERHEAD_BYTES
            self._messages.append(stored)
            self._wake()
            if self._until is not None and stored.place.seq >= self._until:
                return
        self._pull_bytes = min(max_bytes + max_bytes // 64 + 1024, PULL_BYTES)

    async def _has_more(self, connection: Connection, until: int) -> bool:
        """Whether the stream's leader surely holds a message up to `until` that we still lack."""
        info = await streams.events_info(connection, self._name)
        if info is None or info["created"] != self._place.created:
            return False
        state = info["state"]
        first = max(state["first_seq"], self._place.seq + 1)
        return bool(min(state["last_seq"], until) - first >= state.get("num_deleted", 0))

    async def _replace_consumer(self, connection: Connection) -> Consumer | None:
        """Open a consumer at our place, unless there is no stream."""
        info = await streams.events_info(connection, self._name)
        await self._drop_consumer(connection)
        if info is None:
            return None
        created, seq = self._place
        # A server that lost its store, or the end of it, gives out the same numbers again.
        seq = min(seq, info["state"]["last_seq"]) if created == info["created"] else 0
        self._place = Place(info["created"], seq)
        self._consumer = consumer = Consumer(connection, info)
        await consumer.open(deliver_policy="by_start_sequence", opt_start_seq=seq + 1)
        return consumer

    async def _drop_consumer(self, connection: Connection | None = None) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            await consumer.close(connection)

    def stop(self) -> None:
        self._task.cancel()
        self._link.submit(self._drop_consumer())
