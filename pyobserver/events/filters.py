"""Checks the `kinds`, `run_id` and `since` by which a reader chooses events."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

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
