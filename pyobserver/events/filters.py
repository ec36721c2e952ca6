"""The `kinds`, `run_id` and `since` by which a reader chooses events."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

from pyobserver.events.contexts import ProducerLostContext
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.timestamps import EPOCH

_MAX_MISSED = (1 << 63) - 1
# In nanoseconds, times up to this fit in 64 bits. Unix milliseconds, a common mistake, are far
# beyond it.
_MAX_UNIX_S = 9 * 10**9


def kind_filter(kinds: Iterable[str] | str | None) -> frozenset[str] | None:
    """The kinds as plain strings. One kind may be given bare, and None stands for all."""
    if kinds is None:
        return None
    wanted = [kinds] if isinstance(kinds, str | type) else list(kinds)
    for kind in wanted:
        if not isinstance(kind, str):
            raise TypeError(f"kinds must be EventKinds or strings like 'text.delta', not {kind!r}")
    return frozenset(map(str.__str__, wanted))


def run_filter(run_id: str | None) -> str | None:
    if run_id is not None and not isinstance(run_id, str):
        raise TypeError(f"run_id must be a str, such as run.id, not {type(run_id).__name__}")
    return run_id


def since_filter(since: datetime | float | None, name: str = "since") -> int | None:
    """Unix nanoseconds, rounded down to the microsecond that a ledger's row keeps.

    A `datetime` without a zone is local time, as everywhere in Python.
    """
    if since is None:
        return None
    if isinstance(since, datetime):
        microseconds = (since.astimezone(timezone.utc) - EPOCH) // timedelta(microseconds=1)
    elif isinstance(since, bool) or not isinstance(since, numbers.Real):
        raise TypeError(f"{name} must be a datetime or Unix seconds, not {type(since).__name__}")
    elif not abs(float(since)) < _MAX_UNIX_S:
        raise ValueError(f"{name} must be Unix seconds, as from time.time(), not {since!r:.40}")
    else:
        microseconds = math.floor(float(since) * 1e6)
    return max(min(microseconds, _MAX_UNIX_S * 10**6), 0) * 1000


class EventFilter:
    """Chooses among decoded events, and hides no loss. A ring's reader does the same in C.

    The `missed` of an event that is left out is added to the next event that is chosen. `kinds` and
    `run_id` never leave out `producer.lost`.

    With `is_for_rows`, which is for a ledger, `producer.lost` is filtered like any other row, and
    each loss is added to the next chosen event of the same producer.
    """

    def __init__(
        self,
        kinds: Iterable[str] | str | None,
        run_id: str | None,
        since: datetime | float | None,
        *,
        is_for_rows: bool = False,
    ) -> None:
        self._kinds, self._run_id = kind_filter(kinds), run_filter(run_id)
        self._since_ns = since_filter(since)
        self._is_for_rows = is_for_rows
        self._admits_all = (self._kinds, self._run_id, self._since_ns) == (None, None, None)
        # The losses, by the producer whose next event must carry them. Those under None go with any
        # event.
        self._losses: dict[str | None, int] = {}
        self.carried = 0
        """How many missed events wait to be added to the `missed` of a chosen event."""

    def carry(self, count: int, producer: str | None = None) -> None:
        if count:
            self._losses[producer] = self._losses.get(producer, 0) + count
            self.carried += count

    def forget_losses(self) -> None:
        self._losses, self.carried = {}, 0

    def admits(self, seen: ObservedEvent) -> bool:
        if self._since_ns is not None and seen.time_ns < self._since_ns:
            return False
        return (
            (self._kinds is None or seen.kind in self._kinds)
            and (self._run_id is None or seen.run_id == self._run_id)
        ) or (not self._is_for_rows and type(seen.event) is ProducerLostContext)

    def choose(self, events: list[ObservedEvent]) -> list[ObservedEvent]:
        losses = self._losses
        if self._admits_all and not losses:
            return events
        chosen, admits = [], self.admits
        for seen in events:
            if not admits(seen):
                if seen.missed:
                    self.carry(seen.missed, seen.producer if self._is_for_rows else None)
            elif losses and (count := losses.pop(None, 0) + losses.pop(seen.producer, 0)):
                self.carried -= count
                chosen.append(seen.__replace__(missed=min(seen.missed + count, _MAX_MISSED)))
            else:
                chosen.append(seen)
        return chosen
