"""LangChain and LangGraph: a callback handler that reports to a host."""

from pyobserver.integrations.langchain.handler import ObserverCallbackHandler

__all__ = ["ObserverCallbackHandler"]
