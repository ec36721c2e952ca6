"""What `top` shows, kept up to date from events or from whole columns of them."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

import pyobserver as po
from pyobserver.cli.describe import describe
from pyobserver.cli.stretches import Stretches
from pyobserver.runs import MAX_OPEN_RUNS, CallState, RunState, RunTracker, TurnState

HISTORY_S = 60
MAX_RUNS = 2000
KEPT_CHARS = 8000

_MAX_PRODUCERS = 200
_MAX_CALLS = 100
_MAX_VERDICTS = 20
_MAX_PIECES = 400
_VALUE_CHARS = 200
_SECOND_NS = 1_000_000_000
_DELTA_STYLES = {"text.delta": "", "thinking.delta": "dim"}


@dataclass
class Producer:
    events: int = 0
    missed: int = 0
    is_lost: bool = False


@dataclass
class Run:
    """A run's row.

    `pieces` is the end of its stream, as (label, text, style). Deltas have no label.
    """

    id: str
    state: RunState = field(compare=False)
    turn: int | None = None
    tokens: int = 0
    first_token_ms: float | None = None
    has_streamed: bool = False
    pieces: collections.deque[tuple[str, str, str]] = field(default_factory=collections.deque)
    chars: int = 0

    def append(self, label: str, text: str, style: str) -> None:
        if not label and self.pieces and self.pieces[-1][::2] == (label, style):
            self.chars -= len(earlier := self.pieces.pop()[1])
            text = earlier + text
        self.pieces.append((label[:_VALUE_CHARS], text := text[-KEPT_CHARS:], style))
        self.chars += len(text)
        while self.chars > KEPT_CHARS or len(self.pieces) > _MAX_PIECES:
            self.chars -= len(self.pieces.popleft()[1])


class Board:
    """The dashboard's figures.

    A token here is one delta. Every table has a limit, and forgets its oldest rows.
    """

    def __init__(self) -> None:
        self.events = self.run_count = self.call_count = self.tool_errors = 0
        self.missed = self.orphaned = self.damaged = self.lost_producers = 0
        self.producers: dict[str, Producer] = {}
        self.runs: dict[str, Run] = {}
        self.calls: collections.deque[tuple[str, CallState]] = collections.deque(maxlen=_MAX_CALLS)
        self.verdicts: collections.Counter[str] = collections.Counter()
        self._ended: dict[str, Run] = {}
        self.tracker = RunTracker(
            self._end, on_call=self._add_call, keep=None, history=False, max_open=MAX_OPEN_RUNS
        )
        self._tokens_by_second: collections.Counter[int] = collections.Counter()
        self._newest_ns, self._newest_came_ns = 0, time.monotonic_ns()

    def token_rates(self, *, is_live: bool) -> list[int]:
        """The tokens in each of the last seconds.

        It goes by the events' own times, so that a replay shows its rates too.
        """
        if is_live:
            last = (self._newest_ns + time.monotonic_ns() - self._newest_came_ns) // _SECOND_NS - 1
        else:
            last = self._newest_ns // _SECOND_NS
        return [self._tokens_by_second[last - age] for age in reversed(range(HISTORY_S))]

    def add_events(self, events: Iterable[po.ObservedEvent]) -> None:
        for seen in events:
            self._count(seen.producer, 1, seen.missed)
            self._note_time(seen.time_ns)
            if isinstance(event := seen.event, po.TextDeltaContext | po.ThinkingDeltaContext):
                self._tokens_by_second[seen.time_ns // _SECOND_NS] += 1
                self._add_deltas(seen, 1, event.delta)
            else:
                self._add_other(seen)

    def add_columns(self, columns: po.Columns) -> None:
        """As `add_events`, but Python works once for each stretch of a run's deltas."""
        if not len(columns):
            return
        events = np.bincount(columns.producer, minlength=len(columns.producers))
        missed = np.bincount(columns.producer, columns.missed, len(columns.producers))
        for producer, count, lost in zip(columns.producers, events, missed, strict=True):
            self._count(producer, int(count), int(lost))
        self._note_time(int(columns.time_ns.max()))
        stretches = Stretches(columns)
        seconds = columns.time_ns[stretches.is_delta] // _SECOND_NS
        seconds, counts = np.unique(seconds, return_counts=True)
        self._tokens_by_second.update(dict(zip(seconds.tolist(), counts.tolist(), strict=True)))
        text, offsets = _deltas_in(columns, stretches.order)
        for seen, begin, end in stretches:
            if seen.kind in _DELTA_STYLES:
                stop = offsets.item(end)
                tail = text[max(offsets.item(begin), stop - 4 * KEPT_CHARS) : stop]
                self._add_deltas(seen, end - begin, tail.decode(errors="ignore"))
            else:
                self._add_other(seen)

    def _count(self, name: str, events: int, missed: int) -> None:
        if (producer := self.producers.get(name)) is None:
            if len(self.producers) >= _MAX_PRODUCERS:
                del self.producers[next(iter(self.producers))]
            producer = self.producers[name] = Producer()
        producer.events += events
        producer.missed += missed
        self.events += events
        self.missed += missed

    def _note_time(self, time_ns: int) -> None:
        if time_ns > self._newest_ns:
            self._newest_ns, self._newest_came_ns = time_ns, time.monotonic_ns()
        if len(by_second := self._tokens_by_second) > 4 * HISTORY_S:
            for second in sorted(by_second)[: -2 * HISTORY_S]:
                del by_second[second]

    def _row(self, state: RunState, is_late: bool = False) -> Run:
        if (run := self.runs.get(state.id)) is None:
            if len(self.runs) >= MAX_RUNS:
                oldest = self.runs.pop(next(iter(self._ended or self.runs)))
                self._ended.pop(oldest.id, None)
            run = self.runs[state.id] = Run(state.id, state)
        if state.note is None and not is_late:
            run.state, run.has_streamed, state.note = state, False, True
            self._ended.pop(run.id, None)
            self.run_count += bool(run.id)
        return run

    def _fold(self, seen: po.ObservedEvent) -> tuple[Run, TurnState | CallState | None]:
        state, part = self.tracker.add(seen)
        assert state is not None
        run = self._row(state, state.outcome != "running")
        if seen.missed:
            run.append("missed", f"{seen.missed:,} events of its producer", "red")
        if type(part) is TurnState and part.first_token_ms is not None:
            run.first_token_ms = part.first_token_ms
        return run, part

    def _add_deltas(self, first: po.ObservedEvent, count: int, text: str) -> None:
        run = self.runs.get(first.run_id)
        # Only the first delta of a reply tells the tracker anything.
        if not (run and run.has_streamed and run.turn == first.turn) or first.missed:
            run, _ = self._fold(first)
            run.turn, run.has_streamed = first.turn, True
        run.tokens += count
        run.append("", text, _DELTA_STYLES[first.kind])

    def _add_other(self, seen: po.ObservedEvent) -> None:
        event = seen.event
        if isinstance(event, po.ProducerLostContext):
            self.tracker.add(seen)
            self.lost_producers += 1
            if producer := self.producers.get(seen.producer):
                producer.is_lost = True
            return
        run, part = self._fold(seen)
        match event:
            case po.TurnStartContext() | po.AttemptResetContext():
                run.turn, run.has_streamed = event.turn, False
            case po.ResponseContext() if not run.has_streamed:
                run.append("", str(event.text or ""), "")
            case po.ToolPostContext() if isinstance(part, CallState):
                self.tool_errors += part.has_failed - bool(part.note)
                part.note = part.has_failed
            case po.GateDecisionContext():
                verdict = str(event.verdict)
                has_room = verdict in self.verdicts or len(self.verdicts) < _MAX_VERDICTS
                self.verdicts[verdict if has_room else "other"] += 1
        run.append(*describe(event, _VALUE_CHARS))

    def _add_call(self, state: RunState, call: CallState) -> None:
        self.call_count += 1
        self.calls.append((state.id, call))

    def _end(self, state: RunState) -> None:
        if not state.was_given_up:
            run = self._ended[state.id] = self._row(state)
            if state.ended_ns is None:
                run.append("lost", str(state.error), "red")

    def newest_runs(self, most: int) -> list[Run]:
        """The live runs and then the ended ones, each newest first."""
        newest_first = reversed(self.runs.values())
        return sorted(newest_first, key=lambda run: run.state.outcome != "running")[:most]


def _deltas_in(columns: po.Columns, order: np.ndarray) -> tuple[bytes, np.ndarray]:
    """The deltas' buffer and its offsets, with the rows put in that order."""
    lengths = np.diff(columns.offsets)[order]
    offsets = np.append(0, lengths.cumsum())
    shifts = (columns.offsets[order] - offsets[:-1]).astype(np.int32)
    places = np.repeat(shifts, lengths) + np.arange(offsets[-1], dtype=np.int32)
    return np.frombuffer(columns.deltas, np.uint8)[places].tobytes(), offsets
