"""The base classes of observers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from pyobserver import _core
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.table import KINDS
from pyobserver.host.callbacks import Callbacks


class LoopObserver(Callbacks):
    """Override the callbacks that you want; the others cost nothing.

    Inheriting is optional: any object with some of these methods will do. A callback must not
    change the `input`, `output`, `data` or `metadata` that it is shown.
    """

    def reset(self) -> None:
        """Forget what was seen. `ObserverHost.reset_all` calls it."""

    def on_missed(self, count: int, /) -> None:
        """`count` events did not get here. Never called for an inline observer."""

    def on_producer_end(self, producer: str, /) -> None:
        """`producer` is gone, and none of its events will follow. Never called inline."""

    def close(self) -> None:
        """No more events will come. Whoever owns the observer calls it; a host does not."""


class EventObserver(LoopObserver):
    """An observer with one method for all kinds.

    Registered on a host, it numbers and stamps the events itself. Behind a queue or `deliver`, it
    gets their original envelopes. Set `only_kinds` to get only those kinds, and pay nothing for the
    others.
    """

    only_kinds: Collection[str] | None = None
    # If a queue times out in closing, it waits this much longer for the observer to record the
    # loss.
    _loss_grace_s = 0.0

    def on_event(self, seen: ObservedEvent, /) -> None:
        """Called for each event."""

    def _inline(self) -> Callable[[Any], object]:
        """What a host calls with each context."""
        return self._numbering().before(self.on_event)

    def _numbering(self) -> _core.Numbering:
        # The numbering is made on first use, so that a subclass need not call `__init__`.
        numbering: _core.Numbering | None = vars(self).get("_numbers")
        return numbering or vars(self).setdefault("_numbers", _core.Numbering())


def forward_to_on_event(self: EventObserver, ctx: LoopEvent, /) -> None:
    """Number and stamp the event, and pass it to `on_event`."""
    if self.only_kinds is None or ctx.kind in self.only_kinds:
        self._inline()(ctx)


for _row in KINDS.values():
    setattr(EventObserver, _row.callback, forward_to_on_event)
