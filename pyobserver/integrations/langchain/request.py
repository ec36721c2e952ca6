"""What LangChain tells of a model call as it begins: who is asked, and what."""

from __future__ import annotations

import os
from typing import Any

from langchain_core.messages import BaseMessage, SystemMessage

from pyobserver.streams import provider_id

_ROLES = {"human": "user", "ai": "assistant"}
_URL_FIELDS = ("azure_endpoint", "openai_api_base", "anthropic_api_url", "base_url", "api_base")
_NOT_SETTINGS = ("_type", "model_name")


def provider_of(serialized: Any, info: dict[str, Any]) -> str | None:
    """`ChatOpenAI` says "openai" wherever it points, so an address comes before the name."""
    name = (info.get("metadata") or {}).get("ls_provider")
    fields = (serialized or {}).get("kwargs") or {}
    url = next(filter(None, map(fields.get, _URL_FIELDS)), None)
    if url is None and name == "openai":
        url = os.environ.get("OPENAI_BASE_URL")  # Only its OpenAI client reads this.
    return provider_id(url or name)


def arguments_of(history: list[BaseMessage] | str, info: dict[str, Any]) -> dict[str, Any]:
    """For `Turn.request`."""
    settings = info.get("invocation_params") or {}
    arguments = {name: value for name, value in settings.items() if name not in _NOT_SETTINGS}
    if isinstance(history, str):
        return arguments | {"messages": history}
    if history and isinstance(history[0], SystemMessage):
        arguments["system"], history = history[0].content, history[1:]
    return arguments | {"messages": list(map(_plain, history))}


def _plain(message: BaseMessage) -> dict[str, Any]:
    """Without its id, usage and metadata, which the model is not sent."""
    kind = message.type.removesuffix("MessageChunk").lower()
    role = getattr(message, "role", None) or _ROLES.get(kind, kind)
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    extras = {
        "name": message.name,
        "tool_calls": [{"call_id": c["id"], "name": c["name"], "input": c["args"]} for c in calls],
        "tool_call_id": getattr(message, "tool_call_id", None),
    }
    return {"role": role, "content": message.content} | {k: v for k, v in extras.items() if v}
