"""pydantic-ai: a capability that reports an agent's runs to a host."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from pyobserver import (
    Cancelled,
    ObserverHost,
    current_run,
    describe_error,
)
from pyobserver.integrations._agent_run import AgentRun
from pyobserver.integrations._claims import setting
from pyobserver.integrations._common import (
    checked_host,
    needs_extra,
)
from pyobserver.integrations._gating import checked_gate
from pyobserver.integrations._model_call import CANCELLED, INTERRUPTED
from pyobserver.streams import CancelGuard
from pyobserver.tools import ToolGate
from pyobserver.tools.framework_call import FrameworkCall

with needs_extra("pydantic-ai"):
    from pydantic_ai import RunContext, ToolDefinition, exceptions, messages
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.models import Model

    from pyobserver.integrations.pydantic_ai.gating import (
        Judging,
        announced,
        call_in,
        check_again,
        record_rejection,
    )
    from pyobserver.integrations.pydantic_ai.model import ObservedModel
    from pyobserver.integrations.pydantic_ai.report import DEFERRALS, Report

_active: contextvars.ContextVar[Report | None] = contextvars.ContextVar(
    "pyobserver_pydantic_ai_report", default=None
)


class ObserverCapability(AbstractCapability[Any]):
    """Pass it as `capabilities=[...]` to an `Agent`, or to one of its runs.

    Deltas come when the run is streamed. `stream=True` streams every request to have them always.
    The session is `session_id`, or else that of the run around this one, or else the conversation.
    With `requests`, what the model is asked is reported too. With `gate`, each function tool
    runs only if that permits it.
    """

    def __init__(
        self,
        host: ObserverHost,
        *,
        session_id: str = "",
        stream: bool = False,
        requests: bool = False,
        gate: ToolGate | None = None,
    ) -> None:
        self._host = checked_host(host)
        self._session_id = session_id
        self._stream = stream
        self._requests = requests
        self._gate = checked_gate(gate)
        self._report: Report | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # a host cannot be written in an agent's spec

    def get_ordering(self) -> CapabilityOrdering:
        # Nearest to the model and the tools, it sees an error before another capability hides it.
        return CapabilityOrdering(position="innermost")

    @property
    def has_on_event(self) -> bool:
        # True makes every run a streamed one. With False, `on_event` still gets a run's events.
        return self._stream

    async def for_run(self, ctx: RunContext[Any]) -> ObserverCapability:
        return ObserverCapability(
            self._host,
            session_id=self._session_id,
            stream=self._stream,
            requests=self._requests,
            gate=self._gate,
        )

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        outer = current_run()
        if outer is not None and outer.id == ctx.run_id and outer.host is self._host:
            # Both the agent and this run were given the capability. The first gates for both.
            if self._gate and (first := _active.get()) and first.agent.run is outer:
                first.gates += [] if self._gate in first.gates else [self._gate]
                self._gate = None
            return await handler()
        session_id = self._session_id or (outer and outer.session_id) or ctx.conversation_id or ""
        metadata = {"agent": (ctx.agent and ctx.agent.name) or ""}
        with self._host.run(
            session_id=session_id, run_id=ctx.run_id, parent=outer, metadata=metadata
        ) as run:
            report = self._report = Report(AgentRun(run, has_late_events=True), self._requests)
            report.gates += [self._gate] if self._gate else []
            try:
                with setting(_active, report):
                    result = await handler()
            except BaseException as error:
                report.abort(_as_cancellation(error))
                raise
            finally:
                self._report = None
            report.finish(result)
        return result

    def get_wrapper_model(self, model: Model) -> Model | None:
        return ObservedModel(model, self._report) if self._report else None

    async def on_event(self, ctx: RunContext[Any], *, event: Any) -> None:
        if self._report:
            if gates := self._report.gates:
                await record_rejection(ctx, self._report.agent, gates, event)
            self._report.see(event)

    async def on_tool_validate_error(
        self, ctx: RunContext[Any], *, call: messages.ToolCallPart, error: Exception, **_: Any
    ) -> Any:
        if self._report:
            self._report.note_error(call, error)
        raise error

    on_tool_execute_error = on_tool_validate_error

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: messages.ToolCallPart, args: Any, **_: Any
    ) -> Any:
        await check_again(ctx, call, args)
        return args

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: messages.ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Any,
        **_: Any,
    ) -> Any:
        if (report := self._report) is None:
            if self._gate is None:
                return await handler(args)
            # Where no run is reported, the gate still decides.
            alone = FrameworkCall.here(call_in(call), self._host)
            judging = Judging(ctx, call, tool_def, alone, [self._gate])
            with _concluding(alone), judging.during_hooks():
                await judging.check(args)
                return await handler(args)
        report.token.raise_if_cancelled()
        named = announced(call)
        started = report.agent.start_tool(named.call_id, named.name, named.input)
        started.gated.enter()
        refuse = functools.partial(report.agent.end_tool, started, is_error=True)
        judging = Judging(ctx, call, tool_def, started.gated, report.gates, refuse)
        try:
            await judging.check(args)
            with CancelGuard(report.token), judging.during_hooks():
                output = await handler(args)
        except DEFERRALS:
            # A handler may answer within this run, and the call then comes here again.
            started.is_early = True
            started.gated.conclude(None, INTERRUPTED)
            raise
        except exceptions.SkipToolExecution as skipped:
            report.agent.end_tool(started, skipped.result)
            raise
        except Exception as error:
            if isinstance(error, Cancelled) and report.token.cancelled:
                raise  # the call ends with its run, as unfinished
            if started.error is None:
                # The framework wraps a tool's `ModelRetry` in an exception of its own.
                is_wrapper = isinstance(
                    error, exceptions.ToolRetryError | exceptions.ToolFailedError
                )
                started.note_error((is_wrapper and error.__cause__) or error)
            report.agent.end_tool(started, None)
            raise
        is_wrapped = isinstance(output, messages.ToolReturn)
        report.agent.end_tool(started, output.return_value if is_wrapped else output)
        return output


@contextlib.contextmanager
def _concluding(call: FrameworkCall) -> Iterator[None]:
    try:
        yield
    except DEFERRALS:
        call.end(None, INTERRUPTED)
        raise
    except exceptions.SkipToolExecution:
        call.end()
        raise
    except BaseException as error:
        is_failure = isinstance(error, Exception) and not isinstance(error, Cancelled)
        call.end(describe_error(error), None if is_failure else CANCELLED)
        raise
    call.end()


def _as_cancellation(error: BaseException) -> BaseException:
    is_cancelled = isinstance(error, exceptions.RunCancelled) and not isinstance(
        error, TimeoutError
    )
    return asyncio.CancelledError() if is_cancelled else error
