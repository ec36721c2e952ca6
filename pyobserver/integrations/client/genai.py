"""The model calls of a google-genai client: `models`, which chats use too, and `interactions`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from pyobserver.integrations._common import field, harmless
from pyobserver.integrations.client import background
from pyobserver.integrations.client.function_call import (
    Asked,
    FunctionCall,
    Listener,
    observed_call,
)
from pyobserver.integrations.client.steps import Function
from pyobserver.integrations.client.turns import Reporting
from pyobserver.streams import provider_id

# It takes the listeners, the SDK's resource, the bound method, and then that method's arguments.
Observe = Callable[..., Any]

_NOT_SENT = ("request", "api_version", "extra_", "timeout", "automatic_continuation")


def is_client(client: object) -> bool:
    return hasattr(getattr(client, "models", None), "_generate_content")


def observe(client: Any, reporting: Reporting) -> None:
    for name, methods in (("models", MODELS), ("interactions", INTERACTIONS)):
        if (resource := getattr(client, name, None)) is not None:
            for method, observer in methods.items():
                setattr(resource, method, _observed(resource, method, observer, reporting))


def _observed(resource: object, name: str, observer: Observe, reporting: Reporting) -> Function:
    send = getattr(resource, name)

    def calling(*args: Any, **kwargs: Any) -> Any:
        listeners = [Listener(reporting.host, reporting.requests)]
        return observer(listeners, resource, send, *args, **kwargs)

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await calling(*args, **kwargs)

    return functools.wraps(send)(awaiting if inspect.iscoroutinefunction(send) else calling)


def _model_call(
    listeners: Sequence[Listener], resource: object, send: Function, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = {name: one for name, one in kwargs.items() if not name.startswith(_NOT_SENT)}
    asked = Asked(arguments | (_body_of(kwargs.get("request")) or {}), _provider(resource))
    return observed_call(listeners, asked, functools.partial(send, *args, **kwargs))


@harmless
def _body_of(request: object) -> dict[str, Any]:
    """`interactions.create` also takes its arguments as one object."""
    body = field(request, "body") or {}
    return body if isinstance(body, dict) else body.model_dump(exclude_unset=True)


def _provider(resource: object) -> str | None:
    return provider_id(field(field(field(resource, "_api_client"), "_http_options"), "base_url"))


def _job_request(
    listeners: Sequence[Listener], resource: object, send: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """`get` and `cancel` may bring the reply of a background job."""
    job_id = str(args[0] if args else kwargs.get("id"))

    def passed_on(result: Any) -> Any:
        for host, _ in listeners:
            if not (hasattr(result, "__next__") or hasattr(result, "__anext__")):
                if background.is_awaited(host, job_id):
                    background.polled(host, job_id, result)
            elif call := background.take(host, job_id):
                result = FunctionCall(call).answered(result)
        return result

    async def awaiting() -> Any:
        return passed_on(await send(*args, **kwargs))

    return awaiting() if inspect.iscoroutinefunction(send) else passed_on(send(*args, **kwargs))


# The public methods of `models` may call the model many times, and run tools in between.
MODELS: dict[str, Observe] = {
    "_generate_content": _model_call,
    "_generate_content_stream": _model_call,
}
INTERACTIONS: dict[str, Observe] = {
    "create": _model_call,
    "get": _job_request,
    "cancel": _job_request,
}
