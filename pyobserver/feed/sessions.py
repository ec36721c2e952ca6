"""Which run of each session is its newest."""

from __future__ import annotations

import collections

from pyobserver.runs import RunState

_REMEMBERED_SESSIONS = 10_000


class Sessions:
    """It outlasts a run's events, so that an evicted run does not give way to an older one."""

    def __init__(self) -> None:
        self._newest: collections.OrderedDict[str, tuple[bool, int, str]]
        self._newest = collections.OrderedDict()

    def add(self, run: RunState) -> None:
        if not run.session_id or run.started_ns is None:
            return
        # A sub-agent often shares its parent's session, and starts later.
        rank = (not run.parent_run_id, run.started_ns, run.id)
        known = self._newest.pop(run.session_id, rank)
        self._newest[run.session_id] = known if known[:2] > rank[:2] else rank
        if len(self._newest) > _REMEMBERED_SESSIONS:
            self._newest.popitem(last=False)

    def newest_run(self, session_id: str) -> str | None:
        newest = self._newest.get(session_id)
        return newest[2] if newest else None
