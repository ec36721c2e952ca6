"""pydantic-ai: every run of an agent gets an `ObserverCapability`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from pyobserver.integrations.instrumenting.patches import Function, Patches


def patch(module: Any, patches: Patches) -> None:
    # Every way to run an agent leads through `iter`.
    if "capabilities" not in inspect.signature(module.Agent.iter).parameters:
        raise TypeError("Agent.iter takes no capabilities")
    patches.wrap(module.Agent, "iter", functools.partial(_iter, patches))


def _iter(patches: Patches, original: Function, agent: Any, /, *args: Any, **kwargs: Any) -> Any:
    for listener in patches.listeners[-1:]:
        with patches.or_give_up():
            from pyobserver.integrations.instrumenting.capabilities import with_ours

            kwargs["capabilities"] = with_ours(agent, kwargs.get("capabilities") or (), listener)
    return original(agent, *args, **kwargs)
