"""A gate before the tools of a LangChain agent or a LangGraph `ToolNode`."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from pyobserver import Cancelled, ToolCall, current_run, describe_error
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._common import needs_extra, text_of
from pyobserver.integrations._gating import checked_gate, raise_if_cancelled
from pyobserver.integrations._model_call import CANCELLED, INTERRUPTED
from pyobserver.integrations.langchain.handler import ObserverCallbackHandler
from pyobserver.integrations.langchain.messages import latest_tool_messages
from pyobserver.integrations.langchain.tree import is_control_flow, is_interrupt
from pyobserver.tools import FrameworkCall, ToolGate

with needs_extra("langgraph"):
    from langchain_core.messages import ToolMessage

    from pyobserver.integrations.langchain.pausing import Pausing

if TYPE_CHECKING:
    from langchain.agents.middleware import AgentMiddleware
else:
    try:
        from langchain.agents.middleware import AgentMiddleware
    except ModuleNotFoundError:  # a `ToolNode` needs no more than the methods
        AgentMiddleware = object


class GateMiddleware(AgentMiddleware):
    """Pass it last in `middleware=[...]`, or its two methods to a `ToolNode`.

    The decisions join the calls of the run's `ObserverCallbackHandler`. A gate without `confirm`
    asks by `interrupt`: resume with True, False or `{"approved": ..., "by": ..., "reason": ...}`.
    """

    def __init__(self, gate: ToolGate) -> None:
        if checked_gate(gate) is None:
            raise TypeError("gate must be a ToolGate(policy), not None")
        super().__init__()
        self.gate = gate

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        step, pausing = _Step(request), Pausing(request)
        with step.reporting():
            step.gated.judge(self.gate, step.call, pause=pausing.ask, answer=pausing.known_answer())
            return step.ended(handler(request) if step.gated.may_run else step.refusal())

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        step, pausing = _Step(request), Pausing(request)
        with step.reporting():
            answer = pausing.known_answer()
            await step.gated.ajudge(self.gate, step.call, pause=pausing.ask, answer=answer)
            return step.ended(await handler(request) if step.gated.may_run else step.refusal())


class _Step:
    """One pass of a call through the middleware. An outer middleware may make several."""

    def __init__(self, request: Any) -> None:
        given = request.tool_call
        self.call = call = ToolCall(given["id"] or "", given["name"], given["args"])
        self._agent = _agent_of(request)
        self._open: OpenCall | None = None
        if self._agent is None:
            self.gated = FrameworkCall(call, run=current_run())
        else:
            self._agent.run.cancel_token.raise_if_cancelled()
            self._open = self._agent.start_tool(call.call_id, call.name, call.input, is_early=True)
            self.gated = self._open.gated

    def refusal(self) -> ToolMessage:
        raise_if_cancelled(self.gated)
        call = self.call
        return ToolMessage(
            self.gated.refusal or "", name=call.name, tool_call_id=call.call_id, status="error"
        )

    def ended(self, output: Any) -> Any:
        message = next(latest_tool_messages(output), None)
        is_error = message is not None and message.status == "error"
        content = output if message is None else message.content
        if self._agent and self._open and self._open.is_early:
            # No tool began, so no callback tells of its end.
            self._agent.end_tool(self._open, content, is_error)
        noted = self._open.error if self._open else None
        self.gated.conclude(noted or (text_of(content) if is_error else None))
        return output

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if is_control_flow(error):
                self.gated.conclude(None, INTERRUPTED if is_interrupt(error) else None)
            elif isinstance(error, Exception) and not isinstance(error, Cancelled):
                if self._open and self._open.is_early:
                    # As for a tool's own error, the result waits for what may try again.
                    self._open.is_early = False
                    self._open.note_error(error)
                self.gated.conclude(describe_error(error))
            else:
                self.gated.conclude(None, CANCELLED)
            raise


def _agent_of(request: Any) -> AgentRun | None:
    callbacks: Any = (getattr(request.runtime, "config", None) or {}).get("callbacks")
    for handler in getattr(callbacks, "handlers", ()):
        if isinstance(handler, ObserverCallbackHandler) and (
            node := handler._tree.get(callbacks.parent_run_id)
        ):
            return node.nearest_agent()
    return None
