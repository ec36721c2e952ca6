"""How a bridge reads its source: in batches, and to an orderly end when it is told to stop."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from pyobserver import ObservedEvent
from pyobserver.cli.sources import Events

_IDLE_S = 0.25
_GRACE_S = 5.0
_DRAIN_S = 2.0
# A batch of this size means that events are piling up, and there is no time to linger.
_BUSY_EVENTS = 1024


class Intake:
    """Yields each batch with the number of newly lost events that no event's `missed` counts.

    After Ctrl-C or SIGTERM it still yields what the source holds, and the signal takes effect on
    leaving the `with`. If that takes over 5 s, or a second signal comes, it takes effect at once.
    """

    def __init__(self, events: Events, linger_s: float) -> None:
        self._events, self._linger_s = events, linger_s if events.is_live else 0
        self._handlers: dict[int, Any] = {}
        self._signal: int | None = None
        self._stop_at = 0.0
        self._grace = threading.Timer(_GRACE_S, self._repeat_signal)
        self._grace.daemon = True

    def __iter__(self) -> Iterator[tuple[list[ObservedEvent], int]]:
        told, is_draining = 0, False
        for batch in self._events.batches(_IDLE_S):
            began, orphaned = time.monotonic(), self._events.orphaned
            yield batch, orphaned - told
            told = orphaned
            if is_draining and (len(batch) < _BUSY_EVENTS or began > self._stop_at):
                break
            is_draining = self._signal is not None
            if 0 < len(batch) < _BUSY_EVENTS:
                # While we sleep instead of waiting on the hub, producers need not wake us.
                time.sleep(max(began + self._linger_s - time.monotonic(), 0))
        yield [], self._events.orphaned - told

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signal is not None:
            self._take_effect()
        self._signal, self._stop_at = number, time.monotonic() + _DRAIN_S
        self._grace.start()

    def _repeat_signal(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, self._signal or 0)

    def _take_effect(self) -> None:
        assert self._signal is not None
        self._handlers[self._signal](self._signal, None)

    def __enter__(self) -> Intake:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._grace.cancel()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if kind is None and self._signal is not None:
            self._take_effect()
