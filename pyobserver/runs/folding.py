"""What an event does to the turns and calls of its run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyobserver.events import contexts
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.values import ToolCall
from pyobserver.host.handles import UNFINISHED
from pyobserver.runs import calls
from pyobserver.runs.calls import CallIndex, CallState, Step
from pyobserver.runs.requests import Request
from pyobserver.runs.state import RunState
from pyobserver.runs.turns import TURN_STEPS, Settings, TurnState
from pyobserver.runs.usage import as_amount, elapsed_ms

CALL_STAGES: dict[type, int] = {
    contexts.ToolCallReceivedContext: calls.RECEIVED,
    contexts.ToolPreContext: calls.STARTED,
    contexts.GateDecisionContext: calls.RULED,
    contexts.ToolPostContext: calls.FINISHED,
}
# The bounds on a run without history. Calls that are over stay a while, for a late event.
_MAX_TURNS = 1024
_MAX_OPEN_CALLS = 50_000
_KEPT_CALLS = 4096
_KEPT_DECISIONS = 16
_KEPT_WHEN_SHED = 16


class Folding:
    """Events are joined by `seen`. States take their values from `shown`, which may be redacted."""

    def __init__(
        self, settings: Settings, on_call: Callable[[RunState, CallState], object] | None
    ) -> None:
        self._settings, self._on_call = settings, on_call
        self._keep, self._history = settings.keep, settings.history

    def turn(self, run: RunState, index: int) -> TurnState:
        if (turn := run._turns.get(index)) is None:
            if not self._history and len(run._turns) >= _MAX_TURNS:
                self._forget_turn(run, next(iter(run._turns)))
            turn = run._turns.setdefault(index, TurnState(index, self._settings))
        return turn

    def _forget_turn(self, run: RunState, index: int) -> None:
        run._forgotten = run._forgotten or TurnState(-1, self._settings)
        run._forgotten._absorb(run._turns.pop(index))

    def shed(self, run: RunState) -> None:
        run.metadata = run._request = None
        trim_calls(run, _KEPT_WHEN_SHED)
        for call in (kept := set(run.calls)):
            call.input = call.output = None
            del call.decisions[:-_KEPT_DECISIONS]
        for place, turn in enumerate(reversed(run.turns)):
            turn._shed()
            turn.calls = [call for call in turn.calls if call in kept]
            if place >= (_KEPT_WHEN_SHED if turn._is_over else _MAX_TURNS):
                self._forget_turn(run, turn.index)

    def add_to_turn(self, run: RunState, seen: ObservedEvent, shown: Any) -> TurnState:
        event: Any = seen.event
        turn = run._turns.get(event.turn) or self.turn(run, event.turn)
        TURN_STEPS[type(event)](turn, shown, seen.time_ns)
        if type(event) is contexts.ResponseContext:
            for asked, its in zip(event.tool_calls, shown.tool_calls, strict=False):
                if isinstance(asked, ToolCall) and isinstance(its, ToolCall):
                    names = asked.call_id, asked.name, its.call_id, its.name
                    call = self._join(run, seen, calls.ASKED, asked.input, *names)
                    self._take_input(call, its.input)
        elif type(event) is contexts.RequestContext and self._keep and self._history:
            previous, missed = run._request, run.missed
            is_in_sight = missed == previous.missed if previous else run.started_ns and not missed
            request = Request(shown, self._keep, previous, not is_in_sight, missed)
            turn._requests += (request,)
            # Nothing can be built on a request whose values were cut.
            request.missed -= seen.truncated
            run._request = request
        return turn

    def add_to_call(self, run: RunState, seen: ObservedEvent, shown: Any) -> CallState:
        event: Any = seen.event
        stage = CALL_STAGES[type(event)]
        names = event.call_id, event.tool, shown.call_id, shown.tool
        if stage == calls.RULED:
            verdict = str(event.verdict)
            call = self._join(run, seen, calls.VERDICT_STAGES.get(verdict, stage), verdict, *names)
            call._verdict = verdict
            call.decisions.append(shown)
            if not self._history:
                del call.decisions[:-_KEPT_DECISIONS]
        elif stage == calls.FINISHED:
            call = self._join(run, seen, stage, None, *names)
            # The first result stands, unless it was made up.
            if call.is_error is None or call.stop_reason is not None:
                call.output = self._keep(shown.output) if self._keep else None
                call.is_error, call.stop_reason = bool(shown.is_error), event.stop_reason
                call.duration_ms = call._reported_ms = as_amount(shown.duration_ms)
                # Where the result is all that was seen, the call began with it.
                if call.duration_ms is None and call.began_ns != seen.time_ns:
                    call.duration_ms = elapsed_ms(call.began_ns, seen.time_ns)
        else:
            call = self._join(run, seen, stage, event.input, *names)
            self._take_input(call, shown.input)
        return call

    def _take_input(self, call: CallState, shown: object) -> None:
        if shown is not None and self._keep:
            call.input = self._keep(shown)

    def _join(
        self, run: RunState, seen: ObservedEvent, stage: int, detail: Any, *names: object
    ) -> CallState:
        call_id, tool, shown_id, shown_tool = map(str, names)
        turn, time_ns = seen.turn, seen.time_ns
        if stage & calls.REQUESTED and detail is not None:
            detail = calls.fingerprint(detail)
        follows_loss = bool(self._settings.losses and run.missed)
        key = call_id or f"\0{tool}"
        step = Step(stage, key, call_id, tool, turn, time_ns, detail, follows_loss)
        index = run._index = run._index or CallIndex()
        if is_new := (call := index.find(step)) is None:
            call = CallState(shown_id, shown_tool, turn, seen.producer, _key=key, _tool=tool)
            call._cut_short = "" if run.outcome == "running" else UNFINISHED
            run.calls.append(call)
            index.add(call)
        assert call is not None
        if turn is not None and (is_new or call.turn is None):
            call.turn = turn
            if self._history:
                self.turn(run, turn).calls.append(call)
        if stage == calls.STARTED or (call.began_ns is None and not stage & calls.REQUESTED):
            call.began_ns, call.producer = min(time_ns, call.began_ns or time_ns), seen.producer
        if stage & calls.REQUESTED and detail is not None:
            call._input = detail
        call._stages |= stage
        call._latest_ns = max(call._latest_ns, time_ns)
        if is_new and self._on_call:
            self._on_call(run, call)
        if not self._history and len(run.calls) > run._trim_at + 2 * _KEPT_CALLS:
            trim_calls(run, _KEPT_CALLS)
        return call


def trim_calls(run: RunState, newest: int) -> None:
    """Forget all but the newest calls, and those whose result is still to come."""
    if len(run.calls) > newest:
        awaited = [call for call in run.calls[:-newest] if call.is_error is None]
        for call in awaited[:-_MAX_OPEN_CALLS]:
            call._cut_short = UNFINISHED
        run.calls = awaited[-_MAX_OPEN_CALLS:] + run.calls[-newest:]
        run._index, run._trim_at = CallIndex(run.calls), len(run.calls)
