"""Takes one decision to the action observers, the audit and the host, each of them once."""

from __future__ import annotations

from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

from pyobserver import _later
from pyobserver.events.contexts import GateDecisionContext
from pyobserver.host.host import ObserverHost
from pyobserver.host.steps import Step, call_all, once
from pyobserver.tools.actions import announcement

if TYPE_CHECKING:
    from pyobserver.redaction.events import EventRedaction
    from pyobserver.tools.audit import Audit, JournalAudit


class Report:
    """The steps that report one decision.

    No step is made twice, so whoever ends the call meanwhile can safely make those that remain.
    """

    def __init__(
        self,
        decision: GateDecisionContext,
        host: ObserverHost,
        audit: Audit | JournalAudit | None,
        redaction: EventRedaction | None,
        *,
        is_last: bool,
    ) -> None:
        self.fault: str | None = None  # Why the audit lacks the decision, if it does.
        self._decision, self._host, self._audit = decision, host, audit
        # The host redacts its own copy. The copy for the audit and the action observers is redacted
        # here.
        self._shown = shown = redaction.decision(decision) if redaction else decision
        self._announce = once(methodcaller("__call__"), announcement(shown))
        self._tell_host = once(host.on_gate_decision, decision)
        self._write: Step | None = None
        if audit is None:
            return
        # Inside a callback or a finaliser, a host postpones events. A decision that may let the
        # tool start cannot wait, so it is written directly. The last decision can wait for the
        # host.
        if not audit.is_on(host) or (host._postpones() and not is_last):
            self._write = audit.writing(shown)
        elif host._postpones():
            self._audit = None

    def steps(self) -> list[Step]:
        if self._audit is None:
            return [self._announce, self._tell_host]
        if _later.is_in_finaliser():
            return [self._announce, partial(_later.leave, self._record), self._tell_host]
        # The audit comes before the host, since an observer may raise. Steps that `_record` has
        # made do nothing the second time.
        return [self._announce, self._record, *filter(None, [self._write]), self._tell_host]

    def _record(self) -> None:
        if audit := self._audit:
            self.fault = audit.record(self._shown, self._host, self._tell_host, self._write)

    def complete(self) -> None:
        """Make the steps that remain, without waiting for the audit."""
        self._audit, writes = None, [self._write] if self._write else []
        if _later.is_in_finaliser():
            writes = [partial(_later.leave, write) for write in writes]
        call_all(self._announce, *writes, self._tell_host)
