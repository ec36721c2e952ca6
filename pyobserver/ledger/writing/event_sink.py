"""Puts events in the order of their numbers, and turns each one that is lost into `missed`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from pyobserver.events.contexts import (
    CustomContext,
    LoopEvent,
    TextDeltaContext,
    ThinkingDeltaContext,
)
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.rows import delta_rows
from pyobserver.ledger.names import EVENTS_FILE
from pyobserver.ledger.writing.encoding import Redact, encode_event
from pyobserver.ledger.writing.losses import Losses
from pyobserver.ledger.writing.presence import Presence
from pyobserver.ledger.writing.sink import MAX_WAITING_BYTES, Sink

DELTAS = (TextDeltaContext, ThinkingDeltaContext)
LOSS_NOTICE = "pyobserver.missed"
_BATCH_BYTES = 64 << 10
_MAX_LATEST = 64


class _Latest(NamedTuple):
    """A producer's newest row, kept past the limit so that there is one to carry `missed`."""

    line: bytes
    missed: int
    thread: int


class EventSink(Sink):
    """Most deltas stay in C, in `deltas`. All else passes through `_add`, under the lock."""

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
        self._keeps_deltas = keeps_deltas
        self._redact = redact
        self.deltas = delta_rows(stamp, self.add_context)
        super().__init__(directory, EVENTS_FILE, fsync=fsync, max_bytes=max_bytes)

    def _after_fork(self) -> None:
        self._presence.let_go()
        super()._after_fork()

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self.deltas.limit = 0
        self.deltas.move(bytearray())
        self._losses = Losses()
        self._presence = Presence(os.path.dirname(self.path))
        self._latest: dict[str, _Latest] = {}

    def add_context(self, ctx: LoopEvent) -> None:
        if self._keeps_deltas or type(ctx) not in DELTAS:
            self._exclusively(self._add_context, ctx)

    def add_seen(self, seen: ObservedEvent) -> None:
        if self._keeps_deltas or seen.missed or type(seen.event) not in DELTAS:
            self._exclusively(self._add_seen, seen)

    def announce_loss(self, count: int) -> None:
        self._exclusively(self._announce_loss, count)

    def _announce_loss(self, count: int) -> None:
        if not self._closed:
            self._losses.announced += count
            self._writer.start()

    def end_producer(self, producer: str) -> None:
        self._exclusively(self._end_producer, producer)

    def _end_producer(self, producer: str) -> None:
        self._write_all(False)
        if not self._closed and self._error is None:
            self._presence.record_end(producer)

    def _add_context(self, ctx: LoopEvent) -> None:
        self._add(seen := self.deltas.move(self._waiting, ctx), 0)
        if self._presence.producer is None and not self._closed:
            self._presence.begin(seen.producer)

    def _add_seen(self, seen: ObservedEvent) -> None:
        missed = self._losses.claim(seen.missed) if seen.missed else 0
        if self._keeps_deltas or type(seen.event) not in DELTAS:
            self.deltas.move(self._waiting)
            self._add(seen, missed)
        else:
            self._losses.owe(seen.producer, missed)

    def _add(self, seen: ObservedEvent, missed: int) -> None:
        if self._closed:
            self._lose(1, "it is closed")
            return
        is_delta = type(seen.event) in DELTAS
        # Deltas give way first, since `response` repeats their text.
        room = MAX_WAITING_BYTES // 2 if is_delta else MAX_WAITING_BYTES
        if self._latest:
            self._write_waiting()
        if self._latest or self._losses.owed:
            missed += self._take_losses(seen.producer)
        if (line := self._encode(seen, missed)) is None:
            return
        if self._error is not None and len(self._waiting) >= room:
            self._latest[seen.producer] = _Latest(line, missed, threading.get_ident())
            if len(self._latest) > _MAX_LATEST:
                producer = next(iter(self._latest))
                self._losses.owe(producer, self._take_losses(producer))
        else:
            self._waiting += line
        is_due = self._error is None and len(self._waiting) >= _BATCH_BYTES
        if not is_delta or is_due or not self._writer.start():
            self._write_waiting()
        self._set_fast_path()

    def _take_losses(self, producer: str) -> int:
        count = self._losses.owed.pop(producer, 0)
        if (latest := self._latest.pop(producer, None)) is not None:
            self._lose(1, str(self._error), latest.thread)
            count += latest.missed + 1
        return count

    def _encode(self, seen: ObservedEvent, missed: int) -> bytes | None:
        try:
            return encode_event(seen, missed, self._redact, self._note)
        except BaseException as error:
            self._losses.owe(seen.producer, missed + 1)
            self._lose(1, f"making a {seen.kind} row raised {type(error).__name__}")
            self._end_fast_path()
            if not isinstance(error, Exception):
                raise
            return None

    def _set_fast_path(self) -> None:
        """A delta may stay in C only while a thread will write it, and it has no loss to carry."""
        is_simple = self._keeps_deltas and self._redact is None and not self._losses.owed
        is_well = self._error is None and not self._closed
        self.deltas.limit = _BATCH_BYTES if is_simple and is_well and self._writer.running else 0

    def _end_fast_path(self) -> None:
        self.deltas.limit = 0

    def _write_waiting(self) -> None:
        if not self._write():
            self._end_fast_path()
        elif self._latest:
            latest, self._latest = self._latest, {}
            self._waiting += b"".join(row.line for row in latest.values())
            self._write()

    def _write_all(self, is_final: bool) -> bool:
        if self._closed:
            return False
        if not self._writer.running:
            self._end_fast_path()
        self.deltas.move(self._waiting)
        had_work = bool(self._waiting or self._losses.announced)
        self._write_waiting()
        if self._error is None and (count := self._losses.take_orphans(is_final)):
            notice = CustomContext(LOSS_NOTICE, {"count": count})
            self._add(self.deltas.move(self._waiting, notice), count)
        if not is_final:
            self._set_fast_path()
        return had_work

    def _close(self) -> bool:
        # From here on, another thread's delta is either written or counted.
        self._end_fast_path()
        was_open = super()._close()
        self._presence.end()
        return was_open

    def _abandon(self) -> int:
        self._end_fast_path()
        self.deltas.move(self._waiting)
        count, self._latest = len(self._latest), {}
        return count + super()._abandon()
