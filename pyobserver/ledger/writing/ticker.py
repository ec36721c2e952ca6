"""A thread that does a chore at an interval, and exists only while there is work."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_LINGER_S = 1.0


class Ticker:
    """`chore` says whether it found work. It is done once more after `running` turns false."""

    def __init__(self, name: str, interval_s: float, chore: Callable[[], bool]) -> None:
        self._name = name
        self._interval_s = min(interval_s, threading.TIMEOUT_MAX)
        self._chore = chore
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self.running = False

    def start(self) -> bool:
        """False if there can be no thread, as at exit. Callers must exclude each other."""
        if not self.running and not self._stopped.is_set():
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            try:
                self.running = True
                thread.start()
            except BaseException as error:
                self.running = False
                if not isinstance(error, RuntimeError):
                    raise
            else:
                self._thread = thread
        return self.running

    def _run(self) -> None:
        worked_at = time.monotonic()
        try:
            while not self._stopped.wait(self._interval_s):
                if self._chore():
                    worked_at = time.monotonic()
                elif time.monotonic() - worked_at > _LINGER_S:
                    break
        finally:
            # Whoever still saw it running has already left their work for this last chore.
            self.running = False
            self._chore()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_LINGER_S)
