"""Finds the run of each event, and ends the runs whose own end will never come."""

from __future__ import annotations

import collections
import threading
import weakref
from dataclasses import dataclass

from opentelemetry import metrics, trace

from pyobserver import (
    EventObserver,
    ObservedEvent,
    ProducerLostContext,
    RunEndContext,
    RunStartContext,
    ToolCallReceivedContext,
    Unknown,
    UserEventContext,
)
from pyobserver.integrations.otel import names, values
from pyobserver.integrations.otel.instruments import Instruments
from pyobserver.integrations.otel.run_trace import END_UNSEEN, RunTrace, failure_of
from pyobserver.integrations.otel.values import Failure

_IGNORED = frozenset({ToolCallReceivedContext, UserEventContext, Unknown})
_KEPT_ENDED_RUNS = 4096


class _Losses:
    """Of one producer. It lives as long as a run of that producer is open."""

    missed = 0


@dataclass
class _Run:
    trace: RunTrace
    losses: _Losses
    missed_before: int


class OpenTelemetryObserver(EventObserver):
    """Makes a span of each run, model call and tool call, with the times of the events.

    Without providers it uses the global ones; it never flushes or shuts one down. Prompts, replies
    and tools' inputs and outputs are left out unless `content` is set. Events do not say who serves
    the model, so `provider` does, as in "openai". Past `max_open_runs`, the run that has been
    silent longest is ended as an error, as is every open run at `close`. Threads may share it.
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
        self._max_open_runs = max_open_runs
        self._lock = threading.RLock()
        # By producer and run, since two processes may well choose one id.
        self._runs: collections.OrderedDict[tuple[str, str], _Run] = collections.OrderedDict()
        self._owners: dict[str, str] = {}
        self._ended: collections.OrderedDict[str, trace.SpanContext] = collections.OrderedDict()
        self._losses: weakref.WeakValueDictionary[str, _Losses] = weakref.WeakValueDictionary()

    def on_missed(self, count: int, /) -> None:
        self._to.missed.add(count)

    def on_event(self, seen: ObservedEvent, /) -> None:
        event = seen.event
        with self._lock:
            if seen.missed and (losses := self._losses.get(seen.producer)):
                losses.missed += seen.missed
            if type(event) is ProducerLostContext:
                self._lose(seen, event.pid)
            elif type(event) is RunStartContext:
                self._start(seen, event)
            elif type(event) is RunEndContext:
                key = self._key_of(seen)
                reason = values.attributes({names.STOP_REASON: event.stop_reason})
                self._runs[key].trace.span.set_attributes(reason)
                self._end(key, seen.time_ns, failure_of(event))
            elif type(event) not in _IGNORED:
                self._runs[self._key_of(seen)].trace.add(seen)

    def _key_of(self, seen: ObservedEvent) -> tuple[str, str]:
        key = seen.producer, seen.run_id
        if key not in self._runs:
            # The child of a fork goes on with its parent's run.
            if seen.run_id in self._owners:
                key = self._owners[seen.run_id], seen.run_id
            else:
                self._start(seen, None)
        self._runs.move_to_end(key)
        return key

    def _start(self, seen: ObservedEvent, start: RunStartContext | None) -> None:
        key = seen.producer, seen.run_id
        if key in self._runs or len(self._runs) >= self._max_open_runs:
            self._end(key if key in self._runs else next(iter(self._runs)), 0, END_UNSEEN)
        common = values.attributes(
            {
                names.RUN_ID: seen.run_id,
                names.GEN_AI_CONVERSATION_ID: start.session_id if start else None,
            }
        )
        span: trace.Span
        if start is None and (not seen.run_id or seen.run_id in self._ended):
            span = trace.NonRecordingSpan(self._ended.get(seen.run_id, trace.INVALID_SPAN_CONTEXT))
        else:
            span = self._start_span(seen, start, common)
        losses = self._losses.setdefault(seen.producer, _Losses())
        missed_before = losses.missed - (0 if start else seen.missed)
        run = RunTrace(self._to, span, common, seen.time_ns)
        self._runs[key] = _Run(run, losses, missed_before)
        if seen.run_id:
            self._owners[seen.run_id] = seen.producer

    def _start_span(
        self, seen: ObservedEvent, start: RunStartContext | None, common: values.Attributes
    ) -> trace.Span:
        to, start_ns = self._to, seen.time_ns
        if isinstance(seen.event, RunEndContext):
            start_ns = max(start_ns - (values.nanoseconds(seen.event.duration_ms) or 0), 0)
        parent_id = start.parent_run_id if start else None
        attributes = common | values.attributes(
            {
                names.GEN_AI_OPERATION_NAME: names.INVOKE_AGENT,
                names.GEN_AI_PROVIDER_NAME: to.provider,
                names.GEN_AI_AGENT_NAME: to.agent_name,
                names.PRODUCER: seen.producer,
                names.PARENT_RUN_ID: parent_id,
                names.START_UNSEEN: None if start else True,
            }
        )
        parent = self._span_of(seen.producer, parent_id) if parent_id else None
        return to.tracer.start_span(
            f"{names.INVOKE_AGENT} {to.agent_name}".rstrip(),
            None if parent is None else trace.set_span_in_context(parent),
            attributes=attributes,
            start_time=start_ns,
        )

    def _span_of(self, producer: str, run_id: str) -> trace.Span | None:
        for owner in (producer, self._owners.get(run_id, producer)):
            if run := self._runs.get((owner, run_id)):
                return run.trace.span
        return trace.NonRecordingSpan(self._ended[run_id]) if run_id in self._ended else None

    def _end(self, key: tuple[str, str], time_ns: int, failure: Failure | None) -> None:
        run = self._runs.pop(key)
        producer, run_id = key
        if self._owners.get(run_id) == producer:
            del self._owners[run_id]
        if run_id:
            self._ended[run_id] = run.trace.span.get_span_context()
            if len(self._ended) > _KEPT_ENDED_RUNS:
                self._ended.popitem(last=False)
        if missed := run.losses.missed - run.missed_before:
            run.trace.span.set_attribute(names.MISSED, min(missed, 2**63 - 1))
        run.trace.end(time_ns, failure)

    def _lose(self, seen: ObservedEvent, pid: int) -> None:
        self._to.lost.add(1)
        failure = Failure("ProducerLost", values.text(f"its process, {pid}, died"))
        for key, run in list(self._runs.items()):
            if key[0] == seen.producer:
                self._end(key, seen.time_ns, failure)
            else:
                run.trace.end_tools(seen.time_ns, failure, seen.producer)

    def close(self) -> None:
        """End what is still open, at the time of its last event."""
        with self._lock:
            for key, run in list(self._runs.items()):
                # Events outside a run have no end to wait for.
                has_span = not isinstance(run.trace.span, trace.NonRecordingSpan)
                self._end(key, 0, END_UNSEEN if has_span else None)
