"""A gate before the tools of the Agents SDK.

The SDK's `needs_approval` and guardrails belong to a tool, not to a run. They are also asked in the
wrong order, and not for every call. So the gate stands in the SDK's own step of approval.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from agents import ToolApprovalItem, ToolCallOutputItem, UserError

from pyobserver import ToolCall
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._common import field, parsed_input
from pyobserver.integrations._gating import question_ids, record_no, refusal_of
from pyobserver.integrations._provider_reply import qualified
from pyobserver.integrations.openai_agents import built_in
from pyobserver.tools import Answer, Question, ToolGate

_Step = Callable[..., Awaitable[Any]]
_SHAPES = {
    "_maybe_execute_tool_approval": {"func_tool", "raw_tool_call", "approval_evaluation"},
    "_select_function_tool_runs_for_resume": {"record_rejection", "pending_item_builder"},
    "_collect_runs_by_approval": {"call_id_extractor", "output_exists_checker", "agent"},
    "_execute_tool_plan": {"plan", "bindings", "context_wrapper", "tool_output_committer"},
}
_NOTE = "pyobserver_question"
_lock = threading.Lock()


class Gating:
    """The gates of one run, outermost first."""

    def __init__(
        self, gates: list[ToolGate], agent: AgentRun, running: dict[int, OpenCall]
    ) -> None:
        self.gates = gates
        self._agent = agent
        self._running = running

    def _start(self, call: ToolCall, raw: object) -> OpenCall:
        name = qualified(call, field(raw, "namespace")).name
        return self._agent.start_tool(call.call_id, name, call.input)

    def _asked_by(self, context: Any, call: ToolCall) -> dict[str, ToolGate]:
        """The question that a pause has put about this call, with its gate."""
        gates = zip(question_ids(self.gates, call), self.gates, strict=True)
        put = {asked: gate for asked, gate in gates if context.is_tool_approved(_NOTE, asked)}
        # If two have asked, nothing tells which of them the answer is for.
        return put if len(put) == 1 else {}

    async def _record_no(
        self, started: OpenCall, call: ToolCall, context: Any, no: Answer
    ) -> str | None:
        askers = self._asked_by(context, call).values()
        return await record_no(started.gated, next(iter(askers), self.gates[0]), no)

    async def approve(self, original: _Step, executor: Any, **step: Any) -> Any:
        """None lets a function tool run. Anything else takes the place of its result."""
        sdk, tool, raw = _internal("tool_execution"), step["func_tool"], step["raw_tool_call"]
        call = ToolCall(raw.call_id, tool.name, parsed_input(raw.arguments))
        started = self._start(call, raw)
        context = executor.context_wrapper
        answer = _answer_to(_item_of(sdk, executor, tool, raw), context)

        def pause(asked: str, question: Question) -> None:
            _note(context, executor.public_agent, asked)

        if answer is None:
            refusal = await refusal_of(started.gated, self.gates, call, pause)
        elif answer.approved:
            # The SDK does not pause a call that has a yes, so any other question is refused.
            answers = dict.fromkeys(self._asked_by(context, call), answer)
            refusal = await refusal_of(started.gated, self.gates, call, None, answers)
        else:
            refusal = await self._record_no(started, call, context, answer)
        if refusal is not None and (answer is None or answer.approved):
            self._agent.end_tool(started, refusal, True)
            item = sdk.function_rejection_item(
                executor.public_agent,
                step["tool_call"],
                rejection_message=refusal,
                output_json_schema=tool.output_json_schema,
                scope_id=executor.tool_state_scope_id,
                tool_origin=sdk.get_function_tool_origin(tool),
            )
            return sdk.FunctionToolResult(tool=tool, output=refusal, run_item=item)
        if not started.gated.may_run:
            step["approval_evaluation"] = sdk.FunctionToolApproval(
                "require_approval", tool, tool.on_invoke_tool, step["tool_call"].arguments
            )
        if (result := await original(executor, **step)) is None:
            self._running[id(step["tool_context"])] = started
        return result

    def check(self, call: OpenCall | None, tool: Any) -> None:
        """Fail the run if the SDK is about to start a function tool without the gate's leave."""
        if hasattr(tool, "params_json_schema") and not (call and call.gated.may_run):
            raise UserError(f"the call to {tool.name} has not passed the gate, so it must not run")

    async def resume(self, original: _Step, runs: Any, **step: Any) -> Any:
        """A call that was rejected during the pause never reaches `approve`."""
        record = step["record_rejection"]

        async def record_rejection(call_id: str, raw: Any, tool: Any) -> None:
            item = step["pending_item_builder"](next(run for run in runs if run.tool_call is raw))
            answer = _answer_to(item, step["context_wrapper"])
            no = Answer(False) if answer is None or answer.approved else answer
            call = ToolCall(call_id, tool.name, parsed_input(raw.arguments))
            started = self._start(call, raw)
            refusal = await self._record_no(started, call, step["context_wrapper"], no)
            self._agent.end_tool(started, refusal, True)
            await record(call_id, raw, tool)

        return await original(runs, **step | {"record_rejection": record_rejection})

    async def execute(self, original: _Step, **step: Any) -> Any:
        """The SDK approves each built-in tool in its own way, so all are judged before any runs."""
        plan, agent = step["plan"], step["bindings"].public_agent
        if not (runs := list(built_in.runs_in(plan))):
            return await original(**step)
        started: dict[str, OpenCall] = {}
        refused: list[ToolCallOutputItem] = []
        for run in runs:
            call, refusal = await self._judge_built_in(step["context_wrapper"], agent, run)
            started[call.call.call_id] = call
            if refusal is not None and built_in.kind_of(run) == built_in.LOCAL_SHELL:
                # The SDK has no approval for this tool, so the refusal is given as its output.
                rest = [one for one in plan.local_shell_calls if one is not run]
                plan = dataclasses.replace(plan, local_shell_calls=rest)
                raw = {"type": "local_shell_call_output", "call_id": call.call.call_id}
                refused.append(ToolCallOutputItem(agent, raw | {"output": refusal}, refusal))

        def commit(item: Any) -> None:
            if (theirs := step["tool_output_committer"]) is not None:
                theirs(item)
            raw, has_failed = item.raw_item, field(item.raw_item, "status") == "failed"
            # The raw output of a shell is a list of streams, and an error needs a text.
            output = item.output if has_failed else field(raw, "output")
            self._agent.end_tool(started.get(field(raw, "call_id")), output, has_failed)

        for item in refused:
            commit(item)
        try:
            results = await original(**step | {"plan": plan, "tool_output_committer": commit})
        except Exception as error:
            if (run := built_in.raiser_of(error, runs)) is not None:
                started[field(run.tool_call, "call_id")].note_error(error)
            raise
        *others, local_shell_outputs = results
        return (*others, [*local_shell_outputs, *refused])

    async def resume_built_in(self, original: _Step, runs: Any, **step: Any) -> Any:
        """A call that was rejected during the pause never reaches `execute`."""
        context, agent = step["context_wrapper"], step["agent"]
        for run in runs:
            has_output = step["output_exists_checker"](step["call_id_extractor"](run))
            if not has_output and _no_to(_approval_of(agent, run), context) is not None:
                await self._judge_built_in(context, agent, run)
        return await original(runs, **step)

    async def _judge_built_in(
        self, context: Any, agent: Any, run: Any
    ) -> tuple[OpenCall, str | None]:
        """The call, and the text of its refusal if there is one."""
        call, approval = built_in.call_of(run), _approval_of(agent, run)
        started = self._agent.start_tool(call.call_id, call.name, call.input, is_early=True)
        if (no := _no_to(approval, context)) is not None:
            refusal = await self._record_no(started, call, context, no)
        else:
            refusal = await refusal_of(started.gated, self.gates, call)
        if refusal is not None:
            self._agent.end_tool(started, refusal, True)
            if (kind := built_in.kind_of(run)) == built_in.COMPUTER:
                raise UserError(refusal)  # Its only output is a screenshot.
            if kind != built_in.LOCAL_SHELL and no is None:
                context.reject_tool(approval, rejection_message=refusal)
        return started, refusal


def _approval_of(agent: Any, run: Any) -> ToolApprovalItem:
    name = getattr(run, built_in.kind_of(run)).name
    return ToolApprovalItem(agent=agent, raw_item=run.tool_call, tool_name=name)


def _item_of(sdk: Any, executor: Any, tool: Any, raw: Any) -> ToolApprovalItem:
    """What the SDK files a call's approval under."""
    namespace = sdk.get_tool_call_namespace(raw)
    key = sdk.get_function_tool_lookup_key_for_call(raw)
    if sdk.is_deferred_top_level_function_tool(tool):
        namespace, key = namespace or tool.name, ("deferred_top_level", tool.name)
    return ToolApprovalItem(
        agent=executor.public_agent,
        raw_item=raw,
        tool_name=tool.name,
        tool_namespace=namespace,
        tool_origin=sdk.get_function_tool_origin(tool),
        tool_lookup_key=key,
        _allow_bare_name_alias=sdk.should_allow_bare_name_approval_alias(
            tool, executor.available_function_tools
        ),
    )


def _answer_to(item: Any, context: Any) -> Answer | None:
    subject = item.tool_name, field(item.raw_item, "call_id")
    where = {"tool_namespace": item.tool_namespace, "tool_lookup_key": item.tool_lookup_key}
    status = context.get_approval_status(*subject, **where, current_invocation=item)
    if status is None or status:
        return Answer(True) if status else None
    reason = context.get_rejection_message(*subject, **where, existing_pending=item)
    return Answer(False, reason=reason or "")


def _no_to(item: Any, context: Any) -> Answer | None:
    answer = _answer_to(item, context)
    return None if answer is None or answer.approved else answer


def _note(context: Any, agent: Any, asked: str) -> None:
    """Store the question as an approval of a made-up tool, since a saved `RunState` keeps those."""
    raw = {"type": "custom_tool_call", "name": _NOTE, "call_id": asked, "input": ""}
    context.approve_tool(ToolApprovalItem(agent=agent, raw_item=raw, tool_name=_NOTE))


def _internal(name: str) -> Any:
    return importlib.import_module(f"agents.run_internal.{name}")


def install(current: Callable[[], Gating | None]) -> None:
    """Wrap the SDK's steps of approval, once. Outside a run with a gate they only pass calls on."""
    executor = getattr(_internal("tool_execution"), "_FunctionToolBatchExecutor", None)
    with _lock:
        _wrap(executor, "_maybe_execute_tool_approval", current, Gating.approve)
        resolution = _internal("turn_resolution")
        _wrap(resolution, "_select_function_tool_runs_for_resume", current, Gating.resume)
        _wrap(resolution, "_collect_runs_by_approval", current, Gating.resume_built_in)
        _wrap(resolution, "_execute_tool_plan", current, Gating.execute)


def _wrap(owner: object, name: str, current: Callable[[], Gating | None], ours: _Step) -> None:
    original: Any = getattr(owner, name, None)
    if getattr(original, "_has_gate", False):
        return
    if original is None or not _SHAPES[name] <= inspect.signature(original).parameters.keys():
        raise UserError(
            f"this version of openai-agents cannot take a gate, since its {name} has changed: "
            "install version 0.30, or call gate.arun inside each tool"
        )

    @functools.wraps(original)
    async def gated(*args: Any, **step: Any) -> Any:
        if (gating := current()) is None:
            return await original(*args, **step)
        return await ours(gating, original, *args, **step)

    vars(gated)["_has_gate"] = True
    setattr(owner, name, gated)
