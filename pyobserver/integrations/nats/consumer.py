"""A short-lived JetStream consumer, from which the messages of a stream are pulled in order."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js.errors import APIError

from pyobserver.integrations.nats.connection import REQUEST_TIMEOUT_S, Connection
from pyobserver.integrations.nats.failures import Code, Interruption, explain

PULL_BYTES = 4 << 20
_PULL_MESSAGES = 512
_PULL_NS = 2 * 10**9
_IDLE_NS = 30 * 10**9


class Place(NamedTuple):
    """Where a message is. `created` tells its stream from an earlier stream of the same name."""

    created: str
    seq: int


class Stored(NamedTuple):
    """A message. `is_newest` says that the server had none after it."""

    place: Place
    token: str
    headers: dict[str, str] | None
    payload: bytes
    is_newest: bool


class Consumer:
    """It takes no acknowledgements. After any failure, close it and open another at the same place.

    `stream` is the server's description of the stream. `pending` is the number of messages that
    the server still had for this consumer when it last said so.
    """

    def __init__(self, connection: Connection, stream: Mapping[str, Any]) -> None:
        self._connection, self._created = connection, stream["created"]
        self._stream = stream["config"]["name"]
        # We choose the name, so that we can delete a consumer whose creation got no answer.
        self._name = f"pyobserver-{os.urandom(8).hex()}"
        most_idle_ns = stream["config"].get("consumer_limits", {}).get("inactive_threshold")
        self._idle_ns: int = min(_IDLE_NS, most_idle_ns or _IDLE_NS)
        self._arrivals: asyncio.Queue[Msg] = asyncio.Queue()
        self._inbox: Subscription | None = None
        self._limits: dict[str, Any] = {}
        self._delivered = self.pending = 0
        self._used_at = time.monotonic()
        self._is_sound = self._is_next_oversized = False

    async def open(self, **config: Any) -> None:
        config |= {"name": self._name, "ack_policy": "none", "inactive_threshold": self._idle_ns}
        config |= {"mem_storage": True, "num_replicas": 1}
        request = {"stream_name": self._stream, "config": config}
        try:
            info = await self._connection.ask(f"CONSUMER.CREATE.{self._stream}", request)
        except APIError as error:
            if error.err_code == Code.SERVER_RESOURCES:
                # For a consumer, this means that too few of the stream's servers are up.
                raise Interruption(explain(error)) from None
            raise
        # The server writes its limits for a pull, such as max_request_batch, into the answer.
        self._name, self._limits, self.pending = info["name"], info["config"], info["num_pending"]
        subject = self._connection.new_inbox()
        self._inbox = await self._connection.subscribe(subject, cb=self._arrivals.put)
        self._is_sound = True

    def is_usable_on(self, connection: Connection) -> bool:
        is_recent = time.monotonic() - self._used_at < self._idle_ns / 2e9
        return self._is_sound and connection is self._connection and is_recent

    async def pull(self, max_bytes: int = PULL_BYTES) -> AsyncIterator[Stored]:
        """The messages of one request, as they come. nats-py's `fetch` would wait for them all."""
        assert self._inbox is not None
        self._is_sound, self._used_at = False, time.monotonic()
        request = self._request(max_bytes)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}"
        await self._connection.publish(subject, json.dumps(request).encode(), self._inbox.subject)
        self._is_next_oversized = False
        for count in range(request["batch"]):
            if self._arrivals.empty():
                message = await asyncio.wait_for(self._arrivals.get(), REQUEST_TIMEOUT_S)
            else:
                message = self._arrivals.get_nowait()
            if not message.reply:
                self._end_pull(message.headers or {}, count)
                break
            about = message.metadata
            self._delivered += 1
            if about.sequence.consumer != self._delivered:
                raise Interruption("a message was dropped on its way")
            self.pending = about.num_pending
            place = Place(self._created, about.sequence.stream)
            token = message.subject.rpartition(".")[2]
            yield Stored(place, token, message.headers, message.data, not self.pending)
        self._is_sound = True

    def _request(self, max_bytes: int) -> dict[str, int]:
        def within(limit: str, wanted: int) -> int:
            return min(wanted, self._limits.get(limit) or wanted)

        expires = within("max_expires", min(_PULL_NS, self._idle_ns // 4))
        if self._is_next_oversized:
            return {"batch": 1, "expires": expires}
        batch = within("max_batch", _PULL_MESSAGES)
        return {"batch": batch, "expires": expires, "max_bytes": within("max_bytes", max_bytes)}

    def _end_pull(self, status: Mapping[str, str], count: int) -> None:
        """Act on the status with which the server ended a pull after `count` messages."""
        code, words = status.get("Status", ""), status.get("Description", "")
        if code == "408":  # The pull has expired.
            self.pending = 0
        elif words == "Message Size Exceeds MaxBytes":
            self._is_next_oversized = count == 0
        elif words == "Batch Completed":
            pass
        elif code == "400" or words.startswith("Exceeded"):
            raise APIError(code=int(code), description=words)
        else:
            raise Interruption(words.lower() or "the server that we were reading from is gone")

    async def close(self, connection: Connection | None = None) -> None:
        """Delete it, so that it stops counting against max_consumers.

        Give a newer `connection` if the consumer's own may have ended.
        """
        if self._inbox is not None and self._connection.is_usable:
            await self._inbox.unsubscribe()
        if (connection := connection or self._connection).is_usable:
            # The server ignores a request without a reply subject, though we need no reply.
            subject = f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._name}"
            await connection.publish(subject, reply=connection.new_inbox())
