"""The spans of one run: its own, its model calls and its tool calls."""

from __future__ import annotations

import dataclasses
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span

import pyobserver
from pyobserver import ObservedEvent
from pyobserver.integrations.otel import names, values
from pyobserver.integrations.otel.instruments import Instruments
from pyobserver.integrations.otel.model_call import ModelCall, Report
from pyobserver.integrations.otel.values import Attributes, Failure
from pyobserver.runs import CallState, RunState

_MAX_OPEN = 1024
END_UNSEEN = Failure("EndUnseen", "its end never reached the observer")
# Free text, which may quote a prompt or a tool's input.
_CONTENT_FIELDS = {"data", "pattern", "reason"}
_FIELDS_TOLD_ELSEWHERE = {"run_id", "time_ns", "session_id"}


class RunTrace:
    """`span` records nothing for events outside any run, or that come after their run's end."""

    def __init__(self, to: Instruments, span: Span, common: Attributes, start_ns: int) -> None:
        self.span = span
        self.latest_ns = start_ns
        self._to, self._common = to, common
        self._parent = trace.set_span_in_context(span) if span.get_span_context().is_valid else None
        self._calls: dict[int | None, ModelCall] = {}
        self._tools: dict[CallState, Span] = {}

    def add(self, seen: ObservedEvent, part: Any) -> None:
        event, time_ns = seen.event, seen.time_ns
        if time_ns > self.latest_ns:
            self.latest_ns = time_ns
        match event:
            case pyobserver.TextDeltaContext() | pyobserver.ThinkingDeltaContext():
                call = self._calls.get(event.turn)
                if call is None or call.ended_ns is not None:
                    call = self._next_call(event.turn, time_ns)
                call.add_delta(event, time_ns, self._to.content)
            case pyobserver.TurnStartContext():
                query = values.content(event.query) if self._to.content and event.query else ""
                call = self._next_call(event.turn, time_ns)
                call.earliest_ns, call.query = time_ns, query
            case pyobserver.TurnEndContext():
                self._end_call(event.turn, time_ns, failure_of(event.success, event))
            case pyobserver.AttemptResetContext():
                self._retry(event.turn, time_ns)
                self._note(self.span, seen)
            case pyobserver.ToolPreContext():
                self._start_tool(part, event.input, time_ns)
            case pyobserver.ToolPostContext():
                self._end_tool(part, event, time_ns)
            case pyobserver.GateDecisionContext():
                if span := self._tools.get(part):
                    span.set_attribute(names.VERDICT, values.text(event.verdict))
                self._note(span or self.span, seen)
            case _ if isinstance(event, Report):
                call = self._calls.get(event.turn)
                if call is None or call.has(event):
                    call = self._next_call(event.turn, time_ns)
                call.add_report(event, time_ns, self._to.content)
            case _:
                self._note(self.span, seen)

    def _next_call(self, turn: int | None, time_ns: int) -> ModelCall:
        before = self._end_call(turn, time_ns, None)
        if len(self._calls) >= _MAX_OPEN:
            self._end_call(next(iter(self._calls)), time_ns, END_UNSEEN)
        call = ModelCall(None)
        if before is not None:
            call.earliest_ns, call.query = before.next_earliest_ns or before.latest_ns, before.query
        self._calls[turn] = call
        return call

    def _retry(self, turn: int, time_ns: int) -> None:
        call = self._calls.get(turn)
        if call is not None and call.latest_ns is not None and call.ended_ns is None:
            call.failure = Failure("AttemptReset", "the call was given up and tried again")
        self._next_call(turn, time_ns).earliest_ns = time_ns

    def _end_call(
        self, turn: int | None, time_ns: int, failure: Failure | None
    ) -> ModelCall | None:
        """`failure` is the turn's. It is also the call's, unless that was over before."""
        if (call := self._calls.pop(turn, None)) is None:
            return None
        end_ns = call.ended_ns or call.latest_ns
        if failure is not None and not call.is_over:
            call.failure, end_ns = failure, time_ns
        if end_ns is not None:
            common = self._common | values.attributes({names.TURN: turn})
            call.write(self._to, self._parent, common, end_ns)
        return call

    def _start_tool(self, tool: CallState, given: object, time_ns: int) -> None:
        # Its span was made when its result was read, which came first.
        if tool.note:
            return
        if len(self._tools) >= _MAX_OPEN:
            self._close_tool(next(iter(self._tools)), time_ns, END_UNSEEN)
        if call := self._calls.get(tool.turn):
            call.has_led_to_tool = True
        attributes = self._common | values.attributes(
            {
                names.GEN_AI_OPERATION_NAME: names.EXECUTE_TOOL,
                names.GEN_AI_TOOL_NAME: tool.tool,
                names.GEN_AI_TOOL_CALL_ID: tool.call_id,
                names.TURN: tool.turn,
            }
        )
        if self._to.content and given is not None:
            attributes[names.GEN_AI_TOOL_CALL_ARGUMENTS] = values.content(given)
        name, tool.note = f"{names.EXECUTE_TOOL} {values.text(tool.tool)}", True
        self._tools[tool] = self._to.tracer.start_span(
            name, self._parent, attributes=attributes, start_time=time_ns
        )

    def _end_tool(self, tool: CallState, event: pyobserver.ToolPostContext, time_ns: int) -> None:
        if not tool.note:
            start_ns = max(time_ns - (values.nanoseconds(event.duration_ms) or 0), 0)
            self._start_tool(tool, None, start_ns)
            self._tools[tool].set_attribute(names.START_UNSEEN, True)
        if (span := self._tools.get(tool)) is None:
            return
        if self._to.content and event.output is not None:
            span.set_attribute(names.GEN_AI_TOOL_CALL_RESULT, values.content(event.output))
        failure = Failure.of_tool(event.output, self._to.content) if tool.has_failed else None
        self._close_tool(tool, time_ns, failure)
        if call := self._calls.get(event.turn):
            call.tool_ended(time_ns)

    def _close_tool(self, tool: CallState, time_ns: int, failure: Failure | None) -> None:
        span, outcome = self._tools.pop(tool), tool.outcome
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
            if one.name not in _FIELDS_TOLD_ELSEWHERE
            and (self._to.content or one.name not in _CONTENT_FIELDS)
        }
        data = fields.pop("data", None)
        attributes = values.attributes({f"pyobserver.{key}": fields[key] for key in fields})
        if data is not None:
            attributes["pyobserver.data"] = values.content(data)
        span.add_event(str(seen.kind), attributes, seen.time_ns)

    def unfinished(self) -> list[object]:
        own = [self] if self.span.is_recording() else []
        return [*own, *self._calls.values(), *self._tools]

    def end_tools(self, time_ns: int, failure: Failure, producer: str | None = None) -> None:
        for tool in list(self._tools):
            if producer in (None, tool.producer):
                self._close_tool(tool, time_ns or self.latest_ns, failure)

    def end(self, time_ns: int, failure: Failure | None) -> None:
        time_ns = max(time_ns, self.latest_ns)
        self.end_tools(time_ns, failure or END_UNSEEN)
        for turn in list(self._calls):
            self._end_call(turn, time_ns, failure)
        values.end_span(self.span, time_ns, failure)


def failure_of(success: bool, end: RunState | pyobserver.TurnEndContext) -> Failure | None:
    """Being cancelled is no error."""
    if success or (end.stop_reason == "cancelled" and not end.error):
        return None
    return Failure.of(end.error)
