"""Which waits for a first token count, in `stats` and on the page."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from pyobserver.events import contexts
from pyobserver.runs.tracker import MAX_OPEN_RUNS
from pyobserver.runs.turns import TurnState
from pyobserver.runs.usage import as_amount


class FirstTokens:
    """Gives `count` the wait of each reply, in milliseconds, once that is certain."""

    __slots__ = ("_count", "pending")

    ENDINGS = (
        *(contexts.TurnStartContext, contexts.TurnEndContext),
        *(contexts.StreamContext, contexts.AttemptResetContext),
    )

    def __init__(self, count: Callable[[float], object]) -> None:
        self._count = count
        self.pending: dict[TurnState, float] = collections.OrderedDict()
        """The waits that stand unless the reply is retried or reports its own."""

    def begin_reply(self, turn: TurnState) -> None:
        """Call it after the first delta of a reply."""
        if (waited_ms := turn.take_first_token_ms()) is not None:
            self.pending[turn] = waited_ms
            if len(self.pending) > MAX_OPEN_RUNS:
                self.end_reply(None, next(iter(self.pending)))

    def end_reply(self, event: Any, turn: TurnState) -> None:
        """Call it after each event of `ENDINGS`."""
        waited_ms = self.pending.pop(turn, None)
        if type(event) is contexts.StreamContext and as_amount(event.first_token_ms) is not None:
            waited_ms = turn.take_first_token_ms()
        if waited_ms is not None and type(event) is not contexts.AttemptResetContext:
            self._count(waited_ms)
