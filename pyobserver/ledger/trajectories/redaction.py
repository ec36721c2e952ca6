"""Lets one `redact` serve both files: it sees the rows of a record, and then the record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from pyobserver.events.contexts import LoopEvent
from pyobserver.events.observed import ObservedEvent, to_row
from pyobserver.ledger.writing.encoding import Redact, Row, readable, redacted

_Event = TypeVar("_Event", bound=LoopEvent)

_ONLY_IN_ROWS = ("seq", "ts", "producer", "turn", "kind", "data")
_ONLY_IN_RECORDS = (
    *("session_id", "parent_run_id", "metadata", "started_at", "ended_at", "outcome", "error"),
    *("stop_reason", "duration_ms", "total_turns", "usage", "turns", "tool_calls"),
)
_NOT_WITHHELD = ("v", "run_id", "started_at", "ended_at", "outcome", "missed")


class RunRedaction:
    """Redacts one run's rows and its record.

    `redact` may be written for rows only or for records only. If it handles neither, the record's
    data is withheld.
    """

    def __init__(self, redact: Redact | None, warn: Callable[[str], None]) -> None:
        self._redact = redact
        self._warn = warn
        self._passed_a_row = False

    def event(self, seen: ObservedEvent, event: _Event) -> _Event:
        """`event`, in the envelope of `seen`, as it would read back from a ledger with `redact`."""
        if self._redact is None:
            return event
        seen = seen.__replace__(event=event)
        row: Any = to_row(seen)
        result = redacted(row, self._redact, self._warn, _ONLY_IN_RECORDS)
        if result is row:
            self._passed_a_row = True
            return event
        _, shown = readable(seen, row, result)
        return cast(_Event, shown if type(shown) is type(event) else readable(seen, row, None)[1])

    def deltas(self, first: ObservedEvent, text: str) -> Any:
        """The joined text of deltas, redacted in one piece, since a secret may span several."""
        event: Any = first.event
        return self.event(first, event.__replace__(delta=text)).delta if self._redact else text

    def record(self, record: Row) -> Row:
        if self._redact is None:
            return record
        other_keys = () if self._passed_a_row else _ONLY_IN_ROWS
        withheld = {name: record[name] for name in _NOT_WITHHELD} | {"truncated": True}
        return redacted(record, self._redact, self._warn, other_keys) or withheld
