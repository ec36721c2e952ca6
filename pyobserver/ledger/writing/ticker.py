"""A thread that does a chore at an interval, and exists only while there is work."""

from __future__ import annotations

import _thread
import contextlib
import queue
import threading
import time
from collections.abc import Callable

from pyobserver._signals import block_signals

_LINGER_S = 1.0


class _Shift:
    """The state of one thread. It uses queues since, unlike an Event, they are signal-safe."""

    def __init__(self) -> None:
        self.is_over = False
        self.stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.thread: queue.SimpleQueue[threading.Thread] = queue.SimpleQueue()

    def is_stopped_within(self, seconds: float) -> bool:
        try:
            self.stops.get(timeout=seconds)
        except queue.Empty:
            return False
        return True


class Ticker:
    """Calls `chore`, which returns whether it found work, until it has found none for a while.

    The chore is done once more after `running` turns false.
    """

    def __init__(self, name: str, interval_s: float, chore: Callable[[], bool]) -> None:
        self._name = name
        self._interval_s = min(interval_s, threading.TIMEOUT_MAX)
        self._chore = chore
        self._is_stopped = False
        self._shift: _Shift | None = None

    @property
    def running(self) -> bool:
        return self._shift is not None and not self._shift.is_over

    def start(self) -> bool:
        """Start the thread if needed.

        Only one thread at a time may call this. Returns False if no thread can be started, as at
        exit.
        """
        if not self.running and not self._is_stopped:
            shift = _Shift()
            # `Thread.start` waits for the new thread, where a finaliser may run and wait for our
            # caller. So a bare `_thread` starts it.
            try:
                _thread.start_new_thread(self._launch, (shift,))
            except RuntimeError:
                return False
            self._shift = shift
        return self.running

    def _launch(self, shift: _Shift) -> None:
        block_signals()
        thread = threading.Thread(target=self._run, args=[shift], name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._run(shift)
        else:
            shift.thread.put(thread)

    def _run(self, shift: _Shift) -> None:
        worked_at = time.monotonic()
        try:
            while not self._is_stopped and not shift.is_stopped_within(self._interval_s):
                if self._chore():
                    worked_at = time.monotonic()
                elif time.monotonic() - worked_at > _LINGER_S:
                    break
        finally:
            # A caller that saw `running` just before this has left its work for us, so do the chore
            # one last time.
            shift.is_over = True
            self._chore()

    def stop(self) -> None:
        self._is_stopped = True
        if self._shift is not None:
            self._shift.stops.put(None)

    def join(self) -> None:
        """Wait a moment for a thread that was stopped."""
        if self._shift is not None:
            with contextlib.suppress(queue.Empty):
                thread = self._shift.thread.get(timeout=_LINGER_S)
                if thread.ident != threading.get_ident():
                    thread.join(_LINGER_S)
