"""Pulls the messages of a stream in order, a bounded amount ahead of whoever reads them."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from nats.aio.client import Client
from nats.aio.msg import Msg

from pyobserver.integrations.nats import store, wire
from pyobserver.integrations.nats.link import REQUEST_TIMEOUT_S, Link, ask

_PULL = {"batch": 512, "max_bytes": 4 << 20, "expires": 2 * 10**9}
_AHEAD_BYTES = 4 << 20
_MESSAGE_OVERHEAD_BYTES = 1024
_CONSUMER_IDLE_S = 30
_PATIENCE_S = 30.0
_LOOK_BACK_MESSAGES = 10_000


class Place(NamedTuple):
    """A message of a stream. `created` tells the stream from an earlier one of its name."""

    created: str
    seq: int


class Stored(NamedTuple):
    """A message. `is_newest` says that the server had none after it."""

    place: Place
    token: str
    headers: dict[str, str] | None
    payload: bytes
    is_newest: bool


class _Consumer:
    """A pull consumer without acknowledgements. It is replaced, never repaired."""

    def __init__(self, client: Client, stream: str, created: str) -> None:
        self._client, self._stream, self._created = client, stream, created
        self._arrivals: asyncio.Queue[Msg] = asyncio.Queue()
        self._delivered = 0
        self.is_sound = True

    async def open(self, **config: Any) -> _Consumer:
        config |= {"ack_policy": "none", "mem_storage": True, "num_replicas": 1}
        config["inactive_threshold"] = _CONSUMER_IDLE_S * 10**9
        request = {"stream_name": self._stream, "config": config}
        info = await ask(self._client, f"CONSUMER.CREATE.{self._stream}", request)
        self._name, self.pending = info["name"], info["num_pending"]
        self._inbox = await self._client.subscribe(self._client.new_inbox(), cb=self._arrivals.put)
        self._used_at = time.monotonic()
        return self

    def is_usable_on(self, client: Client) -> bool:
        is_recent = time.monotonic() - self._used_at < _CONSUMER_IDLE_S / 2
        return self.is_sound and client is self._client and is_recent

    async def pull(self) -> AsyncIterator[Stored]:
        """The messages of one request, as they come. nats-py's `fetch` would wait for them all."""
        self.is_sound, self._used_at = False, time.monotonic()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}"
        await self._client.publish(subject, json.dumps(_PULL).encode(), self._inbox.subject)
        for _ in range(_PULL["batch"]):
            if self._arrivals.empty():
                message = await asyncio.wait_for(self._arrivals.get(), REQUEST_TIMEOUT_S)
            else:
                message = self._arrivals.get_nowait()
            if not message.reply:
                status = message.headers or {}
                is_full = "MaxBytes" in status.get("Description", "")
                self.is_sound = is_full or status.get("Status") == "408"
                self.pending = self.pending if is_full or not self.is_sound else 0
                return
            about = message.metadata
            self._delivered += 1
            if about.sequence.consumer != self._delivered:
                return
            self.pending = about.num_pending
            place = Place(self._created, about.sequence.stream)
            token = message.subject.rpartition(".")[2]
            yield Stored(place, token, message.headers, message.data, not self.pending)
        self.is_sound = True

    async def close(self) -> None:
        if self._client.is_connected:
            await self._inbox.unsubscribe()
            # With a reply subject, or the server ignores it. Nobody needs the reply.
            subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._name}"
            await self._client.publish(subject, reply=self._client.new_inbox())


async def marks_at(client: Client, name: str, place: Place) -> dict[str, wire.Mark]:
    """How far each producer had come at `place`, for those that have stored nothing since."""
    every = wire.subject_of(name, "*")
    return await _marks(
        client, name, place, deliver_policy="last_per_subject", filter_subject=every
    )


async def marks_before(client: Client, name: str, place: Place) -> dict[str, wire.Mark]:
    """How far each producer had come at `place`, for those that stored something shortly before."""
    first = max(place.seq - _LOOK_BACK_MESSAGES, 0) + 1
    return await _marks(
        client, name, place, deliver_policy="by_start_sequence", opt_start_seq=first
    )


async def _marks(client: Client, name: str, place: Place, **config: Any) -> dict[str, wire.Mark]:
    marks: dict[str, wire.Mark] = {}
    consumer = _Consumer(client, wire.stream_of(name), place.created)
    await consumer.open(headers_only=True, **config)
    try:
        while consumer.pending and consumer.is_sound:
            async for stored in consumer.pull():
                if stored.place.seq <= place.seq:
                    with contextlib.suppress(ValueError):
                        mark = wire.Label.parse(stored.headers).mark
                        marks[stored.token] = max(mark, marks.get(stored.token, mark))
                if stored.is_newest or stored.place.seq >= place.seq:
                    return marks
        return marks
    finally:
        await consumer.close()


class Fetcher:
    """Runs on the link's thread. `take`, `has_messages` and `end` are for the reader's."""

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
        self._consumer: _Consumer | None = None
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

    async def _fetch(self, client: Client) -> None:
        if self._consumer is None or not self._consumer.is_usable_on(client):
            await self._drop_consumer()
            self._consumer = await self._open_consumer(client)
            if self._consumer is None and self._until is None:
                await asyncio.sleep(0.1)
                return
        if self._until is not None and (self._consumer is None or not self._consumer.pending):
            self._until = 0
        elif self._consumer is not None:
            async for stored in self._consumer.pull():
                self._place = stored.place
                self._bytes_in += len(stored.payload) + _MESSAGE_OVERHEAD_BYTES
                self._messages.append(stored)
                self._wake()
                if self._until is not None and stored.place.seq >= self._until:
                    return

    async def _open_consumer(self, client: Client) -> _Consumer | None:
        if (info := await store.stream_info(client, self._name)) is None:
            return None
        created, seq = self._place
        # A server that lost its store, or the end of it, gives out the same numbers again.
        seq = min(seq, info["state"]["last_seq"]) if created == info["created"] else 0
        self._place = Place(info["created"], seq)
        consumer = _Consumer(client, wire.stream_of(self._name), info["created"])
        return await consumer.open(deliver_policy="by_start_sequence", opt_start_seq=seq + 1)

    async def _drop_consumer(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            await consumer.close()

    def stop(self) -> None:
        self._task.cancel()
        self._link.submit(self._drop_consumer())
