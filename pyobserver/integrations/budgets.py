"""Observers that emit `budget.warn` as a run uses up its tokens or its time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pyobserver import (
    BudgetWarnContext,
    EventKind,
    ObservedEvent,
    ObserverHost,
    UsageContext,
)
from pyobserver.integrations._run_watcher import BOUNDARIES, RunWatcher, check_fraction
from pyobserver.runs import CallState, RunState

__all__ = ["TimeBudget", "TokenBudget"]


@dataclass
class _Account:
    run: RunState
    parent: _Account | None
    used: float = 0


class _Budget(RunWatcher[_Account]):
    _name: str

    def __init__(self, host: ObserverHost, limit: float, *, warn_at: float = 0.8) -> None:
        super().__init__(host)
        if not isinstance(limit, int | float) or not limit > 0:
            raise ValueError(f"limit must be a number of {self._name} above 0, not {limit!r}")
        check_fraction("warn_at", warn_at)
        self._limit = limit
        self._marks = (warn_at, 1)

    def _new_state(self, run: RunState, seen: ObservedEvent) -> _Account:
        parent = self._runs.get(run.parent_run_id) if run.parent_run_id else None
        return _Account(run, parent.note if parent else None)

    def _spend(
        self, account: _Account, used: float, turn: int | None
    ) -> Iterator[BudgetWarnContext]:
        before, account.used = account.used, max(used, account.used)
        if any(before / self._limit < mark <= used / self._limit for mark in self._marks):
            yield BudgetWarnContext(self._name, used, self._limit, turn=turn, run_id=account.run.id)


class TokenBudget(_Budget):
    """Warns when a run has used `warn_at` of `limit` tokens, and again when it has used them all.

    Input and output tokens both count, and a sub-agent's tokens also count for the runs above it.
    The warning is a `budget.warn` event, emitted to `host`. It stops nothing.
    """

    _name = "tokens"
    only_kinds = (EventKind.USAGE, *BOUNDARIES)

    def _conclude(
        self, state: _Account, seen: ObservedEvent, call: CallState | None
    ) -> Iterator[BudgetWarnContext]:
        if isinstance(usage := seen.event, UsageContext):
            tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0)
            account: _Account | None = state
            while account is not None and account.run.note is account:
                turn = usage.turn if account is state else None
                yield from self._spend(account, account.used + tokens, turn)
                account = account.parent


class TimeBudget(_Budget):
    """Warns when a run has lasted `warn_at` of `limit` seconds, and again at `limit`.

    It has no timer and goes by the times of the run's events, so a silent run is warned only at its
    next event. The warning is a `budget.warn` event, emitted to `host`. It stops nothing.
    """

    _name = "seconds"

    def on_event(self, seen: ObservedEvent, /) -> None:
        if seen.run_id in self._runs or seen.kind in self._folded:
            super().on_event(seen)

    def _conclude(
        self, state: _Account, seen: ObservedEvent, call: CallState | None
    ) -> Iterable[BudgetWarnContext]:
        # Without its start, a run's age is not known.
        if (started_ns := state.run.started_ns) is None:
            return ()
        return self._spend(state, round((seen.time_ns - started_ns) / 1e9, 3), seen.turn)
