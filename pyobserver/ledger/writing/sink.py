"""Holds lines until their file takes them, and keeps that file's troubles from the run."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from pyobserver._exit import Stage, close_at_exit
from pyobserver._log import Throttle
from pyobserver.ledger.writing.appender import Appender
from pyobserver.ledger.writing.ticker import Ticker

MAX_WAITING_BYTES = 16 << 20
# Leaves most of a delta's 100 ms for getting the GIL and the processor.
_TICK_S = 0.025

_sinks: weakref.WeakSet[Sink] = weakref.WeakSet()


class Sink:
    """Any thread may call its public methods, and only `flush` raises."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        name: str,
        *,
        fsync: bool | float = False,
        max_bytes: int | None = None,
    ) -> None:
        folder = os.path.abspath(os.path.expanduser(os.fsdecode(directory)))
        if os.path.exists(folder) and not os.path.isdir(folder):
            raise NotADirectoryError(errno.ENOTDIR, f"give a folder to hold {name}", folder)
        self.path = os.path.join(folder, name)
        self._fsync = fsync
        self._closed = False
        self._start_afresh()
        self._file = Appender(self.path, max_bytes=max_bytes, syncs=bool(fsync), warn=self._note)
        _sinks.add(self)
        close_at_exit(self, Stage.SINKS)

    def _start_afresh(self) -> None:
        self.dropped = self.write_errors = 0
        self._lock = threading.RLock()
        self._busy = False
        self._postponed: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._waiting = bytearray()
        self._error: OSError | None = None
        self._throttle = Throttle()
        self._notes: deque[tuple[str, str]] = deque()
        self._unreported = ""
        self._unreported_by_thread: dict[int, str] = {}
        self._writer = Ticker("pyobserver-ledger", _TICK_S, self._tick)
        self._syncer = Ticker("pyobserver-fsync", float(self._fsync), self._sync)

    def _after_fork(self) -> None:
        """What waits is the parent's to write."""
        self._file.close()
        self._start_afresh()

    def _exclusively(self, step: Callable[..., Any], *args: Any) -> Any:
        """Do a step under the lock, and then log what it noted.

        A signal handler or a finalizer may come here from within another step. Its step is done
        after that one, and None is returned.
        """
        with self._lock:
            if self._busy:
                self._postponed.append((step, args))
                return None
            try:
                self._busy = True
                result = step(*args)
            finally:
                self._busy = False
                # Also when the step raised: a handler often reports an event and then exits.
                if self._postponed:
                    self._do_postponed()
        if self._notes:
            self._log_notes()
        return result

    def _do_postponed(self) -> None:
        while self._postponed:
            step, args = self._postponed.popleft()
            try:
                self._busy = True
                step(*args)
            finally:
                self._busy = False

    def _note(self, message: str, topic: str = "") -> None:
        # Not logged at once: a handler may hold its own lock while it waits for ours.
        self._notes.append((topic or message, message))

    def _log_notes(self) -> None:
        while True:
            try:
                topic, message = self._notes.popleft()
            except IndexError:
                return
            self._throttle.warning(topic, "%s", message)

    def warn(self, message: str, topic: str = "") -> None:
        self._throttle.warning(topic or message, "%s", message)

    def append(self, line: bytes) -> None:
        self._exclusively(self._append, line)

    def _append(self, line: bytes) -> None:
        if self._closed:
            self._lose(1, "it is closed")
        elif len(self._waiting) >= MAX_WAITING_BYTES and not self._write():
            self._lose(1, str(self._error))
        else:
            self._waiting += line
            self._write()

    def _lose(self, count: int, cause: str, thread: int | None = None) -> None:
        self.dropped += count
        self._fail(f"{self.path} has lost {self.dropped} rows so far: {cause}", "lost", thread)

    def _fail(self, message: str, topic: str, thread: int | None = None) -> None:
        # Kept for the row's own thread too, or another thread's flush could use up the news.
        self._unreported = self._unreported_by_thread[thread or threading.get_ident()] = message
        self._note(message, topic)

    def _write(self) -> bool:
        """Says whether all that waited is in the file."""
        if not self._waiting:
            return True
        try:
            self._file.write(self._waiting)
        except OSError as error:
            self._error = error.with_traceback(None)
            self.write_errors += 1
            self._note(f"cannot write to {self.path}, so rows wait in memory: {error}", "write")
            self._writer.start()
        else:
            if self._error is not None:
                self._note(f"{self.path} takes rows again; {self.dropped} are lost so far", "well")
            self._error = None
        if self._fsync and (self._fsync is True or not self._syncer.start()):
            self._sync_quietly()
        return self._error is None

    def _sync_quietly(self) -> bool:
        try:
            return self._file.sync()
        except OSError as error:
            self.write_errors += 1
            self._fail(f"cannot sync {self.path}, so rows may not be on the disk: {error}", "sync")
            return True

    def _sync(self) -> bool:
        worked = self._sync_quietly()
        self._log_notes()
        return worked

    def _tick(self) -> bool:
        return bool(self._exclusively(self._write_all, False))

    def _write_all(self, is_final: bool) -> bool:
        """Says whether there was anything to write."""
        had_lines = bool(self._waiting)
        self._write()
        return had_lines

    def flush(self) -> None:
        with self._lock:
            if self._busy:
                raise OSError(errno.EDEADLK, "cannot flush in the middle of a write", self.path)
        if (error := self._exclusively(self._flush)) is not None:
            raise error

    def _flush(self) -> OSError | None:
        self._write_all(True)
        self._sync_quietly()
        news = self._unreported_by_thread.pop(threading.get_ident(), "") or self._unreported
        self._unreported = ""
        if self._waiting and self._error is not None:
            return OSError(self._error.errno, self._error.strerror, self.path)
        return OSError(errno.EIO, news) if news else None

    def close(self) -> None:
        if self._exclusively(self._close):
            self._writer.stop()
            self._syncer.stop()

    def _close(self) -> bool:
        if self._closed:
            return False
        self._write_all(True)
        self._closed = True
        self._sync_quietly()
        if count := self._abandon():
            self._lose(count, f"it was closed while they waited: {self._error}")
            self._note(f"{self.path} is closed, and {self.dropped} rows were lost in all")
        self._file.close()
        return True

    def _abandon(self) -> int:
        count = self._waiting.count(b"\n")
        self._waiting.clear()
        return count


def _after_fork() -> None:
    for sink in list(_sinks):
        sink._after_fork()


os.register_at_fork(after_in_child=_after_fork)
