"""What is added to a run of pydantic-ai. It is loaded at the first run, as it needs the package."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel

from pyobserver import ObserverHost
from pyobserver.integrations._claims import claiming
from pyobserver.integrations.instrumenting.patches import Listener
from pyobserver.integrations.pydantic_ai import ObserverCapability


def with_ours(agent: Any, given: Iterable[Any], listener: Listener) -> list[Any]:
    """A run has one observing capability: the program's own, or else that of `listener`."""
    capabilities = list(given)
    leaves: list[Any] = []
    for capability in (agent.effective_root_capability, *capabilities):
        if isinstance(capability, AbstractCapability):
            capability.apply(leaves.append)
    hosts = [leaf._host for leaf in leaves if isinstance(leaf, ObserverCapability)]
    if not hosts:
        capabilities.append(ObserverCapability(listener.host, requests=listener.requests))
    return [*capabilities, _Claim(hosts or [listener.host])]


class _Claim(AbstractCapability[Any]):
    """Keeps the client under the model from reporting what the capability reports."""

    def __init__(self, hosts: list[ObserverHost]) -> None:
        self._hosts = hosts

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _ClaimedModel(model, self._hosts)


class _ClaimedModel(WrapperModel):
    def __init__(self, model: Model, hosts: list[ObserverHost]) -> None:
        super().__init__(model)
        self._hosts = hosts

    async def request(self, *args: Any, **kwargs: Any) -> Any:
        with claiming(self._hosts):
            return await super().request(*args, **kwargs)

    @contextlib.asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            # The request is sent on entering. What runs after that is the program's own code.
            with claiming(self._hosts):
                stream = await stack.enter_async_context(super().request_stream(*args, **kwargs))
            yield stream
