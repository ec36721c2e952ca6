"""A gate before the tools of the Agents SDK.

The SDK's `needs_approval` and guardrails belong to a tool, not to a run. They are also asked in the
wrong order, and not for every call. So the gate stands in the SDK's own step of approval.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from agents import ModelResponse, ToolApprovalItem, UserError

from pyobserver import ToolCall
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._common import field, parsed_input
from pyobserver.integrations._gating import question_ids, record_no, refusal_of
from pyobserver.integrations._provider_reply import qualified
from pyobserver.tools import Answer, Question, ToolGate

_Step = Callable[..., Awaitable[Any]]
_SHAPES = {
    "_maybe_execute_tool_approval": {"func_tool", "raw_tool_call", "approval_evaluation"},
    "_select_function_tool_runs_for_resume": {"record_rejection", "pending_item_builder"},
    "_collect_runs_by_approval": {"call_id_extractor", "output_exists_checker", "agent"},
}
# The other items that the SDK carries out itself: the tool's class, and the field with the input.
_BUILT_IN = {
    "shell_call": ("ShellTool", "action"),
    "apply_patch_call": ("ApplyPatchTool", "operation"),
    "custom_tool_call": ("CustomTool", "input"),
    "local_shell_call": ("LocalShellTool", "action"),
    "computer_call": ("ComputerTool", "action"),
}
_CANNOT_BE_REJECTED = ("local_shell_call", "computer_call")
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

    async def judge_built_in(self, context: Any, agent: Any, response: ModelResponse) -> None:
        """The SDK approves each kind in its own way, so all are judged once the model has asked."""
        items: list[Any] = response.output
        answered = {field(item, "call_id") for item in items if item.type.endswith("_output")}
        for item in items:
            # The provider has already run a call whose output comes with it.
            if item.type in _BUILT_IN and field(item, "call_id") not in answered:
                await self._judge_item(context, agent, item)

    async def resume_built_in(self, original: _Step, runs: Any, **step: Any) -> Any:
        """The policy may have changed while a tool's own approval was awaited."""
        for run in runs:
            has_output = step["output_exists_checker"](step["call_id_extractor"](run))
            if field(run.tool_call, "type") in _BUILT_IN and not has_output:
                await self._judge_item(step["context_wrapper"], step["agent"], run.tool_call)
        return await original(runs, **step)

    async def _judge_item(self, context: Any, agent: Any, item: Any) -> None:
        call = _built_in_call(item, agent)
        started = self._agent.start_tool(call.call_id, call.name, call.input, is_early=True)
        approval = ToolApprovalItem(agent=agent, raw_item=item, tool_name=call.name)
        if (answer := _answer_to(approval, context)) is not None and not answer.approved:
            refusal = await self._record_no(started, call, context, answer)
            self._agent.end_tool(started, refusal, True)
        elif (refusal := await refusal_of(started.gated, self.gates, call)) is not None:
            self._agent.end_tool(started, refusal, True)
            if field(item, "type") in _CANNOT_BE_REJECTED:
                raise UserError(refusal)
            context.reject_tool(approval, rejection_message=refusal)


def _built_in_call(item: Any, agent: Any) -> ToolCall:
    if not isinstance(item, dict):
        item = item.model_dump(mode="json", exclude_none=True, warnings=False)
    kind, input_field = _BUILT_IN[item["type"]]
    tools = (one for one in agent.tools if kind in (base.__name__ for base in type(one).__mro__))
    name = item.get("name") or field(next(tools, None), "name") or item["type"]
    input = item.get(input_field, item.get("actions"))
    return ToolCall(item["call_id"], name, input if isinstance(input, dict) else {"input": input})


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
