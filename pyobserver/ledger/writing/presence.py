"""Leaves the evidence by which a ledger's readers tell that a producer is gone."""

from __future__ import annotations

import fcntl
import os

from pyobserver._signals import suppress_own
from pyobserver.events import jsontext
from pyobserver.ledger.names import ENDED_FILE, lock_name


class Presence:
    """It raises no OSError: without the evidence, readers merely cannot tell."""

    _fd = -1

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.producer: str | None = None

    def begin(self, producer: str) -> None:
        """Hold a lock in the producer's name, which the kernel lets go of if the process dies."""
        self.producer = producer
        with suppress_own(OSError):
            path = os.path.join(self._folder, lock_name(producer))
            if self._fd < 0:
                self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Nobody holds a copy either, nor a file that is not locked yet. This tells them apart.
            os.pwrite(self._fd, b"%d" % os.fstat(self._fd).st_ino, 0)

    def record_end(self, producer: str) -> bool:
        """Call it once the producer's rows are in the ledger. Says whether it was recorded."""
        # The line end comes first too, so that a write which a full disk cut spoils no later one.
        line = b"\n%b\n" % jsontext.dumps(producer)
        with suppress_own(OSError):
            path = os.path.join(self._folder, ENDED_FILE)
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                return os.write(fd, line) == len(line)
            finally:
                os.close(fd)
        return False

    def end(self) -> None:
        """If the end cannot be recorded, the lock's file stays and tells the same."""
        if self.producer is not None and self.record_end(self.producer):
            with suppress_own(OSError):
                os.unlink(os.path.join(self._folder, lock_name(self.producer)))
        self.let_go()

    def let_go(self) -> None:
        """The child of a fork shares the lock, and would keep a dead parent looking alive."""
        fd, self._fd, self.producer = self._fd, -1, None
        if fd >= 0:
            with suppress_own(OSError):
                os.close(fd)

    def __del__(self) -> None:
        self.let_go()
