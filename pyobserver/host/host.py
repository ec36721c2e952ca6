"""The host that a loop reports to. Registration is here, and dispatch is in py_dispatch*.c."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from pyobserver import _core, _later
from pyobserver._log import Throttle
from pyobserver._signals import is_from_handler
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.table import KIND_OF_TYPE
from pyobserver.host import handles
from pyobserver.host.callbacks import Callbacks
from pyobserver.host.fan_out import fan_out
from pyobserver.host.recipient import Method, Recipient, report_failure

if TYPE_CHECKING:
    from pyobserver.redaction.events import EventRedaction
    from pyobserver.redaction.redactor import Redactor

# How long a finaliser's events wait for the host's next event. If that comes in time, they are
# delivered with it, on the agent loop's own thread.
_HOLD_S = 0.05


class _Entry(NamedTuple):
    recipient: Recipient
    callbacks: dict[type[Any], Method]


@_core.install_callbacks
class ObserverHost(_core.Dispatcher, Callbacks):
    """Notifies its observers of each event, in the order in which they were registered.

    Every observer is notified, even if an earlier one raises. An observer's `Exception` is logged
    and counted in `errors`. Any other `BaseException`, and every exception under `raise_errors`, is
    raised after the remaining observers were notified.

    An event that a callback emits waits until the current event has reached every observer. Threads
    may share a host, and each thread's events keep their order. With `redact`, no observer gets
    what that `Redactor` matches.
    """

    __slots__ = ("__weakref__", "_redaction", "_throttle")
    _fan_out = staticmethod(fan_out)

    def __init__(self, *, raise_errors: bool = False, redact: Redactor | None = None) -> None:
        self._raise_errors = bool(raise_errors)
        self._entries: tuple[_Entry, ...] = ()
        self._throttle = Throttle()
        self._redaction: EventRedaction | None = None
        if redact is not None:
            # The import waits until here, so that a host without `redact` does not pay for it.
            from pyobserver.host.redacting import start_redacting

            self._redaction = start_redacting(self, redact)

    def register(self, obs: object) -> None:
        """Add an observer, from the next event on. Its methods are looked up now.

        Its callbacks run on the thread that emits. An async callback is a TypeError: wrap such an
        observer in a `BackgroundObserver`.
        """
        if obs is self:
            raise ValueError("a host cannot observe itself")
        recipient = Recipient(obs)
        recipient.refuse_async()
        entry = _Entry(recipient, recipient.inline_callbacks())
        while not self._change(entries := self._entries, (*entries, entry), entry):
            pass
        self._tell(obs, "_registered_on")

    def unregister(self, obs: object) -> None:
        """Take back the latest registration of `obs`, if it has one. It is not closed."""
        while True:
            entries = self._entries
            own = [one for one in entries if one.recipient.observer is obs]
            kept = tuple(one for one in entries if not own or one is not own[-1])
            if not own:
                return
            if self._change(entries, kept, own[-1]):
                self._tell(obs, "_unregistered_from")
                return

    def _tell(self, obs: object, hook: str) -> None:
        """Call the observer's `hook`, if it has one, once for each registration.

        The hook is looked up on its class, since a mock or a proxy claims to have any attribute.
        """
        if (method := getattr(type(obs), hook, None)) is not None:
            method(obs, self)

    def _change(self, old: tuple[_Entry, ...], new: tuple[_Entry, ...], changed: _Entry) -> bool:
        """False if another thread, or a signal handler, has changed the entries meanwhile."""
        routes = {
            kind: tuple(entry.callbacks[kind] for entry in new if kind in entry.callbacks)
            for kind in changed.callbacks
        }
        return self._swap(old, new, routes)

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        # Otherwise `host or ObserverHost()` would throw away a host that is still empty.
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
                is_fault = isinstance(error, Exception) and not is_from_handler(error)
                self.errors += is_fault
                if to_raise is None and (self._raise_errors or not is_fault):
                    to_raise = error
                else:
                    report_failure(self._throttle, recipient.name, "reset", error)
        if to_raise is not None:
            raise to_raise

    def _release_soon(self) -> None:
        _later.leave(self._release_held, delay_s=_HOLD_S)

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


handles.show_as_function(ObserverHost, "run")
