"""The totals of `stats`, with its filters and a faster way through columns."""

from __future__ import annotations

import numpy as np

import pyobserver as po
from pyobserver.cli.selection import Selection
from pyobserver.cli.stretches import Stretches
from pyobserver.runs import Prices, Totals, Usage

TOKEN_FIELDS = tuple(Usage().to_record())


class Tally(Totals):
    def __init__(self, prices: Prices | None = None, selection: Selection | None = None) -> None:
        super().__init__(prices)
        self._selection = selection

    def add_columns(self, columns: po.Columns) -> None:
        if not len(columns):
            return
        window = self._selection.is_in_time(columns.time_ns) if self._selection else None
        stretches = Stretches(columns, window)
        times_ns = columns.time_ns[stretches.order]
        is_gap = ~stretches.begins
        for seen, begin, end in stretches:
            last_ns = times_ns.item(end - 1) if end - begin > 1 else seen.time_ns
            if not self._add(seen, end - begin, last_ns):
                is_gap[begin:end] = False
        gaps_ns = np.diff(times_ns)[is_gap[1:]]
        self._gap_ms.add_many(gaps_ns[gaps_ns >= 0] / 1e6)
