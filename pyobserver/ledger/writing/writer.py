"""The observer that writes every event to `events.jsonl`."""

from __future__ import annotations

import errno
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pyobserver.events.observed import ObservedEvent
from pyobserver.host.observers import EventObserver
from pyobserver.host.waiting import close_in_turn, flush_in_turn
from pyobserver.ledger.writing.encoding import Redact, check_redact
from pyobserver.ledger.writing.event_sink import EventSink
from pyobserver.ledger.writing.sink import Sink

_Self = TypeVar("_Self", bound="FileObserver")


class EventsStillWaitError(OSError):
    """The file has every row that the observer was given, but a host still has events for it."""


class FileObserver(EventObserver):
    """What `EventLedgerObserver` and `TrajectoryObserver` share."""

    _sink: Sink

    @property
    def path(self) -> Path:
        """The file that it appends to."""
        return Path(self._sink.path)

    @property
    def dropped(self) -> int:
        """How many rows were dropped, because there was no room or the observer was closed."""
        return self._sink.dropped

    @property
    def write_errors(self) -> int:
        """How many writes and syncs have failed. A row whose write failed is tried again."""
        return self._sink.write_errors

    def flush(self) -> None:
        """Write what waits, and sync it if `fsync` is set.

        Raises OSError if rows still wait, or if a row was dropped since the last flush. When it
        returns, every row that this thread has added since its own last flush is in the file.
        """
        has_all = flush_in_turn(self, lambda _: True)
        self._sink.flush()
        if not has_all:
            cause = "events that a callback or a finaliser has emitted still wait their turn"
            raise EventsStillWaitError(errno.EDEADLK, cause, self._sink.path)

    def close(self) -> None:
        """Write what waits and close the file. It never raises, and later rows are `dropped`.

        If called from an observer's callback, it closes only after the events that were emitted
        there are written. Closing twice is harmless.
        """
        if not close_in_turn(self, lambda _: self._close()):
            self._sink.write_all()

    def _close(self) -> None:
        self._sink.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._sink.path}>"


class EventLedgerObserver(FileObserver):
    """Appends each event to `events.jsonl` in `directory`, which is made if need be.

    A row other than a delta is in the file when its callback returns, and a delta within 100 ms.
    Threads and processes may share the file. A full disk never raises into the run.

    `fsync=True` syncs each write, and a number syncs from another thread every so many seconds.
    `redact(row) -> row` sees each row first. Before the file would pass `max_bytes` it becomes a
    numbered part.
    """

    _sink: EventSink
    _loss_grace_s = 2.0

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        deltas: bool = True,
        fsync: bool | float = False,
        redact: Redact | None = None,
        max_bytes: int | None = None,
    ) -> None:
        if not isinstance(fsync, int | float):
            raise TypeError(f"fsync must be True, False or a number of seconds, not {fsync!r}")
        if not isinstance(fsync, bool) and not 0 < fsync < math.inf:
            raise ValueError(f"fsync must be True, False or more than 0 seconds, not {fsync!r}")
        if max_bytes is not None and (type(max_bytes) is bool or not isinstance(max_bytes, int)):
            raise TypeError(f"max_bytes must be an int or None, not {max_bytes!r}")
        if max_bytes is not None and max_bytes <= 0:
            raise ValueError(f"max_bytes must be above 0, or None for one file, not {max_bytes}")
        self._sink = EventSink(
            directory,
            self._numbering().stamp,
            keeps_deltas=bool(deltas),
            fsync=fsync,
            redact=check_redact(redact),
            max_bytes=max_bytes,
        )

    def _inline(self) -> Callable[[Any], object]:
        if getattr(self.on_event, "__func__", None) is not EventLedgerObserver.on_event:
            return super()._inline()
        return self._sink.rows.add

    def on_event(self, seen: ObservedEvent, /) -> None:
        """Write an event with the time, producer, `seq` and `missed` that it has."""
        self._sink.rows.relay(seen)

    def on_missed(self, count: int, /) -> None:
        """Record a loss, in a row of its own unless the next event carries it."""
        self._sink.announce_loss(count)

    def on_producer_end(self, producer: str, /) -> None:
        """Let the ledger's readers know that a producer whose events it relayed is gone."""
        self._sink.end_producer(producer)
