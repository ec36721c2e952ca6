"""What runs in the child of a SubscriberProcess."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from pyobserver._log import Throttle, logger
from pyobserver._signals import suppress_own
from pyobserver.events.deadline import Deadline
from pyobserver.events.errors import HubClosed
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.values import describe_error
from pyobserver.host.delivery import deliver
from pyobserver.host.recipient import Recipient
from pyobserver.hub.hub import EventHub
from pyobserver.hub.subscription import Subscription

READY = "ready"
ORPHAN_DRAIN_S = 2.0
# After the time to drain, a running callback gets this long, and then `close` gets as long.
GRACE_S = 0.5
_PARENT_CHECK_S = 0.1
_COMMIT_INTERVAL_S = 0.1


def main(
    parent: Connection, parent_pid: int, open_source: Callable[[], Subscription], recipe: bytes
) -> None:
    """Sends the parent READY or why it could not start, and later the reason for any failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    try:
        with open_source() as sub:
            factory, args = pickle.loads(recipe)
            _Child(parent, parent_pid, sub, Recipient(factory(*args))).run()
    except BaseException as error:
        with contextlib.suppress(OSError):
            parent.send(f"{describe_error(error)}\n{traceback.format_exc()}")
        sys.exit(1)


class _Committing:
    """The events of a consumer. Asking for the next one shows that the last was delivered."""

    def __init__(self, sub: Subscription, recipient: Recipient) -> None:
        self._sub = sub
        observer = recipient.observer
        keeps_nothing = isinstance(observer, EventHub) and observer.journal is None
        self._flush: Callable[[], object] | None = (
            None if keeps_nothing else getattr(observer, "flush", None)
        )
        self._throttle = Throttle()

    def __getattr__(self, name: str) -> object:
        return getattr(self._sub, name)

    def __iter__(self) -> Iterator[ObservedEvent]:
        with contextlib.suppress(HubClosed):
            while True:
                deadline = Deadline(_COMMIT_INTERVAL_S)
                with suppress_own(TimeoutError):
                    while seconds := deadline.at_most(_COMMIT_INTERVAL_S):
                        yield self._sub.recv(seconds)
                self._commit()
        self._commit()

    def _commit(self) -> None:
        """An observer that buffers, such as a ledger, has to have stored the events first."""
        try:
            if self._flush and self._flush() is False:
                raise OSError("the observer's flush() failed")
            self._sub.commit()
        except Exception as error:
            self._throttle.error("commit", "could not commit: %s", describe_error(error))


class _Child:
    def __init__(
        self, parent: Connection, parent_pid: int, sub: Subscription, recipient: Recipient
    ) -> None:
        recipient.refuse_async()
        self._parent, self._parent_pid = parent, parent_pid
        self._sub, self._recipient = sub, recipient
        self._closing = threading.Lock()
        self._finished = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._watch, name="pyobserver-parent", daemon=True).start()
        try:
            self._parent.send(READY)
            observer = self._recipient.observer
            if self._sub._consumer:
                # Going on after a failure would commit an event that was never handled.
                deliver(_Committing(self._sub, self._recipient), observer, raise_errors=True)
            else:
                deliver(self._sub, observer)
        finally:
            self._close_observer()
            self._finished.set()

    def _close_observer(self) -> None:
        if self._recipient.close is None or not self._closing.acquire(blocking=False):
            return
        if hasattr(result := self._recipient.close(), "__await__"):
            import asyncio

            asyncio.run(result)

    def _watch(self) -> None:
        drain_s = self._wait_for_the_end()
        with contextlib.suppress(OSError):
            self._sub._seal()
        if self._finished.wait(drain_s):
            return
        missed_before = self._sub.missed
        self._sub._abandon()
        if unread := self._sub.missed - missed_before:
            message = "the subscriber %s ran out of time with %d events unread"
            logger.warning(message, self._recipient.name, unread)
        if self._finished.wait(GRACE_S):
            return
        # A callback hangs. Closing the observer on another thread is its last chance to save its
        # work.
        threading.Thread(target=self._close_observer, daemon=True).start()
        time.sleep(GRACE_S)
        os._exit(1)

    def _wait_for_the_end(self) -> float | None:
        """Returns the seconds that are left for draining."""
        # We watch the parent's pid, since its other children may keep the pipe open after its
        # death.
        while os.getppid() == self._parent_pid:
            try:
                if self._parent.poll(_PARENT_CHECK_S):
                    timeout: float | None = self._parent.recv()
                    return timeout
            except (EOFError, OSError):
                time.sleep(_PARENT_CHECK_S / 10)
        return ORPHAN_DRAIN_S
