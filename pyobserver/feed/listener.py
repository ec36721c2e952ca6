"""One listener's place in a run, and the count of what was evicted before it got there."""

from __future__ import annotations

from collections.abc import Mapping

from pyobserver.events.observed import ObservedEvent
from pyobserver.feed.history import RunHistory, with_missed

After = int | Mapping[str, int] | None


def places_of(run: RunHistory, after: After) -> dict[str, int]:
    return {run.producer: after} if isinstance(after, int) else dict(after or {})


class Listener:
    def __init__(self, run: RunHistory, after: After, *, has_the_past: bool = False) -> None:
        """`has_the_past` says that a journal has given it the events from before the feed."""
        self._run = run
        self.position = run.first
        # Events before `position` and the losses that they told of, as `run.missed` counts them.
        self._passed = run.missed
        # A feed that lags behind the one that the listener came from has yet to get some of these.
        self._after = places_of(run, after)
        self._passed_seq: dict[str, int] = {}
        self._owed = min(run.evicted_after(self._after), run.missed)
        if not (run.has_start or run.first or has_the_past):
            self._owed = self._lost_before_the_feed()
        if isinstance(after, int):
            self.skip_to(after)

    @property
    def places(self) -> dict[str, int]:
        """For each producer, the seq up to which it has the run."""
        return self._passed_seq | self._after

    def _lost_before_the_feed(self) -> int:
        """An upper bound, since some of the seqs in between belong to other runs."""
        for oldest in self._run.read(0, 1)[0]:
            if not oldest.missed:
                return max(oldest.seq - 1 - self._after.get(oldest.producer, 0), 0)
        return 0

    def skip_to(self, seq: int) -> None:
        """What other producers sent before the event with that seq was received too."""
        run, at = self._run, self.position
        if len(run.told) < 2 or run.producer not in self._after:
            return
        # If that event is still to come, all that is here came before it.
        stop = run.end if run.last_seq < seq else at
        while stop < run.end > at:
            events, count = run.read(at)
            own = [(i, e.seq) for i, e in enumerate(events, at + 1) if e.producer == run.producer]
            stop = max((i for i, its_seq in own if its_seq <= seq), default=stop)
            at = run.end if own and own[-1][1] >= seq else at + count
        while self.position < stop:
            self._advance(stop - self.position)

    def _advance(self, max_events: int | None = None) -> tuple[list[ObservedEvent], int]:
        """The next events that it has not had, and the count of those that are damaged."""
        run = self._run
        events, count = run.read(self.position, max_events)
        self.position += count
        self._passed += count
        damaged = count - len(events)
        if any(run.told.values()):
            self._passed += sum(seen.missed for seen in events)
        for seen in events if len(run.told) > 1 else events[-1:]:
            self._passed_seq[seen.producer] = seen.seq
        if after := self._after:
            events = [seen for seen in events if seen.seq > after.get(seen.producer, -1)]
            self._after = {
                who: seq for who, seq in after.items() if seq > self._passed_seq.get(who, -1)
            }
        return events, damaged

    def take(self) -> list[ObservedEvent]:
        """The next events, which may be none."""
        run = self._run
        if self.position < run.first:
            self._owed += run.missed - self._passed
            self.position, self._passed = run.first, run.missed
        batch, damaged = self._advance()
        self._owed += damaged
        if batch and self._owed:
            batch[0], self._owed = with_missed(batch[0], batch[0].missed + self._owed), 0
        return batch
