"""What one reader has learnt of losses and of producers' ends, apart from the records."""

from __future__ import annotations

import collections
import time

from pyobserver.events.kinds import EventKind
from pyobserver.hub.folder import pid_of

_PROBE_INTERVAL_S = 0.15
# A reader that never asks which producers have ended keeps no more of them than this.
_MAX_ENDED = 65_536


class Accounts:
    def __init__(self, earlier: Accounts | None = None) -> None:
        """A reader that attaches anew passes `earlier`, to keep the ends that it has to report."""
        # These are `producer.lost` events, which no ring or file holds. The C reader takes them.
        self.notices: list[tuple[str, str, bytes, int, int]] = []
        # The Subscription reads and resets these. They are losses that it has not counted yet, and
        # losses that no event will report.
        self.newly_missed = self.newly_orphaned = 0
        self._ended: collections.deque[str] = collections.deque(maxlen=_MAX_ENDED)
        self._ended.extend(earlier._ended if earlier else ())
        self.found_damage: bool = bool(earlier and earlier.found_damage)
        self._probed_at = time.monotonic()

    def is_probe_due(self) -> bool:
        """Whether it is time to ask the kernel again which producers live."""
        if is_due := time.monotonic() - self._probed_at > _PROBE_INTERVAL_S:
            self._probed_at = time.monotonic()
        return is_due

    def end_of(self, producer: str, missed: int, *, died: bool, time_ns: int = 0) -> None:
        """Note that a producer has ended.

        `missed` has been counted already, but no event has reported it. A `time_ns` of 0 means now.
        """
        self._ended.append(producer)
        if died:
            payload = b'{"pid":%d}' % pid_of(producer)
            self.notices.append((producer, EventKind.PRODUCER_LOST.value, payload, missed, time_ns))
        else:
            self.newly_orphaned += missed

    def count_orphans(self, count: int) -> None:
        self.newly_missed += count
        self.newly_orphaned += count

    def untold(self) -> set[str]:
        """The dead producers whose `producer.lost` the reader has yet to receive."""
        return {notice[0] for notice in self.notices}

    def take_ended(self) -> list[str]:
        ended, untold = [self._ended.popleft() for _ in range(len(self._ended))], self.untold()
        self._ended.extend(producer for producer in ended if producer in untold)
        return [producer for producer in dict.fromkeys(ended) if producer not in untold]
