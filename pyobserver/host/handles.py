"""Runs, turns and tool calls as objects that emit their own start and end."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from typing import TYPE_CHECKING, Any, TypeVar

from pyobserver import _core
from pyobserver.events import contexts
from pyobserver.events.contexts import LoopEvent, new_id
from pyobserver.events.values import describe_error
from pyobserver.host import scope

if TYPE_CHECKING:
    from pyobserver.host.host import ObserverHost
    from pyobserver.host.requests import Requests

Handle = TypeVar("Handle", bound="_Span")
CANCELLED = "cancelled"
INTERRUPTED = "interrupted"
UNFINISHED = "unfinished"


def is_cancellation(error: object) -> bool:
    """Whether an exception means that the caller lost interest, not that something failed."""
    asyncio = sys.modules.get("asyncio")
    return isinstance(error, GeneratorExit) or (
        asyncio is not None and isinstance(error, asyncio.CancelledError)
    )


def _outcome(
    error: BaseException | str | None, stop_reason: str | None
) -> tuple[str | None, str | None]:
    if is_cancellation(error):
        return None, stop_reason or CANCELLED
    if isinstance(error, KeyboardInterrupt):
        stop_reason = stop_reason or INTERRUPTED
    if isinstance(error, SystemExit) and not error.code:
        return None, stop_reason
    return describe_error(error) if isinstance(error, BaseException) else error, stop_reason


def why_cut_short(error: str | None, stop_reason: str | None) -> str:
    """The `stop_reason` of a call whose turn ended so. Ctrl-C is an error, and so no pause."""
    return INTERRUPTED if error is None and stop_reason == INTERRUPTED else UNFINISHED


class _Span:
    """Something with a start, one end, and children that end with it."""

    # Subclasses hold the slots, since Turn also has a C base and only one base may have a layout.
    _SLOTS = ("__weakref__", "_began", "_children", "_open", "_pid", "_siblings")
    if not TYPE_CHECKING:
        __slots__ = ()

    def _begin(self, parent: _Span | None, start: LoopEvent, host: ObserverHost) -> None:
        self._began, self._pid = time.perf_counter(), os.getpid()
        self._children: dict[_Span, None] = {}
        self._siblings: dict[_Span, None] = parent._children if parent else {}
        # Popping is atomic, so of two threads that end it only one does.
        self._open = [True]
        self._siblings[self] = None
        try:
            host.emit(start)
        except BaseException as error:
            # The caller gets no handle, but the observers have seen a start.
            with contextlib.suppress(Exception):
                self.end(error)
            raise

    @property
    def ended(self) -> bool:
        return not self._open

    def _claim_end(self) -> bool:
        try:
            self._open.pop()
        except IndexError:
            return False
        self._siblings.pop(self, None)
        return True

    def _elapsed_ms(self) -> float:
        return round((time.perf_counter() - self._began) * 1000, 3)

    def end(self, error: BaseException | str | None = None, stop_reason: str | None = None) -> None:
        """End it, and first what is open under it. Only the first call counts."""
        if not self._claim_end():
            return
        error, stop_reason = _outcome(error, stop_reason)
        # The stack runs every step, newest child first, even if an observer's error is raised.
        with contextlib.ExitStack() as steps:
            steps.callback(self._emit_end, error, stop_reason)
            for child in list(self._children):
                steps.callback(child._end_with_parent, error, stop_reason)

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        self.end(error, stop_reason)

    def _emit_end(self, error: str | None, stop_reason: str | None) -> None:
        raise NotImplementedError

    def __enter__(self: Handle) -> Handle:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        if self._pid == os.getpid():
            self.end(error)
            return
        # The child of a fork unwinds its parent's `with` blocks, but ends only what it began.
        for child in reversed(list(self._children)):
            if isinstance(child, _Span):
                child._leave(error)


class Run(_Span):
    """One run of the agent, from `ObserverHost.run`. Inside its `with` it is `current_run()`."""

    __slots__ = (*_Span._SLOTS, "_next_index", "_requests", "_scopes", "host", "id", "session_id")

    def __init__(self, host: ObserverHost, start: contexts.RunStartContext) -> None:
        self.host = host
        self.id = start.run_id
        self.session_id = start.session_id
        self._next_index = itertools.count()
        self._requests: dict[int, Requests] = {}  # by process, as a fork may copy a held lock
        self._scopes: list[tuple[scope.Scope, Any]] = []
        self._begin(None, start, host)

    def turn(self, query: str = "") -> Turn:
        """Start the next turn."""
        return Turn(self.host, self.id, next(self._next_index))._start(self, query)

    def emit(self, ctx: LoopEvent) -> None:
        """Emit a context, under this run unless it names another."""
        self.host.emit(_core.with_run(ctx, self.id))

    def _emit_end(self, error: str | None, stop_reason: str | None) -> None:
        self.emit(
            contexts.RunEndContext(
                error is None and stop_reason != CANCELLED,
                error=error,
                stop_reason=stop_reason,
                total_turns=next(self._next_index),
                duration_ms=self._elapsed_ms(),
            )
        )

    def __enter__(self) -> Run:
        self.host._has_scopes = True
        self._scopes.append(scope.enter(self.host, self.id, self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._leave(error)
        finally:
            if self._scopes:
                scope.leave(*self._scopes.pop())

    def __repr__(self) -> str:
        return f"<Run {self.id}{' (ended)' if self.ended else ''}>"


@_core.install_deltas
class Turn(_core.TurnCore, _Span):
    """One model call and its tool calls, from `Run.turn`.

    `text` and `thinking` are single C calls, which build a context only for a Python observer.
    """

    __slots__ = (*_Span._SLOTS, "_default_outcome", "run")

    def _start(self, run: Run, query: str) -> Turn:
        self.run = run
        # The error and stop reason of a tapped stream that did not finish, until a retry.
        self._default_outcome: tuple[str | None, str | None] = None, None
        self._begin(
            run, contexts.TurnStartContext(self.index, query=query, run_id=run.id), run.host
        )
        return self

    @property
    def outcome(self) -> tuple[str | None, str | None]:
        """Its error and stop reason. While it is open, those of a tapped stream that broke off."""
        return self._default_outcome

    def tool(self, name: str, input: Any, *, call_id: str | None = None) -> Call:
        """Start a tool call. Without a `call_id` it gets a fresh one."""
        return Call(self, name, input, f"call_{new_id()}" if call_id is None else call_id)

    def request(self, /, messages: Any = None, **arguments: Any) -> None:
        """Report what the model is about to be asked. It takes the arguments of the SDK's call.

        What the run's previous request has said is left out, and credentials among the tools and
        settings are masked. Nothing that it is given is changed, and no iterator is read.
        """
        # Only those who report requests pay for compiling the patterns of credentials.
        from pyobserver.host.requests import Requests

        requests = self.run._requests.setdefault(os.getpid(), Requests())
        requests.report(self.emit, self.index, {"messages": messages, **arguments})

    def usage(
        self,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        *,
        cached_input_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        model: str = "",
        cost: float | None = None,
        provider: str | None = None,
    ) -> None:
        """Report the tokens of one model call. A count that is not known is None, never 0.

        `cost` is what the provider says that it charged, in US dollars. `provider` is its id
        in genai-prices, such as `openai`.
        """
        self.emit(
            contexts.UsageContext(
                self.index,
                input_tokens,
                output_tokens,
                cached_input_tokens=cached_input_tokens,
                cache_write_tokens=cache_write_tokens,
                reasoning_tokens=reasoning_tokens,
                model=model,
                cost=cost,
                provider=provider,
            )
        )

    def emit(self, ctx: LoopEvent) -> None:
        """Emit a context, under this turn's run unless it names another."""
        if type(ctx) is contexts.AttemptResetContext:
            self._default_outcome = None, None
        self.run.emit(ctx)

    def _emit_end(self, error: str | None, stop_reason: str | None) -> None:
        if error is None and stop_reason is None:
            error, stop_reason = self._default_outcome
        self._default_outcome = error, stop_reason
        self.emit(
            contexts.TurnEndContext(
                self.index,
                error is None and stop_reason != CANCELLED,
                error=error,
                stop_reason=stop_reason,
                duration_ms=self._elapsed_ms(),
            )
        )

    def __repr__(self) -> str:
        return f"<Turn {self.index} of run {self.run.id}{' (ended)' if self.ended else ''}>"


class Call(_Span):
    """One tool call, from `Turn.tool`. However it ends, it emits one `tool.result`."""

    __slots__ = (*_Span._SLOTS, "id", "name", "turn")

    def __init__(self, turn: Turn, name: str, input: Any, call_id: str) -> None:
        self.turn = turn
        self.name = name
        self.id = call_id
        start = contexts.ToolPreContext(turn.index, call_id, name, input=input, run_id=turn.run.id)
        self._begin(turn, start, turn.run.host)

    def result(self, output: Any, is_error: bool = False) -> None:
        """End the call with its output. Only the first end counts."""
        if self._claim_end():
            self._emit_result(output, is_error)

    def _end_with_parent(self, error: str | None, stop_reason: str | None) -> None:
        if self._claim_end():
            # Nobody saw it finish, so it must not read as a success.
            text = error or f"Unfinished: its turn ended first ({stop_reason or 'no result'})"
            self._emit_result(text, True, why_cut_short(error, stop_reason))

    def _emit_end(self, error: str | None, stop_reason: str | None) -> None:
        if error is None and stop_reason == CANCELLED:
            self._emit_result("Cancelled: the call was cancelled", True, UNFINISHED)
        else:
            self._emit_result(error, error is not None)

    def _emit_result(self, output: Any, is_error: bool, stop_reason: str | None = None) -> None:
        self.turn.emit(
            contexts.ToolPostContext(
                self.turn.index,
                self.id,
                self.name,
                output=output,
                is_error=is_error,
                stop_reason=stop_reason,
                duration_ms=self._elapsed_ms(),
            )
        )

    def __repr__(self) -> str:
        return f"<Call {self.id} of {self.name}{' (ended)' if self.ended else ''}>"


def current_run() -> Run | None:
    """The run of the innermost `with host.run()` in this task or thread that has not ended."""
    return next((run for run in scope.enclosing_runs() if not run.ended), None)
