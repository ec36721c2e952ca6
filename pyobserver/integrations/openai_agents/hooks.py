"""What the Agents SDK's hooks, stream events and results say of one run."""

from __future__ import annotations

import asyncio
import contextvars
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from agents import (
    Handoff,
    InputGuardrailTripwireTriggered,
    MaxTurnsExceeded,
    ModelResponse,
    RunHooks,
    RunResultStreaming,
    UserError,
)
from agents.models import get_default_model
from agents.tool import default_tool_timeout_error_message

from pyobserver import Cancelled, ToolCall
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._common import field, harmless, parsed_input, query_of
from pyobserver.integrations._provider_reply import qualified
from pyobserver.integrations.openai_agents.gating import Gating
from pyobserver.integrations.openai_agents.model_call import SdkModelCall, watch_requests
from pyobserver.integrations.openai_agents.request import Prepared
from pyobserver.streams import CancelGuard
from pyobserver.tools import ToolGate

active_hooks: contextvars.ContextVar[ReportingHooks | None] = contextvars.ContextVar(
    "pyobserver_agents_hooks", default=None
)
# Set in the task that calls the model, so that a guardrail's own request beside it is told apart.
_asking: contextvars.ContextVar[object] = contextvars.ContextVar("pyobserver_agents_asking")


class ReportingHooks(RunHooks[Any]):
    """Reports each step, and passes it on to the caller's own hooks."""

    def __init__(
        self,
        agent: AgentRun,
        theirs: Any,
        run_config: object,
        requests: bool,
        gates: list[ToolGate],
    ) -> None:
        self.agent = agent
        self.guard = CancelGuard(agent.run.cancel_token)
        # `run_sync` makes the run's task itself, so only the hooks can find it.
        self.is_sync = False
        self._theirs = theirs
        self._run_config = run_config
        self._requests = requests
        self._call: SdkModelCall | None = None
        self._model: object = None
        self._task_mark = object()
        self._is_streamed = False
        self._running: dict[int, OpenCall] = {}  # by the id() of the tool's context
        self.gating = Gating(gates, agent, self._running) if gates else None

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        await self._theirs.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._theirs.on_agent_end(context, agent, output)

    @property
    def on_llm_start(self) -> Callable[..., Coroutine[Any, Any, None]]:
        # This is a property because the SDK may run the hook in another task. It reads the
        # attribute in the task that calls the model, whose frames hold the request.
        prepared = Prepared.by_callers(sys._getframe(1))
        _asking.set(self._task_mark)
        if self.is_sync and (task := asyncio.current_task()):
            self.guard.hold(reader=task.get_coro())

        async def start(context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
            await self._theirs.on_llm_start(context, agent, system_prompt, input_items)
            self.guard.token.raise_if_cancelled()
            self._ask(agent, system_prompt, input_items, prepared)

        return start

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        if self._call is not None:
            self._call.answered(response)
        await self._theirs.on_llm_end(context, agent, response)

    @property
    def on_tool_start(self) -> Callable[..., Coroutine[Any, Any, None]]:
        # A property for the same reason: the tool inherits the context of the task that reads it.
        caller = sys._getframe(1).f_locals
        # Version 0.27 has the second name of each.
        context = caller.get("context") or caller.get("tool_context")
        tool = caller.get("tool") or caller.get("func_tool")
        if not self.guard.token.cancelled and (call := self._start_tool(context, tool)):
            call.gated.enter()

        async def start(context: Any, agent: Any, tool: Any) -> None:
            self.guard.token.raise_if_cancelled()
            call = self._start_tool(context, tool)
            if self.gating:
                self.gating.check(call, tool)
            await self._theirs.on_tool_start(context, agent, tool)

        return start

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        self._end_tool(context, tool, result)
        await self._theirs.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        self._hand_off(from_agent, to_agent)
        await self._theirs.on_handoff(context, from_agent, to_agent)

    @harmless
    def _ask(self, agent: Any, system: Any, input_items: list[Any], prepared: Prepared) -> None:
        self._settle(input_items)
        model = field(self._run_config, "model") or agent.model or get_default_model()
        name = model if isinstance(model, str) else getattr(model, "model", "")
        asked = self.agent.ask(query_of(input_items), str(name), len(input_items))
        self._call, self._model = SdkModelCall(self.agent, asked, self._is_streamed), prepared.model
        watch_requests(prepared.model, _call_of)
        asked.provider = prepared.provider()
        if self._requests:
            said = {"messages": input_items, "system": system, "model": asked.model}
            asked.turn.request(**prepared.arguments() | said)

    def call_of(self, model: object) -> SdkModelCall | None:
        """The call under way, if a request that this task sends to `model` is an attempt at it."""
        is_ours = model is self._model and _asking.get(None) is self._task_mark
        return self._call if is_ours and self._call and not self._call.is_answered else None

    @harmless
    def watch_stream(self, result: RunResultStreaming) -> None:
        """Take deltas as they are queued. No hook sees them, and the caller may never read them."""
        self._is_streamed = True
        queue: Any = result._event_queue
        put = queue.put_nowait

        def put_nowait(event: object) -> None:
            if self._call and getattr(event, "type", None) == "raw_response_event":
                self._call.see(field(event, "data"))
            put(event)

        queue.put_nowait = put_nowait

    @harmless
    def _start_tool(self, context: Any, tool: Any) -> OpenCall | None:
        if tool is None or not (call_id := getattr(context, "tool_call_id", None)):
            return None
        call = self._running.get(id(context))
        if call is None or call.gated.ended or call.call.call_id != call_id:
            bare = ToolCall(call_id, tool.name, parsed_input(context.tool_arguments))
            name = qualified(bare, field(context, "tool_namespace")).name
            call = self._running[id(context)] = self.agent.start_tool(call_id, name, bare.input)
        _report_handled_errors(tool)
        return call

    @harmless
    def note_error(self, context: Any, error: Exception) -> None:
        if call := self._running.get(id(context)):
            call.note_error(error)

    @harmless
    def note_fatal_error(self, error: BaseException) -> None:
        """No hook tells of a model call or a tool that fails the run."""
        if self._call is not None:
            self._call.failed(error)
        # The tool is known by its context, which is in the frames of the error.
        cause = (isinstance(error, UserError) and error.__cause__) or error
        if isinstance(cause, Exception) and not self.guard.token.cancelled:
            for frame, _ in traceback.walk_tb(cause.__traceback__):
                if (context := frame.f_locals.get("tool_context")) is not None:
                    self.note_error(context, cause)
                    return

    @harmless
    def _end_tool(self, context: Any, tool: Any, result: object) -> None:
        call = self._running.pop(id(context), None)
        if call and (seconds := getattr(tool, "timeout_seconds", None)) and isinstance(result, str):
            text = default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=seconds)
            if result == text:
                call.note_error(TimeoutError(text))
        self.agent.end_tool(call, result)

    @harmless
    def _hand_off(self, source: Any, target: Any) -> None:
        names = {
            item.tool_name if isinstance(item, Handoff) else Handoff.default_tool_name(item)
            for item in source.handoffs
            if item is target or field(item, "agent_name") == target.name
        }
        self.agent.custom("handoff", {"from": source.name, "to": target.name})
        call = next((call for call in self.agent.open_calls() if call.call.name in names), None)
        self.agent.end_tool(call, {"assistant": target.name})

    def _settle(self, items: Iterable[Any]) -> None:
        """Take the results of calls that no hook told of."""
        if not self.agent.has_open_calls:
            return
        outputs = {
            field(item, "call_id"): item
            for item in items
            if str(field(item, "type")).endswith("_output")
        }
        for call in self.agent.open_calls():
            if item := outputs.get(call.call.call_id):
                # A function that runs is ended by `on_tool_end`, so this was refused or not found.
                is_refused = field(item, "type") == "function_call_output"
                is_error = is_refused or field(item, "status") == "failed"
                self.agent.end_tool(call, field(item, "output"), is_error)

    @harmless
    def read_result(self, result: Any) -> None:
        self._settle(item.raw_item for item in result.new_items)
        is_paused = result.interruptions or field(result, "checkpoint_reason")
        self.agent.is_interrupted = bool(is_paused)

    @harmless
    def read_streamed_result(
        self, result: RunResultStreaming, task: asyncio.Task[Any]
    ) -> BaseException | None:
        """How the run failed. The SDK works some of that out only when its events are read."""
        self.read_result(result)
        error = result._stored_exception or (None if task.cancelled() else task.exception())
        if error is None and (tripped := result._triggered_input_guardrail_result):
            error = InputGuardrailTripwireTriggered(tripped)
        limit = result.max_turns
        if error is None and limit is not None and result.current_turn > limit:
            error = (
                None
                if result._max_turns_handled
                else MaxTurnsExceeded(f"Max turns ({limit}) exceeded")
            )
        was_stopped = result._cancel_mode != "none" and result.final_output is None
        if error is None and (task.cancelled() or was_stopped):
            error = asyncio.CancelledError()
        if error is not None:
            error = self.guard.cause_of(error)
        if isinstance(error, Cancelled):
            # `stream_events()` waits for this task, and then raises what is stored.
            result._stored_exception = error
        return error


def _call_of(model: object) -> SdkModelCall | None:
    hooks = active_hooks.get()
    return hooks.call_of(model) if hooks else None


def active_gating() -> Gating | None:
    hooks = active_hooks.get()
    return hooks.gating if hooks else None


class _HandledErrors:
    """Wraps a function tool's error logger: the only place to see an error that it handles."""

    def __init__(self, log: Any) -> None:
        self._log = log

    def __call__(self, tool: object, error: Exception, input: str, context: object) -> None:
        if hooks := active_hooks.get():
            hooks.note_error(context, error)
        self._log(tool, error, input, context)


def _report_handled_errors(tool: object) -> None:
    invoker: Any = getattr(tool, "on_invoke_tool", None)
    log = getattr(invoker, "_on_handled_error", None)
    if log is not None and not isinstance(log, _HandledErrors):
        invoker._on_handled_error = _HandledErrors(log)
