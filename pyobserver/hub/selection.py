"""Which events a reader of a hub or a journal wants, in the form that the C reader takes."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from pyobserver.events.filters import kind_filter, run_filter, since_filter

_ANY_TIME = -(2**63)


class Selection(NamedTuple):
    kinds: frozenset[str] | None = None
    run_id: bytes | None = None
    since_ns: int = _ANY_TIME
    wants_relatives: bool = False
    """Whether `run_id` may be the start or the end of an id, with sub-agents' starts as well."""

    @staticmethod
    def of(
        kinds: Iterable[str] | None, run_id: str | None, since: datetime | float | None = None
    ) -> Selection:
        run_id, since_ns = run_filter(run_id), since_filter(since)
        return Selection(
            kind_filter(kinds),
            None if run_id is None else run_id.encode("utf-8", "surrogatepass"),
            # A `since` of 0 leaves nothing out, so losses are told as they are without a filter.
            since_ns or _ANY_TIME,
        )
