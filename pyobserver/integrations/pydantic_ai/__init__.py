"""pydantic-ai: a capability that reports an agent's runs to a host."""

from pyobserver.integrations.pydantic_ai.capability import ObserverCapability

__all__ = ["ObserverCapability"]
