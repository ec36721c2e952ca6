"""What the Agents SDK has prepared for a model call, beyond what it tells its hooks."""

from __future__ import annotations

import traceback
from types import FrameType
from typing import Any, NamedTuple

from agents import FunctionTool

from pyobserver.integrations._common import field
from pyobserver.streams import provider_id

# The fields that we report of a built-in tool. Its others hold callbacks and live objects.
_TOOL_FIELDS = (
    *("description", "tool_config", "vector_store_ids", "max_num_results", "filters"),
    *("user_location", "search_context_size"),
)
_NOT_SENT = ("retry", "timeout", "preserve_raw_usage")


class Prepared(NamedTuple):
    """Its fields are copies of the SDK's local variables of the same names.

    To ask the agent for its tools would run each `is_enabled` and call each MCP server again.
    """

    model: Any
    model_settings: Any
    all_tools: Any
    handoffs: Any
    output_schema: Any
    prompt_config: Any
    server_conversation_tracker: Any

    @classmethod
    def by_callers(cls, frame: FrameType) -> Prepared:
        """Read them from the nearest of the SDK's frames that has `all_tools`."""
        for caller, _ in traceback.walk_stack(frame):
            if not str(caller.f_globals.get("__name__")).startswith("agents."):
                break
            if "all_tools" in caller.f_locals:
                return cls(*map(caller.f_locals.get, cls._fields))
        return cls(*[None] * len(cls._fields))

    def provider(self) -> str | None:
        url = field(field(self.model, "_client"), "base_url") or field(self.model, "base_url")
        # The LiteLLM and any-llm models have the provider before a slash in their names.
        prefix, slash, _ = str(field(self.model, "model")).partition("/")
        return provider_id(url or (slash and prefix))

    def arguments(self) -> dict[str, Any]:
        """For `Turn.request`: the tools and the settings."""
        settings = field(self.model_settings, "__dict__") or {}
        schema, server = self.output_schema, self.server_conversation_tracker
        return {name: value for name, value in settings.items() if name not in _NOT_SENT} | {
            "tools": [*map(_tool, self.all_tools or ()), *map(_handoff, self.handoffs or ())],
            "output_schema": schema.json_schema()
            if schema and not schema.is_plain_text()
            else None,
            "prompt": self.prompt_config,
            "previous_response_id": field(server, "previous_response_id"),
            "conversation_id": field(server, "conversation_id"),
        }


def _function(name: str, description: str, parameters: object) -> dict[str, Any]:
    return {"name": name, "description": description, "parameters": parameters}


def _tool(tool: Any) -> dict[str, Any]:
    if isinstance(tool, FunctionTool):
        return _function(tool.name, tool.description, tool.params_json_schema)
    return {"name": tool.name} | {n: v for n in _TOOL_FIELDS if (v := field(tool, n)) is not None}


def _handoff(handoff: Any) -> dict[str, Any]:
    return _function(handoff.tool_name, handoff.tool_description, handoff.input_json_schema)
