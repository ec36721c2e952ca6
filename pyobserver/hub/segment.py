"""A file in the hub folder. It is checked when opened, and appears whole or not at all."""

from __future__ import annotations

import errno
import fcntl
import os
from typing import TYPE_CHECKING

from pyobserver import _core
from pyobserver._core import lib
from pyobserver._signals import let_handlers_pass
from pyobserver.events.errors import HubError
from pyobserver.hub.folder import check_private, ensure_folder, remove

if TYPE_CHECKING:
    from typing_extensions import Self

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Segment(_core.PrivateFile):
    """An open file, which the child of a fork does not inherit.

    Whoever holds a lock on it is alive: the kernel lets go when a process dies, however it dies.
    """

    __slots__ = ("path", "size")
    path: str
    size: int

    @classmethod
    def open(cls, path: str, *, writable: bool = False) -> Self:
        """Raises FileNotFoundError if it has gone, and HubError if it cannot be trusted."""
        try:
            segment = cls(path, os.O_RDWR if writable else os.O_RDONLY)
        except FileNotFoundError:
            raise
        except OSError as error:
            let_handlers_pass(error)
            check_private(path, os.lstat(path))
            raise HubError(error.errno, f"cannot open {path}: {error.strerror}") from None
        status = os.fstat(segment.fd)
        segment.path, segment.size = path, status.st_size
        try:
            check_private(path, status)
        except HubError:
            segment.close()
            raise
        return segment

    @classmethod
    def draft(cls, path: str, size: int, lock: int) -> Self:
        """A new, locked file with all its memory reserved, so that no store to it can fault.

        Until it is locked it looks abandoned. If it was swept meanwhile, this or a later step
        raises FileNotFoundError, and the caller starts again.
        """
        try:
            segment = cls(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        except FileNotFoundError:
            ensure_folder(os.path.dirname(path))
            raise
        except OSError as error:
            let_handlers_pass(error)
            raise _cannot_create(path, size, error.errno or 0) from None
        segment.path, segment.size = path, size
        if not segment.try_lock(lock):
            segment.discard()
            raise FileNotFoundError(path)
        os.fchmod(segment.fd, 0o600)  # The umask may have removed some of these bits.
        if failure := lib.platform_reserve(segment.fd, size):
            segment.discard()
            raise _cannot_create(path, size, failure)
        return segment

    def rename(self, path: str) -> None:
        os.rename(self.path, path)
        self.path = path

    def discard(self) -> None:
        remove(self.path)
        self.close()

    def try_lock(self, lock: int) -> bool:
        try:
            fcntl.flock(self.fd, lock | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def owner_lives(self) -> bool:
        """Owners lock exclusively. We try a shared lock, so another asker never looks like one."""
        return not self.try_lock(fcntl.LOCK_SH)

    def map(self, *, writable: bool) -> _core.Mapping:
        """Map a file that we do not lock. A mapping would keep the lock, also in a fork's child."""
        if self.size == 0:
            raise unreadable(self, lib.SEGMENT_DAMAGED)
        try:
            return _core.Mapping(self.fd, self.size, writable)
        except OSError as error:
            let_handlers_pass(error)
            message = f"cannot map the {self.size:,} bytes of {self.path}: {error.strerror}"
            raise HubError(error.errno, message) from None

    def map_apart(self) -> _core.Mapping:
        """A writable mapping that does not share our lock."""
        with Segment.open(self.path, writable=True) as unlocked:
            return unlocked.map(writable=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cannot_create(path: str, size: int, code: int) -> HubError:
    folder = os.path.dirname(path)
    if code not in NO_ROOM:
        return HubError(code, f"cannot create {path}: {os.strerror(code)}")
    space = os.statvfs(folder)
    return HubError(
        code,
        f"the hub needs {size:,} bytes ({size / 2**20:.1f} MiB) in {folder}, which has "
        f"{space.f_bavail * space.f_frsize / 2**20:.1f} MiB free ({os.strerror(code)}): lower "
        "arena_bytes or capacity, enlarge the tmpfs (docker run --shm-size), or set PYOBSERVER_DIR",
    )


def unreadable(segment: Segment, status: int) -> HubError:
    """The error for a status of the C core."""
    if status == lib.SEGMENT_OTHER_LAYOUT:
        layout = int.from_bytes(os.pread(segment.fd, 8, 8), "little")
        fault = (
            f"has layout version {layout}, and this pyobserver reads up to {lib.RING_LAYOUT}: "
            "use one release on both sides"
        )
    elif status == lib.SEGMENT_NOT_OURS:
        fault = "is damaged, or is not a segment of a hub"
    else:
        fault = "is damaged: its header does not match its size"
    return HubError(f"{segment.path} {fault}. Remove it if no process uses it")
