"""Appends whole lines to a file that other processes may share, move or leave torn."""

from __future__ import annotations

import codecs
import contextlib
import errno
import fcntl
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from pyobserver.events import jsontext
from pyobserver.ledger.names import EVENTS_FILE, MAX_ROW_BYTES, part_name, part_pattern
from pyobserver.ledger.reading.lines import takes_appended_lines
from pyobserver.ledger.writing.tally import Tally

_LOCK_PATIENCE_S = 1.0
_MAX_UNSYNCED_FILES = 32
_LOOK_BYTES = 4096


class Appender:
    """One thread at a time may call `write`, and any thread `sync`. Both raise OSError."""

    _fd = _folder_fd = -1

    def __init__(
        self, path: str, *, max_bytes: int | None, syncs: bool, warn: Callable[[str], None]
    ) -> None:
        self.path = path
        self._folder, self._name = os.path.split(path)
        self._max_bytes = max_bytes
        self._syncs = syncs
        self._warn = warn
        self._unsynced: deque[int] = deque()
        self._start_afresh()
        self._open()

    def _start_afresh(self) -> None:
        self._sync_lock = threading.RLock()
        self._awaits_sync = False
        self._inode = (0, 0)
        self._own_end = -1  # the size after our last write: if it still is, the last line is whole
        self._unsettled: int | None = None  # where a write began whose outcome is not known
        self._last_part: int | None = None
        self._lock_is_stuck = False
        self._tally = Tally(self.path) if self._name == EVENTS_FILE else None

    def _open(self, *, has_rotated: bool = False) -> None:
        # Whoever writes the first row of the next file needs to know what this one holds.
        if self._tally and self._fd >= 0 and not _has_bytes(self.path):
            self._tally.finish(self._fd, is_newest=has_rotated)
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        old, self._fd = self._fd, fd
        if old >= 0:
            os.close(old)
        status = os.fstat(fd)
        self._inode, self._own_end = (status.st_dev, status.st_ino), -1
        self._awaits_sync = False
        if self._syncs:
            # A new file outlives a power cut only if its name does.
            self._unsynced.append(os.open(self._folder, os.O_RDONLY))

    def write(self, lines: bytearray) -> None:
        """Append `lines`, and take from it those that are in the file."""
        try:
            may_rotate = self._lock()
            while lines:
                self._write_some(lines, may_rotate=may_rotate)
        finally:
            if self._folder_fd >= 0:
                try:  # noqa: SIM105 (this runs for each row, and suppress() is slower)
                    fcntl.flock(self._folder_fd, fcntl.LOCK_UN)
                except OSError:
                    pass

    def _lock(self) -> bool:
        """Lock the folder, which stays when the file is moved. False if that cannot be done.

        A holder that was stopped must not stop us. Appends do not mix even without the lock.
        """
        pause_s, deadline = 0.00005, time.monotonic() + _LOCK_PATIENCE_S
        while True:
            try:
                if self._folder_fd < 0:
                    self._folder_fd = os.open(self._folder, os.O_RDONLY)
                fcntl.flock(self._folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if self._lock_is_stuck or time.monotonic() > deadline:
                    self._lock_is_stuck = True
                    return False
                time.sleep(pause_s)
                pause_s = min(pause_s * 2, 0.002)
            except OSError:
                return True  # this file system has no such locks, so nobody holds one
            else:
                self._lock_is_stuck = False
                return True

    def _write_some(self, lines: bytearray, *, may_rotate: bool) -> None:
        begun = self._settle(lines) if self._unsettled is not None else 0
        if begun:
            size, count = os.fstat(self._fd).st_size, lines.index(b"\n") + 1
        elif lines:
            size = self._size()
            is_changed = size not in (0, self._own_end)
            if is_changed and not takes_appended_lines(os.pread(self._fd, _LOOK_BYTES, 0)):
                self._rotate()
                return
            size = self._end_last_line(size)
            if self._tally and not size:
                self._tally.mark(lines)
            count = self._fitting(lines, size) if may_rotate else len(lines)
            if not count:
                self._rotate()
                return
        else:
            return
        self._unsettled = size - begun
        with memoryview(lines) as view, view[begun:count] as piece:
            written = os.write(self._fd, piece)
        self._note_unsynced()
        if begun + written == count:
            if self._tally:
                with memoryview(lines) as view, view[:count] as whole:
                    self._tally.add(size - begun, whole)
            del lines[:count]
            self._unsettled, self._own_end = None, size + written
        elif not written:
            raise OSError(errno.EIO, "the file takes no bytes")

    def _settle(self, lines: bytearray) -> int:
        """After a write that was short, failed or interrupted, let the file say what it got.

        Returns how much of the first line still to write is already at the file's end.
        """
        assert self._unsettled is not None
        count = min(len(lines), os.fstat(self._fd).st_size - self._unsettled)
        found = os.pread(self._fd, count, self._unsettled) if count > 0 else b""
        whole = 0
        while (end := found.find(b"\n", whole) + 1) and found[whole:end] == lines[whole:end]:
            whole = end
        del lines[:whole]
        self._unsettled += whole
        if whole:
            self._note_unsynced()
        if len(found) > whole and lines.startswith(found[whole:]) and self._size_if_in_place():
            return len(found) - whole
        self._unsettled = None
        return 0

    def _size_if_in_place(self) -> int | None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return None
        return status.st_size if (status.st_dev, status.st_ino) == self._inode else None

    def _size(self) -> int:
        if (size := self._size_if_in_place()) is not None:
            return size
        self._last_part = None
        if self._folder_fd >= 0 and not os.fstat(self._folder_fd).st_nlink:
            removed, self._folder_fd = self._folder_fd, -1
            os.close(removed)
        self._open()
        return os.fstat(self._fd).st_size

    def _is_last_row_whole(self, size: int) -> bool:
        count = _LOOK_BYTES
        while b"\n" not in (tail := os.pread(self._fd, count, max(size - count, 0))):
            if count >= min(size, MAX_ROW_BYTES):
                break
            count *= 4
        try:
            jsontext.loads(tail.rpartition(b"\n")[2].removeprefix(codecs.BOM_UTF8).strip() or b"{}")
        except ValueError:
            return False
        return True

    def _end_last_line(self, size: int) -> int:
        while size not in (0, self._own_end) and os.pread(self._fd, 1, size - 1).strip(b"\n"):
            # A writer without the lock may be in the middle of its row. Linux lets one write into
            # a file at a time, so an empty one waits for that row to end.
            os.write(self._fd, b"")
            looked_at, size = size, os.fstat(self._fd).st_size
            if size == looked_at:
                if not self._is_last_row_whole(size):
                    self._warn(f"{self.path} ended within a row, at byte {size}: it may be lost")
                return size + os.write(self._fd, b"\n")
        return size

    def _fitting(self, lines: bytearray, size: int) -> int:
        """How many bytes go into this file. A row larger than a part has one to itself."""
        if self._max_bytes is None or size + len(lines) <= self._max_bytes:
            return len(lines)
        count = lines.rfind(b"\n", 0, max(self._max_bytes - size, 0)) + 1
        return count if count or size else lines.index(b"\n") + 1

    def _rotate(self) -> None:
        if self._last_part is None:
            matches = map(part_pattern(self._name).fullmatch, os.listdir(self._folder))
            self._last_part = max((int(m["own"]) for m in matches if m and m["own"]), default=0)
        self._last_part += 1
        part = os.path.join(self._folder, part_name(self._name, self._last_part))
        if not os.path.lexists(part):
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.path, part)
            self._open(has_rotated=True)

    def _note_unsynced(self) -> None:
        # A descriptor of its own lets another thread sync this file even after it was rotated.
        if self._syncs and not self._awaits_sync:
            fd, self._awaits_sync = os.dup(self._fd), True
            self._unsynced.append(fd)
            if len(self._unsynced) > _MAX_UNSYNCED_FILES:
                self.sync()

    def sync(self) -> bool:
        """Put what was written on the disk. Says whether there was anything."""
        with self._sync_lock:
            self._awaits_sync = False  # first, so that a write from now on adds its file again
            files = [self._unsynced.popleft() for _ in range(len(self._unsynced))]
            try:
                for fd in files:
                    _sync(fd)
            finally:
                for fd in files:
                    os.close(fd)
            return bool(files)

    def close(self) -> None:
        """Let go of the file. A later `write` opens it again, as the child of a fork must."""
        files = [self._fd, self._folder_fd, *self._unsynced]
        self._fd = self._folder_fd = -1
        self._unsynced.clear()
        self._start_afresh()
        for fd in files:
            if fd >= 0:
                with contextlib.suppress(OSError):
                    os.close(fd)

    def __del__(self) -> None:
        self.close()


def _has_bytes(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0
    except OSError:
        return False


def _sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # a device or a folder that has nothing to sync
            raise
