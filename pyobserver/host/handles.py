"""Runs, turns and tool calls as objects that emit their own start and end.

They are written in C (csrc/python/py_span.h), where no exception can stop them half-way.
"""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any

from pyobserver import _core, _later
from pyobserver.events import contexts  # noqa: F401 - it defines the kinds that handles emit
from pyobserver.events.values import describe_error
from pyobserver.host import cancellation  # noqa: F401 - it defines the tokens that runs make

CANCELLED = _core.CANCELLED
INTERRUPTED = _core.INTERRUPTED
UNFINISHED = _core.UNFINISHED

Span = _core.Span
why_cut_short = _core.why_cut_short


def is_cancellation(error: object) -> bool:
    """Whether an exception means that the caller lost interest, not that something failed."""
    asyncio = sys.modules.get("asyncio")
    return isinstance(error, GeneratorExit) or (
        asyncio is not None and isinstance(error, asyncio.CancelledError)
    )


def outcome_of(error: BaseException, stop_reason: str | None) -> tuple[str | None, str | None]:
    """The `error` and `stop_reason` of something that an exception has ended."""
    if is_cancellation(error):
        return None, stop_reason or CANCELLED
    if isinstance(error, KeyboardInterrupt):
        stop_reason = stop_reason or INTERRUPTED
    if isinstance(error, SystemExit) and not error.code:
        return None, stop_reason
    return describe_error(error), stop_reason


class _Handle:
    __slots__ = ()
    _outcome = staticmethod(outcome_of)
    _holding_events = staticmethod(_later.holding_events)

    def __copy__(self) -> Any:
        """A copy is the handle itself, since its end must be emitted only once."""
        return self


class Run(_core.RunCore, _Handle):
    """One run of the agent, from `ObserverHost.run`. Inside its `with` it is `current_run()`."""

    __slots__ = ("__weakref__",)

    def __repr__(self) -> str:
        return f"<Run {self.id}{' (ended)' if self.ended else ''}>"


class Turn(_core.TurnCore, _Handle):
    """One model call and its tool calls, from `Run.turn`.

    `text` and `thinking` are single C calls, which build a context only for a Python observer.
    """

    __slots__ = ("__weakref__",)

    def request(self, /, messages: Any = None, **arguments: Any) -> None:
        """Report what the model is about to be asked. It takes the arguments of the SDK's call.

        Messages that the run's previous request had are left out, and credentials among the tools
        and settings are masked. The arguments are not changed, and no iterator among them is read.
        """
        # The import waits until here, since it compiles the patterns of credentials.
        from pyobserver.host.requests import Requests

        # Each process has its own `Requests`, since a fork may copy its lock while that is held.
        requests = self.run._requests.setdefault(os.getpid(), Requests())
        requests.report(self.emit, self.index, {"messages": messages, **arguments})

    def __repr__(self) -> str:
        return f"<Turn {self.index} of run {self.run.id}{' (ended)' if self.ended else ''}>"


class Call(_core.CallCore, _Handle):
    """One tool call, from `Turn.tool`. However it ends, it emits one `tool.result`."""

    __slots__ = ("__weakref__",)

    def __repr__(self) -> str:
        return f"<Call {self.id} of {self.name}{' (ended)' if self.ended else ''}>"


def show_as_function(cls: type, name: str) -> None:
    """Make a C method look like a Python one to `mock` and `weakref`. A call still runs only C."""
    native = getattr(cls, name)

    @functools.wraps(native)
    def face(*args: Any, **keywords: Any) -> Any:
        return native(*args, **keywords)

    setattr(cls, name, _core.with_face(native, face))


_DELTA_METHODS = ("text", "thinking", "token")


def _install(*classes: Any) -> None:
    _core.install_handles(*classes)
    for cls in classes:
        for name, member in list(vars(cls).items()):
            # The interpreter calls a bare C method faster, which counts for deltas.
            if isinstance(member, types.MethodDescriptorType) and name not in _DELTA_METHODS:
                show_as_function(cls, name)


_install(Run, Turn, Call)


def current_run() -> Run | None:
    """The run of the innermost `with host.run()` in this task or thread that has not ended."""
    return _core.current_run()
