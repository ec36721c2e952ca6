"""The search for a server that accepts a connection."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from nats import errors

from pyobserver.integrations.nats import failures, settings
from pyobserver.integrations.nats.connection import Connection
from pyobserver.integrations.nats.failures import FAILURES, Outlook
from pyobserver.integrations.nats.servers import Server, servers_of


class Dialer:
    """Connects to the servers of a URL, or else to the others that their cluster has announced."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._listed = servers_of(url)
        self._announced: list[Server] = []
        self._options = settings.connect_options(self._listed, options)
        self._current: tuple[Server, Connection] | None = None
        self._payload_ceiling: int | None = None
        self._had_jetstream: set[str] = set()
        self._lock = asyncio.Lock()
        self.shown = ",".join(server.address for server in self._listed)
        """The URL without its logins."""
        self.has_connected = False

    @property
    def is_connected(self) -> bool:
        return self._current is not None and self._current[1].is_usable

    @property
    def has_lost_jetstream(self) -> bool:
        """Whether we are connected to a server that ran JetStream before, and now does not."""
        if self._current is None:
            return False
        server, connection = self._current
        return server.address in self._had_jetstream and not connection.has_jetstream

    async def connection(self) -> Connection:
        """The current connection, or a new one if that has ended."""
        async with self._lock:
            if self._current and not self.is_connected:
                self._learn_from(*self._current)
                await self.hang_up()
            if self._current is None:
                server, connection = self._current = await self._dial()
                if connection.has_jetstream:
                    self._had_jetstream.add(server.address)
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
