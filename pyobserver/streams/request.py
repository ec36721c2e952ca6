"""The request that an SDK's stream answers, where the stream still knows it."""

from __future__ import annotations

from typing import Any

from pyobserver._log import Throttle
from pyobserver.events.jsontext import loads
from pyobserver.events.values import forgive_value
from pyobserver.host.handles import Turn

_throttle = Throttle()


def report_request(source: Any, turn: Turn) -> None:
    """`source` is a stream, or the error that came in its place."""
    try:
        arguments = dict(_arguments_of(source))
    except BaseException as error:  # it is the user's object, and may be anything
        forgive_value(error)
        if not isinstance(source, BaseException):
            name = type(source).__name__
            message = "tap() finds no request in a %s: report it with turn.request()"
            _throttle.warning(name, message, name)
    else:
        turn.request(**arguments)


def _arguments_of(source: Any) -> Any:
    if isinstance(source, BaseException):
        return loads(vars(source)["request"].content)
    if (call := getattr(source, "logging_obj", None)) is not None:  # LiteLLM
        return {**call.optional_params, "model": call.model, "messages": call.messages}
    return loads(getattr(source, "_raw_stream", source).response.request.content)
