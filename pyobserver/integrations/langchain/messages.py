"""What LangChain's messages and results say, in our terms."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult

from pyobserver import ToolCall
from pyobserver.integrations._chunk_usage import ChunkUsage
from pyobserver.integrations._common import field, query_in, text_of
from pyobserver.integrations._model_call import Tokens
from pyobserver.integrations._provider_reply import (
    ProviderReply,
    ReplyReader,
    read_output,
    with_uncounted_reasoning,
)
from pyobserver.streams import reported_cost

# Where LangChain's integrations say how a reply ended. The first that is set is its stop reason.
_STOP_REASONS = ("reason", "finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_ALL_REASONS = (*_STOP_REASONS, "native_finish_reason", "normalized_finish_reason")


class Chunks:
    """What a stream's chunks say, and LangChain gets wrong or loses when it merges them.

    It adds up running totals, joins repeated strings into one (`errorerror`), and drops all the
    chunks if `invoke` fails while it streams.
    """

    def __init__(self) -> None:
        self.usage = ChunkUsage()
        self.last_total: int | None = None
        self.facts: dict[str, Any] = {}
        self.reasons: dict[str, None] = {}

    def add(self, chunk: Any) -> None:
        if usage := getattr(chunk.message, "usage_metadata", None):
            self.usage.add(_tokens(usage))
            self.last_total = usage.get("total_tokens") or self.last_total
        for facts in (chunk.generation_info, chunk.message.response_metadata):
            if facts and not facts.keys().isdisjoint(_ALL_REASONS):
                self.facts |= {name: value for name, value in facts.items() if value is not None}
                self.reasons |= dict.fromkeys(_strings(facts, _ALL_REASONS))


def query_of(messages: Sequence[BaseMessage]) -> str:
    last = messages[-1] if messages else None
    return query_in(last.content) if isinstance(last, HumanMessage) else ""


def call_ids(messages: Sequence[BaseMessage]) -> set[str]:
    replies = (message for message in messages if isinstance(message, AIMessage))
    return {call.call_id for reply in replies for call in _tool_calls(reply)}


def text_and_thinking(message: BaseMessage) -> tuple[str, str]:
    """Of a whole message, or of a chunk."""
    content, extras = message.content, message.additional_kwargs
    if isinstance(content, str) and not extras:
        return content, ""
    # Not `content_blocks`, which translates the whole message anew and costs more than the rest.
    text, thinking = [], [_reasoning(extras.get("reasoning_content") or extras.get("reasoning"))]
    for block in [content] if isinstance(content, str) else content:
        if isinstance(block, str):
            text.append(block)
        elif (kind := block.get("type")) in ("text", "text_delta", "refusal"):
            text.append(block.get("text") or block.get("refusal") or "")
        elif kind in ("thinking", "reasoning", "reasoning_content"):
            thinking.append(_reasoning(block.get(kind)) or _reasoning(block))
    return "".join(text) or extras.get("refusal") or "", "".join(thinking)


def _reasoning(value: object) -> str:
    if isinstance(value, Mapping):
        return text_of(value.get("text") or value.get("summary") or value.get("content"))
    return text_of(value)


def reply_of(result: LLMResult | None, chunks: Chunks | None) -> ProviderReply:
    """The first choice of a result, which after an error may be partial or missing."""
    reply, chunks, facts = ProviderReply(), chunks or Chunks(), {}
    message = total = None
    if result is not None and result.generations and result.generations[0]:
        generation = result.generations[0][0]
        message = getattr(generation, "message", None)
        facts = {**(result.llm_output or {}), **(generation.generation_info or {})}
        if isinstance(message, AIMessage):
            facts |= message.response_metadata
            reply.text, reply.thinking = text_and_thinking(message)
            reply.tool_calls = _calls_to_run(message)
            reply.tokens = _tokens(message.usage_metadata)
            total = field(message.usage_metadata, "total_tokens")
        else:
            sent = facts.get("token_usage") or {}
            reply.text = generation.text
            reply.tokens = Tokens(sent.get("prompt_tokens"), sent.get("completion_tokens"))
    if chunks.usage.has_totals or reply.tokens == Tokens():
        reply.tokens, total = chunks.usage.tokens, chunks.last_total
    facts |= chunks.facts
    reply.model = next(_strings(facts, ("model_name", "model", "model_id")), "")
    if reply.tokens != Tokens():  # A reply from LangChain's cache has none, and cost nothing now.
        reply.tokens = with_uncounted_reasoning(reply.tokens, total, reply.model)
        reply.cost = reported_cost({**facts, **(facts.get("token_usage") or {})})
        _take_iterations(reply, facts.get("usage"), field(message, "content"))
    _take_ending(reply, facts, chunks)
    return reply


def _take_iterations(reply: ProviderReply, usage: object, content: object) -> None:
    """Anthropic lists compactions, advisors and models that declined apart from its totals."""
    if field(usage, "iterations"):
        blocks = content if isinstance(content, list) else []
        sent = {"type": "message", "model": reply.model, "content": blocks, "usage": usage}
        read = ReplyReader().read(sent)
        reply.tokens, reply.other_bills = read.tokens, read.other_bills


def _take_ending(reply: ProviderReply, facts: dict[str, Any], chunks: Chunks) -> None:
    facts["reason"] = (facts.get("incomplete_details") or {}).get("reason")
    reply.stop_reason = next(_strings(facts, _STOP_REASONS), None)
    reply.judge(_strings(facts, _ALL_REASONS))
    is_queued = reply.is_queued
    # A failure in any chunk counts, but a stream that began as queued may have ended since.
    reply.judge(chunks.reasons)
    reply.is_queued &= is_queued


def _strings(facts: Mapping[str, Any], names: Sequence[str]) -> Iterator[str]:
    return (value for name in names if isinstance(value := facts.get(name), str) and value)


def _tool_calls(message: AIMessage) -> list[ToolCall]:
    calls: list[Mapping[str, Any]] = [*message.tool_calls, *message.invalid_tool_calls]
    return [
        ToolCall(call["id"] or f"call_{uuid.uuid4().hex}", call["name"] or "", call["args"] or {})
        for call in calls
    ]


def _calls_to_run(message: AIMessage) -> list[ToolCall]:
    """LangChain's list, corrected by the items of the Responses API in the message's content.

    The list has no namespaces, has some calls that the server ran, and lacks the computer's.
    """
    listed = _tool_calls(message)
    blocks = message.content if isinstance(message.content, list) else []
    if not (items := [item for block in blocks if (item := _call_item(block))]):
        return listed
    sent = {item["call_id"] for item in items}
    for_client = {call.call_id: call for call in read_output(items).tool_calls}
    calls = []
    for call in listed:
        if named := for_client.pop(call.call_id, None):
            calls.append(ToolCall(call.call_id, named.name, call.input))
        elif call.call_id not in sent:
            calls.append(call)
    return [*calls, *for_client.values()]


def _call_item(block: object) -> Mapping[str, Any] | None:
    """The item of the Responses API that a content block holds, in either `output_version`."""
    if not isinstance(block, dict):
        return None
    if block.get("type") == "non_standard":
        return _call_item(block.get("value"))
    namespace = (block.get("extras") or {}).get("namespace")
    if block.get("type") == "tool_call" and namespace:
        names = {"call_id": block["id"], "name": block["name"], "namespace": namespace}
        return {"type": "function_call", **names}
    return block if block.get("call_id") and str(block.get("type")).endswith("_call") else None


def _tokens(usage: Mapping[str, Any] | None) -> Tokens:
    # A `total_cost` of 0 marks a reply from LangChain's cache, which has the first call's counts.
    if not usage or usage.get("total_cost") == 0:
        return Tokens()
    of_input = usage.get("input_token_details") or {}
    return Tokens(
        usage.get("input_tokens"),
        usage.get("output_tokens"),
        _detail(of_input, "cache_read"),
        _detail(
            of_input, "cache_creation", "ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens"
        ),
        _detail(usage.get("output_token_details") or {}, "reasoning"),
    )


def _detail(details: Mapping[str, int | None], *names: str) -> int | None:
    """OpenAI's service tier comes before the name, as in `flex_cache_read`."""
    counts = [n for name, n in details.items() if name.endswith(names) and n is not None]
    return sum(counts) if counts else None


def latest_tool_messages(value: object, depth: int = 0) -> Iterator[ToolMessage]:
    """The results at the end of a history, a node's output or a `Command`'s update."""
    if isinstance(value, ToolMessage):
        yield value
    elif depth > 3:
        return
    elif isinstance(value, Mapping):
        yield from latest_tool_messages(value.get("messages"), depth + 1)
    elif isinstance(value, list | tuple):
        # Earlier results are of earlier turns, whose ids some servers use again.
        start = len(value)
        while start and not isinstance(value[start - 1], AIMessage):
            start -= 1
        for item in value[start:]:
            yield from latest_tool_messages(item, depth + 1)
    elif type(value).__name__ == "Command":
        yield from latest_tool_messages(getattr(value, "update", None), depth + 1)
