"""Puts events in the order of their numbers, and turns each one that is lost into `missed`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from pyobserver import _core
from pyobserver._signals import is_from_handler, suppress_own
from pyobserver.events.contexts import (
    CustomContext,
    LoopEvent,
    TextDeltaContext,
    ThinkingDeltaContext,
)
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.rows import row_writer
from pyobserver.ledger.debts import debts_in, leave_debt
from pyobserver.ledger.names import EVENTS_FILE
from pyobserver.ledger.writing.books import Books, Latest
from pyobserver.ledger.writing.encoding import Redact, encode_event
from pyobserver.ledger.writing.presence import Presence
from pyobserver.ledger.writing.sink import MAX_WAITING_BYTES, Sink

DELTAS = (TextDeltaContext, ThinkingDeltaContext)
LOSS_NOTICE = "pyobserver.missed"
_NOTICE_TEXT = b'"kind":"custom","data":{"name":"%b"' % LOSS_NOTICE.encode()
_BATCH_BYTES = 64 << 10
_MAX_LATEST = 64


class EventSink(Sink):
    """Events enter through `rows`, which is in C. Those that need Python are passed to `_add`."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        stamp: Callable[[LoopEvent], ObservedEvent],
        *,
        keeps_deltas: bool,
        fsync: bool | float,
        redact: Redact | None,
        max_bytes: int | None,
    ) -> None:
        self._redact = redact
        self._is_closing = False
        self._stamp, self._keeps_deltas = stamp, keeps_deltas
        super().__init__(directory, EVENTS_FILE, fsync=fsync, max_bytes=max_bytes)

    def _connect(self) -> None:
        self.rows = row_writer(self.steps, self._stamp, self._add, self._write_now)
        self.rows.keeps_deltas, self.rows.syncs = self._keeps_deltas, bool(self._fsync)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._presence = Presence(os.path.dirname(self.path))
        self._debt_key, self._has_taken_debts = os.urandom(6).hex(), False

    def _after_fork(self) -> None:
        self._presence.let_go()
        self._end_fast_path()
        self.rows.is_present = self.rows.is_failing = False
        super()._after_fork()

    def announce_loss(self, count: int) -> None:
        self.steps.run(self._announce_loss, count)

    def _announce_loss(self, count: int) -> None:
        if not self.steps.is_concluded:
            self.steps.conclude(self._books._replace(announced=self._books.announced + count))
        if not self._closed:
            self._writer.start()
            return
        # The sink is closed, but this loss must still be written: a queue that times out in closing
        # reports its loss only after its last call.
        if os.path.isdir(os.path.dirname(self.path)):
            self._write_orphans(True)
            self._write()
        self._let_go()

    def end_producer(self, producer: str) -> None:
        self.steps.run(self._end_producer, producer)

    def _end_producer(self, producer: str) -> None:
        self._write_all(False)
        if not self._closed and self._error is None:
            self._presence.record_end(producer)

    def _add(self, event: LoopEvent | ObservedEvent) -> None:
        seen = event if isinstance(event, ObservedEvent) else self.rows.number(event)
        is_delta = type(seen.event) in DELTAS
        if self._closed:
            if not self.steps.is_concluded:
                self.steps.conclude(self._lose(self._books, 1, "it is closed"))
            return
        if not self.steps.is_concluded:
            # The disk may have room again, so try to write. For a delta, that is left to the
            # ledger's thread.
            if self._books.latest and not is_delta:
                self._write_waiting()
            self.steps.conclude(*self._entered(self._books, seen))
        if seen is not event:
            self._be_present(seen.producer)
        is_due = self._error is None and len(self._outbox.waiting) >= _BATCH_BYTES
        if not is_delta or is_due or not self._writer.start():
            self._write_waiting()
        self._set_fast_path()

    def _be_present(self, producer: str) -> None:
        if not self.rows.is_present:
            self._presence.begin(producer)
            self.rows.is_present = True

    def _entered(self, books: Books, seen: ObservedEvent) -> tuple[Books, bytes]:
        """The books with this event in them, and its line if there is room for it."""
        books, missed = books.claim(seen.missed) if seen.missed else (books, 0)
        producer, is_delta = seen.producer, type(seen.event) in DELTAS
        if is_delta and not self.rows.keeps_deltas:
            return books.owe(producer, missed), b""
        is_full = producer in books.latest or (self._error and self._room(is_delta) <= 0)
        if producer in books.latest or producer in books.owed:
            books, lost = self._take_losses(books, producer)
            missed += lost
        line = self._encoded(seen, missed)
        if isinstance(line, type):
            cause = f"making a {seen.kind} row raised {line.__name__}"
            return self._lose(books.owe(producer, missed + 1), 1, cause), b""
        if not is_full:
            return books, line
        latest = {**books.latest, producer: Latest(line, missed, threading.get_ident())}
        books = books._replace(latest=latest)
        if len(latest) > _MAX_LATEST:
            books, lost = self._take_losses(books, oldest := next(iter(latest)))
            books = books.owe(oldest, lost)
        return books, b""

    def _encoded(self, seen: ObservedEvent, missed: int) -> bytes | type[BaseException]:
        """The line, or the type of the exception that prevents it."""
        # The interruption may have come from `redact`, which must not see the row a second time.
        if self.steps.interruption and self._redact is not None:
            return self.steps.interruption
        try:
            return encode_event(seen, missed, self._redact, self._note)
        except BaseException as error:
            is_payloads_fault = isinstance(error, Exception) and not is_from_handler(error)
            if is_payloads_fault or self.steps.interruption:
                return type(error)
            raise

    def _room(self, is_delta: bool) -> int:
        # Deltas are dropped first, since `response` repeats their text.
        limit = MAX_WAITING_BYTES // 2 if is_delta else MAX_WAITING_BYTES
        return limit - len(self._outbox.waiting)

    def _take_losses(self, books: Books, producer: str) -> tuple[Books, int]:
        given_up = books.latest.get(producer)
        books, count = books.take_losses(producer)
        if given_up is not None:
            self._tell_of_loss(books, str(self._error), given_up.thread)
        return books, count

    def _set_fast_path(self) -> None:
        """Let C write the rows itself, unless they need redacting or must carry a loss.

        C may buffer a delta only while the ledger's thread is running to write it.
        """
        rows, books = self.rows, self._books
        is_simple = self._redact is None and not (books.owed or books.latest or self._is_closing)
        rows.is_failing = self._error is not None
        rows.is_plain = is_simple and not rows.is_failing
        if is_simple and rows.keeps_deltas and self._writer.running:
            rows.limit = min(_BATCH_BYTES, self._room(True)) if rows.is_failing else _BATCH_BYTES
        else:
            rows.limit = 0

    def _end_fast_path(self) -> None:
        self.rows.limit, self.rows.is_plain = 0, False

    def _write_now(self) -> None:
        self._write_waiting()
        self._set_fast_path()

    def _write_waiting(self) -> None:
        if self._write() and (latest := self._books.latest):
            lines = b"".join(row.line for row in latest.values())
            self.steps.commit(self._books._replace(latest={}), lines)
            self._write()

    def _write_all(self, is_final: bool) -> bool:
        if self._closed:
            return False
        if not self._writer.running:
            self._end_fast_path()
        self._outbox.gather()
        had_work = bool(self._outbox.waiting or self._books.announced)
        self._write_waiting()
        if self._error is None:
            if self._is_closing or not self._has_taken_debts:
                self._take_debts()
            self._write_orphans(is_final)
        self._set_fast_path()
        return had_work

    def _take_debts(self) -> None:
        for path, count in debts_in(os.path.dirname(self.path)).items():
            books = self._books._replace(unowned=self._books.unowned + count)
            # The writer that removes the file must report its count. This makes both calls from C,
            # so no exception can come between them.
            with suppress_own(OSError):
                next(zip(map(os.unlink, [path]), map(self.steps.commit, [books]), strict=True))
        self._has_taken_debts = True

    def _write_off(self, books: Books, lines: bytes) -> tuple[Books, int]:
        rows, missed = _core.count_rows(lines)
        rows += len(books.latest) - lines.count(_NOTICE_TEXT)
        missed += sum(row.missed for row in books.latest.values())
        books, orphans = books._replace(latest={}).take_orphans(True)
        if count := rows + missed + orphans:
            leave_debt(os.path.dirname(self.path), f"{self._debt_key}-{books.debts_left}", count)
            books = books._replace(debts_left=books.debts_left + 1)
        return books, rows

    def _write_orphans(self, is_final: bool) -> None:
        books, count = self._books.take_orphans(is_final)
        line = b""
        if count:
            notice = self.rows.number(CustomContext(LOSS_NOTICE, {"count": count}))
            books, owed = books.take_losses(notice.producer)
            redact = None if self.steps.interruption else self._redact
            line = encode_event(notice, count + owed, redact, self._note)
        self.steps.commit(books, line)
        if count:
            self._write()

    def _close(self) -> bool:
        # From here on, another thread's delta is either written or counted.
        self._is_closing = True
        self._end_fast_path()
        was_open = super()._close()
        self._presence.end()
        return was_open
