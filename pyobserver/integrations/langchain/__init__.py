"""LangChain and LangGraph: a callback handler that reports to a host, and a gate for tools."""

from typing import TYPE_CHECKING, Any

from pyobserver.integrations.langchain.handler import ObserverCallbackHandler

__all__ = ["GateMiddleware", "ObserverCallbackHandler"]

if TYPE_CHECKING:
    from pyobserver.integrations.langchain.middleware import GateMiddleware
else:

    def __getattr__(name: str) -> Any:
        # The handler needs only `langchain-core`, and the middleware also LangGraph.
        if name != "GateMiddleware":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pyobserver.integrations.langchain.middleware import GateMiddleware

        return GateMiddleware
