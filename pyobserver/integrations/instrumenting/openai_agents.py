"""The OpenAI Agents SDK: `Runner` does what an `ObservedRunner` does."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from pyobserver import ObserverHost
from pyobserver.integrations._claims import claiming
from pyobserver.integrations.client.steps import claimed_steps
from pyobserver.integrations.instrumenting.patches import Patches, within


def patch(module: Any, patches: Patches) -> None:
    if "agents.run_context" not in sys.modules:
        return  # many programs have a package of their own that is called `agents`
    loop = sys.modules["agents.run_internal.run_loop"]
    hosts = functools.partial(_reported_to, patches)
    patches.wrap(
        loop, "get_response_with_retry", functools.partial(within, lambda: claiming(hosts()))
    )
    patches.wrap(loop, "stream_response_with_retry", functools.partial(claimed_steps, hosts))
    for name in ("run", "run_sync", "run_streamed"):
        patches.wrap(module.Runner, name, functools.partial(within, lambda: _observing(patches)))


@contextlib.contextmanager
def _observing(patches: Patches) -> Iterator[None]:
    """A run has one observing runner: the program's own, or else that of the newest listener."""
    with contextlib.ExitStack() as stack:
        for host, requests in patches.listeners[-1:]:
            with patches.or_give_up():
                from pyobserver.integrations.openai_agents import runner

                if runner._active_runner.get() is None:
                    stack.enter_context(runner.ObservedRunner(host, requests=requests)._active())
        yield


def _reported_to(patches: Patches) -> list[ObserverHost]:
    with patches.or_give_up():
        from pyobserver.integrations.openai_agents.hooks import active_hooks

        if (hooks := active_hooks.get()) is not None:
            return [hooks.agent.run.host]
    return []
