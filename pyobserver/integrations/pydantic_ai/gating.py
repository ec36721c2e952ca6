"""A gate before the tools of pydantic-ai."""

from __future__ import annotations

from typing import Any, NoReturn

from pydantic_ai import RunContext, exceptions, messages

from pyobserver import ToolCall
from pyobserver.integrations._agent_run import AgentRun
from pyobserver.integrations._common import parsed_input, text_of
from pyobserver.integrations._gating import refusal_of
from pyobserver.tools import Answer, FrameworkCall, Question, ToolGate


def call_in(part: messages.ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_call_id, part.tool_name, parsed_input(part.args))


async def refusal_in(
    ctx: RunContext[Any], gated: FrameworkCall, gates: list[ToolGate], call: ToolCall
) -> str | None:
    """None if the tool may run. Raises `ApprovalRequired` to ask."""
    answer = None
    if ctx.tool_call_approved:
        answer = Answer(True, by=getattr(ctx, "_answered_by", None) or "")
    return await refusal_of(gated, gates, call, _pause, answer)


def _pause(question: Question) -> NoReturn:
    raise exceptions.ApprovalRequired(metadata={"reason": question.reason})


async def record_rejection(
    ctx: RunContext[Any], agent: AgentRun, gates: list[ToolGate], event: object
) -> None:
    """A call that was rejected during the pause reaches no hook, and only its result shows it."""
    part = event.part if isinstance(event, messages.ToolResultEvent) else None
    if not isinstance(part, messages.ToolReturnPart) or part.outcome != "denied":
        return
    replies = (one for one in reversed(ctx.messages) if isinstance(one, messages.ModelResponse))
    asked = (one for reply in replies for one in reply.tool_calls)
    if found := next((one for one in asked if one.tool_call_id == part.tool_call_id), None):
        call = call_in(found)
        started = agent.start_tool(call.call_id, call.name, call.input)
        by = getattr(part, "answered_by", None) or ""
        await refusal_of(started.gated, gates, answer=Answer(False, by, text_of(part.content)))
