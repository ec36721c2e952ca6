"""Keeps the losses that no row has recorded yet, so that each is recorded exactly once."""

from __future__ import annotations


class Losses:
    """`deliver` tells of most losses twice: to `on_missed`, and in the next event's `missed`."""

    def __init__(self) -> None:
        self.owed: dict[str, int] = {}
        """By producer, what its next row must carry."""
        self.announced = 0
        """Told to `on_missed`, and claimed by no event so far."""
        self._stale = 0  # the part of `announced` that was there at the last look
        self._recorded_early = 0

    def claim(self, missed: int) -> int:
        """How much of an event's `missed` is not yet in the file."""
        claimed = min(missed, self.announced)
        self.announced -= claimed
        self._stale = min(self._stale, self.announced)
        recorded = min(missed - claimed, self._recorded_early)
        self._recorded_early -= recorded
        return missed - recorded

    def owe(self, producer: str, count: int) -> None:
        if count:
            self.owed[producer] = self.owed.get(producer, 0) + count

    def take_orphans(self, is_final: bool) -> int:
        """The losses that need a row of their own, since their event has not come in time."""
        count = self.announced if is_final else self._stale
        self._stale = self.announced = self.announced - count
        self._recorded_early += count
        if is_final:
            count += sum(self.owed.values())
            self.owed.clear()
        return count
