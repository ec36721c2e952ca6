"""A gate before the tools of pydantic-ai.

An approval names only a call, and the history is all that outlives a pause. So the reply that made
the call keeps, in its `metadata`, which question was put and which have had a yes.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

from pydantic_ai import RunContext, ToolDefinition, exceptions, messages
from pydantic_core import to_jsonable_python

from pyobserver import ToolCall
from pyobserver.integrations._agent_run import AgentRun
from pyobserver.integrations._claims import setting
from pyobserver.integrations._common import parsed_input, text_of
from pyobserver.integrations._gating import question_ids, record_no, refusal_of
from pyobserver.integrations._model_call import INTERRUPTED
from pyobserver.integrations._provider_reply import qualified
from pyobserver.tools import Answer, Question, ToolGate
from pyobserver.tools.framework_call import FrameworkCall

_NOTES = "pyobserver_questions"
_under_way: ContextVar[tuple[Judging, ...]] = ContextVar("pyobserver_judging", default=())


def call_in(part: messages.ToolCallPart) -> ToolCall:
    return ToolCall(part.tool_call_id, part.tool_name, parsed_input(part.args))


def announced(part: messages.ToolCallPart) -> ToolCall:
    """The call as events name it. A policy gets the tool's own name, without the namespace."""
    return qualified(call_in(part), (part.provider_details or {}).get("namespace"))


def _call_to_run(part: messages.ToolCallPart, tool: ToolDefinition, args: Any) -> ToolCall:
    """The arguments that the tool is to get, in the form in which a model sends them."""
    given = to_jsonable_python(args, serialize_unknown=True)
    fields = tool.parameters_json_schema.get("properties") or {}
    if len(given) == 1:
        # If a tool's only parameter is an object, the model sends that object's fields directly.
        ((name, value),) = given.items()
        if fields and isinstance(value, dict) and (name not in fields or set(value) == set(fields)):
            given = value
    sent = part.args_as_dict()
    for name, schema in fields.items():
        has_default = isinstance(schema, dict) and "default" in schema
        if name not in sent and has_default and given.get(name) == schema["default"]:
            given.pop(name, None)
    return ToolCall(part.tool_call_id, part.tool_name, given)


@dataclass
class Judging:
    """One pass of a call. It is judged before any hook, and again if a hook changes its input."""

    ctx: RunContext[Any]
    part: messages.ToolCallPart
    tool: ToolDefinition
    gated: FrameworkCall
    gates: list[ToolGate]
    on_refusal: Callable[[str], None] | None = None
    _judged: ToolCall | None = None

    async def check(self, args: Any) -> None:
        """Returns only if the tool may run with these arguments."""
        if not self.gates or (call := _call_to_run(self.part, self.tool, args)) == self._judged:
            return
        if self._judged is not None:
            self.gated.conclude(None, INTERRUPTED)  # the input that was let through never runs
        # The capability of another host has gates of its own, and their questions are others.
        outer = itertools.takewhile(lambda one: one is not self, _judgings_of(self.ctx, self.part))
        first_place = sum(len(one.gates) for one in outer)
        refusal = await _refusal_in(self.ctx, self.gated, self.gates, call, first_place)
        if refusal is not None:
            if self.on_refusal:
                self.on_refusal(refusal)
            # `SkipToolExecution` would read as a success.
            raise exceptions.ToolFailed(refusal)
        self._judged = call

    def during_hooks(self) -> contextlib.AbstractContextManager[None]:
        return setting(_under_way, (*_under_way.get(), self))


async def check_again(ctx: RunContext[Any], part: messages.ToolCallPart, args: Any) -> None:
    for one in _judgings_of(ctx, part):
        await one.check(args)


def _judgings_of(ctx: RunContext[Any], part: messages.ToolCallPart) -> list[Judging]:
    subject = ctx.run_id, part.tool_call_id
    return [one for one in _under_way.get() if (one.ctx.run_id, one.part.tool_call_id) == subject]


async def _refusal_in(
    ctx: RunContext[Any],
    gated: FrameworkCall,
    gates: list[ToolGate],
    call: ToolCall,
    first_place: int,
) -> str | None:
    """None if the tool may run. Raises `ApprovalRequired` to ask."""
    reply = _reply_with(ctx, call.call_id)
    notes = _notes_in(reply).get(call.call_id, {}) if ctx.tool_call_approved else {}
    approved_by = dict(notes.get("approved_by", {}))
    if pending := notes.get("pending"):
        approved_by[pending] = getattr(ctx, "_answered_by", None) or ""

    def note(pending: str | None) -> None:
        if reply is not None:
            place = question_ids(gates, call, first_place).index(pending) if pending else 0
            ours = {call.call_id: {"pending": pending, "gate": place, "approved_by": approved_by}}
            reply.metadata = (reply.metadata or {}) | {_NOTES: _notes_in(reply) | ours}

    def pause(asked: str, question: Question) -> NoReturn:
        note(asked)
        raise exceptions.ApprovalRequired(metadata={"reason": question.reason, "input": call.input})

    if pending:
        note(None)  # the next pause may be the tool's own
    answers = {asked: Answer(True, by) for asked, by in approved_by.items()}
    return await refusal_of(gated, gates, call, pause, answers, first_place)


def _reply_with(ctx: RunContext[Any], call_id: str) -> messages.ModelResponse | None:
    replies = (one for one in reversed(ctx.messages) if isinstance(one, messages.ModelResponse))
    found = (one for one in replies if any(c.tool_call_id == call_id for c in one.tool_calls))
    return next(found, None)


def _notes_in(reply: messages.ModelResponse | None) -> dict[str, Any]:
    return dict((reply.metadata or {}).get(_NOTES, {})) if reply else {}


async def record_rejection(
    ctx: RunContext[Any], agent: AgentRun, gates: list[ToolGate], event: object
) -> None:
    """A call that was rejected during the pause reaches no hook, and only its result shows it."""
    part = event.part if isinstance(event, messages.ToolResultEvent) else None
    if not isinstance(part, messages.ToolReturnPart) or part.outcome != "denied":
        return
    if reply := _reply_with(ctx, part.tool_call_id):
        call = next(announced(c) for c in reply.tool_calls if c.tool_call_id == part.tool_call_id)
        started = agent.start_tool(call.call_id, call.name, call.input)
        no = Answer(False, getattr(part, "answered_by", None) or "", text_of(part.content))
        place = _notes_in(reply).get(call.call_id, {}).get("gate", 0)
        await record_no(started.gated, gates[min(place, len(gates) - 1)], no)
