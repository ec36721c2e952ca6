"""The values that contexts hold: tool calls, user events and errors."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, TypeAlias

from pyobserver._signals import let_handlers_pass


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that a model asked for."""

    call_id: str
    name: str
    input: Any


@dataclass(frozen=True, slots=True)
class Progress:
    """What a tool is doing, in words for the user."""

    text: str


@dataclass(frozen=True, slots=True)
class PartialResult:
    """A piece of a tool's output. `is_partial` is false for the last."""

    tool_call_id: str
    content: str
    is_partial: bool


@dataclass(frozen=True, slots=True)
class Structured:
    """Data for a renderer that knows `name`."""

    name: str
    data: Any


@dataclass(frozen=True, slots=True)
class SubAgent:
    """A user event of a sub-agent, passed on by its parent."""

    agent_id: str
    event: UserEvent


UserEvent: TypeAlias = Progress | PartialResult | Structured | SubAgent


def forgive_value(error: BaseException) -> None:
    """Raise `error` again unless a user's value caused it.

    Call this first in an `except` around code that inspects such a value.

    That code awaits nothing, so a `CancelledError` comes from the value, as from a cancelled
    future.
    """
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", Exception)
    if not isinstance(error, (Exception, cancelled)):
        raise error
    let_handlers_pass(error)


def describe_error(error: BaseException) -> str:
    """An exception as the `error` field has it: "TypeName: message"."""
    try:
        message = str(error)
    except BaseException as failure:
        forgive_value(failure)
        message = "<its message could not be made>"
    return f"{type(error).__name__}: {message}"
