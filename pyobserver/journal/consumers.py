"""Consumers, which are named cursors that are stored in a journal's folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyobserver import _core
from pyobserver.events.errors import HubError
from pyobserver.events.names import check_name
from pyobserver.journal.cursor import JournalCursor, parse_cursor


class Consumer:
    """One consumer's cursor, and the lock by which its one reader holds it."""

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name = folder, check_name(name, "consumer")
        self._path = os.path.join(folder, f"{name}.consumer")
        self._lock_path = os.path.join(folder, f"{name}.consumer-lock")
        self._lock: _core.PrivateFile | None = None
        self._stored: JournalCursor | None = None

    def read(self) -> JournalCursor | None:
        try:
            return parse_cursor(Path(self._path).read_text("utf-8-sig"))
        except FileNotFoundError:
            return None
        except ValueError:
            cure = f"restore it, or start again with: pyobserver ls PATH --forget {self.name}"
            raise HubError(f"{self._path} is damaged: {cure}") from None

    def claim(self) -> JournalCursor | None:
        """Become its one reader. Returns its place, or None if it is new."""
        self._take_lock()
        try:
            self._stored = self.read()
        except BaseException:
            self.release()
            raise
        return self._stored

    def _take_lock(self) -> None:
        with self._explaining():
            while True:
                lock = _core.PrivateFile(self._lock_path, os.O_RDWR | os.O_CREAT)
                try:
                    fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    lock.close()
                    raise HubError(
                        f"the consumer {self.name!r} of {self.folder} already has a live reader"
                    ) from None
                if os.fstat(lock.fd).st_nlink:  # `forget` may have removed it meanwhile.
                    self._lock = lock
                    return

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def commit(self, cursors: Sequence[JournalCursor]) -> None:
        """Store the cursor for our journal. A reader of a hub's name may have others too."""
        ours = self._stored.journal if self._stored else ""
        for cursor in cursors:
            if ours in ("", cursor.journal):
                return self.store(cursor)
        raise ValueError(f"that cursor is not from the journal in {self.folder}")

    def store(self, cursor: JournalCursor) -> None:
        """After `release`, this still works unless another reader has taken the consumer over."""
        if cursor == self._stored:
            return
        with contextlib.ExitStack() as stack:
            if self._lock is None or self._lock.fd < 0:
                self._take_lock()
                stack.callback(self.release)
                if self.read() != self._stored:
                    raise HubError(f"another reader has moved the consumer {self.name!r} meanwhile")
            with self._explaining():
                draft = f"{self._path}-draft"
                with open(draft, "w", encoding="ascii", opener=_open_privately) as file:
                    file.write(f"{cursor}\n")
                os.replace(draft, self._path)
            self._stored = cursor

    def forget(self) -> None:
        if not os.path.exists(self._path):
            raise HubError(f"the journal {self.folder} has no consumer {self.name!r}")
        self._take_lock()
        with self._explaining():
            os.unlink(self._path)
            os.unlink(self._lock_path)
        self.release()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except HubError:
            raise
        except OSError as error:
            message = f"cannot keep the consumer {self.name!r} in {self.folder}: {error.strerror}"
            raise HubError(error.errno, message) from None


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
