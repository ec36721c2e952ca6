"""LedgerReader: a JSONL ledger as a source of events."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime

from pyobserver._log import logger
from pyobserver._signals import is_from_handler
from pyobserver.events.filters import EventFilter
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.ledger.reading.places import Place
from pyobserver.ledger.reading.reading import Reading
from pyobserver.ledger.reading.stretches import Stretch

_MAX_LOGGED_LINES = 100
_POLL_S = 0.025
# A pipe holds little and its writer waits for us, so the first pauses are short.
_FIRST_PIPE_POLL_S = 0.0001
# One take reads at most this many stretches, since a filter may reject everything for a long while
# and a take must not block.
_STRETCHES_IN_A_TAKE = 64


class LedgerError(ValueError):
    """A line of a ledger is not a valid row. `line` counts from 1."""

    def __init__(self, path: str, line: int, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path = path
        self.line = line
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


class _Damage:
    def __init__(self, strict: bool, on_damage: Callable[[LedgerError], object] | None) -> None:
        self._strict, self._on_damage = strict, on_damage
        self.count = 0

    def report(self, path: str, line: int, reason: str) -> None:
        error = LedgerError(path, line, reason)
        if self._strict:
            raise error from None
        self.count += 1
        if self._on_damage is not None:
            self._on_damage(error)
        elif self.count <= _MAX_LOGGED_LINES:
            logger.warning("%s (line %d is skipped)", error, error.line)

    def sum_up(self, path: str) -> None:
        if self._on_damage is None and self.count > _MAX_LOGGED_LINES:
            logger.warning("%s has %d damaged lines in all", path, self.count)


class _Offer:
    """The events of a stretch that passed the filter. `ahead` gives those not yet received."""

    def __init__(self, stretch: Stretch, chooser: EventFilter) -> None:
        chooser.carry(stretch.start.carried)
        self._stretch, self._chooser, self._carried = stretch, chooser, chooser.carried
        self._chosen = chooser.choose(stretch.events)
        self.ahead = iter(self._chosen)
        self.delivered_loss = self._carried + stretch.missed - chooser.carried
        self.unwanted = 0

    @functools.cached_property
    def _counts(self) -> list[int]:
        """For each chosen event, its position in the stretch, counted from 1."""
        admitted = map(self._chooser.admits, self._stretch.events)
        return list(itertools.compress(itertools.count(1), admitted))

    @functools.cached_property
    def _delivered(self) -> list[int]:
        return list(itertools.accumulate(seen.missed for seen in self._chosen))

    def _received(self) -> int:
        return len(self._chosen) - operator.length_hint(self.ahead) - self.unwanted

    def place(self) -> Place:
        if not (received := self._received()):
            return self._stretch.start._replace(carried=self._carried)
        place = self._stretch.place_after(self._counts[received - 1])
        missed = self.missed()
        return place._replace(carried=missed and missed - self._delivered[received - 1])

    def missed(self) -> int:
        """The losses up to the last event received, less those that earlier offers delivered."""
        if not self._stretch.missed or not (received := self._received()):
            return self._carried
        return self._carried + self._stretch.missed_by[self._counts[received - 1] - 1]


class LedgerReader(EventReader):
    """What `read_ledger` returns.

    Any thread may call `stop` and `close`. Use the other methods from one thread only.
    """

    def __init__(self, reading: Reading, start: str, chooser: EventFilter, damage: _Damage) -> None:
        self._source_name = f"the ledger {reading.path}"
        # The generator must not refer to the reader, or a dropped reader's file would stay open.
        place, self._stretches = reading.begin(start)
        self._reading, self._chooser, self._damage = reading, chooser, damage
        self._offer = _Offer(Stretch(place, []), chooser)
        self._lock = threading.RLock()
        self._postponed: BaseException | None = None
        self._is_closed = self._is_idle = False
        self._pipe_poll_s = _FIRST_PIPE_POLL_S
        self._missed = self._orphaned = self._debt = self._rows_read = 0

    @property
    def missed(self) -> int:
        """Events lost so far: those that the ledger's rows report, and those of deleted parts."""
        with self._lock:
            return self._missed + self._offer.missed() + self._debt

    @property
    def orphaned(self) -> int:
        """The part of `missed` that no event will carry. Known at the end."""
        return self._orphaned + self._debt

    @property
    def cursor(self) -> str:
        """The place after the last event received. It survives rotation, gzip and copying."""
        with self._lock:
            return str(self._offer.place())

    @property
    def damaged(self) -> int:
        """How many lines were skipped so far."""
        return self._damage.count

    @property
    def rows_read(self) -> int:
        """How many events were parsed so far, including those that the filter left out."""
        return self._rows_read

    @property
    def bytes_read(self) -> int:
        """How many bytes were read so far, counted as they are on the disk, compressed or not."""
        return self._reading.trail.bytes_read if self._reading.trail else 0

    @property
    def total_bytes(self) -> int:
        """The size of the ledger when reading began, or `bytes_read` if that is more."""
        return self._reading.trail.total_bytes if self._reading.trail else 0

    def take_ended(self) -> list[str]:
        """Producers whose writer has closed or died, and whose rows have all been received.

        Without `follow`, they are returned at the end, and only those that were gone when the
        reading began.
        """
        with self._lock:
            return self._reading.departures.take()

    def stop(self) -> None:
        """Stop following: iteration ends once it has given what is written by now."""
        self._reading.stopped.set()

    def close(self) -> None:
        """End the iteration now, and let go of the file."""
        self._is_closed = True
        self.stop()
        with self._lock:
            self._offer.unwanted += len(list(self._offer.ahead))
            self._orphaned = self._offer.place().carried
            # A running generator cannot be closed. That happens if `on_damage` or a signal handler
            # has called us from inside it.
            with contextlib.suppress(ValueError):
                self._stretches.close()

    def __iter__(self) -> Iterator[ObservedEvent]:
        # A call of `__next__` costs half as much as parsing a row, so it is made only for the first
        # event of each stretch.
        firsts = iter(self.__next__, None)
        runs = (events for first in firsts for events in ([first], self._offer.ahead))
        return itertools.chain.from_iterable(runs)

    def _take(self) -> ObservedEvent | None:
        return next(self._offer.ahead, None) or super()._take()

    def _take_batch(self, max_events: int, /) -> list[ObservedEvent]:
        with self._lock:
            if self._postponed is not None:
                error, self._postponed = self._postponed, None
                raise error
            max_events = min(max_events, sys.maxsize)
            taken = list(itertools.islice(self._offer.ahead, max_events))
            try:
                for _ in range(_STRETCHES_IN_A_TAKE):
                    if len(taken) == max_events or not self._move_on():
                        break
                    taken += itertools.islice(self._offer.ahead, max_events - len(taken))
            except BaseException as error:
                is_fault = isinstance(error, Exception) and not is_from_handler(error)
                if is_fault or self._reading.is_pipe:
                    self.close()
                elif not self._is_closed:
                    self._restart()
                if not taken:
                    raise
                self._postponed = error
            return taken

    def _move_on(self) -> bool:
        """Offer the next stretch, if there is one now."""
        try:
            stretch = next(self._stretches)
        except StopIteration:
            if not self._is_closed:
                self._damage.sum_up(self._reading.path)
                self._debt = self._reading.departures.debt()
            self.close()
            return False
        if self._is_closed:
            self.close()
            return False
        self._is_idle = stretch is None
        if stretch is not None:
            self._missed += self._offer.delivered_loss
            self._offer = _Offer(stretch, self._chooser)
            self._rows_read += len(stretch.events)
            self._pipe_poll_s = _FIRST_PIPE_POLL_S
        return stretch is not None

    def _restart(self) -> None:
        """Start a new generator at the same place.

        A signal has ended the old one, but a reader that is asked again must go on.
        """
        missed, place = self.missed, self._offer.place()
        self._stretches.close()
        self._stretches = self._reading.again(place)
        self._chooser.forget_losses()
        self._missed = missed - place.carried
        self._offer = _Offer(Stretch(place, []), self._chooser)

    def _is_over(self) -> bool:
        return self._is_closed

    def _backlog(self) -> Callable[[], bool]:
        if (trail := self._reading.trail) is None or self._is_idle:
            return lambda: False
        limit = trail.bytes_read + trail.bytes_held()
        return lambda: not self._is_idle and trail.bytes_read <= limit

    def _poll_s(self, seconds: float) -> float:
        if not self._is_idle:
            return 0
        self._pipe_poll_s = min(self._pipe_poll_s * 2, _POLL_S)
        return min(seconds, self._pipe_poll_s if self._reading.is_pipe else _POLL_S)

    def _pause(self, seconds: float) -> None:
        self._reading.stopped.wait(self._poll_s(seconds))

    async def _apause(self, seconds: float) -> None:
        import asyncio

        await asyncio.sleep(self._poll_s(seconds))


def read_ledger(
    path: str | os.PathLike[str],
    *,
    start: str = "oldest",
    kinds: Iterable[str] | str | None = None,
    run_id: str | None = None,
    since: datetime | float | None = None,
    follow: bool = False,
    strict: bool = False,
    on_damage: Callable[[LedgerError], object] | None = None,
) -> LedgerReader:
    """The events of one file, or of a ledger's folder with its rotated parts, oldest first.

    `start` is "oldest", "now" or the `cursor` of an earlier reader of this ledger.
    A damaged line is skipped, and its `LedgerError` goes to `on_damage`, or else to the log. Under
    `strict` it is raised. With `follow` the reader waits for more rows, and for a ledger that is
    not there yet, until its `stop` or `close`; without, a missing one is a FileNotFoundError.
    """
    chooser = EventFilter(kinds, run_id, since, is_for_rows=True)
    damage = _Damage(strict, on_damage)
    reading = Reading(os.path.expanduser(os.fsdecode(path)), follow, strict, damage.report)
    return LedgerReader(reading, start, chooser, damage)
