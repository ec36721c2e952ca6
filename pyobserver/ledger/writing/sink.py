"""Holds lines until their file takes them, and keeps write errors away from the run."""

from __future__ import annotations

import errno
import os
import sys
import threading
import weakref
from functools import partial

from pyobserver import _core
from pyobserver._exit import Stage, close_at_exit
from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass
from pyobserver.host.steps import call_all
from pyobserver.ledger.writing.appender import Appender
from pyobserver.ledger.writing.books import Books
from pyobserver.ledger.writing.ticker import Ticker

MAX_WAITING_BYTES = 16 << 20
# A delta must be written within 100 ms. This leaves most of that time for getting the GIL and the
# processor.
_TICK_S = 0.025

_sinks: weakref.WeakSet[Sink] = weakref.WeakSet()


class Sink:
    """Any thread may call its public methods, and only `flush` raises.

    The private methods run within `steps`, which repeats a step that an exception interrupts. So
    each must be safe to stop at any bytecode, and to do again.
    """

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
        max_bytes = min(max_bytes or sys.maxsize, sys.maxsize)
        self._outbox = _core.Outbox(os.fsencode(self.path), max_bytes)
        self.steps = _core.Steps(self._outbox, self._log_notes)
        self._start_afresh()
        self._file = Appender(self.path, self._outbox, syncs=bool(fsync), warn=self._note)
        self._connect()
        _sinks.add(self)
        close_at_exit(self, Stage.SINKS)

    def _connect(self) -> None:
        """A subclass's part of the set-up, before a fork or an exit can reach the sink."""

    def _start_afresh(self) -> None:
        self.steps.commit(Books())
        self.write_errors = 0
        self._error: OSError | None = None
        self._throttle = Throttle()
        self._unreported = ""
        self._unreported_by_thread: dict[int, str] = {}
        self._writer = Ticker("pyobserver-ledger", _TICK_S, self._tick)
        self._syncer = Ticker("pyobserver-fsync", float(self._fsync), self._sync)

    def _after_fork(self) -> None:
        """Start afresh in a forked child. The lines that wait are left for the parent to write."""
        self.steps.start_afresh()
        self._outbox.clear()
        self._file.close()
        self._start_afresh()

    @property
    def _books(self) -> Books:
        books: Books = self.steps.books
        return books

    @property
    def dropped(self) -> int:
        return self._books.dropped

    def _note(self, message: str, topic: str = "") -> None:
        # The message is logged later, outside our lock. A log handler may hold its own lock while
        # it waits for ours.
        self.steps.notes.append((topic or message, message))

    def _log_notes(self) -> None:
        while True:
            try:
                topic, message = self.steps.notes.pop(0)
            except IndexError:
                return
            self._throttle.warning(topic, "%s", message)

    def warn(self, message: str, topic: str = "") -> None:
        self._note(message, topic)
        if not self.steps.is_inside:
            self._log_notes()

    def _lose(self, books: Books, count: int, cause: str) -> Books:
        self._tell_of_loss(books := books.drop(count), cause)
        return books

    def _tell_of_loss(self, books: Books, cause: str, thread: int | None = None) -> None:
        self._fail(f"{self.path} has lost {books.dropped} rows so far: {cause}", "lost", thread)

    def _fail(self, message: str, topic: str, thread: int | None = None) -> None:
        # The failure is also kept for the thread that emitted the row. Otherwise another thread's
        # `flush` could report it first, and this thread would never learn of it.
        self._unreported = self._unreported_by_thread[thread or threading.get_ident()] = message
        self._note(message, topic)

    def _write(self) -> bool:
        """Write the lines that wait. Returns whether all of them are in the file."""
        if not self._outbox.waiting and not self.steps.interruption and self._error is None:
            return True
        try:
            self._file.write()
        except OSError as error:
            let_handlers_pass(error)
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
            let_handlers_pass(error)
            self.write_errors += 1
            self._fail(f"cannot sync {self.path}, so rows may not be on the disk: {error}", "sync")
            return True

    def _sync(self) -> bool:
        worked = self._sync_quietly()
        self._log_notes()
        return worked

    def _tick(self) -> bool:
        return bool(self.steps.run(self._write_all, False))

    def write_all(self) -> None:
        self.steps.run(self._write_all, True)

    def _write_all(self, is_final: bool) -> bool:
        """Write what waits. Returns whether there was anything to write."""
        if self._closed:
            return False
        had_lines = bool(self._outbox.waiting)
        self._write()
        return had_lines

    def flush(self) -> None:
        if self.steps.is_inside:
            raise OSError(errno.EDEADLK, "cannot flush in the middle of a write", self.path)
        if (error := self.steps.run(self._flush)) is not None:
            raise error

    def _flush(self) -> OSError | None:
        self._write_all(True)
        self._sync_quietly()
        # The caller gets that exception, so keep the failure for the next flush.
        if self.steps.interruption:
            return None
        news = self._unreported_by_thread.pop(threading.get_ident(), "") or self._unreported
        self._unreported = ""
        if self._outbox.waiting and self._error is not None:
            return OSError(self._error.errno, self._error.strerror, self.path)
        return OSError(errno.EIO, news) if news else None

    def close(self) -> None:
        if self.steps.run(self._close):
            self._writer.join()
            self._syncer.join()

    def _close(self) -> bool:
        was_open = not self._closed
        self._write_all(True)
        self._closed = True
        self._writer.stop()
        self._syncer.stop()
        self._let_go()
        return was_open

    def _write_off(self, books: Books, lines: bytes) -> tuple[Books, int]:
        """Give up `lines` and all else that waits. Returns the new books and the number of rows."""
        return books, _core.count_rows(lines)[0]

    def _let_go(self) -> None:
        self._sync_quietly()
        books, lines = self._books, bytes(self._outbox.waiting)
        # The file has all of the first row except its newline.
        if lines.startswith(b"\n", self._outbox.begun):
            lines = lines[self._outbox.begun + 1 :]
        books, count = self._write_off(books, lines)
        if count:
            books = self._lose(books, count, f"it was closed while they waited: {self._error}")
            self._note(f"{self.path} is closed, and {books.dropped} rows were lost in all")
        call_all(partial(self.steps.commit, books), self._outbox.clear)
        self._error = None
        self._file.close()


def _after_fork() -> None:
    for sink in list(_sinks):
        sink._after_fork()


os.register_at_fork(after_in_child=_after_fork)
