"""Find out which SDK a client belongs to, and have its model calls reported."""

from __future__ import annotations

from typing import Any, TypeVar

from pyobserver import ObserverHost
from pyobserver.integrations._common import checked_host
from pyobserver.integrations.client import bedrock, genai, openai_like
from pyobserver.integrations.client.turns import Reporting

_Client = TypeVar("_Client")
_SDKS: tuple[Any, ...] = (openai_like, genai, bedrock)


def observe_client(client: _Client, host: ObserverHost, *, requests: bool = False) -> _Client:
    """Report each model call of a client to `host`. Returns the client.

    It takes a client of `openai`, `anthropic` or `google-genai`, or boto3's `bedrock-runtime`.
    A call, streamed or not, becomes a turn of the current run, or a run of its own. Only this
    client changes, and the copies that `with_options` makes of it from now on. Its requests stay
    as they are. With `requests`, what the model is asked is reported too. Observing it again for
    one host can turn that on, and does nothing else. In a run that is cancelled, a call raises
    `Cancelled`.
    """
    checked_host(host)
    sdk = (
        None if isinstance(client, type) else next((s for s in _SDKS if s.is_client(client)), None)
    )
    if sdk is None:
        raise TypeError(
            "observe_client() takes a google-genai client, boto3's bedrock-runtime, or an "
            f"OpenAI or Anthropic client, not {type(client).__name__}: "
            "for other SDKs use pyobserver.streams.tap()"
        )
    if sdk is genai and (async_half := getattr(client, "aio", None)) is not None:
        observe_client(async_half, host, requests=requests)
    if (earlier := vars(client).get("_pyobserver")) is None:
        vars(client)["_pyobserver"] = reporting = Reporting(client, host, bool(requests))
        sdk.observe(client, reporting)
    elif earlier.host is host:
        earlier.requests |= bool(requests)
    else:
        raise ValueError(
            "the client already reports to another host: register more observers there"
        )
    return client
