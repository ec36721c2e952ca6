"""What each event of a run means for the client's answer, whatever the format.

The answer here is all that the client is sent for the run. "The fold" is the `RunTracker`, which
folds events into the state of runs, turns and calls.
"""

from __future__ import annotations

from typing import Any

from pyobserver.encoders.calls import Calls
from pyobserver.encoders.replies import (
    REPLY_BROKE_OFF,
    Incomplete,
    Replies,
    truncated,
)
from pyobserver.encoders.sub_agents import SubAgents
from pyobserver.encoders.writer import Finish, Writer, as_text, known
from pyobserver.events import contexts, values
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.stop_reasons import is_failure
from pyobserver.host.handles import INTERRUPTED
from pyobserver.runs import CallState, TurnState

# The providers' words, in lower case, for a reply that did not come to its natural end.
_LIMITS = dict.fromkeys(
    ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"),
    "length",
) | dict.fromkeys(
    (
        "content_filter",
        "refusal",
        "safety",
        "recitation",
        "blocklist",
        "prohibited_content",
        "spii",
    ),
    "content_filter",
)
_TURN_ENDED = "StreamError: the turn ended before its reply did"


class AnswerBuilder:
    """Gets each event after the tracker has folded it, and tells the writer what has changed."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.run = writer, writer.run
        self.calls, self.sub_agents = Calls(writer), SubAgents(writer)
        self.is_over = False
        self._replies = Replies(writer, self.calls.begin_reply)
        # The latest turn that had a response or ended, and the limit that stopped it, if any.
        self._limit: tuple[int, str | None] = (-1, None)
        writer.start()

    def add(self, seen: ObservedEvent, state: TurnState | CallState | None) -> None:
        event: Any = seen.event
        kind = type(event)
        try:
            # Events that were missed before the run's start cannot be this run's.
            if seen.missed and kind is not contexts.RunStartContext:
                raise _gap(max(seen.missed, self.run.missed))
            if kind is contexts.TextDeltaContext or kind is contexts.ThinkingDeltaContext:
                if seen.truncated:
                    raise truncated("a delta")
                is_text = kind is contexts.TextDeltaContext
                has_tokens = is_text and self.writer.wants_tokens and _has_tokens(event)
                if event.delta or has_tokens:
                    tokens = event if has_tokens else None
                    self._replies.add(event.turn, event.delta, not is_text, tokens)
                return
            if isinstance(state, CallState):
                if kind is contexts.ToolCallReceivedContext:
                    self.calls.receive(state, seen.truncated)
                elif kind is contexts.ToolPreContext:
                    self._replies.round_off(state.turn, by_call=True)
                self.calls.update(state)
            else:
                self.writer.model = (state and state.model) or self.writer.model
                self._add_to_turn(event, seen.truncated)
        except Incomplete as why:
            self.fail(why.code, why.error)
        else:
            self.review()

    def _add_to_turn(self, event: contexts.LoopEvent, is_truncated: bool) -> None:
        match event:
            case contexts.TurnStartContext():
                self.calls.await_reply(event.turn)
            case contexts.ResponseContext():
                is_whole = self._replies.respond(event, is_truncated)
                self.calls.respond(event, is_whole, is_truncated)
                self._limit = event.turn, _limit_of(event.stop_reason)
            case contexts.StreamContext():
                self._replies.round_off(event.turn)
            case contexts.StreamFailureContext():
                self._replies.break_off(event.turn, as_text(event.error))
            case contexts.AttemptResetContext():
                self._replies.reset(event.turn)
                self.calls.reset(event.turn)
                self._limit = event.turn, None
            case contexts.TurnEndContext():
                if event.success and is_failure(event.stop_reason):
                    self._replies.break_off(event.turn, REPLY_BROKE_OFF)
                elif event.success:
                    self._replies.round_off(event.turn)
                else:
                    self._replies.fail_turn(event.turn, as_text(event.error or _TURN_ENDED))
                if (limit := _limit_of(event.stop_reason)) or event.turn > self._limit[0]:
                    self._limit = event.turn, limit
            case contexts.UserEventContext():
                told = event.event
                if event.agent_id is not None:
                    told = values.SubAgent(event.agent_id, told)
                if data := self._data_of(told, event.call_id):
                    self.writer.show_data(*data)

    def _data_of(self, told: object, call_id: str) -> tuple[str, Any, bool] | None:
        """The name and value of a user event, and whether it matters only while the run lasts."""
        match told:
            case values.Progress(text):
                call = known(toolCallId=self.calls.client_id(str(call_id)) or None)
                return "progress", {**call, "text": text}, True
            case values.PartialResult(its_id, content, is_partial):
                call = {"toolCallId": self.calls.client_id(str(its_id))}
                return "partial-result", {**call, "content": content, "isPartial": is_partial}, True
            case values.Structured(name, data):
                return as_text(name), data, False
            case values.SubAgent(agent_id, inner) if its := self._data_of(inner, call_id):
                value = {"agentId": agent_id, "name": its[0], "value": its[1]}
                return "sub-agent-event", value, its[2]
        return None

    def review(self) -> None:
        """End the answer if the fold says that the run has ended, or has lost events."""
        run = self.run
        try:
            if run.missed:
                raise _gap(run.missed)
            if run.outcome == "success":
                self._finish()
            elif run.outcome != "running":
                unsaid = self._replies.error or "The run failed"
                if run.outcome == "cancelled":
                    unsaid = "The run was cancelled"
                self._replies.send_broken()
                raise Incomplete(run.outcome, as_text(run.error or unsaid))
        except Incomplete as why:
            self.fail(why.code, why.error)

    def _finish(self) -> None:
        if self.run.started_ns is None:
            raise Incomplete("missed", "EventsLost: the events begin after the run's start")
        if error := self._replies.error:
            self._replies.send_broken()
            raise Incomplete("failure", error)
        if is_failure(self.run.stop_reason):
            raise Incomplete("failure", REPLY_BROKE_OFF)
        is_paused, requested = self.run.stop_reason == INTERRUPTED, self.calls.requested()
        limit = _limit_of(self.run.stop_reason) or self._limit[1]
        self._replies.close_all()
        waiting = self.calls.settle(is_paused)
        self.sub_agents.settle(is_last=True)
        reason = limit or ("tool_calls" if requested else "stop")
        self.writer.finish(Finish(reason, is_paused, requested, waiting))
        self.is_over = True

    def fail(self, code: str, error: str) -> None:
        self.calls.settle(is_paused=False)
        self.sub_agents.settle(is_last=True)
        self.writer.fail(code, error)
        self.is_over = True


def _has_tokens(delta: contexts.TextDeltaContext) -> bool:
    return bool(delta.token_ids or delta.logprobs)


def _limit_of(stop_reason: object) -> str | None:
    return _LIMITS.get(str(stop_reason).lower())


def _gap(count: int) -> Incomplete:
    return Incomplete("missed", f"EventsLost: events were missed while the run was open ({count})")
