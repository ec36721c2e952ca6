"""LangChain and LangGraph: every callback manager gets an `ObserverCallbackHandler`."""

from __future__ import annotations

import functools
from typing import Any

from pyobserver.integrations._claims import claiming
from pyobserver.integrations.client.steps import claimed_steps
from pyobserver.integrations.instrumenting.patches import Function, Patches, within


def patch_callbacks(module: Any, patches: Patches) -> None:
    # LangChain's own hook for this cannot be taken back, and importing it imports LangSmith.
    patches.wrap(module, "_configure", functools.partial(_configure, patches))


def patch_graph_callbacks(module: Any, patches: Patches) -> None:
    # LangGraph tells of interrupts through a manager that it makes from the caller's config alone.
    patches.wrap(module, "_configure_graph_callbacks", functools.partial(_configure, patches))


def _configure(patches: Patches, configure: Function, /, *args: Any, **kwargs: Any) -> Any:
    manager = configure(*args, **kwargs)
    for host, requests in patches.listeners:
        with patches.or_give_up():
            from pyobserver.integrations.langchain import ObserverCallbackHandler

            # The handlers of a host are equal, so a manager that has one keeps that.
            manager.add_handler(ObserverCallbackHandler(host, requests=requests), inherit=True)
    return manager


def patch_chat_models(module: Any, patches: Patches) -> None:
    _claim(module.BaseChatModel, patches, "_generate_with_cache", "_agenerate_with_cache")
    for name in ("_iter_v2_events", "_aiter_v2_events"):
        if hasattr(module.BaseChatModel, name):  # older versions have no such way to stream
            patches.wrap(
                module.BaseChatModel, name, functools.partial(claimed_steps, patches.hosts)
            )


def patch_llms(module: Any, patches: Patches) -> None:
    _claim(module.BaseLLM, patches, "_generate_helper", "_agenerate_helper")


def _claim(kind: type, patches: Patches, *generating: str) -> None:
    """The handler reports what happens in these methods, so the client under them must not."""
    for name in generating:
        patches.wrap(kind, name, functools.partial(within, lambda: claiming(patches.hosts())))
    for name in ("stream", "astream"):
        patches.wrap(kind, name, functools.partial(claimed_steps, patches.hosts))
