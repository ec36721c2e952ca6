"""Opens and ends the span of each run."""

from __future__ import annotations

import collections
import threading
from typing import cast

from opentelemetry import metrics, trace

from pyobserver import (
    EventObserver,
    EventReader,
    ObservedEvent,
    ProducerLostContext,
    RunEndContext,
    RunStartContext,
    TextDeltaContext,
    ToolCallReceivedContext,
    Unknown,
    UserEventContext,
)
from pyobserver.integrations.otel import names, values
from pyobserver.integrations.otel.instruments import Instruments
from pyobserver.integrations.otel.run_trace import END_UNSEEN, RunTrace, failure_of
from pyobserver.integrations.otel.values import Failure
from pyobserver.runs import RunState, RunTracker

_IGNORED = frozenset(
    {RunStartContext, RunEndContext, ToolCallReceivedContext, UserEventContext, Unknown}
)
_KEPT_ENDED_RUNS = 4096


class OpenTelemetryObserver(EventObserver):
    """Makes a span of each run, model call and tool call, with the times of the events.

    They follow version 0.1.0 of the GenAI semantic conventions.

    Without providers it uses the global ones; it never flushes or shuts one down. Prompts, replies
    and tools' inputs and outputs are left out unless `content` is set. `provider` names who serves
    the models, as in "openai"; without it, a model call has that of its `usage`. Past
    `max_open_runs`, the run that has been silent longest is ended as an error, as is every open
    run at `close`. Threads may share it.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        content: bool = False,
        provider: str = "unknown",
        agent_name: str = "",
        max_open_runs: int = 10_000,
    ) -> None:
        if max_open_runs < 1:
            raise ValueError(f"max_open_runs must be at least 1, not {max_open_runs}")
        self._to = Instruments(tracer_provider, meter_provider, content, provider, agent_name)
        self._lock = threading.RLock()
        self._ending: list[RunState] = []
        self._runs = RunTracker(
            self._ending.append, keep=None, history=False, max_open=max_open_runs
        )
        self._ended: collections.OrderedDict[str, trace.SpanContext] = collections.OrderedDict()
        # The events outside any run, or after the end of theirs.
        self._strays: dict[RunState, None] = {}

    def on_missed(self, count: int, /) -> None:
        self._to.missed.add(count)
        with self._lock:
            self._runs.on_missed(count)

    def on_event(self, seen: ObservedEvent, /) -> None:
        with self._lock:
            if type(seen.event) is TextDeltaContext and not seen.missed:
                # Deltas are most of the events, and their span needs nothing from the tracker.
                run = self._runs.open.get(seen.run_id)
                if run and run.note and run.producer == seen.producer:
                    self._runs.touch(run)
                    run.note.add(seen, None)
                    return
            run, part = self._runs.add(seen)
            if run is None:
                self._to.lost.add(1)
                pid = cast(ProducerLostContext, seen.event).pid
                failure = Failure("ProducerLost", values.text(f"its process, {pid}, died"))
                self._end_producer(seen.producer, seen.time_ns, failure)
                return
            if type(seen.event) not in _IGNORED:
                (run.note or self._begin(run)).add(seen, part)
            elif run.note is None and run.id in self._runs.open:
                self._begin(run)
            if self._ending:
                self._end_runs()

    def on_producer_end(self, producer: str, /) -> None:
        with self._lock:
            self._runs.on_producer_end(producer)
            self._end_producer(producer, 0, END_UNSEEN)

    def find_missed_ends(self, reader: EventReader) -> None:
        """After a loss, end the spans of runs that have ended unseen, as `RunTracker` does."""
        with self._lock:
            self._runs.find_missed_ends(reader)
            self._end_runs()

    def unfinished(self) -> set[object]:
        """A token for each span that has begun and not ended. It is the same at every call."""
        with self._lock:
            runs = (*self._runs.open.values(), *self._strays)
            return {token for run in runs if run.note for token in run.note.unfinished()}

    def end_all_of(self, producer: str) -> None:
        """As `on_producer_end`, but it also ends runs that another producer could continue."""
        with self._lock:
            self._runs.end_all_of(producer)
            self._end_producer(producer, 0, END_UNSEEN)
            for run in [run for run in self._strays if run.producer == producer]:
                self._end_stray(run)

    def _begin(self, run: RunState) -> RunTrace:
        common = values.attributes(
            {names.RUN_ID: run.id, names.GEN_AI_CONVERSATION_ID: run.session_id}
        )
        span: trace.Span
        if self._runs.open.get(run.id) is run or run in self._ending:
            span = self._start_span(run, common)
        else:
            span = trace.NonRecordingSpan(self._ended.get(run.id, trace.INVALID_SPAN_CONTEXT))
            self._strays[run] = None
            if len(self._strays) > _KEPT_ENDED_RUNS:
                self._end_stray(next(iter(self._strays)))
        run.note = spans = RunTrace(self._to, span, common, run.first_ns)
        return spans

    def _start_span(self, run: RunState, common: values.Attributes) -> trace.Span:
        to, parent_id = self._to, run.parent_run_id or ""
        attributes = common | values.attributes(
            {
                names.GEN_AI_OPERATION_NAME: names.INVOKE_AGENT,
                names.GEN_AI_PROVIDER_NAME: to.provider,
                names.GEN_AI_AGENT_NAME: to.agent_name,
                names.PRODUCER: run.producer,
                names.PARENT_RUN_ID: parent_id,
                names.START_UNSEEN: run.started_ns is None or None,
            }
        )
        parent = self._span_of(parent_id)
        return to.tracer.start_span(
            f"{names.INVOKE_AGENT} {to.agent_name}".rstrip(),
            None if parent is None else trace.set_span_in_context(parent),
            attributes=attributes,
            start_time=max(run.first_ns - (values.nanoseconds(run.duration_ms) or 0), 0),
        )

    def _span_of(self, run_id: str) -> trace.Span | None:
        if (run := self._runs.open.get(run_id)) and run.note:
            return run.note.span  # type: ignore[no-any-return]
        return trace.NonRecordingSpan(self._ended[run_id]) if run_id in self._ended else None

    def _end_runs(self, time_ns: int = 0, if_lost: Failure = END_UNSEEN) -> None:
        while self._ending:
            run = self._ending[0]
            spans: RunTrace = run.note or self._begin(run)
            del self._ending[0]
            run.note, self._ended[run.id] = None, spans.span.get_span_context()
            if len(self._ended) > _KEPT_ENDED_RUNS:
                self._ended.popitem(last=False)
            missed = min(run.missed, 2**63 - 1) or None
            reason = None if run.ended_ns is None else run.stop_reason
            facts = {names.OUTCOME: run.outcome, names.STOP_REASON: reason, names.MISSED: missed}
            spans.span.set_attributes(values.attributes(facts))
            if run.ended_ns is None:
                spans.end(time_ns, if_lost)
            else:
                failure = failure_of(run.outcome, run.error)
                spans.end(run.ended_ns, failure)
                if run.started_ns is not None:
                    spans.measure(run.started_ns, run.ended_ns, failure)

    def _end_producer(self, producer: str, time_ns: int, failure: Failure) -> None:
        self._end_runs(time_ns, failure)
        for run in (*self._runs.runs_of(producer), *self._strays):
            if run.note:
                run.note.end_tools(time_ns, failure, producer)

    def _end_stray(self, run: RunState) -> None:
        del self._strays[run]
        run.note.end(0, None)
        run.note = None

    def close(self) -> None:
        """End what is still open, at the time of its last event."""
        with self._lock:
            self._ending += self._runs.open.values()
            self._runs.reset()
            self._end_runs()
            for run in list(self._strays):
                self._end_stray(run)
