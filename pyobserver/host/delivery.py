"""Hands stored or received events to an observer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pyobserver._log import Throttle
from pyobserver.events.observed import ObservedEvent
from pyobserver.host.recipient import Method, Recipient, report_failure


def deliver(events: Iterable[ObservedEvent], obs: object, *, raise_errors: bool = False) -> None:
    """Call `obs` for each event, after `on_missed` where there was a loss.

    It returns when `events` ends, and does not close the observer. As in a host, an `Exception`
    from the observer is logged and delivery goes on, unless `raise_errors` is set.
    """
    recipient = Recipient(obs)
    recipient.refuse_async()
    throttle = Throttle()
    # A subscription can learn of losses that no event will ever carry.
    counts_orphaned = hasattr(events, "orphaned")
    source: Any = events
    orphaned = 0

    def call(method: Method, argument: object) -> None:
        try:
            method(argument)
        except Exception as error:
            if raise_errors:
                raise
            report_failure(throttle, recipient.name, getattr(method, "__name__", "a call"), error)

    def report_orphaned() -> None:
        nonlocal orphaned
        count, orphaned = source.orphaned - orphaned, source.orphaned
        if count and recipient.on_missed is not None:
            call(recipient.on_missed, count)

    if counts_orphaned:
        report_orphaned()
    for seen in events:
        if type(seen) is not ObservedEvent:
            raise TypeError(
                f"deliver() takes ObservedEvents, not {type(seen).__name__}: "
                "a bare context goes to host.emit()"
            )
        if counts_orphaned and source.orphaned != orphaned:
            report_orphaned()
        for method, argument in recipient.calls(seen):
            call(method, argument)
    if counts_orphaned:
        report_orphaned()
