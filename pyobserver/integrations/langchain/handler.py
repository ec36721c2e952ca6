"""LangChain and LangGraph: a callback handler that reports to a host."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any
from uuid import UUID

from pyobserver import Cancelled, ObserverHost, ToolCall
from pyobserver.integrations._agent_run import AgentRun, OpenCall
from pyobserver.integrations._common import checked_host, needs_extra
from pyobserver.integrations._model_call import ModelCall, Tokens
from pyobserver.integrations._provider_reply import reply_behind
from pyobserver.streams import CancelGuard

with needs_extra("langchain"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import BaseMessage, ToolMessage
    from langchain_core.outputs import LLMResult

    from pyobserver.integrations.langchain import messages as messages_
    from pyobserver.integrations.langchain import model_call
    from pyobserver.integrations.langchain.request import arguments_of, provider_of
    from pyobserver.integrations.langchain.tree import Node, Tree, is_control_flow, is_interrupt

if not TYPE_CHECKING:
    # LangGraph tells of `interrupt_before` and `interrupt_after` only to its own class.
    with contextlib.suppress(ImportError):
        from langgraph.callbacks import GraphCallbackHandler as BaseCallbackHandler


class ObserverCallbackHandler(BaseCallbackHandler):
    """Pass it as `config={"callbacks": [handler]}`. One handler serves any number of runs at once.

    The outermost chain or graph is a run, and each model call in it a turn. An inner graph or a
    tool that calls a model is a child run. The session is `session_id`, unless the run's metadata
    has a `session_id` or `thread_id`. With `requests`, what the model is asked is reported too.
    """

    run_inline = True  # or each token of an async run would go through a thread pool
    _raises_all = False

    def __init__(self, host: ObserverHost, *, session_id: str = "", requests: bool = False) -> None:
        self._host = checked_host(host)
        self._requests = requests
        self._tree = Tree(host, session_id)

    @property
    def raise_error(self) -> bool:
        """LangChain reads this when a callback has raised. Only a cancellation may stop the run."""
        return self._raises_all or isinstance(sys.exc_info()[1], Cancelled)

    @raise_error.setter
    def raise_error(self, value: bool) -> None:
        self._raises_all = value

    def __eq__(self, other: object) -> bool:
        # A sub-agent may have a handler and inherit another. LangChain keeps one of equal ones.
        return isinstance(other, ObserverCallbackHandler) and other._host is self._host

    def __hash__(self) -> int:
        return hash(self._host)

    def __deepcopy__(self, memo: object) -> ObserverCallbackHandler:
        return self  # configs are copied with their callbacks

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **info: Any) -> None:
        is_step = any(tag.startswith("graph:step:") for tag in info.get("tags") or ())
        if is_step:
            self._tree.refuse_if_cancelled(info)
        parent = self._tree.enter(run_id, serialized, info, joins=False).parent
        if parent and is_step:
            parent.may_be_agent = True

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **info: Any) -> None:
        try:
            if node := self._tree.get(run_id):
                _settle(node.nearest_agent(), outputs)
                if node.agent and node.may_be_agent:
                    _refuse_unreadable_calls(node.agent)
        finally:
            self._tree.leave(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **info: Any) -> None:
        self._tree.leave(run_id, error)

    def on_retriever_start(self, serialized: Any, query: str, *, run_id: UUID, **info: Any) -> None:
        self._tree.enter(run_id, serialized, info, joins=True)

    def on_retriever_end(self, documents: Any, *, run_id: UUID, **info: Any) -> None:
        self._tree.leave(run_id, None)

    def on_retriever_error(self, error: BaseException, *, run_id: UUID, **info: Any) -> None:
        self._tree.leave(run_id, error)

    def on_interrupt(self, event: Any) -> None:
        if node := self._tree.get(event.run_id):
            node.pause()

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **info: Any
    ) -> None:
        self._tree.refuse_if_cancelled(info)
        node = self._tree.enter(run_id, serialized, info, joins=True)
        history = messages[0]
        agent = self._tree.agent_for_model(node)
        _settle(agent, history)
        retry_key = len(history), history[-1].content if history else None
        past_calls = messages_.call_ids(history) if agent.has_open_calls else ()
        node.wants_structured_output = "ls_structured_output_format" in (info.get("options") or ())
        node.asked = agent.ask(
            messages_.query_of(history), _model_name(info), retry_key, past_calls
        )
        model_call.begin(node, info)
        self._guard(node)
        self._describe(node.asked, history, serialized, info)

    def on_llm_start(
        self, serialized: Any, prompts: list[str], *, run_id: UUID, **info: Any
    ) -> None:
        self._tree.refuse_if_cancelled(info)
        node = self._tree.enter(run_id, serialized, info, joins=True)
        agent = self._tree.agent_for_model(node)
        node.asked = agent.ask(prompts[0], _model_name(info), prompts[0], ())
        self._guard(node)
        self._describe(node.asked, prompts[0], serialized, info)

    def _guard(self, node: Node) -> None:
        token, frame = node.nearest_agent().run.cancel_token, model_call.frame_of_model()
        node.guard, node.batch = CancelGuard(token), frame and id(frame)
        node.guard.hold(reader=frame)
        self._stop_if_cancelled(node)

    def _stop_if_cancelled(self, node: Node) -> None:
        """Raise `Cancelled`, and first end the batch's calls, which LangChain would never end."""
        try:
            if node.guard is not None:
                node.guard.token.raise_if_cancelled()
        except Cancelled as cancelled:
            for one in self._tree.batch_of(node):
                self._fail(one.id, cancelled, None)
            raise

    def _describe(
        self, asked: ModelCall, history: list[BaseMessage] | str, serialized: Any, info: Any
    ) -> None:
        asked.provider = provider_of(serialized, info)
        if self._requests:
            asked.turn.request(**arguments_of(history, info) | {"model": asked.model})

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, run_id: UUID, **info: Any) -> None:
        if (node := self._tree.get(run_id)) is None or (asked := node.asked) is None:
            return
        if (message := getattr(chunk, "message", None)) is not None:
            node.chunks = node.chunks or messages_.Chunks()
            node.chunks.add(chunk)
        if node.has_events:
            return
        node.has_tokens = True
        asked.turn.run.cancel_token.raise_if_cancelled()
        if message is None:
            asked.text(token)
            return
        text, thinking = messages_.text_and_thinking(message)
        asked.thinking(thinking)
        asked.text(text)
        if not text and getattr(message, "tool_call_chunks", None):
            asked.note_token()

    def on_stream_event(self, event: Any, *, run_id: UUID, **info: Any) -> None:
        """Comes beside `on_llm_new_token`, or in its place, under `stream_events(version="v3")`."""
        if (node := self._tree.get(run_id)) and node.asked and (delta := event.get("delta")):
            if node.has_tokens:
                return
            node.has_events = True
            node.asked.turn.run.cancel_token.raise_if_cancelled()
            node.asked.note_token()
            node.asked.thinking(delta.get("reasoning", ""))
            node.asked.text(delta.get("text", ""))

    def on_retry(self, retry_state: Any, *, run_id: UUID, **info: Any) -> None:
        if (node := self._tree.get(run_id)) and node.asked:
            error = retry_state.outcome.exception() if retry_state.outcome else None
            partial = model_call.reply_of(node, None)
            node.chunks = node.body = None
            why = error or "RetryError: the reply was refused"
            node.nearest_agent().failed(node.asked, why, partial)
            node.asked.turn.run.cancel_token.raise_if_cancelled()
            node.asked.try_again()

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **info: Any) -> None:
        node = self._tree.get(run_id)
        try:
            if node and node.asked:
                reply = model_call.reply_of(node, response)
                is_output = node.wants_structured_output
                node.nearest_agent().answered(node.asked, reply, is_output=is_output)
        finally:
            self._tree.leave(run_id, None)
        # A cancelled batch raises only after its last reply, so that all their usage is reported.
        if node and node.guard and node.guard.token.cancelled and not self._tree.batch_of(node):
            self._stop_if_cancelled(node)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **info: Any) -> None:
        node = self._tree.get(run_id)
        cause = node.guard.cause_of(error) if node and node.guard else error
        self._fail(run_id, cause, info.get("response"))
        if node and cause is not error:
            self._stop_if_cancelled(node)

    def _fail(self, run_id: UUID, error: BaseException, response: LLMResult | None) -> None:
        try:
            if (node := self._tree.get(run_id)) and node.asked:
                agent, partial = node.nearest_agent(), model_call.reply_of(node, response)
                if (sent := reply_behind(error)) is None:
                    agent.failed(node.asked, error, partial)
                else:
                    sent.tokens = partial.tokens if sent.tokens == Tokens() else sent.tokens
                    agent.rejected(node.asked, error, sent)
        finally:
            self._tree.leave(run_id, error)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **info: Any) -> None:
        self._tree.refuse_if_cancelled(info)
        node = self._tree.enter(run_id, serialized, info, joins=True)
        node.may_be_agent = True
        agent = node.nearest_agent()
        input = input_str if info.get("inputs") is None else info["inputs"]
        # A tool that is given only the arguments is not told the id of the call.
        waiting = (known.call for known in _waiting_calls(agent, info.get("tool_call_id")))
        alike = (call.call_id for call in waiting if _is_call_of(call, node.name, input))
        call_id = info.get("tool_call_id") or next(alike, str(run_id))
        node.call = agent.start_tool(call_id, node.name, input)
        node.call.gated.enter()

    def on_tool_end(self, output: Any, *, run_id: UUID, **info: Any) -> None:
        if (node := self._tree.get(run_id)) is None:
            return
        if node.parent is not None:
            self._tree.leave(run_id, None)  # a sub-agent ends before the call that it answers
        message = next(messages_.latest_tool_messages(output), None)
        is_error = message is not None and message.status == "error"
        output = output if message is None else message.content
        (node.parent or node).nearest_agent().end_tool(node.call, output, is_error)
        self._tree.leave(run_id, None)

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **info: Any) -> None:
        node = self._tree.get(run_id)
        if node and node.call and isinstance(error, Exception) and not is_control_flow(error):
            node.call.note_error(error)
            # What called the tool may call it again, so the result waits until that has ended.
            (node.parent or node).failed_calls.append(node.call)
        elif node and is_control_flow(error) and not is_interrupt(error):
            # The tool has handed over to the graph above, and its `Command` is its result.
            self.on_tool_end(error.args[0], run_id=run_id)
        self._tree.leave(run_id, error)

    def on_custom_event(self, name: str, data: Any, *, run_id: UUID, **info: Any) -> None:
        if node := self._tree.get(run_id):
            caller = node.parent if node.call and node.parent else node
            caller.nearest_agent().custom(name, data, node.call)


def _waiting_calls(agent: AgentRun, known_id: str | None) -> list[OpenCall]:
    return [] if known_id else [call for call in agent.open_calls() if not call.began]


def _is_call_of(call: ToolCall, tool: str, input: object) -> bool:
    """LangChain knows a tool by its name alone, while the call may have a namespace before it."""
    return f".{call.name}".endswith(f".{tool}") and call.input == input


def _settle(agent: AgentRun, output: object) -> None:
    """Take the results of calls that no tool answered, such as one to a tool that is not there."""
    message: ToolMessage
    for message in messages_.latest_tool_messages(output) if agent.has_open_calls else ():
        call = agent.find(message.tool_call_id)
        if call is not None and (not call.began or call.error):
            agent.end_tool(call, message.content, message.status == "error")


def _refuse_unreadable_calls(agent: AgentRun) -> None:
    """A graph passes over a call whose arguments are no JSON, and says nothing."""
    for call in agent.open_calls():
        if not call.began and isinstance(call.call.input, str):
            agent.end_tool(call, "InvalidToolCall: the arguments are not a JSON object", True)


def _model_name(info: dict[str, Any]) -> str:
    parameters = info.get("invocation_params") or {}
    name = (info.get("metadata") or {}).get("ls_model_name")
    return str(name or parameters.get("model_name") or parameters.get("model") or "")
