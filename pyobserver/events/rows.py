"""The fast ways to and from ledger rows. Each gives what `to_row` and `from_row` would."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pyobserver import _core
from pyobserver.events import jsontext
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.payload import event_from
from pyobserver.events.table import KINDS, UNKNOWN
from pyobserver.events.timestamps import parse_time

# The data of these kinds holds values that become objects of ours, so it cannot go straight to the
# constructor.
_NESTED_KINDS = ("response", "user.event", "gate.decision")


def row_writer(
    steps: _core.Steps,
    stamp: Callable[[LoopEvent], ObservedEvent],
    add_step: Callable[[LoopEvent | ObservedEvent], object],
    write_step: Callable[[], object],
) -> _core.RowWriter:
    """A C writer for the rows whose data is plain JSON. It leaves the others to `add_step`."""
    return _core.RowWriter(steps, stamp, jsontext.dumps_plain, add_step, write_step)


def _nested(kind: str, /, *, turn: int | None, run_id: str, **data: Any) -> LoopEvent:
    return event_from(kind, turn, run_id, data)


_BUILDERS: dict[str, tuple[Callable[..., LoopEvent], bool]] = {
    kind: (
        functools.partial(_nested, kind) if kind in _NESTED_KINDS else row.context,
        row.has_turn,
    )
    for kind, row in KINDS.items()
    if kind != UNKNOWN
}


def parse_rows(block: bytes) -> tuple[list[Any], int]:
    """One item for each line, and how many of the items are still unparsed bytes.

    An item is an `ObservedEvent` if the line is a row in the usual form, without `missed`.
    """
    return _core.parse_rows(block, jsontext.loads, _BUILDERS, parse_time)
