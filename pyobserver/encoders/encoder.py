"""Encoder: picks one run and its sub-agents out of events, and folds them for its answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyobserver.encoders.ag_ui import AgUiWriter
from pyobserver.encoders.ai_sdk import AiSdkWriter
from pyobserver.encoders.answer import AnswerBuilder
from pyobserver.encoders.openai_chat import OpenAiChatWriter
from pyobserver.encoders.writer import Writer
from pyobserver.events.contexts import ProducerLostContext, RunStartContext
from pyobserver.events.observed import ObservedEvent
from pyobserver.runs import CallState, RunState, RunTracker
from pyobserver.runs.tracker import SOURCE_ENDED

_WRITERS: dict[str, type[Writer]] = {
    "ag-ui": AgUiWriter,
    "ai-sdk": AiSdkWriter,
    "openai-chat": OpenAiChatWriter,
}
_SSE_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    # nginx would otherwise hold the tokens back until its buffer is full.
    "x-accel-buffering": "no",
}


class Encoder:
    """Encodes the first run that it is given, for one client. Use it from one thread.

    `request` is the JSON body that the client sent, if any. `ag-ui` needs its `messages` to keep
    them through a retry or a reconnect, and `openai-chat` follows its options.
    """

    def __init__(self, format: str, *, request: Mapping[str, Any] | None = None) -> None:
        if not isinstance(format, str) or format not in _WRITERS:
            raise ValueError(f"format must be one of {', '.join(_WRITERS)}, not {format!r:.80}")
        if not isinstance(request, Mapping | None):
            kind = type(request).__name__
            raise TypeError(f"request must be the client's JSON body, as a dict, not {kind}")
        self._writer_type, self._request = _WRITERS[format], request or {}
        self._tracker = RunTracker(on_call=self._add_call, history=False)
        self._run_id = ""
        self._answer: AnswerBuilder | None = None
        self._ended = False

    @property
    def headers(self) -> dict[str, str]:
        """The HTTP headers that the response needs."""
        return {**_SSE_HEADERS, **self._writer_type.headers}

    @property
    def ended(self) -> bool:
        """Whether the last bytes have been returned. After that, `add` and `end` return nothing."""
        return self._ended

    def add(self, seen: ObservedEvent, /) -> bytes:
        """The bytes to send for this event: whole messages, or nothing."""
        if not isinstance(seen, ObservedEvent):
            raise TypeError(
                "events must be ObservedEvents, as a subscription or EventLog.events has them, "
                f"not {type(seen).__name__}"
            )
        if self._ended:
            return b""
        run_id = seen.run_id
        self._run_id = self._run_id or run_id
        if run_id and run_id == self._run_id:
            run, state = self._tracker.add(seen)
            assert run is not None
            answer = self._answer or self._start(run)
            answer.add(seen, state)
        elif self._answer is not None:
            answer = self._answer
            self._add_other(answer, seen)
        else:
            return b""
        return self._take(answer)

    def end(self, error: str = SOURCE_ENDED) -> bytes:
        """Say that no more events will come.

        Unless the run has `ended`, the bytes carry `error`.
        """
        if self._ended:
            return b""
        answer = self._answer or self._start(RunState("", "", 0))
        answer.fail("lost", error)
        return self._take(answer)

    def _start(self, run: RunState) -> AnswerBuilder:
        self._answer = AnswerBuilder(self._writer_type(run, self._request))
        return self._answer

    def _add_call(self, run: RunState, call: CallState) -> None:
        if run.id == self._run_id:
            (self._answer or self._start(run)).calls.add(call)

    def _add_other(self, answer: AnswerBuilder, seen: ObservedEvent) -> None:
        """Another run's event matters if it is a sub-agent's, or tells of a loss."""
        event, agents = seen.event, answer.sub_agents
        is_new = isinstance(event, RunStartContext) and agents.adopts(event)
        if is_new or seen.missed or seen.run_id in agents or isinstance(event, ProducerLostContext):
            agents.add(event, self._tracker.add(seen)[0], is_new)
            answer.review()

    def _take(self, answer: AnswerBuilder) -> bytes:
        frames, self._ended = answer.writer.frames, answer.is_over
        chunk = b"".join(frames)
        frames.clear()
        return chunk
