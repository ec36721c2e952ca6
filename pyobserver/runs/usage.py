"""Counts of tokens, in which unknown is not zero."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, fields

from pyobserver.events.contexts import UsageContext


def amount(value: object) -> float | None:
    """A count or a time, or None for anything else. Nothing checks what an emitter puts there."""
    is_number = type(value) is int or isinstance(value, float)
    return value if is_number and 0 <= value < 1 << 63 else None  # type: ignore[operator, return-value]


def total_cost(costs: Iterable[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    return round(math.fsum(known), 12) if known else None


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
            if count is not None and amount(count) is not None:
                setattr(self, name, (getattr(self, name) or 0) + int(count))

    def to_record(self) -> dict[str, int | None]:
        return dict(zip(_COUNTS, _counts_of(self), strict=True))


_COUNTS = tuple(one.name for one in fields(Usage))
_counts_of = operator.attrgetter(*_COUNTS)
