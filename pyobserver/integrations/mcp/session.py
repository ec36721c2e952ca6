"""Stands in for the `call_tool` of one MCP client."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pyobserver import (
    Cancelled,
    ObserverHost,
    Progress,
    ToolCall,
    ToolPostContext,
    ToolPreContext,
    UserEventContext,
    describe_error,
)
from pyobserver.integrations._common import (
    checked_host,
    field,
    harmless,
    needs_extra,
    text_of,
)
from pyobserver.integrations._gating import checked_gate, refusal_of
from pyobserver.integrations._model_call import (
    CANCELLED,
    INTERRUPTED,
    UNFINISHED,
    is_cancellation,
    ms_between,
)
from pyobserver.streams import CancelGuard
from pyobserver.tools import ToolGate
from pyobserver.tools.framework_call import FrameworkCall

with needs_extra("mcp"):
    from mcp.types import CallToolResult

_Session = TypeVar("_Session")
_ASKS_FOR_INPUT = "Unfinished: the server asks for input"
# The error by which a server has the user visit a page, after which the call is to be made again.
_URL_ELICITATION_REQUIRED = -32042


def observe_session(
    session: _Session, host: ObserverHost, gate: ToolGate | None = None
) -> _Session:
    """Report each `call_tool` of a `ClientSession` or a `Client`, and return that same object.

    A call that `gate` refuses is never sent: it returns a result that is an error and says why.
    Observing it again adds a host or a gate, and never takes one away.
    """
    host, gate = checked_host(host), checked_gate(gate)
    target: Any = session
    caller = getattr(target, "call_tool", None)
    if not isinstance(observed := getattr(caller, "__self__", None), _Caller):
        if not inspect.iscoroutinefunction(caller):
            kind = type(session).__name__
            raise TypeError(f"session must be an MCP ClientSession or Client, not {kind}")
        observed = _Caller(target.call_tool)
        target.call_tool = observed.call_tool
    gates = observed.gates.setdefault(host, [])
    if gate is not None and gate not in gates:
        gates.append(gate)
    return session


class _Caller:
    def __init__(self, send: Callable[..., Awaitable[Any]]) -> None:
        self.gates: dict[ObserverHost, list[ToolGate]] = {}
        self._send = send
        self._signature = inspect.signature(send)

    async def call_tool(self, *args: Any, **keywords: Any) -> Any:
        bound = self._signature.bind(*args, **keywords)
        given = bound.arguments
        if any(self.gates.values()) and given.get("arguments"):
            # What is sent must be what was judged, whatever the caller does while it waits.
            given["arguments"] = copy.deepcopy(given["arguments"])
        input = {} if given.get("arguments") is None else given["arguments"]
        call = ToolCall(f"mcp_{uuid.uuid4().hex[:12]}", given["name"], input)
        reports = [_Report(call, host, gates) for host, gates in list(self.gates.items())]
        theirs = given.get("progress_callback")
        given["progress_callback"] = functools.partial(_tell_progress, reports, theirs)
        try:
            result = await self._outcome(reports, bound)
        except BaseException as error:
            for report in reports:
                report.raised(error)
            raise
        for report in reports:
            report.returned(result)
        return result

    async def _outcome(self, reports: list[_Report], bound: inspect.BoundArguments) -> Any:
        for report in reports:
            if (refusal := await refusal_of(report.gated, report.gates)) is not None:
                content = [{"type": "text", "text": refusal}]
                return CallToolResult.model_validate({"content": content, "isError": True})
        run = next(filter(None, (report.gated.run for report in reports)), None)
        with CancelGuard(run.cancel_token) if run else contextlib.nullcontext():
            return await self._send(*bound.args, **bound.kwargs)


async def _tell_progress(
    reports: list[_Report], theirs: Any, progress: float, total: float | None, message: str | None
) -> None:
    text = message or (f"{progress:g}" if total is None else f"{progress:g}/{total:g}")
    for report in reports:
        report.progress(text)
    if theirs is not None:
        await theirs(progress, total, message)


class _Report:
    """One call, as one host is told of it."""

    def __init__(self, call: ToolCall, host: ObserverHost, gates: list[ToolGate]) -> None:
        self.gates = gates
        self.gated = gated = FrameworkCall.here(call, host)
        self._host = host
        self._subject = gated.turn, gated.call.call_id, call.name
        self._began = time.perf_counter()
        if not gated.is_joined:
            host.emit(ToolPreContext(*self._subject, input=call.input, run_id=gated.run_id))

    def progress(self, text: str) -> None:
        turn, call_id, _ = self._subject
        # With an `agent_id` of None, `is_self_echo` would be true and observers might skip it.
        self._host.emit(
            UserEventContext(
                Progress(text), turn=turn, call_id=call_id, agent_id="", run_id=self.gated.run_id
            )
        )

    @harmless
    def returned(self, result: Any) -> None:
        kind = field(result, "result_type")
        if kind == "input_required":
            self._end(_ASKS_FOR_INPUT, False, INTERRUPTED)
        elif kind == "task":
            self._end("Unfinished: the server has queued it as a task", False, INTERRUPTED)
        else:
            # Version 1 of the package spells its fields as the protocol does.
            self._end(_output_of(result), field(result, "is_error") or field(result, "isError"))

    def raised(self, error: BaseException) -> None:
        if field(field(error, "error"), "code") == _URL_ELICITATION_REQUIRED:
            self._end(_ASKS_FOR_INPUT, False, INTERRUPTED)
            return
        is_stopped = is_cancellation(error) or isinstance(error, Cancelled | KeyboardInterrupt)
        self._end(describe_error(error), True, CANCELLED if is_stopped else None)

    def _end(self, output: Any, is_error: object, stop_reason: str | None = None) -> None:
        self.gated.end(text_of(output) if is_error else None, stop_reason)
        if not self.gated.is_joined:
            self._host.emit(
                ToolPostContext(
                    *self._subject,
                    output=output,
                    is_error=bool(is_error),
                    duration_ms=ms_between(self._began, time.perf_counter()),
                    stop_reason=UNFINISHED if stop_reason == CANCELLED else stop_reason,
                    run_id=self.gated.run_id,
                )
            )


def _output_of(result: Any) -> Any:
    """Its text if that is all it has, else its blocks, else its structured content."""
    if not (blocks := field(result, "content")):
        return field(result, "structured_content") or field(result, "structuredContent") or ""
    if all(block.type == "text" for block in blocks):
        return text_of(blocks, "\n")
    return [block.model_dump(mode="json", by_alias=True, exclude_none=True) for block in blocks]
