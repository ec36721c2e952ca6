"""The newest events of all runs that no `on_batch` has had."""

from __future__ import annotations

import collections
from collections.abc import Callable

from pyobserver.events.observed import ObservedEvent
from pyobserver.hub.tapes import Copy

# The bytes that an undecoded event gains once it has been made into an object and a row.
_GROWTH_BYTES = 400


class Backlog:
    def __init__(self, max_bytes: int) -> None:
        self.copies: list[Copy] = []
        """A Sorter adds to it."""
        self._max_bytes, self._bytes, self._lost = max_bytes, 0, 0
        # Each with its size, and the count of its events with their `missed`.
        self._items: collections.deque[tuple[ObservedEvent | Copy, int, int]] = collections.deque()

    def add(self, seen: ObservedEvent, size: int) -> None:
        if self.copies:
            self._collect()
        self._items.append((seen, size, 1 + seen.missed))
        self._bytes += size

    def _collect(self) -> None:
        for copy in self.copies:
            _, _, count, records = copy
            self._items.append((copy, size := len(records) + _GROWTH_BYTES * count, count))
            self._bytes += size
        self.copies.clear()

    def trim(self) -> None:
        self._collect()
        while self._bytes > self._max_bytes and len(self._items) > 1:
            _, size, count = self._items.popleft()
            self._bytes -= size
            self._lost += count

    def take(
        self, wanted: int, unpack: Callable[[str, int, int, bytes], list[ObservedEvent]]
    ) -> tuple[int, list[ObservedEvent]]:
        self._collect()
        events: list[ObservedEvent] = []
        while self._items and len(events) < wanted:
            item, size, count = self._items.popleft()
            self._bytes -= size
            if isinstance(item, tuple):
                events += (whole := unpack(*item))
                self._lost += count - len(whole)
            else:
                events.append(item)
        lost, self._lost = self._lost, 0
        return lost, events
