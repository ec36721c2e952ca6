"""Make every model call of one OpenAI, Anthropic, google-genai or Bedrock client a turn."""

from pyobserver.integrations.client.observe import observe_client

__all__ = ["observe_client"]
