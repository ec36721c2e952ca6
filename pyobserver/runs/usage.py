"""Counts of tokens, in which unknown is not zero."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, fields

from pyobserver.events.contexts import UsageContext


def as_amount(value: object) -> float | None:
    """A count or a time, or None for anything else. Nothing checks what an emitter puts there."""
    is_number = type(value) is int or isinstance(value, float)
    return value if is_number and 0 <= value < 1 << 63 else None  # type: ignore[operator, return-value]


def sum_costs(costs: Iterable[float | None]) -> float | None:
    """The sum of those that are known, or None if none is."""
    known = [cost for cost in costs if cost is not None]
    return round(math.fsum(known), 12) if known else None


def elapsed_ms(began_ns: int | None, ended_ns: int) -> float | None:
    """Stands in for a duration that nobody reported."""
    return None if began_ns is None or ended_ns < began_ns else (ended_ns - began_ns) / 1e6


@dataclass(slots=True)
class Usage:
    """Sums over model calls. A count that none of them reported is None."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    def __getitem__(self, name: str) -> int | None:
        count: int | None = getattr(self, name)
        return count

    def add(self, more: UsageContext | Usage) -> None:
        for name, count in zip(_COUNTS, _counts_of(more)):  # noqa: B905  (strict= is slow)
            if count is not None and as_amount(count) is not None:
                setattr(self, name, (getattr(self, name) or 0) + int(count))

    def to_record(self) -> dict[str, int | None]:
        return dict(zip(_COUNTS, _counts_of(self), strict=True))


_COUNTS = tuple(one.name for one in fields(Usage))
_counts_of = operator.attrgetter(*_COUNTS)
