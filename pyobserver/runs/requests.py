"""Makes a request whole again from those that it builds on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyobserver.events.contexts import RequestContext


class Request:
    """It holds only its own messages, so that a long conversation is not held again each turn.

    `follows_gap` says that a request between `previous` and this one may have gone unseen.
    """

    __slots__ = ("_base", "_event", "_known", "_length", "missed")

    def __init__(
        self,
        event: RequestContext,
        keep: Callable[[Any], Any],
        previous: Request | None,
        follows_gap: bool,
        missed: int,
    ) -> None:
        self.missed = missed
        previous = None if follows_gap else previous
        parts, known = {}, set()
        for name in ("system", "tools"):
            if (value := getattr(event, name)) is not None:
                parts[name] = keep(value)
            elif previous is not None:
                parts[name] = getattr(previous._event, name)
            if value is not None or (name in previous._known if previous else not follows_gap):
                known.add(name)
        given = event.messages if isinstance(event.messages, list | tuple) else [event.messages]
        kept = event.kept if type(event.kept) is int and event.kept > 0 else 0
        is_joined = previous and "messages" in previous._known and kept <= previous._length
        self._base: Request | None = previous if kept and is_joined else None
        self._known: set[str] = known | {"messages"} if self._base or not kept else known
        self._length: int = kept + len(given)
        params = None if event.params is None else keep(event.params)
        self._event: RequestContext = RequestContext(
            event.turn,
            model=event.model,
            messages=[keep(message) for message in given],
            params=params,
            kept=kept,
            run_id=event.run_id,
            **parts,
        )

    @property
    def is_whole(self) -> bool:
        return len(self._known) == 3

    def whole(self) -> RequestContext:
        """As far as it is known. It keeps its `kept` if those messages are not."""
        return self._event if self._base is None else self._after(None)

    def since(self, earlier: Request | None) -> RequestContext:
        """Without what `earlier` has said already, as if no request had come between the two."""
        if earlier is None:
            return self.whole()
        same = (
            name
            for name in ("system", "tools")
            if getattr(self._event, name) is getattr(earlier._event, name)
        )
        return self._after(earlier).__replace__(**dict.fromkeys(same))

    def _after(self, earlier: Request | None) -> RequestContext:
        pieces, wanted = [], self._length
        request: Request | None = self
        while request is not None and request is not earlier and wanted:
            if wanted > (kept := request._event.kept):
                pieces.append(request._event.messages[: wanted - kept])
                wanted = kept
            request = request._base
        messages = [message for piece in reversed(pieces) for message in piece]
        return self._event.__replace__(messages=messages, kept=wanted)
