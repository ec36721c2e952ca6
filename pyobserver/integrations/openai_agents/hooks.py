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

from pyobserver import Cancelled, ObserverHost
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._common import field, harmless, parsed_input, query_of
from pyobserver.integrations._model_call import ModelCall, Reply, Tokens
from pyobserver.integrations.openai_agents.gating import Gating
from pyobserver.integrations.openai_agents.request import Prepared
from pyobserver.streams import CancelGuard, read_reply, reported_cost
from pyobserver.tools import ToolGate

active_hooks: contextvars.ContextVar[ReportingHooks | None] = contextvars.ContextVar(
    "pyobserver_agents_hooks", default=None
)

_TEXT = ("response.output_text.delta", "response.refusal.delta")
_THINKING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
_LAST = ("response.completed", "response.incomplete", "response.failed")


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
        self._asked: ModelCall | None = None
        self._is_streamed = False
        self._streamed_response: Any = None
        self._running: dict[int, OpenCall] = {}  # by the id() of the tool's context
        self.gating = Gating(gates, agent, self._running) if gates else None

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        await self._theirs.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._theirs.on_agent_end(context, agent, output)

    @property
    def on_llm_start(self) -> Callable[..., Coroutine[Any, Any, None]]:
        # The SDK may call the hook in another task, but looks it up where the request is at hand.
        prepared = Prepared.by_callers(sys._getframe(1))
        if self.is_sync and (task := asyncio.current_task()):
            self.guard.hold(reader=task.get_coro())

        async def start(context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
            await self._theirs.on_llm_start(context, agent, system_prompt, input_items)
            self.guard.token.raise_if_cancelled()
            self._ask(agent, system_prompt, input_items, prepared)

        return start

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        self._answered(response)
        await self._theirs.on_llm_end(context, agent, response)
        if self.gating:
            await self.gating.judge_built_in(context, agent, response)

    @property
    def on_tool_start(self) -> Callable[..., Coroutine[Any, Any, None]]:
        # It too is called in another task, and looked up in the one whose context the tool gets.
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
        self._streamed_response = None
        self._asked = asked = self.agent.ask(query_of(input_items), str(name), len(input_items))
        asked.provider = prepared.provider()
        if self._requests:
            said = {"messages": input_items, "system": system, "model": asked.model}
            asked.turn.request(**prepared.arguments() | said)

    @harmless
    def _answered(self, response: ModelResponse) -> None:
        if (asked := self._asked) is None:
            return
        # Retries show only afterwards, in the usage. After deltas, a reset would void good ones.
        if not self._is_streamed:
            for _ in range(asked.attempt, response.usage.requests):
                asked.try_again()
        with ObserverHost().run() as unheard:
            # The SDK gives one made-up id to all the items of a Chat Completions reply.
            output = [{**vars(item), "id": None} for item in response.output]
            whole = {"object": "response", "status": "completed", "output": output}
            read = read_reply(whole, unheard.turn())
        model = field(self._streamed_response, "model") or ""
        reply = Reply(
            read.text, read.thinking, read.tool_calls, None, model, _tokens(response.usage)
        )
        sent = field(response, "raw_usage") or field(self._streamed_response, "usage")
        reply.cost = reported_cost(sent)
        self.agent.answered(asked, reply)

    @harmless
    def watch_stream(self, result: RunResultStreaming) -> None:
        """No hook sees deltas, and `stream_events()` sees them late or never: so tap its queue."""
        self._is_streamed = True
        queue: Any = result._event_queue
        put = queue.put_nowait

        def put_nowait(event: object) -> None:
            if getattr(event, "type", None) == "raw_response_event":
                self._see(field(event, "data"))
            put(event)

        queue.put_nowait = put_nowait

    @harmless
    def _see(self, event: Any) -> None:
        if (asked := self._asked) is None:
            return
        if event.type in _TEXT:
            asked.text(event.delta)
        elif event.type in _THINKING:
            asked.thinking(event.delta)
        elif event.type == "response.function_call_arguments.delta":
            asked.note_token()
        elif event.type == "response.created":
            if self._streamed_response is not None:
                asked.try_again()
            self._streamed_response = event.response
        elif event.type in _LAST:
            self._streamed_response = event.response

    @harmless
    def _start_tool(self, context: Any, tool: Any) -> OpenCall | None:
        if tool is None or not (call_id := getattr(context, "tool_call_id", None)):
            return None
        call = self._running.get(id(context))
        if call is None or call.gated.ended or call.call.call_id != call_id:
            input = parsed_input(context.tool_arguments)
            call = self._running[id(context)] = self.agent.start_tool(call_id, tool.name, input)
        _report_handled_errors(tool)
        return call

    @harmless
    def note_error(self, context: Any, error: Exception) -> None:
        if call := self._running.get(id(context)):
            call.note_error(error)

    @harmless
    def note_fatal_error(self, error: BaseException) -> None:
        """No hook tells of a tool that fails the run. Its context is in the error's frames."""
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
                # A function that ran has had its hooks, so this one was refused or not found.
                is_refused = field(item, "type") == "function_call_output"
                is_error = is_refused or field(item, "status") == "failed"
                self.agent.end_tool(call, field(item, "output"), is_error)

    @harmless
    def read_result(self, result: Any) -> None:
        self._settle(item.raw_item for item in result.new_items)
        self.agent.is_interrupted = bool(result.interruptions)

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
        if error is not None and self._asked is not None:
            usage = field(self._streamed_response, "usage")
            self.agent.failed(
                self._asked, error, Reply(tokens=_tokens(usage), cost=reported_cost(usage))
            )
        return error


def _tokens(usage: object) -> Tokens:
    of_input = field(usage, "input_tokens_details")
    return Tokens(
        field(usage, "input_tokens"),
        field(usage, "output_tokens"),
        field(of_input, "cached_tokens"),
        field(of_input, "cache_write_tokens"),
        field(field(usage, "output_tokens_details"), "reasoning_tokens"),
    ).without_zeros()


def active_gating() -> Gating | None:
    hooks = active_hooks.get()
    return hooks.gating if hooks else None


class _HandledErrors:
    """A function tool turns its exception into a text for the model, and then tells only this."""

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
