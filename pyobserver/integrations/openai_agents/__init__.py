"""The OpenAI Agents SDK: a runner that reports to a host."""

from pyobserver.integrations.openai_agents.runner import ObservedRunner

__all__ = ["ObservedRunner"]
