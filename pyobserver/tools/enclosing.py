"""Which framework's tool call the running code is part of."""

from __future__ import annotations

import contextvars
import weakref
from typing import TYPE_CHECKING

from pyobserver.events.values import ToolCall
from pyobserver.host.handles import Run, current_run
from pyobserver.host.host import ObserverHost

if TYPE_CHECKING:
    from pyobserver.tools.framework_call import FrameworkCall

# Each entry has a call and the run that was current as it began, innermost last.
_entered: contextvars.ContextVar[tuple[tuple[FrameworkCall, Run | None], ...]] = (
    contextvars.ContextVar("pyobserver_framework_calls", default=())
)
_open: dict[int, weakref.ref[FrameworkCall]] = {}


def enter(call: FrameworkCall) -> None:
    """Make `call` the innermost one in this context.

    The entry is never taken out, since a framework may report the end from another task or thread.
    Ended calls are skipped instead.
    """
    outer = (one for one in _entered.get() if not one[0].ended and one[0] is not call)
    _entered.set((*outer, (call, current_run())))
    key, calls = id(call), _open
    calls[key] = weakref.ref(call, lambda _: calls.pop(key, None))


def leave(call: FrameworkCall) -> None:
    _open.pop(id(call), None)


def innermost() -> FrameworkCall | None:
    """The innermost open call, if any.

    It is None too if the tool has begun a run of its own, since calls then belong to that run.
    """
    for call, run in reversed(_entered.get()):
        if not call.ended:
            return call if current_run() in (run, call.run) else None
    return None


def around(call: ToolCall, host: ObserverHost | None, run_id: str) -> FrameworkCall | None:
    """The framework's call that encloses `call`, unless it is of another host or run."""
    found = [innermost()]
    if found[0] is None and _open and current_run() is None:
        # A thread that a tool starts has none of the tool's context variables, so go by the call's
        # id and name.
        known = (reference() for reference in _open.copy().values())
        subject = call.call_id, call.name
        found = [one for one in known if one and (one.call.call_id, one.call.name) == subject]
    fitting = [
        one for one in found if one and host in (None, one.host) and run_id in ("", one.run_id)
    ]
    return fitting[0] if len(fitting) == 1 else None
