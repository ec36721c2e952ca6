"""What waits for one observer: a bounded line of events that accounts for each one it loses."""

from __future__ import annotations

import enum
from collections import Counter, deque
from typing import NamedTuple, TypeAlias

from pyobserver.events.observed import ObservedEvent


class Order(enum.Enum):
    """A method without arguments that has to be called at its place among the events."""

    RESET = "reset"
    CLOSE = "close"


class ProducerEnd(NamedTuple):
    """A call of `on_producer_end`, which follows that producer's events and losses."""

    producer: str


# An int is a count of missed events that no event will carry.
Item: TypeAlias = ObservedEvent | Order | ProducerEnd | int


class Backlog:
    """When it is full the oldest item gives way. Not thread-safe: its mailbox has the lock."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entered = 0
        self.dropped = 0
        self._items: deque[Item] = deque()
        self._missed: Counter[str] = Counter()
        self._orphaned = 0
        self._reset_due = False
        self._ends_due: dict[ProducerEnd, None] = {}

    @property
    def left(self) -> int:
        """How many items were taken or dropped. They are the first so many that entered."""
        return self.entered - len(self._items)

    def add(self, item: Item) -> bool:
        """Returns whether an event was dropped to make room."""
        self._items.append(item)
        self.entered += 1
        # An order or a count may stand in line beyond the capacity, up to as much again.
        limit = self.capacity if type(item) is ObservedEvent else 2 * self.capacity
        return len(self._items) > limit and self.drop_down_to(limit) > 0

    def drop_down_to(self, length: int) -> int:
        """Returns the number of events dropped."""
        before = self.dropped
        while len(self._items) > length:
            self._drop_oldest()
        return self.dropped - before

    def _drop_oldest(self) -> None:
        item = self._items.popleft()
        if isinstance(item, ObservedEvent):
            self._missed[item.producer] += 1 + item.missed
            self.dropped += 1
        elif isinstance(item, int):
            self._orphaned += item
        elif isinstance(item, ProducerEnd):
            self._ends_due[item] = None
        elif item is Order.RESET:
            self._reset_due = True

    def _after_its_missed(self, end: ProducerEnd) -> list[Item]:
        return [count, end] if (count := self._missed.pop(end.producer, 0)) else [end]

    def take(self) -> list[Item]:
        """The oldest item, if there is one, with what has to be said before and after it."""
        taken: list[Item] = []
        if not self._items:
            return taken
        if self._ends_due:
            taken = [item for end in self._ends_due for item in self._after_its_missed(end)]
            self._ends_due.clear()
        if self._reset_due:
            self._reset_due = False
            taken.append(Order.RESET)
        item = self._items.popleft()
        if self._missed and isinstance(item, ObservedEvent) and item.producer in self._missed:
            item = item.__replace__(missed=item.missed + self._missed.pop(item.producer))
        taken += self._after_its_missed(item) if isinstance(item, ProducerEnd) else [item]
        if (self._missed or self._orphaned) and not self._items:
            # No later event of these producers is here to carry their losses.
            taken.insert(len(taken) - (item is Order.CLOSE), self._missed.total() + self._orphaned)
            self._missed.clear()
            self._orphaned = 0
        return taken
