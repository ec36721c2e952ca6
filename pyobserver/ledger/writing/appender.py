"""Appends whole lines to a file that other processes may share, move or leave torn."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
import time
from collections.abc import Callable

from pyobserver._core import Outbox
from pyobserver._signals import let_handlers_pass, suppress_own
from pyobserver.events import jsontext
from pyobserver.ledger.names import EVENTS_FILE, MAX_ROW_BYTES, part_name, part_pattern
from pyobserver.ledger.reading.lines import takes_appended_lines
from pyobserver.ledger.writing.syncing import Unsynced
from pyobserver.ledger.writing.tally import Tally

_LOCK_PATIENCE_S = 1.0
_LOOK_BYTES = 4096


class Appender:
    """Makes the writes that the C `outbox` cannot make alone. `write` and `sync` raise OSError.

    One thread at a time may write, and any thread may sync. If an exception interrupts a write, the
    next write repairs it.
    """

    def __init__(
        self, path: str, outbox: Outbox, *, syncs: bool, warn: Callable[[str], None]
    ) -> None:
        self.path = path
        self._folder, self._name = os.path.split(path)
        self._outbox = outbox
        self._syncs = syncs
        self._warn = warn
        self._start_afresh()
        self._open()

    def _start_afresh(self) -> None:
        self._unsynced = Unsynced()
        self._last_part: int | None = None
        self._lock_is_stuck = False
        self._is_changed = False  # Whether there was a write that `_unsynced` has not been told of.
        self._outbox.has_new_start = False
        self._tally = Tally(self.path, self._outbox) if self._name == EVENTS_FILE else None

    @property
    def _fd(self) -> int:
        return self._outbox.fd

    def _open(self, *, has_rotated: bool = False) -> None:
        outbox = self._outbox
        # The first row of the next file must say what this one holds, so count that now.
        if self._tally and self._fd >= 0 and not _has_bytes(self.path):
            self._tally.finish(self._fd, is_newest=has_rotated)
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        outbox.inode, outbox.own_end = 0, -1
        old, outbox.fd = self._fd, os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        if old >= 0:
            os.close(old)
        if self._syncs:
            self._unsynced.begin_file(self._folder)
        status = os.fstat(self._fd)
        outbox.device, outbox.inode = status.st_dev, status.st_ino

    def write(self) -> None:
        """Append the lines that wait in the outbox."""
        try:
            self._note_written()
            may_rotate = bool(self._outbox.waiting) and self._lock()
            while self._outbox.waiting:
                self._write_some(self._outbox.waiting, may_rotate=may_rotate)
                self._note_written()
        finally:
            if self._outbox.folder_fd >= 0:
                with suppress_own(OSError):
                    fcntl.flock(self._outbox.folder_fd, fcntl.LOCK_UN)

    def _note_written(self) -> None:
        if self._tally:
            self._tally.note_start()
        if self._is_changed:
            self._unsynced.note_write(self._fd)
            self._is_changed = False

    def _lock(self) -> bool:
        """Lock the folder, which unlike the file is never moved. Returns False on a timeout.

        The wait is limited, since a holder that was suspended must not stop us. Appends do not mix
        even without the lock.
        """
        pause_s, deadline = 0.00005, time.monotonic() + _LOCK_PATIENCE_S
        while True:
            try:
                if self._outbox.folder_fd < 0:
                    self._outbox.folder_fd = os.open(self._folder, os.O_RDONLY)
                fcntl.flock(self._outbox.folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if self._lock_is_stuck or time.monotonic() > deadline:
                    self._lock_is_stuck = True
                    return False
                time.sleep(pause_s)
                pause_s = min(pause_s * 2, 0.002)
            except OSError as error:
                let_handlers_pass(error)
                return True  # This file system has no such locks, so nobody holds one.
            else:
                self._lock_is_stuck = False
                return True

    def _write_some(self, lines: bytearray, *, may_rotate: bool) -> None:
        outbox = self._outbox
        if outbox.begun:
            size, count = outbox.own_end, lines.index(b"\n", outbox.begun) + 1
            if self._size_if_in_place() != size:
                # Another writer has ended our torn line. The row is whole if it lacked only its
                # newline.
                is_whole = count == outbox.begun + 1 and os.pread(self._fd, 1, size - 1) == b"}"
                outbox.skip(count if is_whole else 0)
                return
        else:
            size = self._size()
            is_foreign = size not in (0, outbox.own_end)
            if is_foreign and not takes_appended_lines(os.pread(self._fd, _LOOK_BYTES, 0)):
                self._rotate()
                return
            size = self._end_last_line(size)
            if self._tally and not size:
                self._tally.mark(lines)
            count = self._fitting(lines, size) if may_rotate else len(lines)
            if not count:
                self._rotate()
                return
        self._is_changed = self._syncs
        outbox.write(count, size)

    def _size_if_in_place(self) -> int | None:
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return None
        is_ours = (status.st_dev, status.st_ino) == (self._outbox.device, self._outbox.inode)
        return status.st_size if is_ours else None

    def _size(self) -> int:
        if (size := self._size_if_in_place()) is not None:
            return size
        self._last_part = None
        if self._outbox.folder_fd >= 0 and not os.fstat(self._outbox.folder_fd).st_nlink:
            removed, self._outbox.folder_fd = self._outbox.folder_fd, -1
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
        while size not in (0, self._outbox.own_end) and os.pread(self._fd, 1, size - 1).strip(
            b"\n"
        ):
            # A writer without the lock may be in the middle of its row. Linux allows one write to a
            # file at a time, so this empty write waits until that row is finished.
            os.write(self._fd, b"")
            looked_at, size = size, os.fstat(self._fd).st_size
            if size == looked_at:
                if not self._is_last_row_whole(size):
                    self._warn(f"{self.path} ended within a row, at byte {size}: it may be lost")
                return size + os.write(self._fd, b"\n")
        return size

    def _fitting(self, lines: bytearray, size: int) -> int:
        """How many bytes go into this file. A row larger than `max_bytes` gets a part to itself."""
        if size + len(lines) <= self._outbox.max_bytes:
            return len(lines)
        count = lines.rfind(b"\n", 0, max(self._outbox.max_bytes - size, 0)) + 1
        return count if count or size else lines.index(b"\n") + 1

    def _rotate(self) -> None:
        if self._last_part is None:
            matches = map(part_pattern(self._name).fullmatch, os.listdir(self._folder))
            self._last_part = max((int(m["own"]) for m in matches if m and m["own"]), default=0)
        part = os.path.join(self._folder, part_name(self._name, self._last_part + 1))
        if os.path.lexists(part):
            self._last_part += 1
            return
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path, part)
        self._last_part += 1
        self._open(has_rotated=True)

    def sync(self) -> bool:
        """Put what was written on the disk. Says whether there was anything."""
        return self._unsynced.sync()

    def close(self) -> None:
        """Let go of the file. A later `write` opens it again, as the child of a fork must."""
        self._outbox.close_files()
        self._start_afresh()


def _has_bytes(path: str) -> bool:
    try:
        return os.path.getsize(path) > 0
    except OSError as error:
        let_handlers_pass(error)
        return False
