"""What `observe_client` does to one OpenAI or Anthropic client, done to their base classes."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

from pyobserver.integrations._claims import setting
from pyobserver.integrations.client import openai_like
from pyobserver.integrations.client.model_call import ClientModelCall
from pyobserver.integrations.client.turns import Reporting
from pyobserver.integrations.instrumenting.patches import Function, Patches, within

# The request under way, as one call for each host that we report it to.
_calls: ContextVar[list[ClientModelCall]] = ContextVar("pyobserver_instrumented_calls")


def patch(module: Any, patches: Patches) -> None:
    for kind in (module.SyncAPIClient, module.AsyncAPIClient):
        if list(inspect.signature(kind.request).parameters)[1:3] != ["cast_to", "options"]:
            raise TypeError(f"{kind.__name__}.request takes other arguments than we know")
        patches.wrap(kind, "request", functools.partial(_request, patches))
        if hasattr(kind, "_sleep_for_retry"):
            patches.wrap(kind, "_sleep_for_retry", _sleep_for_retry)


def _request(patches: Patches, original: Function, client: Any, /, *args: Any, **kw: Any) -> Any:
    is_async = inspect.iscoroutinefunction(inspect.unwrap(original))
    observed = openai_like.async_request if is_async else openai_like.sync_request
    by_hand = getattr(vars(client).get("_pyobserver"), "host", None)
    calls: list[ClientModelCall] = []
    aside = functools.partial(_set_aside, calls, openai_like.current_model_call.get())
    send: Function = MethodType(original, client)
    for host, requests in patches.listeners:
        if host is not by_hand:
            reporting = Reporting(client, host, requests)
            send = observed(functools.partial(within, aside, send), reporting)
    return within(lambda: setting(_calls, calls), send, *args, **kw)


@contextlib.contextmanager
def _set_aside(calls: list[ClientModelCall], by_hand: ClientModelCall | None) -> Iterator[None]:
    """A client that was observed by hand, for another host, must still find its own call."""
    if (ours := openai_like.current_model_call.get()) is not None:
        calls.append(ours)
    with setting(openai_like.current_model_call, by_hand):
        yield


def _sleep_for_retry(sleep: Function, /, *args: Any, **kwargs: Any) -> Any:
    for call in _calls.get(()):
        scope = functools.partial(setting, openai_like.current_model_call, call)
        sleep = functools.partial(within, scope, openai_like.reported_retry(sleep))
    return sleep(*args, **kwargs)
