"""Binds and connects Unix sockets at paths of any length, though an address holds few bytes."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator

from pyobserver.hub.folder import SOCKET, Address, remove

# Linux has room for 108 bytes and macOS for 104, each with the terminating zero.
_MAX_BYTES = 103
_DESCRIPTORS = "/proc/self/fd"


def _fits(path: str) -> bool:
    return len(os.fsencode(path)) <= _MAX_BYTES


@contextlib.contextmanager
def _alias(path: str) -> Iterator[str]:
    """A short path that leads to the same file or folder."""
    if hasattr(os, "O_PATH") and os.path.isdir(_DESCRIPTORS):
        fd = os.open(path, os.O_PATH)
        try:
            yield f"{_DESCRIPTORS}/{fd}"
        finally:
            os.close(fd)
    else:
        import tempfile

        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.symlink(path, link := f"{folder}/link")
            yield link


def bind(sock: socket.socket, address: Address, producer: str) -> None:
    """Raises FileNotFoundError if a sweep came between two steps. The caller starts again."""
    path = address.path(SOCKET, producer)
    if _fits(path):
        sock.bind(path)
    else:
        # The hub's name alone may be too long, so the socket is bound under a shorter name first.
        draft = Address(address.folder, "_", address.id).path(SOCKET, producer)
        try:
            with _alias(address.folder) as folder:
                sock.bind(f"{folder}/{os.path.basename(draft)}")
            os.rename(draft, path)
        finally:
            remove(draft)
    os.chmod(path, 0o600)


def connect(sock: socket.socket, path: str) -> None:
    if _fits(path):
        sock.connect(path)
    else:
        with _alias(path) as alias:
            sock.connect(alias)
