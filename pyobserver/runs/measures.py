"""Percentiles of more values than memory should hold."""

from __future__ import annotations

import copy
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

    def add(self, value: float) -> None:
        self._fresh.append(value)
        if len(self._fresh) > self._exact:
            self._fold(_DROPPED_BITS)

    def add_many(self, values: NDArray[np.float64]) -> None:
        self._fresh.frombytes(values.tobytes())
        if len(self._fresh) > self._exact:
            self._fold(_DROPPED_BITS)

    def _fold(self, dropped_bits: int) -> None:
        fresh, self._fresh = np.array(self._fresh), array("d")
        self._largest = float(fresh.max(initial=self._largest))
        if dropped_bits:
            # Rounded values are few, and counting them is several times faster than sorting.
            keys = (np.abs(fresh).view(np.int64) + (1 << dropped_bits >> 1)) >> dropped_bits
            # Zero is far below all others, so it is counted in the place just before them.
            least = keys.min(initial=keys.max(), where=keys > 0) - 1
            counts = np.bincount(np.maximum(keys, least) - least)
            keys = np.flatnonzero(counts)
            values = np.where(keys, (keys + least) << dropped_bits, 0).view(np.float64)
            counts = counts[keys]
        else:
            values, counts = np.unique(fresh, return_counts=True)
        self._values, places = np.unique(np.append(self._values, values), return_inverse=True)
        self._counts = np.bincount(places, np.append(self._counts, counts)).astype(np.int64)

    def summary(self, also: Iterable[float] = ()) -> dict[str, float | None]:
        """Percentiles as `numpy.percentile` gives them. `also` counts for this summary alone."""
        whole = copy.copy(self)
        whole._fresh = self._fresh + array("d", also)
        return whole._summarise()

    def _summarise(self) -> dict[str, float | None]:
        self._fold(0)
        if not (count := int(self._counts.sum())):
            return {"count": 0, "p50": None, "p99": None, "max": None}
        ranks, ends = np.array([0.5, 0.99]) * (count - 1), self._counts.cumsum()
        below, above = (
            self._values[ends.searchsorted(rank, "right")]
            for rank in (np.floor(ranks), np.ceil(ranks))
        )
        p50, p99 = np.minimum(below + (above - below) * (ranks % 1), self._largest).round(6)
        return {"count": count, "p50": float(p50), "p99": float(p99), "max": self._largest}
