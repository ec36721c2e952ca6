"""Percentiles of more values than memory should hold."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

# Of a double's 52 bits of fraction, 10 are kept: an error of at most 0.05%.
_DROPPED_BITS = 42


class Distribution:
    """Exact for up to `exact` values. Beyond that they are rounded, and equal ones counted."""

    def __init__(self, exact: int) -> None:
        self._exact = exact
        self._fresh = array("d")
        self._values = np.empty(0, np.float64)
        self._counts = np.empty(0, np.int64)
        self._largest = 0.0
        # How many of the first values in `_fresh` the latest summary has left in order.
        self._sorted = 0

    def add(self, value: float) -> None:
        self._fresh.append(value)
        if len(self._fresh) > self._exact:
            self._fold()

    def add_many(self, values: NDArray[np.float64]) -> None:
        self._fresh.frombytes(values.tobytes())
        if len(self._fresh) > self._exact:
            self._fold()

    def _fold(self) -> None:
        fresh, self._fresh, self._sorted = np.array(self._fresh), array("d"), 0
        self._largest = float(fresh.max(initial=self._largest))
        # Rounded values are few, and counting them is several times faster than sorting.
        keys = (np.abs(fresh).view(np.int64) + (1 << _DROPPED_BITS >> 1)) >> _DROPPED_BITS
        # Zero is far below all others, so it is counted in the place just before them.
        least = keys.min(initial=keys.max(), where=keys > 0) - 1
        counts = np.bincount(np.maximum(keys, least) - least)
        keys = np.flatnonzero(counts)
        values = np.where(keys, (keys + least) << _DROPPED_BITS, 0).view(np.float64)
        self._values, places = np.unique(np.append(self._values, values), return_inverse=True)
        self._counts = np.bincount(places, np.append(self._counts, counts[keys])).astype(np.int64)

    def _fresh_in_order(self) -> NDArray[np.float64]:
        fresh = np.frombuffer(self._fresh, np.float64)
        # A server asks after each change, and a stable sort is quick on what is nearly in order.
        if len(fresh) > self._sorted:
            fresh.sort(kind="stable" if 2 * self._sorted > len(fresh) else "quicksort")
        self._sorted = len(fresh)
        return fresh

    def summary(self, also: Iterable[float] = ()) -> dict[str, float | None]:
        """Percentiles as `numpy.percentile` gives them. `also` counts for this summary alone."""
        fresh = self._fresh_in_order()
        if extra := sorted(also):
            fresh = np.insert(fresh, fresh.searchsorted(extra), extra)
        folded = np.append(0, self._counts.cumsum())
        if not (count := int(folded[-1]) + len(fresh)):
            return {"count": 0, "p50": None, "p99": None, "max": None}
        # Among all values, the copies of each rounded one have the ranks from its start on.
        starts = folded[:-1] + fresh.searchsorted(self._values)

        def value_at(rank: int) -> float:
            passed = int(starts.searchsorted(rank, "right"))
            if passed and rank < starts[passed - 1] + self._counts[passed - 1]:
                return float(self._values[passed - 1])
            return float(fresh[rank - folded[passed]])

        largest = float(fresh[-1:].max(initial=self._largest))
        ranks = np.array([0.5, 0.99]) * (count - 1)
        below, above = (
            np.array([value_at(int(rank)) for rank in rounded])
            for rounded in (np.floor(ranks), np.ceil(ranks))
        )
        p50, p99 = np.minimum(below + (above - below) * (ranks % 1), largest).round(6)
        return {"count": count, "p50": float(p50), "p99": float(p99), "max": largest}
