"""The `kinds`, `run_id` and `since` by which a reader chooses events."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

from pyobserver.events.contexts import ProducerLostContext
from pyobserver.events.observed import ObservedEvent

_MAX_MISSED = (1 << 63) - 1
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# Nanoseconds up to this still fit 64 bits. Unix milliseconds, a common slip, are far beyond it.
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


def since_filter(since: datetime | float | None) -> int | None:
    """Unix nanoseconds, rounded down to the microsecond that a ledger's row keeps.

    A `datetime` without a zone is local time, as everywhere in Python.
    """
    if since is None:
        return None
    if isinstance(since, datetime):
        microseconds = (since.astimezone(timezone.utc) - _EPOCH) // timedelta(microseconds=1)
    elif isinstance(since, bool) or not isinstance(since, numbers.Real):
        raise TypeError(f"since must be a datetime or Unix seconds, not {type(since).__name__}")
    elif not abs(float(since)) < _MAX_UNIX_S:
        raise ValueError(f"since must be Unix seconds, as from time.time(), not {since!r:.40}")
    else:
        microseconds = math.floor(float(since) * 1e6)
    return max(min(microseconds, _MAX_UNIX_S * 10**6), 0) * 1000


class EventFilter:
    """Chooses among decoded events, and hides no loss. A ring's reader does the same in C."""

    def __init__(
        self,
        kinds: Iterable[str] | str | None,
        run_id: str | None,
        since: datetime | float | None,
    ) -> None:
        self._kinds, self._run_id = kind_filter(kinds), run_filter(run_id)
        self._since_ns = since_filter(since)
        self._admits_all = (self._kinds, self._run_id, self._since_ns) == (None, None, None)
        self.carried = 0
        """Losses that ride on the next event chosen, such as those of the events left out."""

    def admits(self, seen: ObservedEvent) -> bool:
        if self._since_ns is not None and seen.time_ns < self._since_ns:
            return False
        return (
            (self._kinds is None or seen.kind in self._kinds)
            and (self._run_id is None or seen.run_id == self._run_id)
        ) or type(seen.event) is ProducerLostContext

    def choose(self, events: list[ObservedEvent]) -> list[ObservedEvent]:
        if self._admits_all and not self.carried:
            return events
        chosen, admits, carried = [], self.admits, self.carried
        for seen in events:
            if not admits(seen):
                carried += seen.missed
            elif carried:
                chosen.append(seen.__replace__(missed=min(seen.missed + carried, _MAX_MISSED)))
                carried = 0
            else:
                chosen.append(seen)
        self.carried = carried
        return chosen
