"""pydantic-ai: a capability that reports an agent's runs to a host."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from pyobserver import (
    CancellationToken,
    Cancelled,
    CompactedContext,
    ObserverHost,
    PreCompactionContext,
    current_run,
    describe_error,
)
from pyobserver.integrations._agent_run import AgentRun
from pyobserver.integrations._claims import setting
from pyobserver.integrations._common import (
    checked_host,
    harmless,
    needs_extra,
    parsed_input,
    query_in,
    text_of,
)
from pyobserver.integrations._gating import checked_gate
from pyobserver.integrations._model_call import CANCELLED, INTERRUPTED, ModelCall, Reply, Tokens
from pyobserver.streams import CancelGuard, provider_id
from pyobserver.tools import ToolGate
from pyobserver.tools.framework_call import FrameworkCall

with needs_extra("pydantic-ai"):
    from pydantic_ai import DeferredToolRequests, RunContext, ToolDefinition, exceptions, messages
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.models import Model, StreamedResponse
    from pydantic_ai.models.wrapper import WrapperModel

    from pyobserver.integrations.pydantic_ai.gating import (
        Judging,
        call_in,
        check_again,
        record_rejection,
    )
    from pyobserver.integrations.pydantic_ai.request import arguments_of

_DEFERRALS = (exceptions.ApprovalRequired, exceptions.CallDeferred)
_EVENT_FIELDS = {field.name for field in dataclasses.fields(messages.CustomEvent)}
_active: contextvars.ContextVar[_Report | None] = contextvars.ContextVar(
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
        self._report: _Report | None = None

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # a host cannot be written in an agent's spec

    def get_ordering(self) -> CapabilityOrdering:
        # Nearest to the model and the tools, it sees an error before another capability hides it.
        return CapabilityOrdering(position="innermost")

    @property
    def has_on_event(self) -> bool:
        # True would turn a plain run into a streamed one. The events that there are come anyway.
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
            report = self._report = _Report(AgentRun(run, has_late_events=True), self._requests)
            report.gates += [self._gate] if self._gate else []
            try:
                with setting(_active, report):
                    result = await handler()
            except BaseException as error:
                report.agent.end(_as_cancellation(error))
                raise
            finally:
                self._report = None
            report.finish(result)
        return result

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _ObservedModel(model, self._report) if self._report else None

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
        started = report.agent.start_tool(
            call.tool_call_id, call.tool_name, parsed_input(call.args)
        )
        started.gated.enter()
        refuse = functools.partial(report.agent.end_tool, started, is_error=True)
        judging = Judging(ctx, call, tool_def, started.gated, report.gates, refuse)
        try:
            await judging.check(args)
            with CancelGuard(report.token), judging.during_hooks():
                output = await handler(args)
        except _DEFERRALS:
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
    except _DEFERRALS:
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


class _ObservedModel(WrapperModel):
    """The framework wraps the model anew for each attempt, so each failure passes through here."""

    def __init__(self, model: Model, report: _Report) -> None:
        super().__init__(model)
        self._report = report

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: Any
    ) -> Any:
        given = messages, model_settings, model_request_parameters
        self._report.token.raise_if_cancelled()
        asked = self._report.ask(self.wrapped, *given)
        try:
            with CancelGuard(self._report.token):
                response = await super().request(*given)
        except BaseException as error:
            self._report.failed(asked, error, None)
            raise
        self._report.answered(asked, response)
        return response

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: Any,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[StreamedResponse]:
        given = messages, model_settings, model_request_parameters
        token = self._report.token
        token.raise_if_cancelled()
        asked, stream = self._report.ask(self.wrapped, *given), None
        try:
            async with contextlib.AsyncExitStack() as stack:
                with CancelGuard(token):
                    opening = super().request_stream(*given, *args, **kwargs)
                    stream = await stack.enter_async_context(opening)
                _guard_events(stream, token)
                self._report.opened(asked, stream)
                yield stream
        except BaseException as error:
            self._report.failed(asked, error, stream)
            raise
        self._report.closed(asked, stream)


@harmless
def _guard_events(stream: Any, token: CancellationToken) -> None:
    """Each way of reading a reply goes through this method, which every model's stream has."""
    # A bound method would tie the stream into a cycle.
    events_of, reference = type(stream)._get_event_iterator, weakref.ref(stream)

    async def guarded() -> AsyncIterator[Any]:
        guard = CancelGuard(token)
        async with contextlib.aclosing(events_of(reference())) as events:
            while True:
                try:
                    with guard:
                        event = await anext(events)
                except StopAsyncIteration:
                    return
                yield event

    stream._get_event_iterator = guarded


class _Report:
    """Reads the framework's objects for one run."""

    def __init__(self, agent: AgentRun, requests: bool) -> None:
        self.agent = agent
        self.token = agent.run.cancel_token
        self.gates: list[ToolGate] = []
        self._requests = requests
        self._asked: ModelCall | None = None
        self._attempts_told = 0
        self._output_call_id = ""

    @harmless
    def ask(
        self, model: Model, history: list[messages.ModelMessage], settings: Any, parameters: Any
    ) -> ModelCall:
        parts = history[-1].parts if history else ()
        self._settle(parts)
        prompts = (part.content for part in parts if isinstance(part, messages.UserPromptPart))
        first_choice = getattr(model, "models", [model])[0]  # of a FallbackModel
        self._attempts_told = 0
        query = query_in(next(prompts, ""))
        self._asked = self.agent.ask(query, first_choice.model_name, len(history))
        if self._requests:
            self._report_request(self._asked, history, settings, parameters)
        return self._asked

    @harmless
    def _report_request(self, asked: ModelCall, *given: Any) -> None:
        asked.turn.request(**arguments_of(*given) | {"model": asked.model})

    @harmless
    def opened(self, asked: ModelCall | None, stream: StreamedResponse) -> None:
        if asked:
            self._tell_attempts(asked, stream.get())

    @harmless
    def closed(self, asked: ModelCall | None, stream: StreamedResponse) -> None:
        response = stream.get()
        if asked and response.state in ("incomplete", "interrupted"):
            self.agent.failed(asked, GeneratorExit(), _reply_of(response))
        else:
            self.answered(asked, response)

    @harmless
    def answered(self, asked: ModelCall | None, response: messages.ModelResponse) -> None:
        if asked:
            self._tell_attempts(asked, response)
            self.agent.answered(asked, _reply_of(response))

    @harmless
    def failed(self, asked: ModelCall | None, error: BaseException, stream: Any) -> None:
        if asked:
            self.agent.failed(asked, error, _reply_of(stream.get()) if stream else None)

    def _tell_attempts(self, asked: ModelCall, response: messages.ModelResponse) -> None:
        """A `FallbackModel` tries its models out of our sight, and lists those that failed."""
        attempts = (response.failed_attempts or [])[self._attempts_told :]
        self._attempts_told += len(attempts)
        successors = [*(attempt.model_name for attempt in attempts), response.model_name][1:]
        for attempt, successor in zip(attempts, successors, strict=True):
            partial = Reply(tokens=_tokens(attempt.usage) if attempt.usage else Tokens())
            self.agent.failed(asked, attempt.error or "Rejected: the reply was refused", partial)
            asked.try_again(successor or "")

    @harmless
    def see(self, event: Any) -> None:
        agent = self.agent
        if isinstance(event, messages.PartDeltaEvent):
            self._see_piece(event.delta, getattr(event.delta, "content_delta", ""))
        elif isinstance(event, messages.PartStartEvent):
            self._see_piece(event.part, getattr(event.part, "content", ""))
        elif isinstance(event, messages.ToolResultEvent):
            self._settle([event.part])
        elif isinstance(event, messages.FinalResultEvent):
            self._output_call_id = event.tool_call_id or ""
        elif isinstance(event, messages.CustomEvent):
            data = {name: value for name, value in vars(event).items() if name not in _EVENT_FIELDS}
            agent.custom(event.name, data, agent.find(event.tool_call_id or ""))
        elif isinstance(event, messages.CompactionStartEvent):
            agent.run.emit(PreCompactionContext(event.tokens_before, reason=event.reason))
        elif isinstance(event, messages.CompactionEndEvent):
            agent.run.emit(CompactedContext(event.tokens_before, None, reason=event.record.reason))

    def _see_piece(self, piece: object, content: Any) -> None:
        if asked := self._asked:
            asked.note_token()
            if isinstance(piece, messages.TextPartDelta | messages.TextPart):
                asked.text(content)
            elif isinstance(piece, messages.ThinkingPartDelta | messages.ThinkingPart):
                asked.thinking(content)

    def note_error(self, call: messages.ToolCallPart, error: Exception) -> None:
        if isinstance(error, Cancelled) and self.token.cancelled:
            return
        if not isinstance(error, _DEFERRALS) and (known := self.agent.find(call.tool_call_id)):
            known.note_error(error)

    def _settle(self, parts: Iterable[object]) -> None:
        """Take the results of calls that ran no tool: refused, unknown, or the run's output."""
        for part in parts:
            if isinstance(part, messages.ToolReturnPart):
                call = self.agent.find(part.tool_call_id)
                self.agent.end_tool(call, part.content, part.outcome != "success")

    def finish(self, result: Any) -> None:
        self._read_result(result)
        self.agent.end()

    @harmless
    def _read_result(self, result: Any) -> None:
        self.agent.is_interrupted = isinstance(result.output, DeferredToolRequests)
        for message in result.all_messages()[-1:]:
            self._settle(message.parts)
        if not self.agent.is_interrupted:
            # `run_stream` answers its last calls in a copy of the history, and with no events.
            self.agent.end_tool(self.agent.find(self._output_call_id), "Final result processed.")
            for call in self.agent.open_calls():
                self.agent.give_up(call, "Unanswered: the run already had its output")


def _reply_of(response: messages.ModelResponse) -> Reply:
    parts, details = response.parts, response.provider_details or {}
    text = "".join(part.content for part in parts if isinstance(part, messages.TextPart))
    return Reply(
        text or text_of(details.get("refusal")),
        "".join(part.content for part in parts if isinstance(part, messages.ThinkingPart)),
        [call_in(part) for part in response.tool_calls],
        details.get("finish_reason") or response.finish_reason,
        response.model_name or "",
        _tokens(response.usage),
        # The framework adds its own estimate only after the reply has passed through here.
        None if response.usage.cost is None else float(response.usage.cost),
        provider_id(response.pricing_provider or response.provider_url or response.provider_name),
    )


def _tokens(usage: Any) -> Tokens:
    return Tokens(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_reasoning_tokens,
    ).without_zeros()
