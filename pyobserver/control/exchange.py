"""Takes one request to several producers at once, so that a silent one holds up no other."""

from __future__ import annotations

import select
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from pyobserver._signals import let_handlers_pass
from pyobserver.control.connections import Connections
from pyobserver.events.errors import HubError
from pyobserver.hub.controlled import wire
from pyobserver.hub.controlled.listener import SEND_FLAGS

if TYPE_CHECKING:
    from typing_extensions import Self

_RETRY_S = 0.002
# Python runs signal handlers on the main thread. A signal that another thread receives does not
# wake that thread, so it sleeps only briefly.
_LONGEST_SLEEP_S = 0.25
_CHUNK_BYTES = 65_536

# The path of each producer's socket.
Sockets = Mapping[str, str]


class _Attempt:
    """The request to one producer. No step of it blocks."""

    def __init__(self, path: str, request: bytes, connections: Connections) -> None:
        self._path, self._request, self._connections = path, request, connections
        self.socket: socket.socket | None = None
        self.unsent = request
        self._received: list[bytes] = []

    def advance(self) -> bytes | None:
        """Send or receive what can be without blocking.

        Returns the reply once it is whole, and None until then. The reply is empty if nobody
        listens on the socket.
        """
        try:
            sock = self.socket = self.socket or self._connections.take(self._path)
            if self.unsent:
                self.unsent = self.unsent[sock.send(self.unsent, SEND_FLAGS) :]
                return None
            while chunk := sock.recv(_CHUNK_BYTES):
                self._received.append(chunk)
                if chunk.endswith(wire.END):
                    self.socket = None
                    self._connections.give_back(self._path, sock)
                    return b"".join(self._received)
        except OSError as error:
            let_handlers_pass(error)
            if isinstance(error, BlockingIOError):
                return None
            if isinstance(error, ConnectionRefusedError | FileNotFoundError):
                return b""
            if not isinstance(error, ConnectionError):
                cause = error.strerror or error
                raise HubError(error.errno, f"cannot reach {self._path}: {cause}") from None
        # The producer hung up, so start again. That is safe: a live producer that hangs up has not
        # acted, and a dead one will refuse the next try.
        self.close()
        return None

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
        self.socket, self.unsent, self._received = None, self._request, []


class Exchange:
    """One request to a hub's producers.

    It ends at the first yes, when all have replied, or at the request's deadline.
    """

    def __init__(
        self, request: wire.Request, searches: Iterable[Sockets], connections: Connections
    ) -> None:
        """The producers that one search finds get the request before the next search is made."""
        self._request, self._line, self._searches = request, request.encode(), searches
        self._connections = connections
        self.silent: dict[str, _Attempt] = {}
        self.replies: list[bytes] = []

    def finish(self) -> Self:
        try:
            for seconds in self._waits():
                poll = select.poll()
                for fd in self._awaited():
                    poll.register(fd, select.POLLIN)
                poll.poll(seconds * 1000)
        finally:
            self._close()
        return self

    async def afinish(self) -> Self:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        try:
            for seconds in self._waits():
                woken.clear()
                timer, awaited = loop.call_later(seconds, woken.set), self._awaited()
                try:
                    for fd in awaited:
                        loop.add_reader(fd, woken.set)
                    await woken.wait()
                finally:
                    timer.cancel()
                    for fd in awaited:
                        loop.remove_reader(fd)
        finally:
            self._close()
        return self

    def _waits(self) -> Iterator[float]:
        """Drive the exchange.

        Each value is the longest time to wait for a reply before going on.
        """
        asked: set[str] = set()
        for sockets in self._searches:
            for producer, path in sockets.items():
                if producer not in asked and self._request.is_for(producer):
                    asked.add(producer)
                    self.silent[producer] = _Attempt(path, self._line, self._connections)
                    self._advance(producer)
        while self.silent and wire.YES not in self.replies:
            must_retry = any(attempt.unsent for attempt in self.silent.values())
            left_s = self._request.deadline_s - time.monotonic()
            yield max(min(left_s, _RETRY_S if must_retry else _LONGEST_SLEEP_S), 0)
            for producer in list(self.silent):
                self._advance(producer)
            if left_s <= 0:
                return

    def _advance(self, producer: str) -> None:
        if (reply := self.silent[producer].advance()) is not None:
            self.silent.pop(producer).close()
            if reply:
                self.replies.append(reply)

    def _awaited(self) -> list[int]:
        return [one.socket.fileno() for one in self.silent.values() if one.socket]

    def _close(self) -> None:
        for attempt in self.silent.values():
            attempt.close()
