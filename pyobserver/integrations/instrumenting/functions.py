"""LiteLLM and google-genai, whose functions return a whole reply or a stream for `tap`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from pyobserver import current_run
from pyobserver._later import holding_events
from pyobserver.integrations._claims import claiming, is_claimed
from pyobserver.integrations._common import field, harmless, query_of
from pyobserver.integrations._model_call import ModelCall
from pyobserver.integrations.instrumenting.patches import Function, Listener, Patches
from pyobserver.integrations.instrumenting.steps import stepped
from pyobserver.streams import CancelGuard, StreamError, read_reply, tap

# From the arguments of a call to those of `Turn.request`.
Describe = Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]

_NOT_SENT = ("litellm_", "api_", "base_url", "client", "metadata", "shared_session", "proxy_")


def patch_completion(module: Any, patches: Patches) -> None:
    _patch_litellm(module, patches, "completion", ("model", "messages"))


def patch_responses(module: Any, patches: Patches) -> None:
    _patch_litellm(module, patches, "responses", ("input", "model"))


def _patch_litellm(module: Any, patches: Patches, name: str, leading: tuple[str, ...]) -> None:
    def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        sent = {key: value for key, value in kwargs.items() if not key.startswith(_NOT_SENT)}
        return dict(zip(leading, args, strict=False)) | sent

    for each in (name, f"a{name}"):
        original = getattr(module, each)
        patches.wrap(module, each, functools.partial(_call, patches, describe))
        # `from litellm import completion` may have run already, as it has in LiteLLM itself.
        for holder in list(sys.modules.values()):
            if issubclass(type(holder), ModuleType):
                # A module that loads lazily would wake at `vars`.
                for alias, value in list(object.__getattribute__(holder, "__dict__").items()):
                    if value is original:
                        patches.replace(holder, alias, getattr(module, each))


def patch_genai(module: Any, patches: Patches) -> None:
    # The public methods may call the model many times, and run tools in between.
    for kind in (module.Models, module.AsyncModels):
        for name in ("_generate_content", "_generate_content_stream"):
            patches.wrap(kind, name, functools.partial(_call, patches, lambda _, kwargs: kwargs))


def _call(patches: Patches, describe: Describe, send: Function, /, *args: Any, **kw: Any) -> Any:
    listeners = [each for each in patches.listeners if not is_claimed(each.host)]
    # With these flags, LiteLLM's sync functions serve its async ones, and return a coroutine.
    if not listeners or kw.get("acompletion") or kw.get("aresponses"):
        return send(*args, **kw)

    @contextlib.contextmanager
    def calling() -> Iterator[list[_Call]]:
        if (run := current_run()) is not None:
            run.cancel_token.raise_if_cancelled()
        asked = describe(args, kw)
        calls = [_Call(listener, asked) for listener in listeners]
        try:
            with claiming(listener.host for listener in listeners):
                yield calls
        except BaseException as error:
            for call in calls:
                call.failed(error)
            raise

    def passed_on(result: object, calls: list[_Call]) -> object:
        for call in calls:
            result = call.answered(result)
        return result

    async def awaiting() -> object:
        # A sync request cannot be cut short, since the SDK would send it again.
        with calling() as calls:
            with CancelGuard(calls[-1].turn.run.cancel_token):
                result = await send(*args, **kw)
            return passed_on(result, calls)

    if inspect.iscoroutinefunction(send):
        return awaiting()
    with calling() as calls:
        return passed_on(send(*args, **kw), calls)


class _Call:
    """One model call, as a turn of the current run or as a run of its own."""

    def __init__(self, listener: Listener, asked: dict[str, Any]) -> None:
        self._host = host = listener.host
        outer = current_run()
        run = outer if outer is not None and outer.host is host else host.run(parent=outer)
        self._own_run = None if run is outer else run
        self.turn = run.turn(_query(asked) or "")
        self._model = str(asked.get("model") or "")
        if listener.requests:
            self._report_request(asked)

    @harmless
    def _report_request(self, asked: dict[str, Any]) -> None:
        self.turn.request(**asked)

    def failed(self, error: BaseException) -> None:
        if not self.turn.ended:
            ModelCall(self.turn, self._model, None).fail(error)
        self._end(error)

    def answered(self, result: Any) -> object:
        """Returns what the caller gets: the reply itself, or a stand-in for the stream."""
        if hasattr(result, "__next__") or hasattr(result, "__anext__"):
            tapped: Any = tap(result, self.turn)
            stream = stepped(tapped, lambda: claiming([self._host]), self._end)
            weakref.finalize(stream, holding_events, self._end, None)
            return stream
        self._read(result)
        self._end(None)
        return result

    @harmless
    def _read(self, reply: object) -> None:
        try:
            read_reply(reply, self.turn)
        except StreamError as failure:
            self._end(failure)

    def _end(self, error: BaseException | None) -> None:
        self.turn.end(error)
        if self._own_run is not None:
            self._own_run.end(*self.turn.outcome)


@harmless
def _query(asked: dict[str, Any]) -> str:
    messages = asked.get("messages") or asked.get("input") or asked.get("contents")
    last = messages[-1] if isinstance(messages, list) and messages else messages
    if (parts := field(last, "parts")) is not None:  # google-genai
        return query_of([{"role": field(last, "role") or "user", "content": parts}])
    return last if isinstance(last, str) else query_of(messages)
