"""Observers of every gate decision in the process."""

from __future__ import annotations

import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Awaitable, Iterator
from typing import Any

from pyobserver.events.contexts import GateDecisionContext
from pyobserver.events.observed import ObservedEvent
from pyobserver.host.background.backlog import Item, Order
from pyobserver.host.background.mailbox import Mailbox
from pyobserver.host.background.worker import Job
from pyobserver.host.cancellation import CancellationToken
from pyobserver.host.recipient import is_async
from pyobserver.host.steps import Step, together

# For this long after a decision, an observer waits for those registered before it to handle the
# decision first.
_PRECEDENCE_S = 0.05


class ActionObserver:
    """Override what you need, sync or async. Any object with `on_decision` will do."""

    def on_decision(
        self, decision: GateDecisionContext, cancel_token: CancellationToken, /
    ) -> Awaitable[None] | None:
        """Called for each decision. `cancel_token` is cancelled if this call takes too long."""
        return None

    def on_missed(self, count: int, /) -> Awaitable[None] | None:
        """`count` decisions were dropped before the next, since the queue was full."""
        return None

    def close(self) -> Awaitable[None] | None:
        """No more decisions will come: the observer was removed, or the process is ending."""
        return None


class ActionHandle:
    """One registration, from `add_action_observer`. Leaving its `with` removes it."""

    def __init__(self, obs: Any, timeout: float | None, max_queue: int) -> None:
        names = ("on_decision", "on_missed", "close")
        methods = {name: getattr(obs, name, None) for name in names}
        self._methods = {
            name: (one, is_async(one)) for name, one in methods.items() if callable(one)
        }
        if isinstance(obs, type) or "on_decision" not in self._methods:
            raise TypeError(
                "an action observer is an object with a method on_decision(decision, "
                f"cancel_token), not {obs!r}"
            )
        self._taken = 0  # the number of the last decision to leave the queue
        self._mailbox = Mailbox(
            type(obs).__qualname__,
            self._jobs_for,
            max_queue=max_queue,
            call_timeout=timeout,
            has_async=any(is_awaited for _, is_awaited in self._methods.values()),
        )
        self._mailbox.owner = weakref.ref(self)

    def _jobs_for(self, item: Item) -> Iterator[Job]:
        if isinstance(item, ObservedEvent):
            if item.missed:
                yield from self._jobs_for(item.missed)
            method, is_awaited = self._methods["on_decision"]
            token = CancellationToken()
            self._taken = item.seq
            yield Job(
                method,
                (item.event, token),
                is_async=is_awaited,
                is_event=True,
                ask_to_stop=token.cancel,
                is_held=functools.partial(self._is_early, item),
            )
        elif (name := item.value if isinstance(item, Order) else "on_missed") in self._methods:
            method, is_awaited = self._methods[name]
            yield Job(method, () if isinstance(item, Order) else (item,), is_async=is_awaited)

    def _is_early(self, seen: ObservedEvent) -> bool:
        """Whether an observer that was registered before this one is about to handle `seen`."""
        if time.monotonic_ns() - seen.time_ns < _PRECEDENCE_S * 1e9:
            for other in _handles:
                if other is self:
                    break
                if other._taken <= seen.seq and other._mailbox.is_worth_waiting_for(_PRECEDENCE_S):
                    return True
        return False

    @property
    def dropped(self) -> int:
        """How many decisions the observer will never get."""
        return self._mailbox.dropped

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until each decision so far is handled or has timed out.

        False if `timeout` ran out.
        """
        return self._mailbox.flush(timeout)

    def remove(self, timeout: float | None = 2.0) -> None:
        """Stop observing, drain for at most `timeout` seconds, and close the observer."""
        global _handles
        with _lock:
            _handles = tuple(handle for handle in _handles if handle is not self)
        self._mailbox.close(timeout)

    def __enter__(self) -> ActionHandle:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<ActionHandle of {self._mailbox.name}>"


_handles: tuple[ActionHandle, ...] = ()
_lock = threading.RLock()
_numbers = itertools.count(1)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def add_action_observer(
    obs: object, *, timeout: float | None = 5.0, max_queue: int = 10_000
) -> ActionHandle:
    """Have `obs` told of every decision of every gate, in order, without holding up any tool.

    A call that takes over `timeout` seconds has its token cancelled and is no longer awaited.
    Beyond `max_queue` waiting decisions the oldest are dropped, counted and logged.
    """
    global _handles
    handle = ActionHandle(obs, timeout, max_queue)
    with _lock:
        _handles += (handle,)
    return handle


def announcement(decision: GateDecisionContext) -> Step:
    """The step that queues a decision for each observer, in registration order."""
    # No observer sees this envelope, so it can hold the monotonic time that `_is_early` needs.
    seen = ObservedEvent(decision, "", next(_numbers), time.monotonic_ns())
    inboxes = [handle._mailbox.inbox for handle in _handles]
    # The puts run no Python, so no other thread can come between them, and all observers see the
    # same order.
    puts = [functools.partial(inbox.put, seen) for inbox in inboxes]
    return together(puts + [inbox.attend for inbox in inboxes])
