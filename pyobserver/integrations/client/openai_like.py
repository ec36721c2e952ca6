"""The model calls of an OpenAI or Anthropic client. The two SDKs are built alike."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pyobserver import current_run
from pyobserver.integrations._claims import is_claimed
from pyobserver.integrations._common import field, harmless, query_of
from pyobserver.integrations.client import background
from pyobserver.integrations.client.model_call import ClientModelCall
from pyobserver.integrations.client.reads import then
from pyobserver.integrations.client.turns import CallTurn, Reporting
from pyobserver.streams import BackgroundJob, provider_id

_MODEL_PATHS = (
    "/chat/completions",
    "/completions",
    "/responses",
    "/responses/compact",
    "/v1/messages",
)
_JOB_PATH = re.compile(r"get /responses/([^/?]+)(?:\?.*)?|post /responses/([^/?]+)/cancel(?:\?.*)?")
current_model_call: ContextVar[ClientModelCall | None] = ContextVar(
    "pyobserver_client_call", default=None
)


def is_client(client: object) -> bool:
    return all(hasattr(client, name) for name in ("request", "with_options"))


def observe(client: Any, reporting: Reporting) -> None:
    # Resources hold bound methods such as `client.post`, but those all look up `self.request`.
    is_async = inspect.iscoroutinefunction(inspect.unwrap(client.request))
    client.request = (async_request if is_async else sync_request)(client.request, reporting)
    client.copy = client.with_options = _observed_copy(client.copy, reporting)
    if hasattr(client, "_sleep_for_retry"):
        client._sleep_for_retry = reported_retry(client._sleep_for_retry)


def sync_request(send: Callable[..., Any], reporting: Reporting) -> Callable[..., Any]:
    @functools.wraps(send)
    def request(cast_to: object, options: Any, **kwargs: Any) -> Any:
        with _Request(reporting, options, kwargs) as asking:
            with asking.guard:
                result = send(cast_to, options, **kwargs)
            asking.answered(result, is_async=False)
        return result

    return request


def async_request(send: Callable[..., Any], reporting: Reporting) -> Callable[..., Any]:
    @functools.wraps(send)
    async def request(cast_to: object, options: Any, **kwargs: Any) -> Any:
        with _Request(reporting, options, kwargs) as asking:
            with asking.guard:
                result = await send(cast_to, options, **kwargs)
            asking.answered(result, is_async=True)
        return result

    return request


class _Request:
    """Any request of an observed client. It may be a model call, or ask about a background job."""

    def __init__(self, reporting: Reporting, options: Any, kwargs: dict[str, Any]) -> None:
        self._host, self._options = reporting.host, options
        self._streamed = bool(kwargs.get("stream"))
        self._call = None
        if _is_model_call(options) and not is_claimed(self._host):
            if (run := current_run()) is not None:
                run.cancel_token.raise_if_cancelled()
            self._call = _begin(reporting, options, self._streamed)
        self.guard = self._call.guard if self._call else contextlib.nullcontext()

    def __enter__(self) -> _Request:
        self._token = current_model_call.set(self._call)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._call and error is not None:
                self._call.request_failed(error)
        finally:
            # A coroutine that is dropped is closed in whatever context collects it.
            with contextlib.suppress(ValueError):
                current_model_call.reset(self._token)

    def answered(self, result: object, *, is_async: bool) -> None:
        if self._call:
            self._call.answered(result, is_async=is_async)
        else:
            self._note_poll(result, is_async)

    @harmless
    def _note_poll(self, result: object, is_async: bool) -> None:
        """A request about a job counts only once it is answered: its failure is not the job's."""
        host, job_id = self._host, _job_asked_about(self._options)
        if not (job_id and background.is_awaited(host, job_id)):
            return
        if not self._streamed:
            background.polled(host, job_id, result)
        elif turn := background.take(host, job_id):
            ClientModelCall(turn, True).answered(result, is_async=is_async)


@harmless
def _is_model_call(options: Any) -> bool:
    return options.method.lower() == "post" and options.url.partition("?")[0] in _MODEL_PATHS


@harmless
def _begin(reporting: Reporting, options: Any, streamed: bool) -> ClientModelCall:
    body = options.json_data
    query = query_of(field(body, "messages") or field(body, "input") or field(body, "prompt"))
    model = field(body, "model")
    model = model if isinstance(model, str) else ""
    provider = provider_id(reporting.client.base_url)
    turn = CallTurn(reporting.host, query, model, provider)
    if streamed and field(body, "background") is True:
        turn.job = BackgroundJob()
    call = ClientModelCall(turn, streamed)
    if reporting.requests:
        call.report_request(options)
    if not streamed and callable(options.post_parser):
        options.post_parser = call.before(options.post_parser)
    return call


def _job_asked_about(options: Any) -> str | None:
    found = _JOB_PATH.fullmatch(f"{options.method.lower()} {options.url}")
    return found and (found[1] or found[2])


def _observed_copy(copy: Callable[..., Any], reporting: Reporting) -> Callable[..., Any]:
    @functools.wraps(copy)
    def observed(*args: Any, **kwargs: Any) -> Any:
        client = copy(*args, **kwargs)
        client._pyobserver = Reporting(client, reporting.host, reporting.requests)
        observe(client, client._pyobserver)
        return client

    return observed


def reported_retry(sleep: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sleep)
    def reported(*args: Any, **kwargs: Any) -> Any:
        if (call := current_model_call.get()) is None:
            return sleep(*args, **kwargs)
        call.guard.token.raise_if_cancelled()
        # The SDKs wait inside the `except` that caught the failure, or pass its response.
        call.retried(kwargs.get("response"), sys.exc_info()[1])
        return then(sleep, lambda _: call.guard.token.raise_if_cancelled())(*args, **kwargs)

    return reported
