"""Undoes what other tools do to a row's numbers and time, such as pandas writing 3 as 3.0."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from typing import Any

from pyobserver.events.table import KINDS
from pyobserver.events.timestamps import format_time

_NUMBER = re.compile(r"-?\d{1,20}(?:\.\d{1,20})?", re.ASCII)
_ENVELOPE_NUMBERS = ("v", "seq", "turn", "missed")
_DATA_NUMBERS = {
    field.name
    for row in KINDS.values()
    for field in row.fields
    if str(field.type).startswith(("int", "float"))
}
# Seconds, milliseconds, microseconds and nanoseconds can be told apart by size, for the years 1973
# to 2262.
_NS_PER_UNIT = (10**9, 10**6, 10**3, 1)


def respelled(row: Any) -> Any:
    """`row` with its numbers and time restored, if its envelope shows that a tool changed them."""
    if not isinstance(row, dict):
        return row
    if time_ns := unix_ns(row.get("ts")):
        row = row | {"ts": format_time(time_ns)}
    if any(type(row.get(name)) in (float, str) for name in _ENVELOPE_NUMBERS):
        row = row | {name: _number(row[name]) for name in _ENVELOPE_NUMBERS if name in row}
        if isinstance(data := row.get("data"), dict):
            row["data"] = data | {name: _number(data[name]) for name in data.keys() & _DATA_NUMBERS}
    return row


def _number(value: Any) -> Any:
    if type(value) is str and _NUMBER.fullmatch(value):
        value = float(value) if "." in value else int(value)
    return int(value) if type(value) is float and value.is_integer() else value


def unix_ns(value: Any) -> int | None:
    """A Unix time in seconds, milli-, micro- or nanoseconds. None for anything else."""
    number = _number(value)
    if type(number) is int or (type(number) is float and math.isfinite(number)):
        for scale in _NS_PER_UNIT:
            if 10**17 <= (time_ns := int(Decimal(str(number)) * scale)) < 1 << 63:
                return time_ns
    return None
