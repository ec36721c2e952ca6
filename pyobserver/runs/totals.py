"""Adds events up to the figures of `stats`."""

from __future__ import annotations

import collections
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pyobserver.events import contexts
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.timestamps import format_time
from pyobserver.runs.calls import CallState
from pyobserver.runs.first_tokens import FirstTokens
from pyobserver.runs.measures import Distribution
from pyobserver.runs.prices import Prices
from pyobserver.runs.state import OUTCOMES, RunState
from pyobserver.runs.texts import preview
from pyobserver.runs.tracker import MAX_OPEN_RUNS, RunTracker
from pyobserver.runs.turns import TurnState
from pyobserver.runs.usage import Usage

_TOKEN_FIELDS = tuple(Usage().to_record())
_MAX_NAMES = 1000
_OTHER = "(other)"
_NO_RESULT = object()
_DELTAS = (contexts.TextDeltaContext, contexts.ThinkingDeltaContext)
# A turn may belong to no run, so its usage is checked after these, and not only at a run's end.
_SETTLING = (
    contexts.TurnEndContext,
    contexts.StreamContext,
    contexts.ResponseContext,
    contexts.UsageContext,
)


class _Selection(Protocol):
    """Chooses the events that count. `admits` is shown every event but the deltas of a stream."""

    until_ns: int

    def is_in_time(self, time_ns: Any) -> Any: ...
    def admits(self, seen: ObservedEvent) -> bool: ...


@dataclass
class _Model:
    calls: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: float = 0.0
    unpriced_calls: int = 0

    def report(self) -> dict[str, Any]:
        cost = round(self.cost, 10) if self.unpriced_calls < self.calls else None
        counts = {"calls": self.calls, **self.usage.to_record()}
        return counts | {"cost": cost, "unpriced_calls": self.unpriced_calls}


@dataclass
class _Tool:
    calls: int = 0
    errors: int = 0
    duration_ms: Distribution = field(default_factory=lambda: Distribution(8192))


def _name_in(table: dict[str, Any], value: object) -> str:
    if type(value) is str and value in table:
        return value
    name = preview(value, 200)
    return name if name in table or len(table) < _MAX_NAMES else _OTHER


class Totals:
    """Adds events up in bounded memory. After each batch, let `tracker` consult their reader."""

    # The tracker gets all events, so that a run has its true outcome whatever is selected.
    # A run's `note` says that it is counted. A call's says whether it is counted as an error, and
    # a turn's how many calls without usage it has added.

    def __init__(self, prices: Prices | None = None) -> None:
        self._prices = prices or Prices()
        self._selection: _Selection | None = None
        self._ended: list[RunState] = []
        self._new_calls: list[CallState] = []
        self.tracker = RunTracker(
            self._ended.append,
            on_call=lambda run, call: self._new_calls.append(call),
            keep=None,
            history=False,
            max_open=MAX_OPEN_RUNS,
        )
        self._calls_without_usage = 0
        self._missed = self._truncated = self._failed_runs = 0
        self._first_ns, self._last_ns = 1 << 63, -(1 << 63)
        self._outcomes = dict.fromkeys(OUTCOMES, 0)
        # Hashes of ids. A run that was given up and then goes on without a start is still one run.
        self._given_up: set[int] = set()
        self._kinds: collections.Counter[str] = collections.Counter()
        self._verdicts: collections.Counter[str] = collections.Counter()
        self._models: dict[str, _Model] = collections.defaultdict(_Model)
        self._tools: dict[str, _Tool] = collections.defaultdict(_Tool)
        self._first_token_ms, self._gap_ms = Distribution(1 << 18), Distribution(1 << 18)
        # The time of the latest delta of each streaming reply. A list can be updated in place.
        self._streaming: dict[tuple[str, int | None], list[int]] = {}
        self._first_tokens = FirstTokens(self._first_token_ms.add)
        self._run_ms = Distribution(1 << 18)
        self._steps: dict[type, Callable[[Any, Any, int], None]] = {
            **dict.fromkeys(FirstTokens.ENDINGS, self._end_reply),
            contexts.UsageContext: self._add_usage,
            contexts.GateDecisionContext: self._add_decision,
            contexts.ToolPostContext: self._add_result,
        }

    def add_all(self, events: Iterable[ObservedEvent]) -> None:
        # Nearly all events are deltas within a reply, so this loop handles those itself.
        find, text, gaps_ns = self._streaming.get, contexts.TextDeltaContext, array("q")
        until_ns, latest_ns = self._selection.until_ns if self._selection else 1 << 63, 0
        for seen in events:
            event: Any = seen.event
            time_ns = seen.time_ns
            if type(event) is text and not (seen.missed or seen.truncated):
                last = find((event.run_id or seen.producer, event.turn))
                if last and 0 <= last[0] <= time_ns <= until_ns:
                    gaps_ns.append(time_ns - last[0])
                    last[0] = time_ns
                    if time_ns > latest_ns:
                        latest_ns = time_ns
                    continue
            self._add(seen, 1, time_ns)
        if gaps_ns:
            self._last_ns = max(self._last_ns, latest_ns)
            self._kinds["text.delta"] += len(gaps_ns)
            self._gap_ms.add_many(np.frombuffer(gaps_ns, np.int64) / 1e6)

    def _add(self, seen: ObservedEvent, count: int, last_ns: int) -> bool:
        """An event, or the first of `count` deltas. Returns whether it is selected."""
        event, time_ns, streaming = seen.event, seen.time_ns, self._streaming
        kind, selection = type(event), self._selection
        run, part = self.tracker.add(seen)
        if seen.missed or len(streaming) > MAX_OPEN_RUNS:
            self._missed += seen.missed if not selection or selection.is_in_time(time_ns) else 0
            streaming.clear()
        if type(part) is TurnState and kind is not contexts.UsageContext:
            key = event.run_id or seen.producer, part.index
            before = streaming.pop(key, None)
        is_selected = not selection or selection.admits(seen)
        if run is not None and is_selected:
            run.note = True
        if self._ended:
            self._count_ended()
        if not is_selected:
            self._new_calls.clear()
            return False
        while self._new_calls:
            self._tool(self._new_calls.pop())
        self._truncated += seen.truncated
        if time_ns < self._first_ns:
            self._first_ns = time_ns
        if last_ns > self._last_ns:
            self._last_ns = last_ns
        name = event.kind
        self._kinds[name if name in self._kinds else _name_in(self._kinds, str(name))] += count
        if step := self._steps.get(kind):
            step(event, part, time_ns)
        if type(part) is not TurnState:
            return True
        if part.note is None:
            part.note = 0
        if kind in _SETTLING:
            self._count_missing_usage(part)
        elif kind in _DELTAS:
            streaming[key] = [last_ns]
            if before is None:
                self._first_tokens.begin_reply(part)
            elif time_ns >= before[0]:
                self._gap_ms.add((time_ns - before[0]) / 1e6)
        return True

    def _end_reply(self, event: Any, turn: TurnState, _: int) -> None:
        self._first_tokens.end_reply(event, turn)

    def _count_missing_usage(self, turn: TurnState) -> None:
        counted, turn.note = turn.note or 0, turn.calls_without_usage
        self._calls_without_usage += turn.note - counted

    def _add_usage(self, usage: contexts.UsageContext, turn: TurnState, time_ns: int) -> None:
        model = self._models[_name_in(self._models, usage.model or turn.model or "(unknown)")]
        cost = self._prices.cost(usage, time_ns, turn.model)
        model.calls += 1
        model.usage.add(usage)
        model.cost += cost or 0
        model.unpriced_calls += cost is None

    def _add_decision(
        self, decision: contexts.GateDecisionContext, call: CallState, _: int
    ) -> None:
        self._verdicts[_name_in(self._verdicts, str(decision.verdict))] += 1

    def _tool(self, call: CallState) -> _Tool:
        tool = self._tools[_name_in(self._tools, call.tool)]
        if call.note is None:
            tool.calls, call.note = tool.calls + 1, _NO_RESULT
        return tool

    def _add_result(self, result: contexts.ToolPostContext, call: CallState, time_ns: int) -> None:
        if call.note is None and call.began_ns is not None:
            # It began before the time that is selected, so `audit` leaves it out too.
            return
        tool = self._tool(call)
        is_first = call.note is _NO_RESULT
        tool.errors += call.has_failed - (call.note is True)
        call.note = call.has_failed
        if is_first and call.duration_ms is not None:
            tool.duration_ms.add(call.duration_ms)

    def _count_run(self, run: RunState) -> None:
        if not run.note:
            return
        self._count_turns(run)
        self._outcomes["running" if run.was_given_up else run.outcome] += 1
        self._failed_runs += run.ended_ns is not None and run.outcome != "success"
        if run.duration_ms is not None:
            self._run_ms.add(run.duration_ms)
        if self._goes_on(run):
            self._given_up.remove(hash(run.id))
            self._outcomes["running"] -= 1
        if run.was_given_up:
            self._given_up.add(hash(run.id))

    def _count_ended(self) -> None:
        for run in self._ended:
            self._count_run(run)
        self._ended.clear()

    def _count_turns(self, run: RunState) -> None:
        for turn in run.turns:
            if turn.note is not None:
                self._count_missing_usage(turn)

    def _goes_on(self, run: RunState) -> bool:
        """Whether it is the rest of a run that was given up, and so is counted already."""
        return run.started_ns is None and hash(run.id) in self._given_up

    def report(self) -> dict[str, Any]:
        """What `stats --json` prints, of the events so far."""
        self._count_ended()
        kinds, outcomes, total = +self._kinds, dict(self._outcomes), _Model()
        for run in self.tracker.open.values():
            if run.note:
                self._count_turns(run)
                outcomes["running"] += not self._goes_on(run)
        models, tools = sorted(self._models.items()), sorted(self._tools.items())
        for _, model in models:
            total.usage.add(model.usage)
            total.calls += model.calls
            total.cost += model.cost
            total.unpriced_calls += model.unpriced_calls
        return {
            "events": kinds.total(),
            "first_ts": format_time(self._first_ns) if kinds else None,
            "last_ts": format_time(self._last_ns) if kinds else None,
            "seconds": (self._last_ns - self._first_ns) / 1e9 if kinds else None,
            "runs": sum(outcomes.values()),
            "failed_runs": self._failed_runs,
            "outcomes": outcomes,
            "turns": kinds["turn.start"],
            **{name: total.usage[name] or 0 for name in _TOKEN_FIELDS},
            "cost": total.report()["cost"],
            "unpriced_calls": total.unpriced_calls + self._calls_without_usage,
            "tool_calls": sum(tool.calls for _, tool in tools),
            "tool_errors": sum(tool.errors for _, tool in tools),
            "missed": self._missed,
            "truncated": self._truncated,
            "lost_producers": kinds["producer.lost"],
            "damaged_lines": 0,
            "run_duration_ms": self._run_ms.summary(),
            "first_token_ms": self._first_token_ms.summary(self._first_tokens.pending.values()),
            "token_gap_ms": self._gap_ms.summary(),
            "models": {name: model.report() for name, model in models},
            "tools": {
                name: {**vars(tool), "duration_ms": tool.duration_ms.summary()}
                for name, tool in tools
            },
            "verdicts": dict(sorted(self._verdicts.items())),
            "kinds": dict(sorted(kinds.items())),
        }
