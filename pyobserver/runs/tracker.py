"""RunTracker: which run an event belongs to, and when a run is over."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from pyobserver.events import contexts
from pyobserver.events.convert import to_json_value
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.host.handles import INTERRUPTED, UNFINISHED
from pyobserver.host.observers import EventObserver
from pyobserver.runs.calls import CallState
from pyobserver.runs.ends import REMEMBERED_ENDS, RecentEnds
from pyobserver.runs.folding import CALL_STAGES, Folding, trim_calls
from pyobserver.runs.prices import Prices
from pyobserver.runs.state import ProducerState, RunState
from pyobserver.runs.turns import TURN_STEPS, Keep, Settings, TurnState
from pyobserver.runs.usage import as_amount, elapsed_ms

_DELTAS = {contexts.TextDeltaContext: "text", contexts.ThinkingDeltaContext: "thinking"}
FOLDED = frozenset(
    {*_DELTAS, *TURN_STEPS, *CALL_STAGES, contexts.RunStartContext, contexts.RunEndContext}
)
MAX_OPEN_RUNS = 100_000
"""The `max_open` of our own trackers. Behind a hub or a queue, the end of a run can be missed."""
SOURCE_ENDED = "SourceEnded: the events ended before the run did"
_MAX_IDLE_PRODUCERS = 10_000
_CLOSED = "ProducerClosed: its producer was gone before the run ended"
_CALLS_KEPT_AFTER_THE_END = 16


class RunTracker(EventObserver):
    """Folds events into runs. `open` has those that have not ended, and `on_end` gets the others.

    `keep` makes what a state holds of each text and value; with None it holds none. Without
    `history`, a run forgets its older turns and calls, and events outside any open run are folded
    too, into states that are never `open`. Past `max_open` runs, the longest silent is lost.
    """

    def __init__(
        self,
        on_end: Callable[[RunState], object] | None = None,
        *,
        on_call: Callable[[RunState, CallState], object] | None = None,
        keep: Keep = to_json_value,
        history: bool = True,
        max_open: int | None = None,
        prices: Prices | None = None,
    ) -> None:
        if max_open is not None and max_open < 1:
            raise ValueError(f"max_open must be at least 1, not {max_open}")
        self._on_end, self._max_open = on_end, max_open
        self._settings = Settings(keep, history, prices or (Prices() if history else None))
        self._folding = Folding(self._settings, on_call)
        self._keeps_deltas = history and keep is not None
        # A `HookedTracker` sets these.
        self._on_open: Callable[[RunState], object] | None = None
        self._show: Callable[[RunState, ObservedEvent], Any] | None = None
        self.open: collections.OrderedDict[str, RunState] = collections.OrderedDict()
        self.reset()

    def reset(self) -> None:
        """Forget everything, and end nothing."""
        self.open.clear()
        # `open` is kept in the order of the latest events only while it is near `max_open`.
        self._is_crowded = False
        self._ends = RecentEnds()
        self._outside: dict[str | tuple[str], RunState] = collections.OrderedDict()
        self._producers: dict[str, ProducerState] = {}
        self._runs_by_producer: dict[str, dict[RunState, None]] = {}
        # `_anyone` counts the lost events whose producer is unknown.
        self._anyone, self._announced = ProducerState("", False), 0
        self._missed_checked = 0
        self._absent: tuple[list[RunState], Callable[[], bool]] | None = None

    def on_event(self, seen: ObservedEvent, /) -> None:
        self.add(seen)

    def add(self, seen: ObservedEvent) -> tuple[RunState | None, TurnState | CallState | None]:
        """Fold one event. Returns its run, and its call or else its turn."""
        event: Any = seen.event
        if seen.missed:
            self._count_loss(seen)
        run = self.open.get(event.run_id)
        # Nearly all events are deltas, so they pass the fewest tests.
        if (name := _DELTAS.get(kind := type(event))) is None:
            if kind is contexts.ProducerLostContext:
                error = f"ProducerLost: process {event.pid} died before the run ended"
                self._lose_producer(seen.producer, error, is_final=True)
                return None, None
            if kind is contexts.RunStartContext and event.run_id:
                return self._start(seen, run), None
        if run is None:
            if (run := self._place(seen)) is None:
                return None, None
        elif seen.producer != run.producer:
            self._watch(run, seen)
        elif self._is_crowded and run.id in self.open:
            self.open.move_to_end(run.id)
        if name is not None:
            turn = run._turns.get(event.turn) or self._folding.turn(run, event.turn)
            if not turn._is_streaming:
                turn._begin_streaming(seen.time_ns)
            if self._keeps_deltas:
                deltas = turn._streamed.get(name) or turn._streamed.setdefault(name, (seen, []))
                deltas[1].append(event.delta)
            return run, turn
        if kind not in FOLDED:
            return run, None
        shown = self._show(run, seen) if self._show else event
        if kind in TURN_STEPS:
            return run, self._folding.add_to_turn(run, seen, shown)
        if kind in CALL_STAGES:
            return run, self._folding.add_to_call(run, seen, shown)
        if self.open.get(run.id) is run:
            run.error, run.stop_reason, run.ended_ns = shown.error, shown.stop_reason, seen.time_ns
            run.duration_ms = run._reported_ms = as_amount(shown.duration_ms)
            run.total_turns, outcome = shown.total_turns, RunState.outcome_of(event)
            # The end of a lost run was made up, at whatever time that was noticed.
            if run.duration_ms is None and outcome != "lost":
                run.duration_ms = elapsed_ms(run.started_ns, seen.time_ns)
            self._end(run, outcome)
        return run, None

    def _start(self, seen: ObservedEvent, run: RunState | None) -> RunState:
        # A hub keeps no order between producers, so a child's events may come before the start.
        if run is not None and not (
            run._awaits_start or (run.started_ns is None and seen.time_ns <= run.first_ns)
        ):
            self.lose(run, "Restarted: its id started again before the run ended")
            run = None
        if run is None:
            run = self._open(seen)
        else:
            self._watch(run, seen)
        shown: Any = self._show(run, seen) if self._show else seen.event
        run.producer, run.started_ns, run._awaits_start = seen.producer, seen.time_ns, False
        run.session_id, run.parent_run_id = shown.session_id, shown.parent_run_id
        run._shown_id, keep = shown.run_id, self._settings.keep
        run.metadata = keep(shown.metadata) if keep and shown.metadata is not None else None
        return run

    def _place(self, seen: ObservedEvent) -> RunState | None:
        """The state for an event whose run is not open."""
        run_id, is_turn_start = seen.run_id, type(seen.event) is contexts.TurnStartContext
        key = run_id or (seen.producer,)
        if run_id and (is_turn_start or key not in self._outside):
            ended_ns, is_whole = self._ended_ns(run_id), self._producer(seen).is_whole
            # A turn after the end shows a new run of that id, whose start went unseen.
            is_new = is_turn_start and (seen.turn == 0 or not is_whole)
            if ended_ns is None or (is_new and ended_ns < seen.time_ns):
                run = self._open(seen)
                run._awaits_start = is_whole
                run._missed += seen.missed
                return run
        if self._settings.history:
            return None
        return self._outside.get(key) or self._set_aside(
            key, RunState(run_id, seen.producer, seen.time_ns, "lost" if run_id else "running")
        )

    def _ended_ns(self, run_id: str) -> int | None:
        return self._ends.time_ns(run_id)

    def _set_aside(self, key: str | tuple[str], run: RunState) -> RunState:
        self._outside[key] = run
        if len(self._outside) > REMEMBERED_ENDS:
            # Ended runs are dropped first, since a producer's events outside any run keep coming.
            ended = (key for key in self._outside if isinstance(key, str))
            del self._outside[next(ended, next(iter(self._outside)))]
        return run

    def _open(self, seen: ObservedEvent) -> RunState:
        if self._max_open is not None and len(self.open) >= self._max_open:
            oldest = next(iter(self.open.values()))
            oldest.was_given_up = True
            self.lose(
                oldest, f"TooManyRuns: it was the longest silent of {self._max_open:,} open runs"
            )
        self._is_crowded = self._max_open is not None and 2 * len(self.open) + 2 >= self._max_open
        self._outside.pop(seen.run_id, None)
        run = RunState(seen.run_id, seen.producer, seen.time_ns)
        run._missed_before[self._anyone] = self._anyone.missed
        self._watch(run, seen)
        if (rival := self.open.setdefault(run.id, run)) is not run:
            self._unwatch(run)
            run = rival
        if self._on_open is not None:
            self._on_open(run)
        return run

    def _watch(self, run: RunState, seen: ObservedEvent) -> None:
        """Count the further losses of the event's producer as the run's."""
        producer = self._producer(seen)
        if producer not in run._missed_before:
            run._missed_before[producer] = producer.missed
            self._runs_by_producer.setdefault(producer.name, {})[run] = None

    def _unwatch(self, run: RunState) -> None:
        producers, run._missed_before = run._missed_before, {}
        for producer in list(producers):
            if runs := self._runs_by_producer.get(producer.name):
                runs.pop(run, None)
                if not runs:
                    self._runs_by_producer.pop(producer.name, None)

    def runs_of(self, producer: str) -> list[RunState]:
        """The open runs in which that producer has had an event."""
        runs = list(self._runs_by_producer.get(producer, ()))
        return [run for run in runs if self.open.get(run.id) is run]

    def touch(self, run: RunState) -> None:
        """Tell of an event of an open run that you do not add, so that it is not silent."""
        if self._is_crowded and run.id in self.open:
            self.open.move_to_end(run.id)

    def _producer(self, seen: ObservedEvent) -> ProducerState:
        if (producer := self._producers.get(seen.producer)) is None:
            if len(self._producers) > _MAX_IDLE_PRODUCERS + len(self.open):
                busy = {run.producer for run in list(self.open.values())}
                self._producers = {
                    name: self._producers[name] for name in busy & {*self._producers}
                }
            producer = ProducerState(seen.producer, seen.seq == 1)
            producer = self._producers.setdefault(seen.producer, producer)
        return producer

    def on_missed(self, count: int, /) -> None:
        self._anyone.missed += count
        self._announced = count
        self._settings.losses += 1

    def _count_loss(self, seen: ObservedEvent) -> None:
        # `deliver` has just told `on_missed` of the same loss, without saying whose it is.
        self._anyone.missed -= min(self._announced, seen.missed)
        producer, self._announced = self._producer(seen), 0
        producer.missed += seen.missed
        producer.is_whole = False
        self._settings.losses += 1

    def on_producer_end(self, producer: str, /) -> None:
        self._lose_producer(producer, _CLOSED, is_final=False)

    def end_all_of(self, producer: str) -> None:
        """As `on_producer_end`, and also lose the runs whose start another producer might send."""
        self._lose_producer(producer, _CLOSED, is_final=True)

    def _lose_producer(self, name: str, error: str, *, is_final: bool) -> None:
        self._producers.pop(name, None)
        for run in [*self.runs_of(name), *filter(None, [self._outside.pop((name,), None)])]:
            for call in run.calls:
                if call.producer == name:
                    call._cut_short = UNFINISHED
            if run.producer == name and (is_final or not run._awaits_start):
                self.lose(run, error)

    def consult(self, reader: EventReader) -> None:
        """End the runs that `reader` knows to be lost. Call it after adding each of its batches."""
        for producer in reader.take_ended():
            self.on_producer_end(producer)
        self.find_missed_ends(reader)

    def find_missed_ends(self, reader: EventReader) -> None:
        """After a loss, end the runs that their producer no longer has open. `deliver` calls it."""
        if self._absent is None and (missed := reader.missed) != self._missed_checked:
            self._missed_checked = missed
            tables = {name: reader.open_runs(name) for name in list(self._producers)}
            known = [ids for ids in tables.values() if ids is not None]
            absent = [
                run
                for run in self.open.values()
                if (own := tables.get(run.producer)) is not None
                and not run._awaits_start
                # A run whose start was not seen may belong to any producer.
                and not any(run.id in ids for ids in ([own] if run.started_ns else known))
            ]
            # Their ends may yet be among what has been published and not read.
            self._absent = (absent, reader._backlog()) if absent else None
        if self._absent is not None and not self._absent[1]():
            absent, self._absent = self._absent[0], None
            for run in absent:
                self.lose(run, "EventsLost: the end of the run was among missed events")

    def lose(self, run: RunState, error: str) -> None:
        """End an open run as `lost`, for a reason that you know of."""
        if self.open.get(run.id) is run:
            run.error, run.stop_reason = error, "lost"
            self._end(run, "lost")

    def forget(self, run: RunState) -> None:
        """Let go of an open run without ending it. A further event of its id opens another."""
        if self.open.get(run.id) is run:
            del self.open[run.id]
            run._missed = run.missed
            self._unwatch(run)

    def _end(self, run: RunState, outcome: str) -> None:
        if self.open.pop(run.id, None) is None:
            return
        run.outcome, run._missed = outcome, run.missed if self._settings.losses else 0
        self._unwatch(run)
        is_pause = outcome == "success" and run.stop_reason == INTERRUPTED
        for call in run.calls:
            # A call whose producer is gone waits for nothing.
            call._cut_short = call._cut_short or ("waiting" if is_pause else UNFINISHED)
        # A run that was only given up may go on, and then its events are not late.
        if not run.was_given_up:
            for turn in list(run._turns.values()):
                turn._is_over = True
            self._ends.add(run.id, run.first_ns if run.ended_ns is None else run.ended_ns)
            if run.calls and not self._settings.history:
                self._set_aside(run.id, run)
                trim_calls(run, _CALLS_KEPT_AFTER_THE_END)
        if self._on_end is not None:
            self._on_end(run)
