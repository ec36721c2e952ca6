"""Adds events up to the figures of `stats`."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyobserver as po
from pyobserver.cli.calls import CallEvent, CallTracker
from pyobserver.cli.formats import is_amount, preview, utc_time
from pyobserver.cli.stats.measures import Distinct, Distribution

TOKEN_FIELDS = (
    "input_tokens",
    "output_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
)
_MAX_NAMES = 1000
_OTHER = "(other)"
_MAX_OPEN_TURNS = 50_000


@dataclass(slots=True)
class _Turn:
    """`losses` is the tally's count at its last event: a time across a loss would be wrong."""

    losses: int
    asked_ns: int | None = None
    last_delta_ns: int | None = None
    first_token_ms: float | None = None
    model: str = ""


@dataclass
class _Tool:
    calls: int = 0
    errors: int = 0
    duration_ms: Distribution = field(default_factory=lambda: Distribution(8192))


def _name_in(table: dict[str, Any], value: object) -> str:
    name = preview(value, 200)
    return name if name in table or len(table) < _MAX_NAMES else _OTHER


class Tally:
    def __init__(self) -> None:
        self._text_deltas = self._thinking_deltas = 0
        self._missed = self._truncated = self._failed_runs = self._losses = 0
        self._first_ns, self._last_ns = 1 << 63, -(1 << 63)
        self._runs = Distinct()
        self._turns: collections.OrderedDict[tuple[str, int], _Turn] = collections.OrderedDict()
        self._calls = CallTracker(value_chars=200)
        self._kinds: collections.Counter[str] = collections.Counter()
        self._verdicts: collections.Counter[str] = collections.Counter()
        self._models: dict[str, dict[str, int]] = {}
        self._tools: dict[str, _Tool] = collections.defaultdict(_Tool)
        self._first_token_ms, self._gap_ms = Distribution(1 << 18), Distribution(1 << 18)

    def add_all(self, events: Iterable[po.ObservedEvent | None]) -> None:
        """Nearly all are deltas, so their path is spelled out here."""
        text, thinking = po.TextDeltaContext, po.ThinkingDeltaContext
        turns, known_runs, add_gap = self._turns, self._runs.recent, self._gap_ms.add
        for seen in events:
            if seen is None:
                continue
            event: Any = seen.event
            run_id, time_ns, kind = event.run_id, seen.time_ns, type(event)
            if run_id not in known_runs and run_id:
                self._runs.add(run_id)
            if time_ns > self._last_ns:
                self._last_ns = time_ns
            if time_ns < self._first_ns:
                self._first_ns = time_ns
            if seen.missed:
                self._missed += seen.missed
                self._losses += 1
            if seen.truncated:
                self._truncated += 1
            if kind is text:
                self._text_deltas += 1
            elif kind is thinking:
                self._thinking_deltas += 1
            else:
                self._add_other(seen)
                continue
            key = run_id or seen.producer, event.turn
            turn = turns.get(key) or self._begin_turn(key, None)
            if turn.losses != self._losses:
                turn.losses = self._losses
            elif (last_ns := turn.last_delta_ns) is not None:
                if time_ns >= last_ns:
                    add_gap((time_ns - last_ns) / 1e6)
            elif turn.asked_ns is not None and time_ns >= turn.asked_ns:
                turn.first_token_ms = (time_ns - turn.asked_ns) / 1e6
            turn.last_delta_ns = time_ns

    def _add_other(self, seen: po.ObservedEvent) -> None:
        event = seen.event
        self._kinds[_name_in(self._kinds, str(seen.kind))] += 1
        key = seen.run_id or seen.producer, seen.turn or 0
        match event:
            case po.TurnStartContext():
                self._begin_turn(key, seen.time_ns)
            case po.TurnEndContext():
                self._end_stream(self._turns.pop(key, None))
            case po.StreamContext():
                turn = self._turns.get(key) or self._begin_turn(key, None)
                turn.model = event.model
                if is_amount(event.first_token_ms):
                    turn.first_token_ms = event.first_token_ms
                self._end_stream(turn)
            case po.StreamFailureContext() | po.ResponseContext():
                if open_turn := self._turns.get(key):
                    open_turn.model = event.model or open_turn.model
                    open_turn.asked_ns = open_turn.last_delta_ns = None
            case po.AttemptResetContext():
                self._turns.pop(key, None)
                self._begin_turn(key, seen.time_ns)
            case po.UsageContext():
                self._add_usage(event, self._turns.get(key))
            case po.RunEndContext():
                self._failed_runs += not event.success
                self._calls.end_run(seen.run_id)
            case po.GateDecisionContext():
                self._verdicts[_name_in(self._verdicts, event.verdict)] += 1
            case po.ToolCallReceivedContext() | po.ToolPreContext() | po.ToolPostContext():
                self._add_call(seen, event)

    def _begin_turn(self, key: tuple[str, int], asked_ns: int | None) -> _Turn:
        self._end_stream(self._turns.get(key))
        turn = self._turns[key] = _Turn(self._losses, asked_ns)
        if len(self._turns) > _MAX_OPEN_TURNS:
            self._end_stream(self._turns.popitem(last=False)[1])
        return turn

    def _end_stream(self, turn: _Turn | None) -> None:
        if turn is not None:
            if turn.first_token_ms is not None:
                self._first_token_ms.add(turn.first_token_ms)
            turn.asked_ns = turn.last_delta_ns = turn.first_token_ms = None

    def _add_usage(self, usage: po.UsageContext, turn: _Turn | None) -> None:
        model = usage.model or (turn and turn.model) or "(unknown)"
        sums = self._models.setdefault(_name_in(self._models, model), {"calls": 0})
        sums["calls"] += 1
        for name in TOKEN_FIELDS:
            if is_amount(tokens := getattr(usage, name)):
                sums[name] = sums.get(name, 0) + int(tokens)

    def _add_call(self, seen: po.ObservedEvent, event: CallEvent) -> None:
        call, is_new = self._calls.add(seen, event)
        tool = self._tools[_name_in(self._tools, call.tool)]
        if not isinstance(event, po.ToolPostContext):
            tool.calls += is_new
            return
        tool.errors += call.is_error
        if call.duration_ms is not None:
            tool.duration_ms.add(call.duration_ms)
        elif call.started_ns is not None and seen.time_ns >= call.started_ns:
            tool.duration_ms.add((seen.time_ns - call.started_ns) / 1e6)

    def report(self, orphaned: int, damaged_lines: int) -> dict[str, Any]:
        for turn in self._turns.values():
            self._end_stream(turn)
        deltas = {"text.delta": self._text_deltas, "thinking.delta": self._thinking_deltas}
        kinds = self._kinds + collections.Counter(deltas)
        models, tools = sorted(self._models.items()), sorted(self._tools.items())
        return {
            "events": kinds.total(),
            "first_ts": utc_time(self._first_ns) if kinds else None,
            "last_ts": utc_time(self._last_ns) if kinds else None,
            "seconds": (self._last_ns - self._first_ns) / 1e9 if kinds else None,
            "runs": self._runs.count(),
            "failed_runs": self._failed_runs,
            "turns": kinds["turn.start"],
            **{name: sum(sums.get(name, 0) for _, sums in models) for name in TOKEN_FIELDS},
            "tool_calls": sum(tool.calls for _, tool in tools),
            "tool_errors": sum(tool.errors for _, tool in tools),
            "missed": self._missed + orphaned,
            "truncated": self._truncated,
            "lost_producers": kinds["producer.lost"],
            "damaged_lines": damaged_lines,
            "first_token_ms": self._first_token_ms.summary(),
            "token_gap_ms": self._gap_ms.summary(),
            "models": {
                model: {name: sums.get(name) for name in ("calls", *TOKEN_FIELDS)}
                for model, sums in models
            },
            "tools": {
                name: {**vars(tool), "duration_ms": tool.duration_ms.summary()}
                for name, tool in tools
            },
            "verdicts": dict(sorted(self._verdicts.items())),
            "kinds": dict(sorted(kinds.items())),
        }
