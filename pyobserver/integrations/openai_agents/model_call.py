"""One model call of the Agents SDK, with each of its attempts.

The SDK's hooks get a reply without its finish reason, and hear nothing of an attempt that fails.
Both show in `_fetch_response`, the method by which the SDK's model classes send each request.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from agents import ModelResponse

from pyobserver.integrations._agent_run import AgentModelCall, AgentRun
from pyobserver.integrations._common import field, harmless
from pyobserver.integrations._model_call import Tokens
from pyobserver.integrations._provider_reply import (
    ProviderReply,
    ReplyReader,
    read_output,
    reply_behind,
)
from pyobserver.streams import reported_cost

_TEXT = ("response.output_text.delta", "response.refusal.delta")
_THINKING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
_LAST = ("response.completed", "response.incomplete", "response.failed")
_lock = threading.Lock()


class SdkModelCall:
    """With a model class of the user's own, it has only the SDK's events and result to go by."""

    def __init__(self, agent: AgentRun, asked: AgentModelCall, is_streamed: bool) -> None:
        self.is_answered = False
        self._agent = agent
        self._asked = asked
        self._is_streamed = is_streamed
        self._requests = 0
        # These three belong to the latest attempt. The reader has a whole reply or a chat's stream.
        self._reader: ReplyReader | None = None
        self._streamed_response: Any = None
        self._has_last_event = False

    async def send(self, fetch: Callable[[], Awaitable[Any]], is_stream: bool) -> Any:
        self._begin_attempt()
        try:
            result = await fetch()
        except Exception as error:
            self.failed(error)
            raise
        return self._watch(result, is_stream) or result

    @harmless
    def _begin_attempt(self) -> None:
        if self._requests:
            self._agent.failed(self._asked, "Retried: the SDK gave the attempt up", self._sent())
            self._asked.try_again()
        self._requests += 1
        self._reader, self._streamed_response, self._has_last_event = None, None, False

    @harmless
    def _watch(self, result: Any, is_stream: bool) -> Any:
        """Returns what the SDK gets in place of `result`, if anything."""
        if not is_stream:
            self._reader = ReplyReader()
            self._reader.read(_as_response(result) if hasattr(result, "output") else result)
        elif isinstance(result, tuple):
            # The SDK turns Chat Completions into events of Responses, which always end well.
            self._reader, (response, chunks) = ReplyReader(), result
            return response, self._reader.tap(chunks)
        return None

    @harmless
    def see(self, event: Any) -> None:
        asked = self._asked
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
            self._streamed_response, self._has_last_event = event.response, True

    def _sent(self) -> ProviderReply | None:
        """The provider's own reply to the latest attempt, if we saw it."""
        if self._reader is not None:
            return self._reader.finish()
        if self._has_last_event:
            return ReplyReader().read(_as_response(self._streamed_response))
        return None

    @harmless
    def answered(self, response: ModelResponse) -> None:
        self.is_answered = True
        # The text and the calls are those that the SDK acts on. It gives one made-up id to all the
        # items of a Chat Completions reply.
        output = read_output([{**vars(item), "id": None} for item in response.output])
        reply = self._sent() or ProviderReply()
        reply.text, reply.thinking = output.text or reply.text, output.thinking
        reply.tool_calls = output.tool_calls
        if not self._requests:
            # The SDK's totals include the failed attempts, of which only the number is known.
            reply.tokens = _tokens(response.usage)
            if reply.cost is None:
                reply.cost = reported_cost(field(response, "raw_usage"))
            # After deltas, a reset would void those of the attempt that went well.
            attempts = 0 if self._is_streamed else response.usage.requests
            for _ in range(self._asked.attempt, attempts):
                self._asked.try_again()
        self._agent.answered(self._asked, reply)

    @harmless
    def failed(self, error: BaseException) -> None:
        if not self._asked.is_running:
            return
        reply = self._sent() or reply_behind(error)
        if reply is None:
            usage = field(self._streamed_response, "usage") or field(error, "_terminal_usage")
            partial = ProviderReply(tokens=_tokens(usage), cost=reported_cost(usage))
            self._agent.failed(self._asked, error, partial)
        else:
            self._agent.rejected(self._asked, error, reply)


def _as_response(response: Any) -> dict[str, Any]:
    """Some gateways leave out the field that names the format."""
    return {**vars(response), "object": "response"}


def _tokens(usage: object) -> Tokens:
    of_input = field(usage, "input_tokens_details")
    return Tokens(
        field(usage, "input_tokens"),
        field(usage, "output_tokens"),
        field(of_input, "cached_tokens"),
        field(of_input, "cache_write_tokens"),
        field(field(usage, "output_tokens_details"), "reasoning_tokens"),
    ).without_zeros()


def watch_requests(model: object, call_of: Callable[[object], SdkModelCall | None]) -> None:
    """Wrap `_fetch_response` in the model's class, once. It only passes on unobserved requests."""
    owner: Any = next((one for one in type(model).__mro__ if "_fetch_response" in vars(one)), None)
    with _lock:
        if owner is None or getattr(original := owner._fetch_response, "_is_watched", False):
            return

        @functools.wraps(original)
        async def watched(self: Any, *args: Any, **keywords: Any) -> Any:
            fetch = functools.partial(original, self, *args, **keywords)
            # A subclass that calls this from its own version is watched there.
            if type(self)._fetch_response is not watched or (call := call_of(self)) is None:
                return await fetch()
            return await call.send(fetch, bool(keywords.get("stream")))

        vars(watched)["_is_watched"] = True
        owner._fetch_response = watched
