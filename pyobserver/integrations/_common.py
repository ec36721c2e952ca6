"""Small things that every adapter to an SDK or framework needs."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

from pyobserver import ObserverHost

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")

logger = logging.getLogger("pyobserver")


def harmless(function: Callable[_Params, _Result]) -> Callable[_Params, _Result | None]:
    """Log an `Exception` and return None, so that a shape we did not foresee costs only events."""
    failures = 0

    @functools.wraps(function)
    def guarded(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result | None:
        nonlocal failures
        try:
            return function(*args, **kwargs)
        except Exception:
            failures += 1
            if failures.bit_count() == 1:  # it may fail for every token
                name = function.__qualname__
                logger.exception("%s failed, so events are missing (failure %d)", name, failures)
            return None

    return guarded


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error}: in pyobserver's clone, pip install '.[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None


def checked_host(host: object) -> ObserverHost:
    if not isinstance(host, ObserverHost):
        raise TypeError(f"host must be an ObserverHost, not {type(host).__name__}")
    return host


def field(item: object, name: str) -> Any:
    """SDKs take dicts and their own objects alike."""
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def text_of(content: object, separator: str = "") -> str:
    """The text of a message's content: a string, or a list of strings and blocks."""
    if isinstance(content, str):
        return content
    # Reading an iterator would take its items from the request.
    blocks = content if isinstance(content, list | tuple) else ()
    texts = (block if isinstance(block, str) else field(block, "text") for block in blocks)
    return separator.join(text for text in texts if isinstance(text, str) and text)


def query_in(content: object) -> str:
    """The parts of a user's message are texts of their own, unlike the pieces of a reply."""
    return text_of(content, " ")


def query_of(messages: object) -> str:
    """What the user has just said, in OpenAI's or Anthropic's form. Empty after a tool's result."""
    if isinstance(messages, list | tuple) and messages and field(messages[-1], "role") == "user":
        return query_in(field(messages[-1], "content"))
    return messages if isinstance(messages, str) else ""


def parsed_input(arguments: object) -> Any:
    """A tool call's input as `read_sse` gives it: parsed, `{}` if empty, raw if it is no JSON."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return {} if value is None else value
