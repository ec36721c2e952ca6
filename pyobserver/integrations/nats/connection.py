"""One connection to a server."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from nats import errors
from nats.aio.client import Client
from nats.js.errors import APIError

from pyobserver.integrations.nats import failures
from pyobserver.integrations.nats.failures import Refusal

Result = TypeVar("Result")

REQUEST_TIMEOUT_S = 5.0
_LEAST_PAYLOAD_BYTES = 512


class Connection(Client):
    """A client that never reconnects, and whose work ends as soon as the server turns it down."""

    def __init__(self, payload_ceiling: int | None) -> None:
        super().__init__()
        self._payload_ceiling = payload_ceiling
        self._reported: Exception | None = None
        self._violation: Refusal | None = None
        self._has_ended = asyncio.Event()
        self._is_account_hidden = asyncio.Event()

    @property
    def max_payload(self) -> int:
        return min(super().max_payload, self._payload_ceiling or super().max_payload)

    @property
    def is_usable(self) -> bool:
        return self.is_connected and not self._has_ended.is_set()

    @property
    def has_jetstream(self) -> bool:
        """Whether the server runs JetStream itself. One that does not may pass requests on."""
        return bool(self._server_info.get("jetstream"))

    @property
    def needs_smaller_messages(self) -> bool:
        """Whether the server hung up over a message's size, and a smaller size is left to try."""
        is_too_large = "maximum payload" in str(self.last_error).lower()
        return is_too_large and self.max_payload // 2 >= _LEAST_PAYLOAD_BYTES

    async def open(self, address: str, options: Mapping[str, Any]) -> None:
        try:
            await self.connect(
                [address], **options, error_cb=self._on_error, closed_cb=self._on_closed
            )
        except errors.NoServersError as error:
            # nats-py gives the cause, such as a refused TCP connection, only to the callback.
            raise self._reported or error from None

    async def _on_closed(self) -> None:
        self._has_ended.set()

    async def _on_error(self, error: Exception) -> None:
        """The server never answers a forbidden request. It sends an error, which comes here."""
        self._reported, words = error, failures.explain(error)
        if not words.startswith("permissions violation"):
            return
        if '"$js.api.info"' in words:
            self._is_account_hidden.set()
        # A consumer that we may not delete expires by itself.
        elif '"$js.api.consumer.delete.' not in words:
            self._violation = self._violation or Refusal(words)
            self._has_ended.set()

    async def watch(self, work: Awaitable[Result]) -> Result:
        """Await `work`. If the connection ends first, raise the cause at once."""
        try:
            return await _unless(self._has_ended, work)
        except errors.ConnectionClosedError as error:
            raise self._violation or self.last_error or error from None

    async def ask(self, operation: str, request: object = None) -> dict[str, Any]:
        """Call the JetStream API. The typed calls of nats-py drop fields that we need."""
        payload = b"" if request is None else json.dumps(request).encode()
        reply = await self.request(f"$JS.API.{operation}", payload, REQUEST_TIMEOUT_S)
        answer: dict[str, Any] = json.loads(reply.data)
        if "error" in answer:
            APIError.from_error(answer["error"])
        return answer

    async def account_limits(self, replicas: int) -> dict[str, Any]:
        """The limits for a stream with that many replicas. Empty if the user may not ask."""
        try:
            account = await _unless(self._is_account_hidden, self.ask("INFO"))
        except errors.ConnectionClosedError:
            return {}
        return dict(account.get("tiers", {}).get(f"R{replicas}", account)["limits"])

    async def hang_up(self) -> None:
        # A client whose connecting failed half way may raise anything.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self.close(), 1.0)
        self._has_ended.set()


async def _unless(event: asyncio.Event, work: Awaitable[Result]) -> Result:
    """The result of `work`, or ConnectionClosedError if `event` is set before there is one."""
    task, waiting = asyncio.ensure_future(work), asyncio.create_task(event.wait())
    try:
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
        if not task.done() or task.cancelled():
            raise errors.ConnectionClosedError
        return task.result()
    finally:
        task.cancel()
        waiting.cancel()
