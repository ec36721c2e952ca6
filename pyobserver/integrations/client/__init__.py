"""Make every model call of one OpenAI or Anthropic client a turn."""

from pyobserver.integrations.client.observe import observe_client

__all__ = ["observe_client"]
