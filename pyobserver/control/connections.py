"""Keeps a connection to each producer, since connecting takes as long as a request."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Collection

from pyobserver.hub.controlled import paths


class Connections:
    """A pool of idle connections.

    A caller has sole use of the connection that it takes, and gives it back only when no request is
    under way.
    """

    def __init__(self) -> None:
        self._idle: dict[str, socket.socket] = {}
        _all.add(self)

    def take(self, path: str) -> socket.socket:
        """An idle or new connection.

        Never blocks: a producer's full queue raises BlockingIOError.
        """
        if (sock := self._idle.pop(path, None)) is not None:
            return sock
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(False)
            paths.connect(sock, path)
        except BaseException:
            sock.close()
            raise
        return sock

    def give_back(self, path: str, sock: socket.socket) -> None:
        if self._idle.setdefault(path, sock) is not sock:
            sock.close()

    def keep_only(self, wanted: Collection[str]) -> None:
        for path in list(self._idle):
            if path not in wanted and (sock := self._idle.pop(path, None)):
                sock.close()

    def __del__(self) -> None:
        self.keep_only(())


_all: weakref.WeakSet[Connections] = weakref.WeakSet()


def _close_inherited() -> None:
    """Close the parent's connections in a forked child, or each would take the other's replies."""
    for connections in _all:
        connections.keep_only(())


os.register_at_fork(after_in_child=_close_inherited)
