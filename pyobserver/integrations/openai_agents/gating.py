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
from pyobserver.integrations._gating import refusal_of
from pyobserver.tools import Answer, ToolGate

_Step = Callable[..., Awaitable[Any]]
_SHAPES = {
    "_maybe_execute_tool_approval": {"func_tool", "raw_tool_call", "approval_evaluation"},
    "_select_function_tool_runs_for_resume": {"record_rejection", "pending_item_builder"},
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
_lock = threading.Lock()


class Gating:
    """The gate of one run."""

    def __init__(self, gate: ToolGate, agent: AgentRun, running: dict[int, OpenCall]) -> None:
        self._gates = [gate]
        self._agent = agent
        self._running = running

    def _start(self, call: ToolCall) -> OpenCall:
        return self._agent.start_tool(call.call_id, call.name, call.input)

    async def approve(self, original: _Step, executor: Any, **step: Any) -> Any:
        """None lets a function tool run. Anything else takes the place of its result."""
        sdk, tool, raw = _internal("tool_execution"), step["func_tool"], step["raw_tool_call"]
        call = ToolCall(raw.call_id, tool.name, parsed_input(raw.arguments))
        started = self._start(call)
        answer = _answer_to(_item_of(sdk, executor, tool, raw), executor.context_wrapper)
        refusal = await refusal_of(started.gated, self._gates, call, lambda _: None, answer)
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
            answer = Answer(False) if answer is None else answer
            started = self._start(ToolCall(call_id, tool.name, parsed_input(raw.arguments)))
            refusal = await refusal_of(started.gated, self._gates, answer=answer)
            self._agent.end_tool(started, refusal, True)
            await record(call_id, raw, tool)

        return await original(runs, **step | {"record_rejection": record_rejection})

    async def judge_built_in(self, context: Any, agent: Any, response: ModelResponse) -> None:
        """The SDK approves each kind in its own way, so all are judged once the model has asked."""
        items: list[Any] = response.output
        answered = {field(item, "call_id") for item in items if item.type.endswith("_output")}
        for item in items:
            # The provider has already run a call whose output comes with it.
            if item.type not in _BUILT_IN or field(item, "call_id") in answered:
                continue
            call = _built_in_call(item, agent)
            started = self._agent.start_tool(call.call_id, call.name, call.input, is_early=True)
            if (refusal := await refusal_of(started.gated, self._gates, call)) is None:
                continue
            self._agent.end_tool(started, refusal, True)
            if item.type in _CANNOT_BE_REJECTED:
                raise UserError(refusal)
            rejected = ToolApprovalItem(agent=agent, raw_item=item, tool_name=call.name)
            context.reject_tool(rejected, rejection_message=refusal)


def _built_in_call(item: Any, agent: Any) -> ToolCall:
    kind, input_field = _BUILT_IN[item.type]
    tools = (one for one in agent.tools if kind in (base.__name__ for base in type(one).__mro__))
    name = field(item, "name") or field(next(tools, None), "name") or item.type
    dumped = item.model_dump(mode="json", exclude_none=True, warnings=False)
    input = dumped.get(input_field, dumped.get("actions"))
    return ToolCall(item.call_id, name, input if isinstance(input, dict) else {"input": input})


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
    subject = item.tool_name, item.raw_item.call_id
    where = {"tool_namespace": item.tool_namespace, "tool_lookup_key": item.tool_lookup_key}
    status = context.get_approval_status(*subject, **where, current_invocation=item)
    if status is None or status:
        return Answer(True) if status else None
    reason = context.get_rejection_message(*subject, **where, existing_pending=item)
    return Answer(False, reason=reason or "")


def _internal(name: str) -> Any:
    return importlib.import_module(f"agents.run_internal.{name}")


def install(current: Callable[[], Gating | None]) -> None:
    """Wrap the SDK's two steps, once. Outside a run with a gate they only pass calls on."""
    executor = getattr(_internal("tool_execution"), "_FunctionToolBatchExecutor", None)
    with _lock:
        _wrap(executor, "_maybe_execute_tool_approval", current, Gating.approve)
        resolution = _internal("turn_resolution")
        _wrap(resolution, "_select_function_tool_runs_for_resume", current, Gating.resume)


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
