"""Starts a hub's control at its first event, at no cost to later ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyobserver.hub.publisher import Publisher


class FirstEvent:
    """Stands in a host's routes for `publish`, and puts that in its place once it is called."""

    def __init__(self, publisher: Publisher, publish: Callable[[Any], object]) -> None:
        self._publisher, self._publish = publisher, publish

    def __call__(self, ctx: object) -> None:
        try:
            # This comes first, since whoever reads of a run's start may cancel it at once.
            self._publisher.listen()
        finally:
            self._publish(ctx)
        self._step_aside()

    def _step_aside(self) -> None:
        for reference in self._publisher.hosts.copy():
            if (host := reference()) is None:
                continue
            for entry in host._entries:
                ours = [kind for kind, callback in entry.callbacks.items() if callback is self]
                entry.callbacks.update(dict.fromkeys(ours, self._publish))
                while ours and not host._change(entries := host._entries, entries, entry):
                    pass
