"""Makes sure that a decision is in a ledger's file or a hub's journal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Protocol

from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass, suppress_own
from pyobserver.events.contexts import GateDecisionContext
from pyobserver.events.deadline import Deadline
from pyobserver.events.values import describe_error
from pyobserver.host.background.observer import BackgroundObserver
from pyobserver.host.host import ObserverHost
from pyobserver.host.steps import Step, once
from pyobserver.hub.hub import EventHub
from pyobserver.ledger.trajectories.observer import TrajectoryObserver
from pyobserver.ledger.writing.writer import EventLedgerObserver, EventsStillWaitError


class AuditLedger(Protocol):
    """What the gate needs of an `EventLedgerObserver`."""

    def on_gate_decision(self, ctx: GateDecisionContext, /) -> None: ...

    def flush(self) -> object: ...


_JOURNAL_WAIT_S = 5.0


def audit_of(store: AuditLedger | EventHub) -> Audit | JournalAudit:
    return JournalAudit(store) if isinstance(store, EventHub) else Audit(store)


def _is_registered(host: ObserverHost, observer: object) -> bool:
    return any(
        entry.recipient.observer is observer and GateDecisionContext in entry.callbacks
        for entry in host._entries
    )


class JournalAudit:
    """Publishes each decision in the hub, unless the host does so, and waits for the journal."""

    def __init__(self, hub: EventHub) -> None:
        if hub.journal is None:
            raise ValueError(
                f"the hub {hub.name!r} keeps nothing, so it cannot be the audit: "
                "open it with EventHub(journal=FOLDER)"
            )
        self._hub = hub
        self._throttle = Throttle()

    def is_on(self, host: ObserverHost) -> bool:
        return _is_registered(host, self._hub)

    def writing(self, decision: GateDecisionContext) -> Step:
        return once(self._hub._publisher, decision)

    def record(
        self, decision: GateDecisionContext, host: ObserverHost, tell_host: Step, write: Step | None
    ) -> str | None:
        """Store the decision. Returns None, or why the journal may lack it."""
        # Flush from a mark of our own, so that the application's next `hub.flush` still reports
        # earlier losses.
        publisher, deadline = self._hub._publisher, Deadline(_JOURNAL_WAIT_S)
        mark = publisher.mark()
        (write or tell_host)()
        # A subclass's own `on_event` may have left the decision out.
        is_stored = publisher.mark() != mark and publisher.flush_since(mark, deadline)
        if is_stored:
            return None
        cause = f"the journal of the hub {self._hub.name!r} did not take it"
        self._throttle.error("audit", "a gate decision is not in the audit: %s", cause)
        return cause


class Audit:
    """Writes each decision to the ledger, unless the host does so at once."""

    def __init__(self, ledger: AuditLedger) -> None:
        if not all(callable(getattr(ledger, name, None)) for name in ("on_gate_decision", "flush")):
            raise TypeError(
                f"audit must be an EventLedgerObserver or an EventHub, not {type(ledger).__name__}"
            )
        if isinstance(ledger, BackgroundObserver | TrajectoryObserver):
            raise TypeError(
                f"audit must be the EventLedgerObserver itself: a {type(ledger).__name__} cannot "
                "tell whether a decision is in the file"
            )
        self._ledger = ledger
        self._write: Callable[[GateDecisionContext], object] = ledger.on_gate_decision
        if isinstance(ledger, EventLedgerObserver) and ledger.only_kinds is not None:
            self._write = ledger._inline()  # its callback might filter the decision out
        self._throttle = Throttle()

    def is_on(self, host: ObserverHost) -> bool:
        return _is_registered(host, self._ledger)

    def writing(self, decision: GateDecisionContext) -> Step:
        return once(self._write, decision)

    def record(
        self, decision: GateDecisionContext, host: ObserverHost, tell_host: Step, write: Step | None
    ) -> str | None:
        """Write the decision. Returns None, or why the file lacks it."""
        ledger = self._ledger
        if dropped := getattr(ledger, "dropped", 0):
            # `flush` raises once for an earlier loss. Get that out of the way, since it says
            # nothing about this decision.
            with suppress_own(Exception):
                ledger.flush()
        if write is None:
            errors = host.errors
            tell_host()
            # The host swallows observers' errors, and this one may have come from a subclass of the
            # ledger. So write the decision again, directly.
            if host.errors != errors and type(ledger) is not EventLedgerObserver:
                write = self.writing(decision)
        return self._settle(write, dropped)

    def _settle(self, write: Step | None, dropped: int) -> str | None:
        ledger = self._ledger
        try:
            if write is not None:
                write()
            # The decision went straight to the ledger, so it is not among the events that still
            # wait.
            with contextlib.suppress(EventsStillWaitError):
                ledger.flush()
            if getattr(ledger, "dropped", 0) != dropped:
                raise OSError("the ledger dropped a row")
        except Exception as error:
            let_handlers_pass(error)
            cause = describe_error(error)
            self._throttle.error("audit", "a gate decision is not in the audit: %s", cause)
            return cause
        return None
