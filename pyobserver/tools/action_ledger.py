"""A ready action observer, which writes the decisions of the process to a ledger."""

from __future__ import annotations

import os

from pyobserver.events.contexts import GateDecisionContext
from pyobserver.host.cancellation import CancellationToken
from pyobserver.host.observers import EventObserver
from pyobserver.ledger.writing.writer import EventLedgerObserver
from pyobserver.tools.actions import ActionObserver


class ActionLedger(ActionObserver):
    """Writes a `gate.decision` row for each decision, with the time at which it was taken.

    Given a folder, it opens a ledger there and closes it when removed. Given a ledger, it leaves
    closing to the caller. It never stops a tool: `ToolGate(audit=...)` is for that.
    """

    def __init__(self, ledger: EventLedgerObserver | str | os.PathLike[str]) -> None:
        self._is_owner = not isinstance(ledger, EventLedgerObserver)
        self.ledger = (
            ledger if isinstance(ledger, EventLedgerObserver) else EventLedgerObserver(ledger)
        )
        self._stamp = EventObserver()._numbering().stamp
        self._missed = 0

    def on_missed(self, count: int, /) -> None:
        self._missed += count

    def on_decision(
        self, decision: GateDecisionContext, cancel_token: CancellationToken, /
    ) -> None:
        missed, self._missed = self._missed, 0
        # A dropped decision uses up its number too.
        for _ in range(missed + 1):
            seen = self._stamp(decision)
        time_ns = decision.time_ns or seen.time_ns
        self.ledger.on_event(seen.__replace__(time_ns=time_ns, missed=missed))

    def close(self) -> None:
        if self._missed:
            self.ledger.on_missed(self._missed)
            self._missed = 0
        if self._is_owner:
            self.ledger.close()
