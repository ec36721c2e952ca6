"""Takes items from an inbox (csrc/python/py_inbox.c), and reports each loss in its place."""

from __future__ import annotations

import enum
from collections import Counter
from typing import NamedTuple, TypeAlias

from pyobserver._core import Inbox
from pyobserver.events.observed import ObservedEvent


class Order(enum.Enum):
    """An item that calls an observer's method without arguments, in its place among the events."""

    RESET = "reset"
    CLOSE = "close"
    # This calls no method. It is the last item for an observer that is not to be closed.
    STOP = "stop"


class ProducerEnd(NamedTuple):
    """A call of `on_producer_end`, which follows that producer's events and losses."""

    producer: str


# An int is a count of missed events that no event will carry.
Item: TypeAlias = ObservedEvent | Order | ProducerEnd | int


class Backlog:
    """Not thread-safe: call it under the mailbox's lock."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._missed: Counter[str] = Counter()
        self._orphaned = 0

    def _after_its_missed(self, end: ProducerEnd) -> list[Item]:
        return [count, end] if (count := self._missed.pop(end.producer, 0)) else [end]

    def take(self) -> list[Item]:
        """The oldest item, if any, with the losses and orders to report before and after it."""
        taken: list[Item] = []
        if (oldest := self._inbox.take()) is None:
            return taken
        item, missed, displaced, orphaned, is_last = oldest
        self._orphaned += orphaned
        if missed:
            self._missed.update(missed)
        if displaced:
            ends = (one for one in displaced if isinstance(one, ProducerEnd))
            taken = [one for end in ends for one in self._after_its_missed(end)]
            if Order.RESET in displaced:
                taken.append(Order.RESET)
        if self._missed and isinstance(item, ObservedEvent) and item.producer in self._missed:
            item = item.__replace__(missed=item.missed + self._missed.pop(item.producer))
        taken += self._after_its_missed(item) if isinstance(item, ProducerEnd) else [item]
        if is_last and (self._missed or self._orphaned):
            # No later event of these producers is here to carry their losses.
            taken.insert(len(taken) - (item is Order.CLOSE), self._missed.total() + self._orphaned)
            self._missed.clear()
            self._orphaned = 0
        return taken
