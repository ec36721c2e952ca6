"""The runs of a source, chosen by what they are."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from datetime import datetime

from pyobserver.events.errors import HubClosed
from pyobserver.events.filters import run_filter, since_filter
from pyobserver.events.reader import LONGEST_PAUSE_S, EventReader
from pyobserver.runs.prices import Prices
from pyobserver.runs.state import OUTCOMES, RunState
from pyobserver.runs.tracker import RunTracker


class RunFilter:
    """Chooses runs as `read_runs` does. `since` and `until` go by the start, and are inclusive."""

    def __init__(
        self,
        *,
        run_id: str | None = None,
        session_id: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        outcome: str | Collection[str] | None = None,
        search: str | None = None,
    ) -> None:
        for name, value in (("session_id", session_id), ("search", search)):
            if not isinstance(value, str | None):
                raise TypeError(f"{name} must be a str, not {type(value).__name__}")
        self._outcomes = [outcome] if isinstance(outcome, str) else list(outcome or OUTCOMES)
        for one in self._outcomes:
            if one not in OUTCOMES:
                raise ValueError(f"outcome must be one of {', '.join(OUTCOMES)}, not {one!r}")
        self._run_id, self._session_id = run_filter(run_id), session_id
        self._since_ns, self._until_ns = since_filter(since), since_filter(until, "until")
        self._search = search and search.casefold()

    def matches(self, run: RunState) -> bool:
        began_ns = run.first_ns if run.started_ns is None else run.started_ns
        return (
            run.outcome in self._outcomes
            and self._run_id in (None, run.id)
            and self._session_id in (None, run.session_id)
            and (self._since_ns is None or (run.started_ns or -1) >= self._since_ns)
            and (self._until_ns is None or began_ns // 1000 <= self._until_ns // 1000)
            and (not self._search or any(self._search in text.casefold() for text in run.texts()))
        )


def read_runs(
    source: str | os.PathLike[str],
    *,
    run_id: str | None = None,
    session_id: str | None = None,
    since: datetime | float | None = None,
    until: datetime | float | None = None,
    outcome: str | Collection[str] | None = None,
    search: str | None = None,
    prices: Prices | None = None,
) -> Iterator[RunState]:
    """Each run of a hub, a journal, a ledger or NATS when it ends, and those still open last.

    `since` and `until` are `datetime`s or Unix seconds. `search` looks through all of a run's
    text, whatever its case.
    """
    from pyobserver.sources import locate, read_events

    wanted = RunFilter(
        run_id=run_id,
        session_id=session_id,
        since=since,
        until=until,
        outcome=outcome,
        search=search,
    )
    where = locate(source)
    # A ledger's filter would leave out the row that tells of a producer's death.
    reader = read_events(where, run_id=None if where.kind == "ledger" else run_id, since=since)
    return filter(wanted.matches, _runs(reader, prices))


def _runs(reader: EventReader, prices: Prices | None) -> Iterator[RunState]:
    ended: list[RunState] = []
    # What a reader gives is ours alone, and needs no copy.
    tracker = RunTracker(ended.append, keep=lambda value: value, prices=prices)
    with reader:
        is_over = False
        while not is_over:
            is_over = True
            with contextlib.suppress(HubClosed):
                for seen in reader.recv_batch(timeout=LONGEST_PAUSE_S):
                    tracker.add(seen)
                is_over = False
            tracker.consult(reader)
            yield from ended
            ended.clear()
    yield from tracker.open.values()
