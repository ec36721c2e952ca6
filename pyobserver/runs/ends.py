"""When the latest runs ended, so that a late event is not taken for a new run."""

from __future__ import annotations

from array import array

REMEMBERED_ENDS = 1024


def _mark(run_id: str) -> bytes:
    return hash(run_id).to_bytes(8, "little", signed=True)


class RecentEnds:
    """A ring of the hashes of ended runs' ids, with the time of each end."""

    def __init__(self) -> None:
        # An empty slot holds -1, which Python never gives as a hash.
        self._marks = bytearray(b"\xff" * 8 * REMEMBERED_ENDS)
        self._times = array("q", self._marks)
        self._next = 0

    def add(self, run_id: str, time_ns: int) -> None:
        slot = self._next = (self._next - 1) % REMEMBERED_ENDS
        self._marks[8 * slot : 8 * slot + 8], self._times[slot] = _mark(run_id), time_ns

    def time_ns(self, run_id: str) -> int | None:
        # An id may have been used again, so the search begins at `_next`, where the newest are.
        for first in (8 * self._next, 0):
            if (at := self._marks.find(_mark(run_id), first)) >= 0:
                return self._times[at // 8]
        return None
