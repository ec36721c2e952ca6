"""Hands stored or received events to an observer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass
from pyobserver.events.errors import HubClosed
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import LONGEST_PAUSE_S, EventReader
from pyobserver.host.recipient import Method, Recipient, report_failure

_MAX_GROUP_EVENTS = 4096


def deliver(events: Iterable[ObservedEvent], obs: object, *, raise_errors: bool = False) -> None:
    """Call `obs` for each event, after `on_missed` where there was a loss.

    From an `EventReader`, `on_producer_end` follows the last event of each producer that is gone.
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
            let_handlers_pass(error)
            if raise_errors:
                raise
            report_failure(throttle, recipient.name, getattr(method, "__name__", "a call"), error)

    def report_orphaned() -> None:
        nonlocal orphaned
        count, orphaned = source.orphaned - orphaned, source.orphaned
        if count and recipient.on_missed is not None:
            call(recipient.on_missed, count)

    def report_ends() -> None:
        report_orphaned()
        for producer in source.take_ended():
            call(recipient.methods["on_producer_end"], producer)
        if find_missed_ends := getattr(obs, "find_missed_ends", None):
            call(find_missed_ends, source)

    if counts_orphaned:
        report_orphaned()
    if isinstance(events, EventReader) and recipient.on_producer_end is not None:
        events = itertools.chain.from_iterable(_groups(events, report_ends))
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


def _groups(reader: EventReader, between: Callable[[], None]) -> Iterator[Iterable[ObservedEvent]]:
    """Yield the events in groups, and call `between` after each.

    Events are taken one by one, so that the reader's cursor is never ahead of the observer.
    """
    while True:
        yield itertools.islice(reader._at_hand(), _MAX_GROUP_EVENTS)
        between()
        try:
            yield [reader.recv(LONGEST_PAUSE_S)]
        except TimeoutError as error:
            let_handlers_pass(error)
        except HubClosed:
            return between()
