"""Turns what a framework tells of one run into turns and tool calls that all have their end."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from pyobserver import (
    Cancelled,
    CustomContext,
    Run,
    ToolCall,
    ToolPostContext,
    ToolPreContext,
    describe_error,
)
from pyobserver.integrations._common import text_of
from pyobserver.integrations._model_call import (
    CANCELLED,
    INTERRUPTED,
    UNFINISHED,
    ModelCall,
    Reply,
    is_cancellation,
    ms_between,
)
from pyobserver.integrations._provider_reply import ProviderReply
from pyobserver.tools.framework_call import FrameworkCall

_QUEUED = "queued"


class AgentModelCall(ModelCall):
    """A call that may be billed for several models, or told of only after it began."""

    def backdate(self, seconds: float) -> None:
        """The attempt began so long ago, and the framework has only now told of it."""
        self._began -= seconds

    def _emit_reply(self, reply: Reply) -> None:
        super()._emit_reply(reply)
        for bill in reply.other_bills if isinstance(reply, ProviderReply) else ():
            provider = reply.provider or self.provider
            counts = bill.tokens._asdict()
            self.turn.usage(**counts, model=bill.model, cost=bill.cost, provider=provider)


@dataclass(eq=False)
class OpenCall:
    """A tool call that was announced or has begun, and has no result yet."""

    call: ToolCall
    asked_by: AgentModelCall | None
    gated: FrameworkCall
    began: float | None = None
    # Its `tool.call` is out, but its tool is not running: a gate is judging it, or it has paused.
    is_early: bool = False
    # The tool's exception. A framework may hide it or try again, so it waits here for the result.
    error: str | None = None
    failed_at: float | None = None

    @property
    def turn(self) -> int | None:
        return self.gated.turn

    def is_passed_over(self, past_calls: Container[str] | None) -> bool:
        return not self.began and (past_calls is None or self.call.call_id in past_calls)

    def note_error(self, error: BaseException) -> None:
        self.error, self.failed_at = describe_error(error), time.perf_counter()


class AgentRun:
    """A turn ends with its reply or, if that asks for tools, with their last result.

    With `has_late_events`, a tool's events can trail its result, so its turn lasts until the next.
    Several turns can be open at once, and any thread may call.
    """

    def __init__(
        self, run: Run, *, is_borrowed: bool = False, has_late_events: bool = False
    ) -> None:
        self.run = run
        self.is_interrupted = False
        self._is_borrowed = is_borrowed
        self._has_late_events = has_late_events
        self._lock = threading.RLock()
        self._open_turns: dict[AgentModelCall, set[OpenCall]] = {}
        # The open turns whose reply has ended. `ask` searches only these, not all that are open.
        self._replied: dict[AgentModelCall, set[OpenCall]] = {}
        self._calls: dict[str, list[OpenCall]] = {}
        self._is_last_reply_queued = False
        self._has_ended = False

    def ask(
        self, query: str, model: str, retry_key: object, past_calls: Container[str] | None = None
    ) -> AgentModelCall:
        """A model call begins: the next turn, or another attempt at one that failed.

        Earlier turns whose tools the model has gone on without are ended. If a run holds several
        conversations, `past_calls` has the ids of the tool calls in this one, and the turns of the
        others stay open, since their tools may yet begin.
        """
        with self._lock:
            self._is_last_reply_queued = False
            for asked, calls in list(self._replied.items()):
                if asked.error is not None and asked.retry_key == retry_key:
                    asked.try_again(model)
                    return asked
                if not asked.is_running and all(call.is_passed_over(past_calls) for call in calls):
                    for call in list(calls):
                        self.give_up(call, "Unanswered: the model was called again")
                    self._end_turn(asked)
            asked = AgentModelCall(self.run.turn(query), model, retry_key)
            self._open_turns[asked] = set()
            return asked

    def answered(
        self, asked: AgentModelCall, reply: ProviderReply, *, is_output: bool = False
    ) -> None:
        """The framework has accepted a reply, which may still be a failure by the provider's word.

        With `is_output`, the reply's calls only carry structured output, and nothing runs.
        """
        with self._lock:
            if not asked.is_running:
                return
            if reply.is_queued:
                # The framework will not fetch the reply, so we never learn how the call ends.
                asked.is_running, self._is_last_reply_queued = False, True
                self._end_turn(asked, None, _QUEUED)
            elif reply.failure is not None:
                asked.stop_reason = CANCELLED if reply.stop_reason == CANCELLED else None
                self.failed(asked, reply.failure, reply)
            else:
                calls = () if is_output else reply.tool_calls
                for call in calls:
                    self._open_turns[asked].add(self._add(call, asked))
                self._replied[asked] = self._open_turns[asked]
                asked.succeed(reply)
                if not calls:
                    self._end_turn(asked)

    def rejected(self, asked: AgentModelCall, error: BaseException, reply: ProviderReply) -> None:
        """The framework has raised `error` instead of accepting the provider's reply.

        If the reply itself is sound, as after a stop at the token limit, only its turn fails.
        """
        is_stopped = isinstance(error, Cancelled) or not isinstance(error, Exception)
        with self._lock:
            if is_stopped or reply.failure is not None or reply.stop_reason is None:
                self.failed(asked, error, reply)
            elif asked.is_running:
                self._replied[asked] = self._open_turns.get(asked, set())
                asked.succeed(replace(reply, tool_calls=()))  # none of them will run
                asked.error = describe_error(error)

    def failed(
        self, asked: AgentModelCall, error: BaseException | str, partial: Reply | None = None
    ) -> None:
        """The turn stays open, in case the call is tried again."""
        with self._lock:
            if asked.is_running:
                self._replied[asked] = self._open_turns.get(asked, set())
                asked.fail(error, partial)

    def _end_turn(
        self, asked: AgentModelCall, error: Any = None, reason: str | None = None
    ) -> None:
        self._replied.pop(asked, None)
        if self._open_turns.pop(asked, None) is not None:
            asked.retry_key = None
            # The call's own failure outranks the run's. A cancelled call does not, since a run
            # that fails cancels the calls that are under way.
            if asked.error or (asked.stop_reason and error is None):
                error, reason = asked.error, asked.stop_reason
            asked.turn.end(error, reason)

    def _add(self, call: ToolCall, asked: AgentModelCall | None) -> OpenCall:
        gated = FrameworkCall(call, run=self.run, turn=asked.turn.index if asked else None)
        added = OpenCall(call, asked, gated)
        self._calls.setdefault(call.call_id, []).append(added)
        return added

    @property
    def has_open_calls(self) -> bool:
        return bool(self._calls)

    def open_calls(self) -> list[OpenCall]:
        with self._lock:
            return [call for calls in self._calls.values() for call in calls]

    def find(self, call_id: str) -> OpenCall | None:
        with self._lock:
            return next(iter(self._calls.get(call_id, ())), None)

    def awaits(self, call_id: str) -> bool:
        """Whether a call with this id is yet to begin, or may be tried again."""
        with self._lock:
            return any(not one.began or one.error for one in self._calls.get(call_id, ()))

    def start_tool(
        self, call_id: str, name: str, input: Any, *, is_early: bool = False
    ) -> OpenCall:
        """A tool begins, or begins again after an error that was only noted."""
        with self._lock:
            # Some servers give every call the same id.
            namesakes = self._calls.get(call_id, ())
            idle = [] if is_early else [c for c in namesakes if c.is_early]
            idle = idle or [c for c in namesakes if not c.began or c.error]
            alike = (c for c in idle if (c.call.name, c.call.input) == (name, input))
            call = next(alike, idle[0] if idle else None)
            call = call or self._add(ToolCall(call_id, name, input), None)
            call.error, call.failed_at, call.is_early = None, None, is_early
            if not call.began and not self._has_ended:
                call.began = time.perf_counter()
                self._emit_start(call, input)
            return call

    def _emit_start(self, call: OpenCall, input: Any) -> None:
        self.run.emit(ToolPreContext(call.turn, call.call.call_id, call.call.name, input=input))

    def end_tool(
        self, call: OpenCall | None, output: Any, is_error: bool = False, *, may_fail: bool = False
    ) -> None:
        """Only the first end counts. A noted error takes the place of the output.

        With `may_fail`, the tool's error may yet fail the run, so its turn stays open.
        """
        with self._lock:
            if call is None or self._has_ended or not self._emit_result(call, output, is_error):
                return
            if call.asked_by and (rest := self._open_turns.get(call.asked_by)) is not None:
                rest.discard(call)
                if not (rest or may_fail or self._has_late_events):
                    self._end_turn(call.asked_by)

    def give_up(self, call: OpenCall, text: str, stop_reason: str = UNFINISHED) -> None:
        """Make up the result of a call whose turn is about to end, unless it has a noted error."""
        with self._lock:
            is_error = stop_reason != INTERRUPTED
            self._emit_result(call, text, is_error, None if call.error else stop_reason)

    def _emit_result(
        self, call: OpenCall, output: Any, is_error: bool, stop_reason: str | None = None
    ) -> bool:
        call_id = call.call.call_id
        if call not in (namesakes := self._calls.get(call_id, [])):
            return False
        namesakes.remove(call)
        if not namesakes:
            del self._calls[call_id]
        if not call.began:
            self._emit_start(call, call.call.input)
        ended = call.failed_at or time.perf_counter()
        is_error = is_error or call.error is not None
        call.gated.end((call.error or text_of(output)) if is_error else None, stop_reason)
        self.run.emit(
            ToolPostContext(
                call.turn,
                call_id,
                call.call.name,
                output=call.error or output,
                is_error=is_error or call.gated.is_error,
                duration_ms=ms_between(call.began, ended) if call.began else None,
                stop_reason=stop_reason,
            )
        )
        return True

    def custom(self, name: str, data: Any, during: OpenCall | None = None) -> None:
        with self._lock:
            turn = during.turn if during else self._only_turn()
            self.run.emit(CustomContext(name, data, turn=turn))

    def _only_turn(self) -> int | None:
        """The open turn, if there is exactly one."""
        turns = list(itertools.islice(self._open_turns, 2))
        return turns[0].turn.index if len(turns) == 1 else None

    def end(self, error: BaseException | None = None, only: AgentModelCall | None = None) -> None:
        """End all that is open, and the run unless it is borrowed. Only the first call counts.

        `only` is the model call that makes up the whole run, which then fails if that call did.
        """
        with self._lock:
            if self._has_ended:
                return
            self._has_ended = True
            reason = None
            if error is None and (self.is_interrupted or self._is_last_reply_queued):
                reason = INTERRUPTED if self.is_interrupted else _QUEUED
            if error is None and reason is None and any(a.is_running for a in self._open_turns):
                error = GeneratorExit()  # a chain reports no error when its reader leaves
            try:
                self._end_children(error, reason)
            finally:
                if not self._is_borrowed:
                    if error is None and only is not None and only.error:
                        self.run.end(only.error, only.stop_reason)
                    else:
                        self.run.end(error, reason)

    def _end_children(self, error: BaseException | None, reason: str | None) -> None:
        why = CANCELLED if is_cancellation(error) else describe_error(error) if error else reason
        for call in self.open_calls():
            # After a run that went well, a call that nobody took up is left for the caller.
            if call.began or why:
                text = f"Unfinished: its run ended first ({why or 'no result'})"
                self.give_up(call, text, INTERRUPTED if reason else UNFINISHED)
        for asked in list(self._open_turns):
            self.failed(asked, error or GeneratorExit())
            self._end_turn(asked, error, reason)
