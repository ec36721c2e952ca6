"""A sink's losses, as one immutable value, so that they change in the same step as its rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_MAX_OWED = 1024


class Latest(NamedTuple):
    """A producer's newest row.

    It is kept even if the buffer is full, so that there is a row to carry `missed`.
    """

    line: bytes
    missed: int
    thread: int


class Books(NamedTuple):
    """The counts of lost events, and which of them no row reports yet.

    `deliver` reports most losses twice: to `on_missed`, and in the next event's `missed`. The books
    make sure that each is written once.
    """

    dropped: int = 0
    latest: Mapping[str, Latest] = {}
    owed: Mapping[str, int] = {}
    """By producer, the `missed` that its next row must carry."""
    unowned: int = 0
    """Losses with no producer: those of an earlier writer, and those that overflowed `owed`."""
    announced: int = 0
    """Losses that `on_missed` reported, and that no event's `missed` has repeated yet."""
    stale: int = 0
    """The part of `announced` that was already there at the last `take_orphans`."""
    recorded_early: int = 0
    debts_left: int = 0
    last_record: int = 0
    """The number of the trajectory's record that was last added or dropped."""

    def drop(self, count: int) -> Books:
        return self._replace(dropped=self.dropped + count)

    def claim(self, missed: int) -> tuple[Books, int]:
        """Match an event's `missed` with the announced losses.

        Returns the new books, and how much of `missed` is not in the file yet.
        """
        claimed = min(missed, self.announced)
        announced = self.announced - claimed
        recorded = min(missed - claimed, self.recorded_early)
        books = self._replace(
            announced=announced,
            stale=min(self.stale, announced),
            recorded_early=self.recorded_early - recorded,
        )
        return books, missed - recorded

    def owe(self, producer: str, count: int) -> Books:
        if not count:
            return self
        owed = {**self.owed, producer: self.owed.get(producer, 0) + count}
        if len(owed) > _MAX_OWED:
            return self._replace(owed={}, unowned=self.unowned + sum(owed.values()))
        return self._replace(owed=owed)

    def take_losses(self, producer: str) -> tuple[Books, int]:
        """The new books, and the `missed` that a new row of `producer` must carry.

        The new row replaces the producer's `latest` row, which then counts as lost.
        """
        owed, latest = dict(self.owed), dict(self.latest)
        count, dropped = owed.pop(producer, 0), self.dropped
        if (row := latest.pop(producer, None)) is not None:
            count, dropped = count + row.missed + 1, dropped + 1
        return self._replace(owed=owed, latest=latest, dropped=dropped), count

    def take_orphans(self, is_final: bool) -> tuple[Books, int]:
        """The losses that need a row of their own, since their event has not come in time."""
        count = self.announced if is_final else self.stale
        left = self.announced - count
        books = self._replace(
            announced=left, stale=left, recorded_early=self.recorded_early + count, unowned=0
        )
        if is_final:
            return books._replace(owed={}), count + self.unowned + sum(self.owed.values())
        return books, count + self.unowned
