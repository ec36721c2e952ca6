"""A gate before the tools of a LangChain agent or a LangGraph `ToolNode`."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from pyobserver import Cancelled, ToolCall, current_run, describe_error
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._claims import setting
from pyobserver.integrations._common import needs_extra, text_of
from pyobserver.integrations._gating import checked_gate, raise_if_cancelled
from pyobserver.integrations._model_call import CANCELLED, INTERRUPTED
from pyobserver.integrations.langchain.handler import ObserverCallbackHandler
from pyobserver.integrations.langchain.messages import latest_tool_messages
from pyobserver.integrations.langchain.tree import is_control_flow, is_interrupt
from pyobserver.tools import ToolGate
from pyobserver.tools.framework_call import FrameworkCall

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

_passing: ContextVar[_Step | None] = ContextVar("pyobserver_langchain_step", default=None)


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
        step = _Step(request)
        with step.reporting():
            pausing = Pausing(request, step.call, self.gate, step.place)
            step.gated.judge(self.gate, step.call, pause=pausing.ask, answer=pausing.answer())
            return step.ended(handler(request) if step.gated.may_run else step.refusal())

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        step = _Step(request)
        with step.reporting():
            pausing = Pausing(request, step.call, self.gate, step.place)
            answer = await pausing.aanswer()
            await step.gated.ajudge(self.gate, step.call, pause=pausing.ask, answer=answer)
            return step.ended(await handler(request) if step.gated.may_run else step.refusal())


class _Step:
    """One pass of a call through the middleware. An outer middleware may make several."""

    def __init__(self, request: Any) -> None:
        given = request.tool_call
        self.call = call = ToolCall(given["id"] or "", given["name"], given["args"])
        self._runtime: object = request.runtime
        outer = _passing.get()
        if outer is not None and outer._runtime is not self._runtime:
            outer = None  # That step is of a parent agent, whose tool runs this one.
        self.place: int = outer.place + 1 if outer else 0
        self._agent: AgentRun | None = outer._agent if outer else _agent_of(request, call)
        self._open: OpenCall | None = outer._open if outer else None
        if self._agent is None:
            self.gated: FrameworkCall = (
                outer.gated if outer else FrameworkCall(call, run=current_run())
            )
            return
        self._agent.run.cancel_token.raise_if_cancelled()
        if self._open is None or not self._open.is_early or self._open.gated.ended:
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
            with setting(_passing, self):
                yield
        except BaseException as error:
            if is_control_flow(error):
                self.gated.conclude(None, INTERRUPTED if is_interrupt(error) else None)
            elif isinstance(error, Exception) and not isinstance(error, Cancelled):
                if self._open and self._open.is_early:
                    # An outer middleware may try again, so the result is not reported yet.
                    self._open.is_early = False
                    self._open.note_error(error)
                self.gated.conclude(describe_error(error))
            else:
                self.gated.conclude(None, CANCELLED)
            raise


def _agent_of(request: Any, call: ToolCall) -> AgentRun | None:
    callbacks: Any = (getattr(request.runtime, "config", None) or {}).get("callbacks")
    for handler in getattr(callbacks, "handlers", ()):
        if isinstance(handler, ObserverCallbackHandler) and (
            node := handler._tree.get(callbacks.parent_run_id)
        ):
            agent = node.nearest_agent()
            # A resumed sub-agent begins with a tool call, so its run may have to be started here.
            is_its_own = agent.awaits(call.call_id)
            return agent if is_its_own else handler._tree.agent_for_model(node)
    return None
