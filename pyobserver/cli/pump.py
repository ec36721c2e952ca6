"""Reads a blocking iterator on a thread, so that its consumer can wait with a timeout."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable

from pyobserver import HubClosed, ObservedEvent

_READ_AHEAD = 256


class Pump:
    """Gives any iterable of events the `recv_batch` of a subscription."""

    def __init__(self, events: Iterable[ObservedEvent]) -> None:
        self._ready: collections.deque[ObservedEvent] = collections.deque()
        self._has_news, self._has_room = threading.Event(), threading.Event()
        self._end: BaseException | None = None
        threading.Thread(target=self._read, args=[events], daemon=True).start()

    def _read(self, events: Iterable[ObservedEvent]) -> None:
        try:
            for seen in events:
                self._ready.append(seen)
                if not self._has_news.is_set():
                    self._has_news.set()
                while len(self._ready) >= _READ_AHEAD and self._end is None:
                    self._has_room.wait()
                    self._has_room.clear()
                if self._end is not None:
                    return
        except BaseException as error:
            self._end = error
        finally:
            self.close()

    def recv_batch(self, max_events: int, timeout: float) -> list[ObservedEvent]:
        """Once all is taken it raises what ended the iterator, or `HubClosed`."""
        self._has_news.clear()
        if not self._ready and self._end is None:
            self._has_news.wait(timeout)
        if (end := self._end) is not None and not self._ready:
            raise end
        batch = [self._ready.popleft() for _ in range(min(len(self._ready), max_events))]
        self._has_room.set()
        return batch

    def close(self) -> None:
        self._end = self._end or HubClosed("no more events will come")
        self._has_room.set()
        self._has_news.set()
