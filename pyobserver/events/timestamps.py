"""The `ts` of a row: UTC, to the microsecond."""

from __future__ import annotations

import functools
import re
from datetime import datetime, timedelta, timezone

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_SECOND_NS = 1_000_000_000

# Python 3.10's fromisoformat takes neither "Z" nor seven or nine decimals.
_TIME = re.compile(
    r"\s*(\d{4}-\d\d-\d\d)[Tt ](\d\d:\d\d)(?::(\d\d)(?:[.,](\d+))?)?"
    r"\s*(?:[Zz]|UTC|([+-])(\d\d)(?::?(\d\d))?)?\s*",
    re.ASCII,
)


@functools.lru_cache(maxsize=64)
def _second_text(second: int) -> str:
    return (EPOCH + timedelta(seconds=second)).isoformat()[:19]


@functools.lru_cache(maxsize=64)
def _minute_ns(day: str, minute: str) -> int:
    moment = datetime.fromisoformat(f"{day}T{minute}+00:00")
    return (moment - EPOCH) // timedelta(seconds=1) * _SECOND_NS


def format_time(time_ns: int) -> str:
    second, rest_ns = divmod(time_ns, _SECOND_NS)
    return f"{_second_text(second)}.{rest_ns // 1000:06d}Z"


def parse_time(text: object) -> int:
    """Unix nanoseconds of an ISO 8601 time, which is UTC unless it says otherwise."""
    if not isinstance(text, str) or not (match := _TIME.fullmatch(text)):
        raise ValueError(f"ts must be a time like 2026-12-25T09:00:00.123456Z, not {text!r:.60}")
    day, minute, second, fraction, sign, hours, minutes = match.groups("0")
    offset_s = (int(hours) * 3600 + int(minutes) * 60) * (-1 if sign == "-" else 1)
    within_minute_ns = (int(second) - offset_s) * _SECOND_NS + int(fraction[:9].ljust(9, "0"))
    return _minute_ns(day, minute) + within_minute_ns
