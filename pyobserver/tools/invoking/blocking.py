"""How the gate calls a policy, a confirmation and a tool when nothing may be awaited."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar, cast

from pyobserver.events.values import forgive_value
from pyobserver.host.cancellation import CancellationToken

# What a function returned, or else what it raised.
ValueOrError: TypeAlias = tuple[Any, BaseException | None]
_Result = TypeVar("_Result")


def call_catching(function: Callable[[], Any]) -> ValueOrError:
    try:
        return function(), None
    except BaseException as error:
        return None, error


def is_awaitable(value: object) -> bool:
    try:
        return inspect.isawaitable(value)
    except BaseException as error:  # a lazy proxy that cannot say what its class is
        forgive_value(error)
        return False


class Invoker:
    """Calls functions for the blocking gate.

    The methods never suspend. They are async only so that `run` and `arun` can share their code.
    """

    async def policy(self, function: Callable[[], Any], token: CancellationToken) -> ValueOrError:
        value, error = result = call_catching(function)
        if error is None and is_awaitable(value):
            if inspect.iscoroutine(value):
                value.close()
            return None, TypeError(
                "an async function needs `await gate.arun(...)`, `ajudge` or an async agent"
            )
        return result

    confirm = tool = policy


BLOCKING = Invoker()


def complete(steps: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine of the gate that uses `BLOCKING`, and so never suspends, to its result."""
    try:
        steps.send(None)
    except StopIteration as done:
        return cast(_Result, done.value)
    raise AssertionError("a blocking call was suspended")
