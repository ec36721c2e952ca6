"""The host that a loop reports to. Registration is here, and dispatch is in py_dispatch.c."""

from __future__ import annotations

import os
import threading
from typing import Any, NamedTuple

from pyobserver import _core
from pyobserver._log import Throttle
from pyobserver._signals import is_from_handler
from pyobserver.events.contexts import LoopEvent, RunStartContext, new_id
from pyobserver.events.payload import snapshot
from pyobserver.events.table import KIND_OF_TYPE
from pyobserver.host.callbacks import Callbacks
from pyobserver.host.handles import Run
from pyobserver.host.recipient import Method, Recipient, report_failure

_registration = threading.RLock()
os.register_at_fork(
    before=_registration.acquire,
    after_in_parent=_registration.release,
    after_in_child=_registration.release,
)


class _Entry(NamedTuple):
    recipient: Recipient
    callbacks: dict[type[Any], Method]


@_core.install_callbacks
class ObserverHost(_core.Dispatcher, Callbacks):
    """Notifies its observers of each event, in the order in which they were registered.

    All of them are always notified. An observer's `Exception` is logged and counted in `errors`;
    any other `BaseException`, and every one under `raise_errors`, is raised after the rest were
    notified. An event that a callback emits waits until the current one has reached everyone.
    Threads may share a host, and order holds for each.
    """

    __slots__ = ("__weakref__", "_entries", "_throttle")
    _snapshot = staticmethod(snapshot)

    def __init__(self, *, raise_errors: bool = False) -> None:
        self._raise_errors = bool(raise_errors)
        self._entries: tuple[_Entry, ...] = ()
        self._throttle = Throttle()

    def register(self, obs: object) -> None:
        """Add an observer, from the next event on. Its methods are bound now."""
        if obs is self:
            raise ValueError("a host cannot observe itself")
        recipient = Recipient(obs)
        recipient.refuse_async()
        entry = _Entry(recipient, recipient.inline_callbacks())
        with _registration:
            self._entries += (entry,)
            self._reroute(entry)

    def unregister(self, obs: object) -> None:
        """Take back the latest registration of `obs`, if it has one. It is not closed."""
        with _registration:
            for entry in reversed(self._entries):
                if entry.recipient.observer is obs:
                    self._entries = tuple(kept for kept in self._entries if kept is not entry)
                    self._reroute(entry)
                    return

    def _reroute(self, changed: _Entry) -> None:
        for kind in changed.callbacks:
            route = (entry.callbacks[kind] for entry in self._entries if kind in entry.callbacks)
            self._set_route(kind, tuple(route))

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        # Or `host or ObserverHost()` would throw away a host that is still empty.
        return True

    def is_empty(self) -> bool:
        return not self._entries

    def reset_all(self) -> None:
        """Call each observer's `reset`. Errors are treated as those of a callback."""
        to_raise = None
        for recipient, _ in self._entries:
            try:
                if recipient.reset is not None:
                    recipient.reset()
            except BaseException as error:
                self.errors += isinstance(error, Exception)
                if to_raise is None and (self._raise_errors or not isinstance(error, Exception)):
                    to_raise = error
                else:
                    report_failure(self._throttle, recipient.name, "reset", error)
        if to_raise is not None:
            raise to_raise

    def run(
        self,
        *,
        session_id: str = "",
        run_id: str | None = None,
        parent: Run | str | None = None,
        metadata: Any = None,
    ) -> Run:
        """Start a run. `parent` is the run, or the id of the run, whose sub-agent this is."""
        if parent is not None and not isinstance(parent, Run | str):
            raise TypeError(f"parent must be a run or its id, not {type(parent).__name__}")
        start = RunStartContext(
            session_id=session_id,
            parent_run_id=parent.id if isinstance(parent, Run) else parent,
            metadata=metadata,
            run_id=new_id() if run_id is None or run_id == "" else run_id,
        )
        return Run(self, start)

    def _report(self, callback: Method, ctx: LoopEvent, error: BaseException) -> bool:
        """Log an observer's error. True if it is a signal handler's, which the loop must see."""
        if is_from_handler(error):
            return True
        owners = (e.recipient.name for e in self._entries if e.callbacks.get(type(ctx)) is callback)
        name = next(owners, "that is no longer registered")
        report_failure(self._throttle, name, KIND_OF_TYPE[type(ctx)].callback, error)
        return False

    def __repr__(self) -> str:
        return f"<ObserverHost of [{', '.join(entry.recipient.name for entry in self._entries)}]>"
