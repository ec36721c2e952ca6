"""Cuts columns into stretches of deltas, so that Python works per stretch and not per delta."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pyobserver import Columns, ObservedEvent

DELTA_KINDS = ("text.delta", "thinking.delta")


class Stretches:
    """A stretch is consecutive deltas of one run, kind and turn, or a single other event.

    `order` lists the rows, sorted by run. Iteration gives each stretch as its first event and its
    bounds in `order`, in the order in which the stretches began. No stretch spans a loss, or a
    change in the column `apart`.
    """

    def __init__(self, columns: Columns, apart: NDArray[np.bool_] | None = None) -> None:
        self._columns = columns
        self.is_delta = np.array([kind in DELTA_KINDS for kind in columns.kinds])[columns.kind]
        # numpy sorts 16-bit numbers by radix sort, which is faster.
        runs = columns.run.astype(np.uint16) if len(columns.runs) <= 1 << 16 else columns.run
        self.order = order = np.argsort(runs, kind="stable")
        self.begins = (~self.is_delta | columns.truncated)[order]
        self.begins[0] = True
        losses = np.cumsum(columns.missed > 0) if columns.missed.any() else None
        producers = columns.producer if len(columns.producers) > 1 else None
        for column in runs, columns.kind, columns.turn, producers, losses, apart:
            if column is not None:
                self.begins[1:] |= (by_run := column[order])[1:] != by_run[:-1]

    def __iter__(self) -> Iterator[tuple[ObservedEvent, int, int]]:
        begins = np.flatnonzero(self.begins)
        ends, by_row = np.append(begins[1:], len(self.order)), np.argsort(self.order[begins])
        firsts = self._columns.events(self.order[begins[by_row]])
        return zip(firsts, begins[by_row].tolist(), ends[by_row].tolist(), strict=True)
