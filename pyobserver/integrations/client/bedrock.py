"""The Converse calls of a boto3 client for `bedrock-runtime`."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from pyobserver import describe_error
from pyobserver.integrations._common import field
from pyobserver.integrations.client.function_call import (
    Asked,
    Listener,
    calls_under_way,
    observed_call,
)
from pyobserver.integrations.client.steps import Function
from pyobserver.integrations.client.turns import Reporting

_OPERATIONS = ("Converse", "ConverseStream")
_hooked: weakref.WeakSet[Any] = weakref.WeakSet()


def is_client(client: object) -> bool:
    return all(hasattr(client, name) for name in ("_make_api_call", "converse_stream"))


def observe(client: Any, reporting: Reporting) -> None:
    """Every method of a botocore client goes through `_make_api_call`."""
    send = client._make_api_call

    @functools.wraps(send)
    def observed(operation_name: str, api_params: dict[str, Any]) -> Any:
        listeners = [Listener(reporting.host, reporting.requests)]
        return api_call(listeners, client, send, operation_name, api_params)

    client._make_api_call = observed


def api_call(
    listeners: Sequence[Listener],
    client: Any,
    send: Function,
    operation_name: str,
    api_params: dict[str, Any],
) -> Any:
    if operation_name not in _OPERATIONS or not listeners:
        return send(operation_name, api_params)
    if client not in _hooked:
        _hook(client)
    asked = Asked(_arguments(api_params), "aws", can_be_cut=True)
    return observed_call(listeners, asked, functools.partial(send, operation_name, api_params))


def _hook(client: Any) -> None:
    """botocore inspects each handler that it is given, which is too slow for every call."""
    handlers = (("response-received", _note_attempt), ("request-created", _note_retry))
    for (event, handler), operation in itertools.product(handlers, _OPERATIONS):
        # botocore ignores a second handler with the same id, so two threads may both get here.
        name = f"{event}.bedrock-runtime.{operation}"
        client.meta.events.register(name, handler, unique_id=f"pyobserver.{name}")
    _hooked.add(client)


def _arguments(params: dict[str, Any]) -> dict[str, Any]:
    arguments = {name: one for name, one in params.items() if name not in ("modelId", "toolConfig")}
    config = params.get("toolConfig")
    tools = {"tools": field(config, "tools"), "toolChoice": field(config, "toolChoice")}
    return {"model": params.get("modelId"), **arguments, **tools}


def _note_attempt(exception: Exception | None, parsed_response: object, **_: object) -> None:
    if exception is not None:
        why = describe_error(exception)
    elif error := field(parsed_response, "Error"):
        why = f"{field(error, 'Code')}: {field(error, 'Message')}"
    else:
        return
    for call in calls_under_way.get():
        call.failed_attempt = why
        # This keeps botocore from sending again a request that a cancellation has cut.
        call.call.turn.run.cancel_token.raise_if_cancelled()


def _note_retry(**_: object) -> None:
    for call in calls_under_way.get():
        call.call.turn.run.cancel_token.raise_if_cancelled()
        why, call.failed_attempt = call.failed_attempt, None
        if why is not None:
            call.call.retried(why)
