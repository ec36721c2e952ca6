"""What `top` shows, kept up to date from events or from whole columns of them."""

from __future__ import annotations

import collections
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

import numpy as np

import pyobserver as po
from pyobserver.cli.calls import Call, CallEvent, CallTracker
from pyobserver.cli.describe import describe
from pyobserver.cli.formats import is_amount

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
    """`pieces` is the end of its stream: (label, text, style), where deltas have no label."""

    id: str
    producer: str
    state: str = "live"
    turn: int | None = None
    tokens: int = 0
    first_token_ms: float | None = None
    asked_ns: int | None = None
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
    """A token here is one delta. Every table is bounded, and forgets its oldest."""

    def __init__(self) -> None:
        self.events = self.run_count = self.call_count = self.tool_errors = 0
        self.missed = self.orphaned = self.damaged = self.lost_producers = 0
        self.producers: dict[str, Producer] = {}
        self.runs: dict[str, Run] = {}
        self.calls: collections.deque[Call] = collections.deque(maxlen=_MAX_CALLS)
        self.verdicts: collections.Counter[str] = collections.Counter()
        self._ended: dict[str, Run] = {}
        self._tracker = CallTracker(_VALUE_CHARS)
        self._tokens_by_second: collections.Counter[int] = collections.Counter()
        self._newest_ns, self._newest_came_ns = 0, time.monotonic_ns()

    def token_rates(self, *, is_live: bool) -> list[int]:
        """Tokens in each of the last seconds, by the events' own clock, so that replays show."""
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
                run = self._run(seen.run_id, seen.producer, seen.missed)
                self._add_deltas(run, seen.kind, event.turn, seen.time_ns, 1, event.delta)
            else:
                self._add_other(seen)

    def add_columns(self, columns: po.Columns) -> None:
        """Python's work is for each stretch of one run's deltas, not for each delta."""
        if not len(columns):
            return
        events = np.bincount(columns.producer, minlength=len(columns.producers))
        missed = np.bincount(columns.producer, columns.missed, len(columns.producers))
        for producer, count, lost in zip(columns.producers, events, missed, strict=True):
            self._count(producer, int(count), int(lost))
        self._note_time(int(columns.time_ns.max()))
        is_delta = np.array([kind in _DELTA_STYLES for kind in columns.kinds])[columns.kind]
        seconds, counts = np.unique(columns.time_ns[is_delta] // _SECOND_NS, return_counts=True)
        self._tokens_by_second.update(dict(zip(seconds.tolist(), counts.tolist(), strict=True)))

        order = np.argsort(columns.run, kind="stable")
        begins = ~is_delta[order] | (columns.missed[order] > 0)
        begins[0] = True
        for column in columns.run[order], columns.kind[order], columns.turn[order]:
            begins[1:] |= column[1:] != column[:-1]
        starts = np.flatnonzero(begins)
        ends = np.append(starts[1:], len(order))
        text, offsets = _deltas_in(columns, order)
        # The stretches are taken in the order in which they began.
        stretches = order[starts], ends - starts, offsets[starts], offsets[ends]
        for row, count, begin, end in sorted(zip(*(a.tolist() for a in stretches), strict=True)):
            if not is_delta[row]:
                self._add_other(columns.event(row))
                continue
            producer = columns.producers[columns.producer[row]]
            run = self._run(columns.runs[columns.run[row]], producer, int(columns.missed[row]))
            kind, turn = columns.kinds[columns.kind[row]], int(columns.turn[row])
            deltas = text[max(begin, end - 4 * KEPT_CHARS) : end].decode(errors="ignore")
            self._add_deltas(run, kind, turn, int(columns.time_ns[row]), count, deltas)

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

    def _run(self, run_id: str, producer: str, missed: int) -> Run:
        if (run := self.runs.get(run_id)) is None:
            if len(self.runs) >= MAX_RUNS:
                oldest = self.runs.pop(next(iter(self._ended or self.runs)))
                self._ended.pop(oldest.id, None)
            run = self.runs[run_id] = Run(run_id, producer)
            self.run_count += bool(run_id)
        if missed:
            run.asked_ns = None
            run.append("missed", f"{missed:,} events of its producer", "red")
        return run

    def _add_deltas(
        self, run: Run, kind: str, turn: int, time_ns: int, count: int, text: str
    ) -> None:
        if run.asked_ns is not None and turn == run.turn:
            run.first_token_ms, run.asked_ns = max(time_ns - run.asked_ns, 0) / 1e6, None
        run.turn, run.has_streamed = turn, True
        run.tokens += count
        run.append("", text, _DELTA_STYLES[kind])

    def _add_other(self, seen: po.ObservedEvent) -> None:
        event = seen.event
        if isinstance(event, po.ProducerLostContext):
            self._lose(seen.producer)
            return
        run = self._run(seen.run_id, seen.producer, seen.missed)
        match event:
            case po.RunStartContext():
                run.state, run.producer = "live", seen.producer
                self._ended.pop(run.id, None)
            case po.TurnStartContext() | po.AttemptResetContext():
                run.turn, run.asked_ns, run.has_streamed = event.turn, seen.time_ns, False
            case po.StreamContext() if is_amount(event.first_token_ms):
                run.first_token_ms = event.first_token_ms
            case po.ResponseContext() if not run.has_streamed:
                run.append("", str(event.text or ""), "")
            case po.RunEndContext():
                self._end(run, "done" if event.success else "failed")
            case _ if isinstance(event, CallEvent):
                self._add_call(seen, event)
        run.append(*describe(event, _VALUE_CHARS))

    def _add_call(self, seen: po.ObservedEvent, event: CallEvent) -> None:
        call, is_new = self._tracker.add(seen, event)
        if is_new:
            self.call_count += 1
            self.calls.append(call)
        if isinstance(event, po.ToolPostContext):
            self.tool_errors += call.is_error
        elif isinstance(event, po.GateDecisionContext):
            verdict = call.verdicts[-1]
            has_room = verdict in self.verdicts or len(self.verdicts) < _MAX_VERDICTS
            self.verdicts[verdict if has_room else "other"] += 1

    def _end(self, run: Run, state: str) -> None:
        self._ended[run.id] = run
        run.state = state
        self._tracker.end_run(run.id)

    def _lose(self, name: str) -> None:
        self.lost_producers += 1
        if producer := self.producers.get(name):
            producer.is_lost = True
        for run in self.runs.values():
            if run.producer == name and run.state in ("live", "gone"):
                run.append("lost", "its producer died", "red")
                self._end(run, "lost")

    def end_runs_of(self, producers: Container[str]) -> None:
        """They have gone, and their runs' ends were never published, or were missed."""
        for run in self.runs.values():
            if run.producer in producers and run.state == "live" and run.id:
                run.append("gone", "its producer left, and no end of the run came", "red")
                self._end(run, "gone")

    def newest_runs(self, most: int) -> list[Run]:
        """Those that are live, and then those that have ended."""
        newest_first = reversed(self.runs.values())
        return sorted(newest_first, key=lambda run: run.state != "live")[:most]


def _deltas_in(columns: po.Columns, order: np.ndarray) -> tuple[bytes, np.ndarray]:
    """The deltas' buffer and its offsets, with the rows put in that order."""
    lengths = np.diff(columns.offsets)[order]
    offsets = np.append(0, lengths.cumsum())
    shifts = (columns.offsets[order] - offsets[:-1]).astype(np.int32)
    places = np.repeat(shifts, lengths) + np.arange(offsets[-1], dtype=np.int32)
    return np.frombuffer(columns.deltas, np.uint8)[places].tobytes(), offsets
