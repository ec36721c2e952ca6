"""One listener's place in a run, and the count of what was evicted before it got there."""

from __future__ import annotations

from collections.abc import Mapping

from pyobserver.events.observed import ObservedEvent
from pyobserver.feed.history import RunHistory, with_missed
from pyobserver.feed.intake import BATCH

# A stalled listener holds on to its batch, outside the feed's budget.
_BATCH_BYTES = 1 << 20


class Listener:
    def __init__(self, run: RunHistory, after: int | Mapping[str, int] | None) -> None:
        self._run = run
        self.position = run.first
        # Events before `position` and the losses that they told of, as `run.missed` counts them.
        self._passed = run.missed
        # A feed that lags behind the one that the listener came from has yet to get some of these.
        self._after = {run.producer: after} if isinstance(after, int) else dict(after or {})
        self._owed = self._lost_since_resume()
        if isinstance(after, int) and len(run.told) > 1:
            self._skip_to(after)

    def _lost_since_resume(self) -> int:
        """At most: the seqs of evicted events are not kept, and other runs have some between."""
        run, after = self._run, self._after
        gaps = sum(max(seq - after.get(who, 0), 0) for who, seq in run.evicted_seq.items())
        lost = min(gaps, run.missed)
        if not run.has_start and not run.first:
            oldest = run.events[0]
            if not oldest.missed and after.get(oldest.producer, 0) < oldest.seq - 1:
                return oldest.seq - 1 - after.get(oldest.producer, 0)
        return lost

    def _skip_to(self, seq: int) -> None:
        """What other producers sent before the event with that seq was received too."""
        run = self._run
        own = (
            i for i, e in enumerate(run.events, 1) if e.producer == run.producer and e.seq <= seq
        )
        self._advance(run.events[: max(own, default=0)])

    def _advance(self, events: list[ObservedEvent]) -> None:
        self.position += len(events)
        self._passed += len(events)
        if any(self._run.told.values()):
            self._passed += sum(seen.missed for seen in events)

    def take(self) -> list[ObservedEvent]:
        """The next events, which may be none."""
        run = self._run
        if self.position < run.first:
            self._owed += run.missed - self._passed
            self.position, self._passed = run.first, run.missed
        start, count = self.position - run.first, 2 * BATCH
        while count > 1 and sum(run.sizes[start : start + count]) > _BATCH_BYTES:
            count //= 2
        batch = run.events[start : start + count]
        self._advance(batch)
        if after := self._after:
            batch = [seen for seen in batch if seen.seq > after.get(seen.producer, -1)]
        if batch and self._owed:
            batch[0], self._owed = with_missed(batch[0], batch[0].missed + self._owed), 0
        return batch
