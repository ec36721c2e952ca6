"""Prometheus metrics of the events, with a bounded set of values for each label."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import pyobserver as po
from pyobserver.integrations.web.stream import EventStream
from pyobserver.runs import MAX_OPEN_RUNS, CallState, RunState, RunTracker, TurnState, as_amount

_Metric = TypeVar("_Metric", Counter, Histogram)

_MAX_VALUES = 50
_MAX_LABEL_CHARS = 100
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_KINDS = frozenset(kind.value for kind in po.EventKind)
_DELTAS = (po.TextDeltaContext, po.ThinkingDeltaContext)
_TOKEN_TYPES = ("input", "output", "cached_input", "cache_write", "reasoning")


class _Label:
    """The first values that come keep their names. A model can invent any number of tools."""

    def __init__(self, *known: str) -> None:
        self._values = set(known)

    def __call__(self, value: object) -> str:
        if type(value) is str and value in self._values:
            return value
        text = str(value or "unknown")[:_MAX_LABEL_CHARS]
        text = "".join(char if char.isprintable() else "\ufffd" for char in text)
        if len(self._values) < _MAX_VALUES:
            self._values.add(text)
        return text if text in self._values else "other"


def _remembering(metric: _Metric) -> _Metric:
    """Finding a series by its labels costs more than counting in it, and they are few."""
    metric.labels = functools.cache(metric.labels)  # type: ignore[method-assign]
    return metric


def _observe_ms(histogram: Histogram, label: str | None, milliseconds: float | None) -> None:
    if milliseconds is not None:
        (histogram if label is None else histogram.labels(label)).observe(milliseconds / 1000)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._model, self._tool = _Label(), _Label()
        self._verdict = _Label(*map(str, po.Verdict))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return _remembering(Counter(f"pyobserver_{name}", text, labels, registry=registry))

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            name = f"pyobserver_{name}_seconds"
            return _remembering(Histogram(name, text, labels, registry=registry, buckets=_SECONDS))

        self._events = counter("events", "Events received.", "kind")
        self._runs = counter("runs", "Runs that ended.", "outcome")
        self._calls = counter("model_calls", "Model calls that ended.", "model", "outcome")
        self._tokens = counter("tokens", "Tokens, as providers counted them.", "model", "type")
        self._tools = counter("tool_calls", "Tool calls that ended.", "tool", "outcome")
        self._verdicts = counter("gate_decisions", "Steps of the tool gate.", "tool", "verdict")
        self._lost = counter("producers_lost", "Producers that died without closing their hub.")
        self._run_s = seconds("run_duration", "Length of a run.")
        self._first_s = seconds("first_token", "Time to a reply's first token.", "model")
        self._call_s = seconds("model_call_duration", "Length of a model call.", "model")
        self._tool_s = seconds("tool_duration", "Length of a tool call.", "tool")
        self._tracker = RunTracker(self._on_end, keep=None, history=False, max_open=MAX_OPEN_RUNS)
        # The turn of each run whose latest event was a delta. More of them tell the fold nothing.
        self._streaming: dict[str, int] = {}
        self._handlers: dict[type, Callable[[Any, Any], None]] = {
            po.StreamContext: self._on_stream_success,
            po.StreamFailureContext: self._on_stream_failure,
            po.TurnEndContext: lambda _, turn: self._count_first_token(turn),
            po.UsageContext: self._on_usage,
            po.ToolPostContext: self._on_tool_post,
            po.GateDecisionContext: self._on_gate_decision,
            po.ProducerLostContext: lambda *_: self._lost.inc(),
        }

    def watch(self, stream: EventStream) -> None:
        self.registry.register(_StreamCollector(stream))

    def add(self, batch: list[po.ObservedEvent]) -> None:
        text, streaming = po.TextDeltaContext, self._streaming
        turn_of, others = streaming.get, []
        for seen in batch:
            event: Any = seen.event
            if type(event) is not text or turn_of(event.run_id) != event.turn or seen.missed:
                others.append(seen)
                self._fold(seen)
        # Nobody published an event whose seq is 0: a reader made it.
        kinds = collections.Counter([seen.kind for seen in others if seen.seq])
        kinds[text.kind] += len(batch) - len(others)
        for kind, count in (+kinds).items():
            self._events.labels(str(kind) if kind in _KINDS else "unknown").inc(count)
        if len(streaming) > MAX_OPEN_RUNS:
            streaming.clear()

    def _fold(self, seen: po.ObservedEvent) -> None:
        event: Any = seen.event
        kind, run_id = type(event), event.run_id
        if kind not in _DELTAS:
            self._streaming.pop(run_id, None)
        elif self._streaming.get(run_id) == event.turn and not seen.missed:
            return
        elif run_id:
            self._streaming[run_id] = event.turn
        # The feed makes an end for each lost run, also for those that this tracker has just lost.
        if kind is po.RunEndContext and not seen.seq and run_id not in self._tracker.open:
            return
        _, part = self._tracker.add(seen)
        if handler := self._handlers.get(kind):
            handler(event, part)

    def _on_end(self, run: RunState) -> None:
        if not run.was_given_up:
            self._runs.labels(run.outcome).inc()
            _observe_ms(self._run_s, None, run.duration_ms)
            for turn in run.turns:
                self._count_first_token(turn)

    def _count_first_token(self, turn: TurnState) -> None:
        if (waited_ms := turn.take_first_token_ms()) is not None:
            _observe_ms(self._first_s, self._model(turn.model), waited_ms)

    def _on_stream_success(self, ctx: po.StreamContext, turn: TurnState) -> None:
        model = self._model(turn.model)
        self._calls.labels(model, "success").inc()
        self._count_first_token(turn)
        _observe_ms(self._call_s, model, as_amount(ctx.duration_ms))

    def _on_stream_failure(self, ctx: po.StreamFailureContext, turn: TurnState) -> None:
        self._calls.labels(self._model(turn.model), "failure").inc()

    def _on_usage(self, ctx: po.UsageContext, turn: TurnState) -> None:
        model = self._model(ctx.model or turn.model)
        for name in _TOKEN_TYPES:
            if (count := as_amount(getattr(ctx, f"{name}_tokens"))) is not None:
                self._tokens.labels(model, name).inc(count)

    def _on_tool_post(self, ctx: po.ToolPostContext, call: CallState) -> None:
        # A counter cannot take anything back, so a call counts at its first result.
        if not call.note and call.outcome != "waiting":
            tool, call.note = self._tool(call.tool), True
            self._tools.labels(tool, "error" if call.has_failed else "success").inc()
            _observe_ms(self._tool_s, tool, call.duration_ms)

    def _on_gate_decision(self, ctx: po.GateDecisionContext, call: CallState) -> None:
        self._verdicts.labels(self._tool(ctx.tool), self._verdict(ctx.verdict)).inc()


class _StreamCollector(Collector):
    def __init__(self, stream: EventStream) -> None:
        self._stream = stream

    def collect(self) -> Iterator[Metric]:
        stream, counter, gauge = self._stream, CounterMetricFamily, GaugeMetricFamily
        yield counter("pyobserver_missed_events", "Events lost before this server.", stream.missed)
        yield counter("pyobserver_skipped_events", "Events that clients lost.", stream.skipped)
        yield counter("pyobserver_damaged_lines", "Lines of a ledger skipped.", stream.damaged)
        yield gauge("pyobserver_open_runs", "Runs that have not ended.", stream.feed.open_runs)
        yield gauge("pyobserver_clients", "Clients of /events.", stream.clients)
