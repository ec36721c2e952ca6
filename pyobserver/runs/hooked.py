"""The fold with the hooks that trajectories and the feed need. They are not public."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyobserver.events.observed import ObservedEvent
from pyobserver.runs.state import RunState
from pyobserver.runs.tracker import RunTracker


class HookedTracker(RunTracker):
    """`on_open` gets each new run, and `show` gives the event whose values the states take.

    `recall_end` gives the time at which a run ended, for an owner who remembers more ends.
    """

    def __init__(
        self,
        on_end: Callable[[RunState], object],
        *,
        on_open: Callable[[RunState], object] | None = None,
        show: Callable[[RunState, ObservedEvent], Any] | None = None,
        recall_end: Callable[[str], int | None] = lambda run_id: None,
        **options: Any,
    ) -> None:
        super().__init__(on_end, **options)
        self._on_open, self._show, self._recall_end = on_open, show, recall_end

    def _ended_ns(self, run_id: str) -> int | None:
        ended_ns = self._ends.time_ns(run_id)
        return self._recall_end(run_id) if ended_ns is None else ended_ns

    def has_ended(self, run_id: str) -> bool:
        return self._ended_ns(run_id) is not None

    def count_missed(self, run: RunState) -> None:
        """Count one event of an open run that could not be folded."""
        run._missed += 1
        self._settings.losses += 1
