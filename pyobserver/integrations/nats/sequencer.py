"""Turns stored messages into events: it joins parts, drops repeats and counts what is missing."""

from __future__ import annotations

import collections
import itertools
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from pyobserver import ObservedEvent
from pyobserver.integrations.nats import wire
from pyobserver.integrations.nats.consumer import Place, Stored
from pyobserver.integrations.nats.wire import Label, Mark

_KEPT_PRODUCERS = 100_000
_SAVED_PRODUCERS = 16_384
_MAX_MESSAGES_AMID_PARTS = 1_000_000
_logger = logging.getLogger("pyobserver")


@dataclass
class _Unfinished:
    """The parts of a batch so far. `first` is the stream's number for the first of them."""

    first: int
    label: Label
    parts: list[bytes] = field(default_factory=list)


class Sequencer:
    """`place` is the last message read, and `marks` how far each producer has come by then."""

    def __init__(self, name: str, place: Place, marks: dict[str, Mark]) -> None:
        self.place = place
        self.orphaned = 0
        self.ended: list[str] = []
        """Producers whose last message has been read. The reader empties it."""
        self._name = name
        self._marks = collections.OrderedDict(marks)
        self._unfinished: dict[tuple[str, str], _Unfinished] = {}
        self._unfinished_bytes = 0
        self._has_gaps = False
        # True if a cursor left producers out. A producer without a mark may then be an old one.
        self._has_forgotten = False
        # A reader that resumes may go over messages again, up to this one.
        self._reached = 0
        # How many messages left the stream unread and are not yet counted in any producer's gap.
        self._unexplained = 0
        # The newest batch: its producer's token, where it began, and the mark before it.
        self._newest = "", place.seq, Mark()
        # Some events of the newest batch bring their own `missed` when they are read again after
        # resuming. This maps their seq to it, so that a checkpoint does not count it twice.
        self._told_again: dict[int, int] = {}
        self._quiet_until = 0.0

    def read(self, stored: Stored) -> list[ObservedEvent]:
        self.move_to(stored.place)
        events = []
        try:
            label = Label.parse(stored.headers)
        except ValueError as error:
            self._skip(stored, error, 1)
        else:
            if whole := self._join(stored, label):
                events = self._read_batch(stored, label, *whole)
        if stored.is_newest:
            self.settle()
        return events

    def settle(self) -> None:
        """Count one lost event for each message that left unread and that no gap accounts for."""
        self.orphaned += max(self._unexplained, 0)
        self._unexplained = 0

    def move_to(self, place: Place) -> None:
        if place.created != self.place.created:
            if self.place.created:
                self._has_gaps = True
                _logger.warning("the NATS stream of %r was made anew: reading that", self._name)
            self._unfinished.clear()
            self._unfinished_bytes = 0
            self.place, self._reached = Place(place.created, 0), 0
        self.skip_to(place.seq - 1)
        self.place = place

    def skip_to(self, seq: int) -> None:
        """Note that the unread messages up to `seq` have left the stream."""
        if (gone := seq - self.place.seq) > 0:
            self._has_gaps = True
            self._unexplained += gone
            self.place = self.place._replace(seq=seq)
            self._warn(f"{gone} messages left the NATS stream of {self._name!r} unread")

    def _join(self, stored: Stored, label: Label) -> tuple[bytes, int] | None:
        """The body and the number of its first message, once all its parts have come."""
        if label.parts == 1:
            return stored.payload, stored.place.seq
        key = stored.token, label.whole
        if label.part == 1 and key not in self._unfinished:
            self._unfinished[key] = _Unfinished(stored.place.seq, label)
        batch = self._unfinished.get(key)
        if batch is None or len(batch.parts) + 1 != label.part:
            return None  # The producer's next batch will show the gap.
        batch.parts.append(stored.payload)
        self._unfinished_bytes += len(stored.payload)
        if label.part == label.parts:
            self._forget(key)
            return b"".join(batch.parts), batch.first
        while self._unfinished_bytes > wire.MAX_BODY_BYTES:
            self._forget(next(iter(self._unfinished)))
        return None

    def _forget(self, key: tuple[str, str]) -> None:
        self._unfinished_bytes -= sum(map(len, self._unfinished.pop(key).parts))

    def _read_batch(
        self, stored: Stored, label: Label, body: bytes, first: int
    ) -> list[ObservedEvent]:
        token = stored.token
        # A new producer's earlier events are from before our start, and so no loss. But if messages
        # have left the stream unread, they may have been among those.
        may_be_unread = self._has_gaps and not self._has_forgotten
        mark = self._marks.get(token) or Mark(0 if may_be_unread else label.after)
        self._newest = token, first, mark
        self._marks[token] = Mark(max(mark.seq, label.last), mark.lost or label.lost)
        self._marks.move_to_end(token)
        if len(self._marks) > _KEPT_PRODUCERS:
            self._marks.popitem(last=False)
        for key, batch in list(self._unfinished.items()):
            is_replaced = key[0] == token and batch.label.last <= label.last
            if is_replaced or stored.place.seq - batch.first > _MAX_MESSAGES_AMID_PARTS:
                self._forget(key)  # Its bridge was stopped half way.
        unread = max(label.last - mark.seq, 0)
        self._unexplained -= min(max(label.after - mark.seq, 0), self._unexplained)
        if not body:
            self.orphaned += unread
            return []
        try:
            events = wire.decode(body)
        except ValueError as error:
            self._skip(stored, error, unread)
            return []
        if label.lost and not mark.lost:
            self.ended.append(wire.producer_of(body))
        ends = events[:1] + events[-1:]
        self._told_again = {e.seq: e.missed for e in ends if e.seq in (0, label.after + 1)}
        return _unseen(events, label.after, mark)

    def _skip(self, stored: Stored, cause: Exception, events: int) -> None:
        self.orphaned += events
        where = f"message {stored.place.seq} of the NATS stream of {self._name!r}"
        self._warn(f"skipped {where}, as {cause}")

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + 1.0
            _logger.warning("%s", message)

    def checkpoint(
        self, upcoming: ObservedEvent | None, carried: int = 0, producers: int = _SAVED_PRODUCERS
    ) -> dict[str, Any]:
        """Where to go on from, if `upcoming` is the first event not handed out yet.

        Its `carried` is the loss that the reader must add to the first event after resuming.
        It names the newest `producers`, and those of the messages that will be read again.
        """
        marks = {}
        firsts = [self.place.seq + 1, *(batch.first for batch in self._unfinished.values())]
        if upcoming is not None:
            token, first, before = self._newest
            firsts.append(first)
            # We do not subtract `missed` here, since it may count losses from further back.
            seq = upcoming.seq - 1 if upcoming.seq else self._marks[token].seq
            carried = upcoming.missed - self._told_again.get(upcoming.seq, 0)
            marks[token] = Mark(max(seq, before.seq), before.lost)
        reached = max(self._reached, self.place.seq)
        count = producers + reached - min(firsts) + 1
        newest = [*itertools.islice(reversed(self._marks.items()), count)]
        return {
            "created": self.place.created,
            "seq": min(firsts) - 1,
            "reached": reached,
            "has_gaps": self._has_gaps,
            "has_forgotten": self._has_forgotten or len(newest) < len(self._marks),
            "carried": carried,
            "producers": [[token, *marks.get(token, mark)] for token, mark in reversed(newest)],
        }

    @staticmethod
    def resume(name: str, checkpoint: dict[str, Any], older: dict[str, Mark]) -> Sequencer:
        """`older` has marks for the producers that the checkpoint leaves out."""
        marks = {token: Mark(seq, lost) for token, seq, lost in checkpoint["producers"]}
        marks = {token: mark for token, mark in older.items() if token not in marks} | marks
        sequencer = Sequencer(name, Place(checkpoint["created"], checkpoint["seq"]), marks)
        sequencer._has_gaps = checkpoint["has_gaps"]
        sequencer._has_forgotten = checkpoint.get("has_forgotten", False)
        sequencer._reached = checkpoint.get("reached", 0)
        return sequencer


def _unseen(events: list[ObservedEvent], after: int, mark: Mark) -> list[ObservedEvent]:
    """The events past `mark`. The bridge counted the first one's `missed` from `after`."""
    if mark.lost:
        events = [seen for seen in events if not wire.is_notice(seen)]
    if mark.seq > after:
        events = [seen for seen in events if not 0 < seen.seq <= mark.seq]
        if events and (first := events[0]).seq:
            events[0] = wire.with_missed(first, min(first.missed, first.seq - mark.seq - 1))
    elif mark.seq < after and events:
        events[0] = wire.with_missed(events[0], events[0].missed + after - mark.seq)
    return events
