"""Make every model call of one OpenAI or Anthropic client a turn."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from pyobserver import ObserverHost, current_run
from pyobserver.integrations._claims import is_claimed
from pyobserver.integrations._common import checked_host, field, harmless, query_of
from pyobserver.integrations.client.model_call import ClientModelCall
from pyobserver.integrations.client.reads import then
from pyobserver.streams import provider_id

_Client = TypeVar("_Client")
_MODEL_PATHS = ("/chat/completions", "/completions", "/responses", "/v1/messages")
_current_model_call: ContextVar[ClientModelCall | None] = ContextVar(
    "pyobserver_client_call", default=None
)


@dataclass
class _Reporting:
    client: Any
    host: ObserverHost
    requests: bool


def observe_client(client: _Client, host: ObserverHost, *, requests: bool = False) -> _Client:
    """Report each model call of an `openai` or `anthropic` client to `host`. Returns the client.

    A call, streamed or not, becomes a turn of the current run, or a run of its own. Only this
    client changes, and the copies that `with_options` makes of it from now on. Its requests stay
    as they are, and it returns the SDK's own objects. With `requests`, what the model is asked is
    reported too. Observing it again for one host can turn that on, and does nothing else. In a run
    that is cancelled, a call raises `Cancelled`.
    """
    checked_host(host)
    target: Any = client
    if isinstance(client, type) or not all(hasattr(client, n) for n in ("request", "with_options")):
        raise TypeError(
            f"observe_client() takes an OpenAI or Anthropic client, not {type(client).__name__}: "
            "for other SDKs use pyobserver.streams.tap()"
        )
    if (earlier := vars(client).get("_pyobserver")) is not None and earlier.host is host:
        earlier.requests |= bool(requests)
        return client
    if earlier is not None:
        raise ValueError(
            "the client already reports to another host: register more observers there"
        )
    target._pyobserver = reporting = _Reporting(client, host, bool(requests))
    # Resources hold bound methods such as `client.post`, but those all look up `self.request`.
    is_async = inspect.iscoroutinefunction(inspect.unwrap(target.request))
    target.request = (_async_request if is_async else _sync_request)(target.request, reporting)
    target.copy = target.with_options = _observed_copy(target.copy, reporting)
    if hasattr(client, "_sleep_for_retry"):
        target._sleep_for_retry = _reported_retry(target._sleep_for_retry)
    return client


def _sync_request(send: Callable[..., Any], reporting: _Reporting) -> Callable[..., Any]:
    @functools.wraps(send)
    def request(cast_to: object, options: Any, **kwargs: Any) -> Any:
        with _calling(reporting, options, kwargs) as call:
            with call.guard if call else contextlib.nullcontext():
                result = send(cast_to, options, **kwargs)
            if call:
                call.answered(result, is_async=False)
        return result

    return request


def _async_request(send: Callable[..., Any], reporting: _Reporting) -> Callable[..., Any]:
    @functools.wraps(send)
    async def request(cast_to: object, options: Any, **kwargs: Any) -> Any:
        with _calling(reporting, options, kwargs) as call:
            with call.guard if call else contextlib.nullcontext():
                result = await send(cast_to, options, **kwargs)
            if call:
                call.answered(result, is_async=True)
        return result

    return request


@contextlib.contextmanager
def _calling(
    reporting: _Reporting, options: Any, kwargs: dict[str, Any]
) -> Iterator[ClientModelCall | None]:
    call = None
    if _is_model_call(options) and not is_claimed(reporting.host):
        if (run := current_run()) is not None:
            run.cancel_token.raise_if_cancelled()
        call = _begin(reporting, options, bool(kwargs.get("stream")))
    token = _current_model_call.set(call)
    try:
        yield call
    except BaseException as error:
        if call:
            call.request_failed(error)
        raise
    finally:
        # A coroutine that is dropped is closed in whatever context collects it.
        with contextlib.suppress(ValueError):
            _current_model_call.reset(token)


@harmless
def _is_model_call(options: Any) -> bool:
    return options.method.lower() == "post" and options.url.partition("?")[0] in _MODEL_PATHS


@harmless
def _begin(reporting: _Reporting, options: Any, streamed: bool) -> ClientModelCall:
    body = options.json_data
    query = query_of(field(body, "messages") or field(body, "input") or field(body, "prompt"))
    model = field(body, "model")
    model = model if isinstance(model, str) else ""
    provider = provider_id(reporting.client.base_url)
    call = ClientModelCall(reporting.host, query, model, provider, streamed)
    if reporting.requests:
        call.report_request(options)
    if not streamed and callable(options.post_parser):
        options.post_parser = call.before(options.post_parser)
    return call


def _observed_copy(copy: Callable[..., Any], reporting: _Reporting) -> Callable[..., Any]:
    @functools.wraps(copy)
    def observed(*args: Any, **kwargs: Any) -> Any:
        return observe_client(copy(*args, **kwargs), reporting.host, requests=reporting.requests)

    return observed


def _reported_retry(sleep: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sleep)
    def reported(*args: Any, **kwargs: Any) -> Any:
        if (call := _current_model_call.get()) is None:
            return sleep(*args, **kwargs)
        call.guard.token.raise_if_cancelled()
        # The SDKs wait inside the `except` that caught the failure, or pass its response.
        call.retried(kwargs.get("response"), sys.exc_info()[1])
        return then(sleep, lambda _: call.guard.token.raise_if_cancelled())(*args, **kwargs)

    return reported
