"""Reads a journal from the middle, for the runs that the main reading has not come to yet."""

from __future__ import annotations

import time

from pyobserver import EventReader
from pyobserver.integrations.web.index.reading import Reading
from pyobserver.sources import Location, read_events

# The newest runs are enough for a first screen.
_FEWEST_RUNS, _MOST_RUNS = 60, 180
_BATCH = 256


def _starts(where: Location, since_s: float) -> list[float]:
    """The times of the first runs from then on, in Unix seconds."""
    times: list[float] = []
    with read_events(where, kinds=["run.start"], since=since_s, follow=True) as reader:
        while len(times) < _MOST_RUNS and (batch := reader.recv_batch(_MOST_RUNS, 0)):
            times += [seen.time_ns / 1e9 for seen in batch if seen.seq]
    return times


def time_of_newest_runs(where: Location, give_up_at: float) -> float | None:
    """Found by bisection, since a journal's index goes by time. None if it has only a few runs."""
    if len(times := _starts(where, 0)) < _MOST_RUNS:
        return None
    early, late = min(times), time.time()
    while late - early > 1e-5 and time.monotonic() < give_up_at:
        times = _starts(where, middle := (early + late) / 2)
        if len(times) >= _MOST_RUNS:
            early = middle
        elif len(times) < _FEWEST_RUNS:
            late = middle
        else:
            return middle
    return early


class Preview:
    """With a `key`, it is for that run alone, and is done when the run has ended."""

    def __init__(self, where: Location, since_s: float, reading: Reading, key: str | None) -> None:
        self.reading, self.key = reading, key
        self._reader: EventReader = read_events(where, since=since_s, follow=True)
        self.is_current = False
        """Whether it has read all that there was at its last step."""

    def step(self, seconds: float) -> bool:
        """Read for about this long. Returns whether there was anything."""
        stop_at, has_read = time.monotonic() + seconds, False
        while not (has_read and time.monotonic() >= stop_at):
            self.reading.add(batch := self._reader.recv_batch(_BATCH, 0))
            self.reading.tracker.consult(self._reader)
            self.reading.write()
            self.is_current = not batch
            if self.is_current:
                break
            has_read = True
        return has_read

    def close(self) -> None:
        self._reader.close()
