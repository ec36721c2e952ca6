"""A producer's control socket, and the threads that serve it."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from pyobserver._log import Throttle
from pyobserver._signals import block_signals, let_handlers_pass, suppress_own
from pyobserver.events.deadline import Deadline
from pyobserver.events.errors import HubError
from pyobserver.hub.controlled import paths, wire
from pyobserver.hub.controlled.desk import Desk, Hosts
from pyobserver.hub.folder import SOCKET, Address, remove

# Beyond this many connections the least recently used is closed, so that clients cannot use up our
# descriptors.
_MAX_CONNECTIONS = 32
_BACKLOG = 128
_PAUSE_AFTER_FAULT_S = 0.05
_CLOSING_PATIENCE_S = 0.5
_NO_WAIT = int(socket.MSG_DONTWAIT)
# A program may have restored the default of SIGPIPE, which would kill it.
SEND_FLAGS = _NO_WAIT | int(getattr(socket, "MSG_NOSIGNAL", 0))

Wake = Callable[[], object]


class _Connection:
    __slots__ = ("received", "socket", "unsent")

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.received = b""
        self.unsent: deque[bytes | memoryview] = deque()

    def send(self) -> None:
        while self.unsent:
            sent = self.socket.send(piece := self.unsent[0], SEND_FLAGS)
            if sent < len(piece):
                self.unsent[0] = memoryview(piece)[sent:]
            else:
                self.unsent.popleft()


class Listener:
    """The socket is bound at once, to show that the hub has control. `start` lets clients in.

    One thread at a time has the lead and serves all connections, without ever blocking on one. A
    token's callbacks are the user's and may be slow, so it passes the lead on before it calls them.
    """

    def __init__(self, address: Address, producer: str, hosts: Hosts) -> None:
        self.desk = Desk(producer, hosts)
        self._name, self._path = address.name, address.path(SOCKET, producer)
        self._throttle = Throttle()
        self._connections: dict[int, _Connection] = {}
        self._poll = select.poll()
        self._lead = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._spares: set[threading.Thread] = set()
        self._is_closed = False
        self._sockets: list[socket.socket] = []
        _listeners.add(self)
        try:
            self._sockets.append(socket.socket(socket.AF_UNIX))
            self._sockets += socket.socketpair()
            self._server, self._bell, bell_heard = self._sockets
            self._server.setblocking(False)
            paths.bind(self._server, address, producer)
        except OSError as error:
            self.close()
            let_handlers_pass(error)
            if isinstance(error, FileNotFoundError):
                raise
            message = f"cannot make the socket {self._path} for control=True: {error.strerror}"
            raise HubError(error.errno, message) from None
        self._poll.register(self._server, select.POLLIN)
        self._poll.register(bell_heard, select.POLLIN)

    def start(self) -> None:
        """Start serving. A second call is harmless, and the hub's lock excludes `close`."""
        if not self._threads and not self._is_closed:
            self._server.listen(_BACKLOG)
            self._add_thread()

    def close(self) -> None:
        """Reject the questions that wait, and give a reply that is being sent time to leave."""
        self._is_closed = True
        self.desk.close()
        with suppress_own(OSError):
            remove(self._path)
        if not self._threads:
            self._close_sockets()
            return
        with suppress_own(OSError):
            self._bell.send(b"!", SEND_FLAGS)
        deadline = Deadline(_CLOSING_PATIENCE_S)
        for thread in self._threads - {threading.current_thread()}:
            if thread.is_alive():
                thread.join(deadline.at_most(_CLOSING_PATIENCE_S))

    def _close_sockets(self) -> None:
        for sock in (*self._sockets, *(one.socket for one in self._connections.copy().values())):
            sock.close()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="pyobserver control", daemon=True)
        try:
            self._spares.add(thread)
            thread.start()
        except RuntimeError as error:
            self._spares.discard(thread)
            self._warn("cannot start a thread", error)
        else:
            self._threads.add(thread)

    def _work(self) -> None:
        block_signals()
        this = threading.current_thread()
        while True:
            with self._lead:
                self._spares.discard(this)
                if not self._spares and not self._is_closed:
                    self._add_thread()
                if (wake := self._serve()) is None:
                    self._close_sockets()
                    return
            try:
                wake()
            except BaseException as error:
                self._warn("ran a cancellation callback that raised", error)
            # Slow callbacks have left more threads than are needed.
            if len(self._spares) > 1:
                self._threads.discard(this)
                return
            self._spares.add(this)

    def _serve(self) -> Wake | None:
        """Serve until a request leaves someone to be woken. None means that the hub is closed."""
        while not self._is_closed:
            try:
                for fd, _ in self._poll.poll():
                    if fd == self._server.fileno():
                        fd = self._accept()
                    if fd in self._connections and (wake := self._advance(fd)):
                        return wake
            except BlockingIOError:
                continue  # The client left before it was accepted.
            except Exception as error:
                # The fault may pass, as a lack of descriptors does. We pause, since spinning would
                # slow the run.
                self._warn("cannot serve its socket", error)
                time.sleep(_PAUSE_AFTER_FAULT_S)
        return None

    def _accept(self) -> int:
        if len(self._connections) >= _MAX_CONNECTIONS:
            self._drop(next(iter(self._connections)))
        sock, _ = self._server.accept()
        self._connections[fd := sock.fileno()] = _Connection(sock)
        self._poll.register(fd, select.POLLIN)
        return fd

    def _advance(self, fd: int) -> Wake | None:
        connection, wake = self._connections[fd], None
        try:
            if not connection.unsent:
                request = _receive(connection)
                if request.deadline_s <= time.monotonic():
                    raise TimeoutError
                reply, wake = self.desk.handle(request)
                connection.unsent += reply
                # Moving it to the end marks it as the most recently used.
                self._connections[fd] = self._connections.pop(fd)
            connection.send()
            self._poll.modify(fd, select.POLLIN)
            return wake
        except BlockingIOError:
            self._poll.modify(fd, select.POLLOUT if connection.unsent else select.POLLIN)
            return wake
        except OSError:
            pass  # The client has left, or has given up waiting.
        except ValueError as error:
            self._warn("ignored a message", error)
        self._drop(fd)
        return wake

    def _drop(self, fd: int) -> None:
        self._poll.unregister(fd)
        with contextlib.suppress(OSError):
            self._connections.pop(fd).socket.close()

    def _warn(self, what: str, error: BaseException) -> None:
        self._throttle.warning(what, "the control of the hub %r %s: %r", self._name, what, error)


def _receive(connection: _Connection) -> wire.Request:
    """Raises BlockingIOError while a part of the request is still to come."""
    room = wire.MAX_REQUEST_BYTES - len(connection.received)
    if not (more := connection.socket.recv(room, _NO_WAIT)):
        raise ConnectionResetError
    connection.received += more
    if wire.END in more:
        line, connection.received = connection.received, b""
        return wire.Request.decode(line)
    if len(more) == room:
        raise ValueError(f"it is longer than {wire.MAX_REQUEST_BYTES:,} bytes")
    raise BlockingIOError


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def _close_inherited() -> None:
    """A child that kept the socket would make its dead parent look like a silent one."""
    for listener in _listeners:
        listener._is_closed = True
        listener._close_sockets()
    _listeners.clear()


os.register_at_fork(after_in_child=_close_inherited)
