"""MCP: reports the tool calls of a client, and puts a gate before them."""

from pyobserver.integrations.mcp.session import observe_session

__all__ = ["observe_session"]
