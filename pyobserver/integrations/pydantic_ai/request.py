"""What pydantic-ai asks of a model, without the times, ids and usage that it keeps beside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic_ai import messages
from pydantic_ai.models import ModelRequestParameters

from pyobserver.integrations._common import parsed_input

_ROLES = {"system-prompt": "system", "user-prompt": "user"}


def arguments_of(
    history: list[messages.ModelMessage], settings: Any, parameters: ModelRequestParameters
) -> dict[str, Any]:
    """For `Turn.request`."""
    functions = [
        {"name": one.name, "description": one.description, "parameters": one.parameters_json_schema}
        for one in parameters.declared_tool_defs.values()
    ]
    output = parameters.output_object
    return {
        **(settings or {}),
        "messages": [plain for message in history for plain in _plain(message)],
        "system": "\n\n".join(part.content for part in parameters.instruction_parts or ()),
        "tools": [*functions, *parameters.native_tools],
        "output_schema": output and output.json_schema,
    }


def _plain(message: messages.ModelMessage) -> Iterator[dict[str, Any]]:
    """A message for each part of a request, since the framework merges and splits those."""
    if isinstance(message, messages.ModelResponse):
        yield _reply(message)
        return
    for part in message.parts:
        if isinstance(part, messages.ToolReturnPart):
            yield {"role": "tool", "content": part.content, "tool_call_id": part.tool_call_id}
        elif isinstance(part, messages.RetryPromptPart):
            answers = {"role": "tool", "tool_call_id": part.tool_call_id} if part.tool_name else {}
            yield {"role": "user", "content": part.model_response()} | answers
        else:
            role = _ROLES.get(part.part_kind, part.part_kind)
            yield {"role": role, "content": getattr(part, "content", part)}


def _reply(response: messages.ModelResponse) -> dict[str, Any]:
    calls = [
        {"call_id": call.tool_call_id, "name": call.tool_name, "input": parsed_input(call.args)}
        for call in response.tool_calls
    ]
    usual = (messages.TextPart, messages.ThinkingPart, messages.ToolCallPart)
    extras = {
        "thinking": response.thinking,
        "tool_calls": calls,
        "other_parts": [part for part in response.parts if not isinstance(part, usual)],
    }
    plain = {"role": "assistant", "content": response.text or ""}
    return plain | {name: value for name, value in extras.items() if value}
