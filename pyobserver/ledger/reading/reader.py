"""Reads a ledger back as events."""

from __future__ import annotations

import codecs
import itertools
import json
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator

from pyobserver._log import logger
from pyobserver.events import jsontext
from pyobserver.events.filters import kind_filter, run_filter
from pyobserver.events.observed import ObservedEvent, from_row
from pyobserver.events.rows import parse_rows
from pyobserver.ledger.loopctl import LoopctlRows, is_loopctl
from pyobserver.ledger.reading.lines import Block
from pyobserver.ledger.reading.trail import IDLE, Trail
from pyobserver.ledger.spelling import respelled

_POLL_S = 0.025
_MAX_LOGGED_LINES = 100

Batch = list[ObservedEvent]


class LedgerError(ValueError):
    """A line of a ledger that is no row. `line` counts from 1."""

    def __init__(self, path: str, line: int, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path = path
        self.line = line
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


class LedgerReader:
    """The iterator that `read_ledger` gives. Any thread may call `stop`; the rest is for one."""

    def __init__(self, reading: _Reading) -> None:
        # The generator must not refer to the reader, or a dropped reader's file would stay open.
        self._reading = reading
        self._batches = self._reading.batches()
        self._events = itertools.chain.from_iterable(self._batches)

    def __iter__(self) -> Iterator[ObservedEvent]:
        return self._events

    def __next__(self) -> ObservedEvent:
        return next(self._events)

    @property
    def damaged(self) -> int:
        """How many lines were skipped so far."""
        return self._reading.damaged

    @property
    def orphaned(self) -> int:
        """The `missed` of filtered rows that no later event could carry. Known at the end."""
        return self._reading.orphaned

    @property
    def bytes_read(self) -> int:
        """Bytes as they are on the disk, compressed or not."""
        return self._reading.trail.bytes_read if self._reading.trail else 0

    @property
    def total_bytes(self) -> int:
        """The size of the ledger when reading began, or `bytes_read` if that is more."""
        return self._reading.trail.total_bytes if self._reading.trail else 0

    def stop(self) -> None:
        """Stop following: iteration ends once it has given what is written by now."""
        self._reading.stopped.set()

    def close(self) -> None:
        """End the iteration now, and let go of the file."""
        self._reading.is_closed = True
        self._reading.batch.clear()
        self.stop()
        try:
            self._batches.close()
        except ValueError:
            return  # another thread is inside it, and will see the flag

    def __enter__(self) -> LedgerReader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Reading:
    def __init__(
        self,
        path: str,
        kinds: frozenset[str] | None,
        run_id: str | None,
        follow: bool,
        strict: bool,
        on_damage: Callable[[LedgerError], object] | None,
    ) -> None:
        self._path = path
        self._kinds = kinds
        self._run_id = run_id
        self._follow = follow
        self._strict = strict
        self._on_damage = on_damage
        self._loopctl = LoopctlRows()
        self._passed_over: dict[str, int] = {}
        self._has_looked_last = False
        self.stopped = threading.Event()
        self.is_closed = False
        self.batch: Batch = []
        self.damaged = self.orphaned = 0
        # Until a path exists, there is no telling whether it will be a file or a folder.
        self.trail = None if follow and not os.path.exists(path) else Trail(path)
        if self.trail and not follow:
            self.trail.require()

    def _wait(self) -> bool:
        """False once there has been one more look after `stop`."""
        if self._has_looked_last or self.is_closed:
            return False
        self._has_looked_last = self.stopped.wait(_POLL_S)
        return True

    def batches(self) -> Generator[Batch, None, None]:
        while self.trail is None:
            if os.path.exists(self._path):
                self.trail = Trail(self._path)
            elif not self._wait():
                return
        is_filtered = self._kinds is not None or self._run_id is not None
        for block in self.trail.blocks(self._wait if self._follow else None):
            for batch in self._parse(block):
                self.batch = self._chosen(batch) if is_filtered else batch
                if self.is_closed:
                    return
                yield self.batch
        self.orphaned = sum(self._passed_over.values())
        if self._on_damage is None and self.damaged > _MAX_LOGGED_LINES:
            logger.warning("%s has %d damaged lines in all", self._path, self.damaged)

    def _parse(self, block: Block) -> Iterator[Batch]:
        if block is IDLE:
            yield list(self._loopctl.release())
        elif block.fault:
            self._report(LedgerError(block.path, block.line, block.fault))
        else:
            items, unread = parse_rows(block.text)
            yield from self._parse_unusual(block, items) if unread else [items]

    def _parse_unusual(self, block: Block, items: list[ObservedEvent | bytes]) -> Iterator[Batch]:
        batch: Batch = []
        for line, item in enumerate(items, block.line):
            if not isinstance(item, bytes):
                batch.append(item)
            elif text := item.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    row = respelled(jsontext.loads(text))
                    batch += self._loopctl.events(row) if is_loopctl(row) else [from_row(row)]
                except ValueError as error:
                    yield batch + list(self._loopctl.release()) if self._strict else batch
                    batch = []
                    self._report(LedgerError(block.path, line, _explain(error)))
        yield batch

    def _report(self, error: LedgerError) -> None:
        if self._strict:
            raise error from None
        self.damaged += 1
        if self._on_damage is not None:
            self._on_damage(error)
        elif self.damaged <= _MAX_LOGGED_LINES:
            logger.warning("%s (line %d is skipped)", error, error.line)

    def _chosen(self, batch: Batch) -> Batch:
        """The `missed` of an event that is left out rides on the next of its producer."""
        kinds, run_id, passed_over = self._kinds, self._run_id, self._passed_over
        chosen = []
        for seen in batch:
            if (kinds is None or seen.kind in kinds) and (run_id is None or seen.run_id == run_id):
                if passed_over and (count := passed_over.pop(seen.producer, 0)):
                    seen = seen.__replace__(missed=min(seen.missed + count, (1 << 63) - 1))
                chosen.append(seen)
            elif seen.missed:
                passed_over[seen.producer] = passed_over.get(seen.producer, 0) + seen.missed
        return chosen


def _explain(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not JSON, or cut short ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, UnicodeDecodeError):
        return f"not UTF-8, or cut short (at byte {error.start + 1})"
    return str(error)


def read_ledger(
    path: str | os.PathLike[str],
    *,
    kinds: Iterable[str] | str | None = None,
    run_id: str | None = None,
    follow: bool = False,
    strict: bool = False,
    on_damage: Callable[[LedgerError], object] | None = None,
) -> LedgerReader:
    """The events of one file, or of a ledger's folder with its rotated parts, oldest first.

    A damaged line is skipped, and its `LedgerError` goes to `on_damage`, or else to the log. Under
    `strict` it is raised. With `follow` the reader waits for more rows, and for a ledger that is
    not there yet, until its `stop` or `close`; without, a missing one is a FileNotFoundError.
    """
    path = os.path.expanduser(os.fsdecode(path))
    reading = _Reading(path, kind_filter(kinds), run_filter(run_id), follow, strict, on_damage)
    return LedgerReader(reading)
