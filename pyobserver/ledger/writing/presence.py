"""Leaves the evidence by which a ledger's readers tell that a producer is gone."""

from __future__ import annotations

import fcntl
import os

from pyobserver._signals import suppress_own
from pyobserver.events import jsontext
from pyobserver.ledger.names import ENDED_FILE, lock_name


class Presence:
    """A lock file while a producer lives, and a line in a list once it has ended.

    No method raises OSError: without these files, readers merely cannot tell who is gone.
    """

    _fd = -1

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.producer: str | None = None

    def begin(self, producer: str) -> None:
        """Lock a file named for the producer. The kernel releases the lock if the process dies."""
        self.producer = producer
        with suppress_own(OSError):
            path = os.path.join(self._folder, lock_name(producer))
            if self._fd < 0:
                self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A copy of this file is unlocked too, and so is a new file just before its lock. The
            # inode number, written under the lock, lets a reader tell those from a dead writer's
            # file.
            os.pwrite(self._fd, b"%d" % os.fstat(self._fd).st_ino, 0)

    def record_end(self, producer: str) -> bool:
        """Record that `producer` has ended, once its rows are written.

        Returns whether it worked.
        """
        # The line also starts with a newline, in case a full disk has cut the previous one short.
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
        """Record the end and remove the lock file.

        If recording fails, the file stays. Unlocked, it tells readers the same.
        """
        if self.producer is not None and self.record_end(self.producer):
            with suppress_own(OSError):
                os.unlink(os.path.join(self._folder, lock_name(self.producer)))
        self.let_go()

    def let_go(self) -> None:
        """Close the lock file.

        A forked child must do so, since it shares the lock and would keep a dead parent looking
        alive.
        """
        fd, self._fd, self.producer = self._fd, -1, None
        if fd >= 0:
            with suppress_own(OSError):
                os.close(fd)

    def __del__(self) -> None:
        self.let_go()
