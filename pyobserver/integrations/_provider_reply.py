"""Asks `pyobserver.streams` what a provider's reply means, so that no adapter has its own rules."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyobserver import ObserverHost, ResponseContext, StreamFailureContext, ToolCall, UsageContext
from pyobserver.integrations._common import field
from pyobserver.integrations._model_call import Reply, Tokens
from pyobserver.streams import BackgroundJob, StreamError, is_failure, read_reply, tap

_OPENAI_REPLIES = ("response", "chat.completion")


@dataclass
class ProviderReply(Reply):
    """`failure` is set if the provider says that it went wrong. A queued one has not come yet."""

    failure: str | None = None
    is_queued: bool = False
    # What the same call is billed for by other models, such as an advisor.
    other_bills: Sequence[Reply] = ()

    def judge(self, reasons: Iterable[object]) -> None:
        """Take the finish reasons and statuses that a framework passed on, in any format."""
        for reason in reasons:
            if reason in BackgroundJob.PENDING:
                self.is_queued = True
            elif is_failure(reason):
                self.failure = f"StreamError: the provider stopped with the reason {reason!r}"
                self.stop_reason, self.is_queued = str(reason), False
                return


class ReplyReader:
    """Reads one reply on a private host, so that its events reach none of the user's observers."""

    def __init__(self) -> None:
        self._reply = ProviderReply()
        host = ObserverHost()
        host.register(_Collector(self._reply))
        self._turn = host.run().turn()

    def tap(self, stream: Any) -> Any:
        return tap(stream, self._turn)

    def read(self, whole: object) -> ProviderReply:
        with contextlib.suppress(StreamError):
            read_reply(whole, self._turn)
        self._reply.is_queued = field(whole, "status") in BackgroundJob.PENDING
        return self.finish()

    def finish(self) -> ProviderReply:
        """Returns what has come. A stream that has not reached its end counts as cancelled."""
        self._turn.run.end()
        return self._reply


class _Collector:
    def __init__(self, reply: ProviderReply) -> None:
        self._reply = reply

    def on_stream_failure(self, event: StreamFailureContext) -> None:
        self._reply.failure = event.error

    def on_response(self, event: ResponseContext) -> None:
        reply = self._reply
        reply.text, reply.thinking, reply.tool_calls = event.text, event.thinking, event.tool_calls
        reply.stop_reason, reply.model = event.stop_reason, event.model

    def on_usage(self, event: UsageContext) -> None:
        bill: Reply = self._reply
        if bill.tokens != Tokens():
            bill = Reply(model=event.model)
            self._reply.other_bills = [*self._reply.other_bills, bill]
        bill.tokens = Tokens(*(getattr(event, name) for name in Tokens._fields))
        bill.cost, bill.provider = event.cost, event.provider


def read_output(items: Sequence[Mapping[str, Any]]) -> ProviderReply:
    """Read output items of the Responses API. Only calls that the client must run are kept."""
    return ReplyReader().read({"object": "response", "status": "completed", "output": items})


def with_uncounted_reasoning(tokens: Tokens, total: int | None, model: str) -> Tokens:
    """Some providers count reasoning in the total, and leave it out of the output tokens."""
    if not total or total <= (tokens.input_tokens or 0) + (tokens.output_tokens or 0):
        return tokens
    usage = {**tokens._asdict(), "total_tokens": total}
    sent = {"object": "response", "status": "completed", "model": model, "usage": usage}
    read = ReplyReader().read(sent).tokens
    return tokens._replace(output_tokens=read.output_tokens, reasoning_tokens=read.reasoning_tokens)


def qualified(call: ToolCall, namespace: object) -> ToolCall:
    """The call under the name that it has in a stream, which includes its namespace."""
    if not namespace:
        return call
    item = {"type": "function_call", "call_id": call.call_id, "name": call.name}
    [named] = read_output([item | {"namespace": namespace}]).tool_calls
    return ToolCall(call.call_id, named.name, call.input)


def reply_behind(error: BaseException) -> ProviderReply | None:
    """The OpenAI reply that made an SDK or a framework raise `error`, if there was one.

    Such a reply is billed, and most of these errors do not carry it. It is then only in the
    variable `response` of the function that raised.
    """
    for one in filter(None, (error, error.__cause__)):
        frames = reversed([frame for frame, _ in traceback.walk_tb(one.__traceback__)])
        candidates = [field(one, "completion"), *(f.f_locals.get("response") for f in frames)]
        for candidate in candidates:
            if field(candidate, "object") in _OPENAI_REPLIES:
                return ReplyReader().read(candidate)
    return None
