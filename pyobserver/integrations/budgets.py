"""Observers that emit `budget.warn` as a run uses up its tokens or its time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pyobserver import (
    BudgetWarnContext,
    EventKind,
    ObservedEvent,
    ObserverHost,
    RunStartContext,
    UsageContext,
)
from pyobserver.integrations._run_watcher import ENDINGS, RunWatcher, check_fraction

__all__ = ["TimeBudget", "TokenBudget"]


@dataclass
class _Account:
    run_id: str
    parent: _Account | None
    began_ns: int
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

    def _new_state(self, seen: ObservedEvent) -> _Account:
        parent_id = seen.event.parent_run_id if isinstance(seen.event, RunStartContext) else None
        return _Account(seen.run_id, self._runs.get(parent_id) if parent_id else None, seen.time_ns)

    def _spend(
        self, account: _Account, used: float, turn: int | None
    ) -> Iterator[BudgetWarnContext]:
        before, account.used = account.used, max(used, account.used)
        if any(before / self._limit < mark <= used / self._limit for mark in self._marks):
            yield BudgetWarnContext(self._name, used, self._limit, turn=turn, run_id=account.run_id)


class TokenBudget(_Budget):
    """Warns when a run has used `warn_at` of `limit` tokens, and again when it has used them all.

    Input and output both count, and a sub-agent's also count for the runs above it. It emits to
    `host`, and stops nothing.
    """

    _name = "tokens"
    only_kinds = (EventKind.RUN_START, EventKind.USAGE, *ENDINGS)

    def _conclude(self, state: _Account, seen: ObservedEvent) -> Iterator[BudgetWarnContext]:
        if isinstance(usage := seen.event, UsageContext):
            tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0)
            account: _Account | None = state
            while account is not None and self._runs.get(account.run_id) is account:
                turn = usage.turn if account is state else None
                yield from self._spend(account, account.used + tokens, turn)
                account = account.parent


class TimeBudget(_Budget):
    """Warns when a run has lasted `warn_at` of `limit` seconds, and again at `limit`.

    It goes by the times of the run's events and has no timer, so a run that is silent is warned at
    its next event. It emits to `host`, and stops nothing.
    """

    _name = "seconds"

    def on_event(self, seen: ObservedEvent, /) -> None:
        # Without its start, a run's age is not known.
        if seen.run_id in self._runs or seen.kind in (EventKind.RUN_START, *ENDINGS):
            super().on_event(seen)

    def _conclude(self, state: _Account, seen: ObservedEvent) -> Iterator[BudgetWarnContext]:
        return self._spend(state, round((seen.time_ns - state.began_ns) / 1e9, 3), seen.turn)
