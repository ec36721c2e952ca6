"""What LangChain's messages and results say, in our terms."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import LLMResult

from pyobserver import ToolCall
from pyobserver.integrations._common import query_in, text_of
from pyobserver.integrations._model_call import Reply, Tokens
from pyobserver.streams import reported_cost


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


def reply_of(result: LLMResult | None) -> Reply:
    """The first choice of a result, which after an error may be partial or missing."""
    if result is None or not result.generations or not result.generations[0]:
        return Reply()
    generation = result.generations[0][0]
    message = getattr(generation, "message", None)
    facts = {**(result.llm_output or {}), **(generation.generation_info or {})}
    if isinstance(message, AIMessage):
        facts |= message.response_metadata
        text, thinking = text_and_thinking(message)
        reply = Reply(text, thinking, _tool_calls(message), tokens=_tokens(message.usage_metadata))
    else:
        sent = facts.get("token_usage") or {}
        tokens = Tokens(sent.get("prompt_tokens"), sent.get("completion_tokens"))
        reply = Reply(generation.text, tokens=tokens)
    if reply.tokens != Tokens():  # or it came from LangChain's cache, and cost nothing now
        reply.cost = reported_cost({**facts, **(facts.get("token_usage") or {})})
    facts["reason"] = (facts.get("incomplete_details") or {}).get("reason")
    reasons = ("finish_reason", "stop_reason", "stopReason", "done_reason", "reason", "status")
    reply.stop_reason = _first_string(facts, reasons) or None
    reply.model = _first_string(facts, ("model_name", "model", "model_id"))
    return reply


def _first_string(facts: Mapping[str, Any], names: Sequence[str]) -> str:
    return next((value for name in names if isinstance(value := facts.get(name), str)), "")


def _tool_calls(message: AIMessage) -> list[ToolCall]:
    calls: list[Mapping[str, Any]] = [*message.tool_calls, *message.invalid_tool_calls]
    return [
        ToolCall(call["id"] or f"call_{uuid.uuid4().hex}", call["name"] or "", call["args"] or {})
        for call in calls
    ]


def _tokens(usage: Mapping[str, Any] | None) -> Tokens:
    # LangChain marks a reply from its cache so, and leaves in it the counts of the first call.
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
