"""One connection to a server, and the search for a server that accepts one."""

from __future__ import annotations

import asyncio
import contextlib
import json
import random
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from nats import errors
from nats.aio.client import Client
from nats.js.errors import APIError

from pyobserver.integrations.nats import failures, settings
from pyobserver.integrations.nats.failures import FAILURES, Outlook, Refusal
from pyobserver.integrations.nats.servers import Server, servers_of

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


class Dialer:
    """Connects to the servers of a URL, or else to the others that their cluster has announced."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._listed = servers_of(url)
        self._announced: list[Server] = []
        self._options = settings.connect_options(self._listed, options)
        self._current: tuple[Server, Connection] | None = None
        self._payload_ceiling: int | None = None
        self._lock = asyncio.Lock()
        self.shown = ",".join(server.address for server in self._listed)
        """The URL without its logins."""
        self.has_connected = False

    @property
    def is_connected(self) -> bool:
        return self._current is not None and self._current[1].is_usable

    async def connection(self) -> Connection:
        """The current connection, or a new one if that has ended."""
        async with self._lock:
            if self._current and not self.is_connected:
                self._learn_from(*self._current)
                await self.hang_up()
            if self._current is None:
                self._current = await self._dial()
                self.has_connected = True
            return self._current[1]

    def _learn_from(self, server: Server, ended: Connection) -> None:
        if ended.needs_smaller_messages:
            # An account's limit may be below the server's, and nats-py knows only the server's.
            self._payload_ceiling = ended.max_payload // 2
        parts = urlsplit(server.address)
        # A cluster announces IP addresses, while its certificates name the host that we were given.
        hostname = server.tls_hostname or parts.hostname
        known = {one.address for one in self._listed}
        addresses = {f"{parts.scheme}://{one.netloc}" for one in ended.discovered_servers}
        if server.address not in known:
            addresses.add(server.address)
        if addresses:
            self._announced = [Server(one, server.login, hostname) for one in addresses - known]

    async def _dial(self) -> tuple[Server, Connection]:
        listed = self._listed
        if not self._options.get("dont_randomize"):
            listed = random.sample(listed, len(listed))
        problems: list[Exception] = []
        for server in listed + self._announced:
            try:
                return server, await self._log_in(server)
            except FAILURES as error:
                problems.append(error)
        # A server that turned us away says more than one that is down.
        refusals = [one for one in problems if failures.outlook_of(one) is not Outlook.OUTAGE]
        raise (refusals or problems)[0]

    async def _log_in(self, server: Server) -> Connection:
        *earlier, last = server.logins()
        for login in earlier:
            try:
                return await self._open(server, login)
            except errors.Error as error:
                if not failures.is_bad_login(error):
                    raise
        return await self._open(server, last)

    async def _open(self, server: Server, login: Mapping[str, str]) -> Connection:
        options = {"tls_hostname": server.tls_hostname} | settings.with_login(self._options, login)
        connection = Connection(self._payload_ceiling)
        try:
            await connection.open(server.address, options)
        except BaseException:
            await connection.hang_up()
            raise
        return connection

    async def hang_up(self) -> None:
        current, self._current = self._current, None
        if current is not None:
            await current[1].hang_up()
