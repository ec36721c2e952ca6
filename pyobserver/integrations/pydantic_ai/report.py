"""Turns the requests, events and result of one pydantic-ai run into ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from pydantic_ai import DeferredToolRequests, exceptions, messages
from pydantic_ai.models import Model
from pydantic_ai.output import PendingModelResponse

from pyobserver import Cancelled, CompactedContext, PreCompactionContext
from pyobserver.integrations._agent_run import AgentModelCall, AgentRun
from pyobserver.integrations._common import harmless, query_in
from pyobserver.integrations._model_call import is_cancellation
from pyobserver.integrations._provider_reply import ProviderReply
from pyobserver.integrations.pydantic_ai.model_call import PydanticModelCall
from pyobserver.integrations.pydantic_ai.request import arguments_of
from pyobserver.tools import ToolGate

DEFERRALS = (exceptions.ApprovalRequired, exceptions.CallDeferred)
_EVENT_FIELDS = {field.name for field in dataclasses.fields(messages.CustomEvent)}


class Report:
    """Reads the framework's objects for one run."""

    def __init__(self, agent: AgentRun, requests: bool) -> None:
        self.agent = agent
        self.token = agent.run.cancel_token
        self.gates: list[ToolGate] = []
        self._requests = requests
        self._call: PydanticModelCall | None = None
        self._output_call_id = ""
        self._is_pausing = False

    @harmless
    def ask(
        self, model: Model, history: list[messages.ModelMessage], settings: Any, parameters: Any
    ) -> PydanticModelCall:
        last = history[-1] if history else None
        if self._call and self._call.is_queued and isinstance(last, messages.ModelResponse):
            self._call.poll()
            return self._call
        self._leave_queued_call()
        parts = last.parts if last else ()
        self._settle(parts)
        prompts = (part.content for part in parts if isinstance(part, messages.UserPromptPart))
        names = [one.model_name for one in getattr(model, "models", [model])]  # of a FallbackModel
        asked = self.agent.ask(query_in(next(prompts, "")), names[0], len(history))
        advisors = (tool.model for tool in parameters.native_tools if tool.kind == "advisor")
        self._call = PydanticModelCall(self.agent, asked, names, next(advisors, ""))
        if self._requests:
            self._report_request(asked, history, settings, parameters)
        return self._call

    @harmless
    def _report_request(self, asked: AgentModelCall, *given: Any) -> None:
        asked.turn.request(**arguments_of(*given) | {"model": asked.model})

    def _leave_queued_call(self) -> None:
        if self._call and self._call.is_queued:
            self.agent.answered(self._call.asked, ProviderReply(is_queued=True))

    @harmless
    def see(self, event: Any) -> None:
        agent = self.agent
        # Any later event shows that the calls are being handled within the run.
        self._is_pausing = isinstance(event, messages.DeferredToolRequestsEvent)
        if isinstance(event, messages.PartDeltaEvent):
            self._see_piece(event.delta, getattr(event.delta, "content_delta", ""))
        elif isinstance(event, messages.PartStartEvent):
            self._see_piece(event.part, getattr(event.part, "content", ""))
        elif isinstance(event, messages.ToolResultEvent):
            self._settle([event.part])
        elif isinstance(event, messages.FinalResultEvent):
            self._output_call_id = event.tool_call_id or ""
        elif isinstance(event, messages.CustomEvent):
            data = {name: value for name, value in vars(event).items() if name not in _EVENT_FIELDS}
            agent.custom(event.name, data, agent.find(event.tool_call_id or ""))
        elif isinstance(event, messages.CompactionStartEvent):
            agent.run.emit(PreCompactionContext(event.tokens_before, reason=event.reason))
        elif isinstance(event, messages.CompactionEndEvent):
            agent.run.emit(CompactedContext(event.tokens_before, None, reason=event.record.reason))

    def _see_piece(self, piece: object, content: Any) -> None:
        if self._call:
            asked = self._call.asked
            asked.note_token()
            if isinstance(piece, messages.TextPartDelta | messages.TextPart):
                asked.text(content)
            elif isinstance(piece, messages.ThinkingPartDelta | messages.ThinkingPart):
                asked.thinking(content)

    def note_error(self, call: messages.ToolCallPart, error: Exception) -> None:
        if isinstance(error, Cancelled) and self.token.cancelled:
            return
        if not isinstance(error, DEFERRALS) and (known := self.agent.find(call.tool_call_id)):
            known.note_error(error)

    def _settle(self, parts: Iterable[object]) -> None:
        """Take the results of calls that ran no tool: refused, unknown, or the run's output."""
        for part in parts:
            if isinstance(part, messages.ToolReturnPart):
                call = self.agent.find(part.tool_call_id)
                self.agent.end_tool(call, part.content, part.outcome != "success")

    def abort(self, error: BaseException) -> None:
        """A reader that leaves the stream at the deferred calls has only taken the pause."""
        self.agent.is_interrupted = self._is_pausing and is_cancellation(error)
        self.agent.end(None if self.agent.is_interrupted else error)

    def finish(self, result: Any) -> None:
        self._read_result(result)
        self.agent.end()

    @harmless
    def _read_result(self, result: Any) -> None:
        self._leave_queued_call()
        pauses = DeferredToolRequests | PendingModelResponse
        self.agent.is_interrupted = isinstance(result.output, pauses)
        for message in result.all_messages()[-1:]:
            self._settle(message.parts)
        if not self.agent.is_interrupted:
            # `run_stream` answers its last calls in a copy of the history, and with no events.
            self.agent.end_tool(self.agent.find(self._output_call_id), "Final result processed.")
            for call in self.agent.open_calls():
                self.agent.give_up(call, "Unanswered: the run already had its output")
