"""The spans of one run: its own, its model calls and its tool calls."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.trace import Span

import pyobserver
from pyobserver import ObservedEvent
from pyobserver.integrations.otel import names, values
from pyobserver.integrations.otel.chat_span import ChatSpan, Report
from pyobserver.integrations.otel.instruments import Instruments
from pyobserver.integrations.otel.values import Attributes, Failure
from pyobserver.runs import CallState, RunState

_MAX_OPEN = 1024
END_UNSEEN = Failure("EndUnseen", "its end never reached the observer")
# Only fields that are named here are exported, so that a new one cannot leak.
_PLAIN_FIELDS = frozenset(
    {
        *("turn", "attempt", "call_id", "tool", "verdict", "rule", "actor", "surface"),
        *("args_digest", "tokens_before", "tokens_after", "from_model", "to_model", "budget"),
        *("used", "limit", "repetitions", "similarity", "action", "effect_id", "family", "layer"),
        *("name", "error", "decided_by"),
    }
)
# Free text, which may quote a prompt or a tool's input.
_CONTENT_FIELDS = frozenset({"data", "pattern", "reason"})


class _ToolSpan(NamedTuple):
    span: Span
    start_ns: int


class RunTrace:
    """`span` records nothing for events outside any run, or that come after their run's end."""

    def __init__(self, to: Instruments, span: Span, common: Attributes, start_ns: int) -> None:
        self.span = span
        self.latest_ns = start_ns
        self._to, self._common = to, common
        self._parent = trace.set_span_in_context(span) if span.get_span_context().is_valid else None
        self._chats: dict[int | None, ChatSpan] = {}
        self._tools: dict[CallState, _ToolSpan] = {}
        self._model_calls = self._tool_calls = 0

    def add(self, seen: ObservedEvent, part: Any) -> None:
        event, time_ns = seen.event, seen.time_ns
        if time_ns > self.latest_ns:
            self.latest_ns = time_ns
        match event:
            case pyobserver.TextDeltaContext() | pyobserver.ThinkingDeltaContext():
                chat = self._chats.get(event.turn)
                if chat is None or chat.ended_ns is not None:
                    chat = self._next_chat(event.turn, time_ns)
                chat.add_delta(event, time_ns, self._to.content)
            case pyobserver.TurnStartContext():
                query = values.content(event.query) if self._to.content and event.query else ""
                chat = self._next_chat(event.turn, time_ns)
                chat.earliest_ns, chat.query = time_ns, query
            case pyobserver.RequestContext():
                chat = self._chats.get(event.turn)
                if chat is None or chat.ended_ns is not None:
                    chat = self._next_chat(event.turn, time_ns)
                chat.add_request(event.model)
            case pyobserver.TurnEndContext():
                failure = failure_of(RunState.outcome_of(event), event.error)
                self._end_chat(event.turn, time_ns, failure)
            case pyobserver.AttemptResetContext():
                self._retry(event.turn, time_ns)
                self._note(self.span, seen)
            case pyobserver.ToolPreContext():
                self._start_tool(part, event.input, time_ns)
            case pyobserver.ToolPostContext():
                self._end_tool(part, event, time_ns)
            case pyobserver.GateDecisionContext():
                if tool := self._tools.get(part):
                    tool.span.set_attribute(names.VERDICT, values.text(event.verdict))
                self._note(tool.span if tool else self.span, seen)
            case _ if isinstance(event, Report):
                chat = self._chats.get(event.turn)
                if chat is None or chat.has(event):
                    follows_reply = chat is not None and (
                        chat.has_just_ended or chat.is_further_bill
                    )
                    chat = self._next_chat(event.turn, time_ns)
                    chat.is_further_bill = follows_reply
                chat.add_report(event, time_ns, self._to.content)
            case _:
                self._note(self.span, seen)

    def _next_chat(self, turn: int | None, time_ns: int) -> ChatSpan:
        before = self._end_chat(turn, time_ns, None)
        if len(self._chats) >= _MAX_OPEN:
            self._end_chat(next(iter(self._chats)), time_ns, END_UNSEEN)
        chat = ChatSpan(None)
        if before is not None:
            chat.earliest_ns, chat.query = before.next_earliest_ns or before.latest_ns, before.query
        self._chats[turn] = chat
        return chat

    def _retry(self, turn: int, time_ns: int) -> None:
        chat = self._chats.get(turn)
        if chat is not None and chat.latest_ns is not None and chat.ended_ns is None:
            chat.failure = Failure("AttemptReset", "the call was given up and tried again")
        self._next_chat(turn, time_ns).earliest_ns = time_ns

    def _end_chat(self, turn: int | None, time_ns: int, failure: Failure | None) -> ChatSpan | None:
        """`failure` is the turn's. The call shares it, unless the call had already ended."""
        if (chat := self._chats.pop(turn, None)) is None:
            return None
        end_ns = chat.ended_ns or chat.latest_ns
        if failure is not None and not chat.is_over:
            chat.failure, end_ns = failure, time_ns
        if end_ns is not None:
            common = self._common | values.attributes({names.TURN: turn})
            chat.write(self._to, self._parent, common, end_ns)
            self._model_calls += not chat.is_further_bill
        return chat

    def _start_tool(self, tool: CallState, given: object, time_ns: int) -> None:
        # If its result was read before its start, it has had its span already.
        if tool.note:
            return
        if len(self._tools) >= _MAX_OPEN:
            self._close_tool(next(iter(self._tools)), time_ns, END_UNSEEN)
        if chat := self._chats.get(tool.turn):
            chat.has_led_to_tool = True
        attributes = self._common | values.attributes(
            {
                names.GEN_AI_OPERATION_NAME: names.EXECUTE_TOOL,
                names.GEN_AI_AGENT_NAME: self._to.agent_name,
                names.GEN_AI_TOOL_NAME: tool.tool,
                names.GEN_AI_TOOL_CALL_ID: tool.call_id,
                names.TURN: tool.turn,
            }
        )
        if self._to.content and given is not None:
            attributes[names.GEN_AI_TOOL_CALL_ARGUMENTS] = values.content(given)
        name, tool.note = f"{names.EXECUTE_TOOL} {values.text(tool.tool)}", True
        span = self._to.tracer.start_span(
            name, self._parent, attributes=attributes, start_time=time_ns
        )
        self._tools[tool] = _ToolSpan(span, time_ns)
        self._tool_calls += 1

    def _end_tool(self, tool: CallState, event: pyobserver.ToolPostContext, time_ns: int) -> None:
        if not tool.note:
            start_ns = max(time_ns - (values.nanoseconds(event.duration_ms) or 0), 0)
            self._start_tool(tool, None, start_ns)
            self._tools[tool].span.set_attribute(names.START_UNSEEN, True)
        if tool not in self._tools:
            return
        span, start_ns = self._tools[tool]
        if self._to.content and event.output is not None:
            span.set_attribute(names.GEN_AI_TOOL_CALL_RESULT, values.content(event.output))
        failure = Failure.of_tool(event.output, self._to.content) if tool.has_failed else None
        self._close_tool(tool, time_ns, failure)
        if tool.outcome != "waiting":  # a paused call is measured in the run that resumes it
            self._to.measure_tool(tool.tool, max(time_ns - start_ns, 0), failure)
        if chat := self._chats.get(event.turn):
            chat.tool_ended(time_ns)

    def _close_tool(self, tool: CallState, time_ns: int, failure: Failure | None) -> None:
        span, outcome = self._tools.pop(tool).span, tool.outcome
        span.set_attribute(names.OUTCOME, outcome)
        is_paused = outcome == "waiting" and tool.is_over
        values.end_span(span, max(time_ns, tool.began_ns or 0), None if is_paused else failure)

    def _note(self, span: Span, seen: ObservedEvent) -> None:
        if not span.is_recording():
            return
        event: Any = seen.event
        fields = {
            one.name: getattr(event, one.name)
            for one in dataclasses.fields(event)
            if one.name in _PLAIN_FIELDS or (self._to.content and one.name in _CONTENT_FIELDS)
        }
        data = fields.pop("data", None)
        attributes = values.attributes({f"pyobserver.{key}": fields[key] for key in fields})
        if data is not None:
            attributes["pyobserver.data"] = values.content(data)
        span.add_event(str(seen.kind), attributes, seen.time_ns)

    def unfinished(self) -> list[object]:
        own = [self] if self.span.is_recording() else []
        return [*own, *self._chats.values(), *self._tools]

    def end_tools(self, time_ns: int, failure: Failure, producer: str | None = None) -> None:
        for tool in list(self._tools):
            if producer in (None, tool.producer):
                self._close_tool(tool, time_ns or self.latest_ns, failure)

    def end(self, time_ns: int, failure: Failure | None) -> None:
        time_ns = max(time_ns, self.latest_ns)
        self.end_tools(time_ns, failure or END_UNSEEN)
        for turn in list(self._chats):
            self._end_chat(turn, time_ns, failure)
        values.end_span(self.span, time_ns, failure)

    def measure(self, start_ns: int, end_ns: int, failure: Failure | None) -> None:
        """Record the metrics of a run whose start and end were both seen. Call it after `end`."""
        duration_ns = max(end_ns - start_ns, 0)
        self._to.measure_run(duration_ns, self._model_calls, self._tool_calls, failure)


def failure_of(outcome: str, error: str | None) -> Failure | None:
    """Being cancelled is no error."""
    return None if outcome in ("success", "cancelled") else Failure.of(error)
