"""Which run of each session is its newest."""

from __future__ import annotations

import collections
from typing import NamedTuple

from pyobserver.events.contexts import RunStartContext
from pyobserver.events.observed import ObservedEvent

_REMEMBERED_SESSIONS = 10_000
_FORGOTTEN_BITS = 1 << 22


class Candidate(NamedTuple):
    """The newest run sorts last, but a sub-agent ranks below any run without a parent."""

    has_no_parent: bool
    started_ns: int
    run_id: str


class Sessions:
    """It is kept apart from the events, so that an evicted run still counts as the newest."""

    def __init__(self, only: str | None = None) -> None:
        self._only = only
        self._newest: collections.OrderedDict[str, Candidate] = collections.OrderedDict()
        # Each forgotten session sets one bit by its hash, so this never grows.
        self._forgotten = bytearray()

    def add(self, seen: ObservedEvent) -> None:
        start = seen.event
        if type(start) is not RunStartContext or not (start.run_id and start.session_id):
            return
        if not isinstance(start.session_id, str) or self._only not in (None, start.session_id):
            return
        new = Candidate(not start.parent_run_id, seen.time_ns, start.run_id)
        known = self._newest.pop(start.session_id, new)
        self._newest[start.session_id] = known if known[:2] > new[:2] else new
        if len(self._newest) > _REMEMBERED_SESSIONS:
            byte, bit = _place_of(self._newest.popitem(last=False)[0])
            self._forgotten = self._forgotten or bytearray(_FORGOTTEN_BITS // 8)
            self._forgotten[byte] |= 1 << bit

    def newest(self, session_id: str) -> Candidate | None:
        return self._newest.get(session_id)

    def may_have_forgotten(self, session_id: str) -> bool:
        byte, bit = _place_of(session_id)
        return bool(self._forgotten and self._forgotten[byte] >> bit & 1)


def _place_of(session_id: str) -> tuple[int, int]:
    return divmod(hash(session_id) % _FORGOTTEN_BITS, 8)
