"""A model call that is a function which returns a whole reply, or a stream for `tap`.

That is how we see boto3, google-genai and LiteLLM.
"""

from __future__ import annotations

import contextlib
import inspect
import time
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from pyobserver import ObserverHost, current_run, describe_error
from pyobserver._later import holding_events
from pyobserver.integrations._claims import claiming, is_claimed, setting
from pyobserver.integrations._common import field, harmless, query_in, query_of
from pyobserver.integrations._model_call import ModelCall
from pyobserver.integrations.client import background
from pyobserver.integrations.client.steps import Function, Scope, stepped
from pyobserver.integrations.client.turns import CallTurn
from pyobserver.streams import BackgroundJob, CancelGuard, tap


class Listener(NamedTuple):
    host: ObserverHost
    requests: bool


class Asked(NamedTuple):
    arguments: dict[str, Any]  # They are those of `Turn.request`.
    provider: str | None = None
    # Whether a cancellation may cut a sync request. If so, something must stop its retries.
    can_be_cut: bool = False


calls_under_way: ContextVar[tuple[FunctionCall, ...]] = ContextVar("pyobserver_calls", default=())


def observed_call(listeners: Sequence[Listener], asked: Asked, send: Function) -> Any:
    """Call `send()`, sync or async, as a turn for each listener that nobody else tells of it."""
    listeners = [each for each in listeners if not is_claimed(each.host)]
    if not listeners:
        return send()

    async def awaiting() -> object:
        with _calling(listeners, asked) as calls:
            with calls[-1].guard():
                result = await send()
            return _passed_on(result, calls)

    if inspect.iscoroutinefunction(send):
        return awaiting()
    with _calling(listeners, asked) as calls:
        with calls[-1].guard() if asked.can_be_cut else contextlib.nullcontext():
            result = send()
        return _passed_on(result, calls)


@contextlib.contextmanager
def _calling(listeners: Sequence[Listener], asked: Asked) -> Iterator[list[FunctionCall]]:
    if (run := current_run()) is not None:
        run.cancel_token.raise_if_cancelled()
    calls = [FunctionCall.begin(listener, asked) for listener in listeners]
    try:
        with (
            claiming(listener.host for listener in listeners),
            setting(calls_under_way, (*calls_under_way.get(), *calls)),
        ):
            yield calls
    except BaseException as error:
        for call in calls:
            call.failed(error)
        raise


def _passed_on(result: object, calls: list[FunctionCall]) -> object:
    for call in calls:
        result = call.answered(result)
    return result


class FunctionCall:
    def __init__(self, call: CallTurn) -> None:
        self.call = call
        self.failed_attempt: str | None = None  # It is reported if another attempt follows.
        self._sent_at = time.perf_counter()

    @classmethod
    def begin(cls, listener: Listener, asked: Asked) -> FunctionCall:
        arguments = asked.arguments
        model = str(arguments.get("model") or "")
        call = CallTurn(listener.host, _query(arguments) or "", model, asked.provider)
        if listener.requests:
            _report_request(call, arguments)
        if arguments.get("background") is True:
            call.job = BackgroundJob()
        return cls(call)

    def guard(self) -> CancelGuard:
        return CancelGuard(self.call.turn.run.cancel_token, cuts_requests=True)

    def failed(self, error: BaseException) -> None:
        if not self.call.turn.ended and not self._report_partial_reply(error):
            ModelCall(self.call.turn, self.call.model, None).fail(error)
        self._end(error)

    @harmless
    def _report_partial_reply(self, error: BaseException) -> bool:
        """google-genai fetches a long interaction in parts, and bills those before a failure."""
        if (partial := getattr(error, "partial_interaction", None)) is not None:
            self.call.end_with_reply({**vars(partial), "error": describe_error(error)})
        return partial is not None

    def answered(self, result: Any) -> object:
        """Returns what the caller gets: the reply itself, or a stand-in for the stream."""
        if hasattr(result, "__next__") or hasattr(result, "__anext__"):
            # A lazy stream makes its request, perhaps through another client, as it is read.
            return self._tapped(result, lambda: claiming([self.call.host]))
        if isinstance(result, dict) and "stream" in result:  # boto3
            result["stream"] = self._tapped(result["stream"], contextlib.nullcontext)
        else:
            self._read(result)
        return result

    @harmless
    def _read(self, result: Any) -> None:
        # What `with_raw_response` and `with_streaming_response` return has an `http_response`.
        if (response := getattr(result, "http_response", None)) is None:
            background.end_or_keep(self.call, result)
        elif response.is_closed and "event-stream" not in response.headers.get("content-type", ""):
            background.end_or_keep(self.call, response.content)
        else:
            self._read_when_parsed(result)

    def _read_when_parsed(self, result: Any) -> None:
        parse, unparsed = result.parse, weakref.finalize(result, holding_events, self._end, None)
        seen: list[object] = []

        def passed_on(parsed: object) -> object:
            if unparsed.detach():
                seen.extend((parsed, self.answered(parsed)))
            return seen[1] if seen and seen[0] is parsed else parsed

        async def awaiting(*args: Any, **kwargs: Any) -> object:
            return passed_on(await parse(*args, **kwargs))

        def calling(*args: Any, **kwargs: Any) -> object:
            return passed_on(parse(*args, **kwargs))

        result.parse = awaiting if inspect.iscoroutinefunction(parse) else calling

    def _tapped(self, source: object, scope: Scope) -> object:
        call = self.call
        tapped = tap(
            source,
            call.turn,
            provider=call.provider,
            model=call.model,
            sent_at=self._sent_at,
            job=call.job,
        )
        stream = stepped(tapped, scope, self._stream_ended)
        weakref.finalize(stream, holding_events, self._end, None)
        return stream

    def _stream_ended(self, error: BaseException | None) -> None:
        """The tap has judged the reply, and a connection that drops after it fails nothing."""
        is_harmless = isinstance(error, Exception) and self.call.turn.outcome == (None, None)
        self._end(None if is_harmless else error)

    def _end(self, error: BaseException | None) -> None:
        self.call.end(error)
        background.keep_if_unfinished(self.call)


@harmless
def _report_request(call: CallTurn, arguments: dict[str, Any]) -> None:
    call.turn.request(**arguments)


@harmless
def _query(asked: dict[str, Any]) -> str:
    messages = asked.get("messages") or asked.get("input") or asked.get("contents")
    last = messages[-1] if isinstance(messages, list) and messages else messages
    if (parts := field(last, "parts")) is not None:  # google-genai's models
        return query_of([{"role": field(last, "role") or "user", "content": parts}])
    if field(last, "type") == "user_input":  # google-genai's interactions
        return query_in(field(last, "content"))
    if field(last, "type") in ("text", "image", "audio", "video", "document"):
        return query_in(messages if isinstance(messages, list) else [messages])
    return last if isinstance(last, str) else query_of(messages)
