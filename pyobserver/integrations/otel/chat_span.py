"""Gathers the events of one model call, and then writes its span and its metrics."""

from __future__ import annotations

from dataclasses import dataclass, field

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind

from pyobserver import (
    ResponseContext,
    StreamContext,
    StreamFailureContext,
    TextDeltaContext,
    ThinkingDeltaContext,
    UsageContext,
)
from pyobserver.integrations.otel import names, values
from pyobserver.integrations.otel.instruments import Instruments
from pyobserver.integrations.otel.values import Attributes, Failure
from pyobserver.runs import as_amount

Ending = StreamContext | StreamFailureContext
Report = Ending | ResponseContext | UsageContext


@dataclass(eq=False)
class ChatSpan:
    """Its span is made at the end, since the model, the usage and the true start come last.

    `earliest_ns` is when its turn began, or when the call or tool before it in that turn ended.
    """

    earliest_ns: int | None
    query: str = ""
    first_delta_ns: int | None = None
    latest_ns: int | None = None
    ended_ns: int | None = None
    next_earliest_ns: int | None = None
    has_led_to_tool: bool = False
    failure: Failure | None = None
    _duration_ns: int | None = None
    _first_token_ns: int | None = None
    _model: str = ""
    _provider: str = ""
    _reported: set[str] = field(default_factory=set)
    _details: Attributes = field(default_factory=dict)
    _texts: dict[type, str] = field(default_factory=dict)

    @property
    def is_over(self) -> bool:
        """Whether what goes wrong in its turn from now on is not this call's fault."""
        return bool(self._reported) or self.has_led_to_tool

    def name_model(self, model: str) -> None:
        self._model = values.text(model) if model else self._model

    def tool_ended(self, time_ns: int) -> None:
        if self.latest_ns is None:
            self.earliest_ns = time_ns
        else:
            self.next_earliest_ns = time_ns

    def add_delta(
        self, event: TextDeltaContext | ThinkingDeltaContext, time_ns: int, content: bool
    ) -> None:
        if self.first_delta_ns is None:
            self.first_delta_ns = time_ns
        self.latest_ns, self.has_led_to_tool = time_ns, False
        if content and len(so_far := self._texts.get(type(event), "")) <= values.CONTENT_CHARS:
            self._texts[type(event)] = so_far + event.delta[: values.CONTENT_CHARS + 1]

    def has(self, report: Report) -> bool:
        """A call has one report of each sort, so another one belongs to the next call."""
        return _sort_of(report) in self._reported

    def add_report(self, report: Report, time_ns: int, content: bool) -> None:
        self._reported.add(_sort_of(report))
        self.name_model(report.model)
        if isinstance(report, UsageContext):
            self.latest_ns = self.latest_ns or time_ns
            self._add_usage(report)
            return
        self.latest_ns = self.ended_ns = self.ended_ns or time_ns
        if isinstance(report, StreamContext):
            self._duration_ns = values.nanoseconds(report.duration_ms)
            self._first_token_ns = values.nanoseconds(report.first_token_ms)
        elif isinstance(report, StreamFailureContext):
            self.failure = Failure.of(report.error)
        else:
            if report.stop_reason == "cancelled":
                self.failure = None
            if reason := report.stop_reason:
                self._details[names.GEN_AI_RESPONSE_FINISH_REASONS] = [values.text(reason)]
            if content:
                self._details[names.GEN_AI_OUTPUT_MESSAGES] = values.output_messages(
                    report.text, report.thinking, report.tool_calls, reason or "unknown"
                )

    def _add_usage(self, usage: UsageContext) -> None:
        counts = {
            names.GEN_AI_USAGE_INPUT_TOKENS: usage.input_tokens,
            names.GEN_AI_USAGE_OUTPUT_TOKENS: usage.output_tokens,
            names.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: usage.cached_input_tokens,
            names.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS: usage.cache_write_tokens,
            names.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS: usage.reasoning_tokens,
        }
        self._details |= values.attributes({key: values.count(n) for key, n in counts.items()})
        self._provider = values.text(usage.provider or "")
        if (cost := as_amount(usage.cost)) is not None:
            self._details[names.COST] = float(cost)

    def write(
        self, to: Instruments, parent: Context | None, common: Attributes, end_ns: int
    ) -> None:
        start_ns = self.earliest_ns
        if self._duration_ns is not None:
            start_ns = max(start_ns or 0, end_ns - self._duration_ns)
        # Where the start went unseen, a time to the first token would be made up.
        duration_ns = self._duration_ns
        first_token_ns = self._first_token_ns
        if start_ns is not None:
            duration_ns = max(end_ns - start_ns, 0) if duration_ns is None else duration_ns
            if first_token_ns is None and self.first_delta_ns is not None:
                first_token_ns = max(self.first_delta_ns - start_ns, 0)
        else:
            start_ns = self.first_delta_ns or end_ns
            common = common | {names.START_UNSEEN: True}
        attributes = common | self._identity(to, self._model, self._provider) | self._details
        if first_token_ns is not None:
            attributes[names.GEN_AI_RESPONSE_TIME_TO_FIRST_CHUNK] = first_token_ns / 1e9
        if self.query:
            attributes[names.GEN_AI_INPUT_MESSAGES] = values.input_messages(self.query)
        if self._texts and names.GEN_AI_OUTPUT_MESSAGES not in attributes:
            reply, thinking = (
                self._texts.get(kind, "") for kind in (TextDeltaContext, ThinkingDeltaContext)
            )
            reason = "error" if self.failure else "unknown"
            tell = values.output_messages(reply, thinking, (), reason)
            attributes[names.GEN_AI_OUTPUT_MESSAGES] = tell
        name = f"{names.CHAT} {self._model}".rstrip()
        span = to.tracer.start_span(
            name, parent, SpanKind.CLIENT, attributes, start_time=min(start_ns, end_ns)
        )
        values.end_span(span, end_ns, self.failure)
        self._measure(to, duration_ns, first_token_ns)

    @staticmethod
    def _identity(to: Instruments, model: str, provider: str) -> Attributes:
        is_given = to.provider != names.UNKNOWN
        identity = {
            names.GEN_AI_OPERATION_NAME: names.CHAT,
            names.GEN_AI_PROVIDER_NAME: provider if provider and not is_given else to.provider,
        }
        # Events name one model, and back ends differ in which of the two they look for.
        models = {names.GEN_AI_REQUEST_MODEL: model, names.GEN_AI_RESPONSE_MODEL: model}
        return values.attributes(identity | models)

    def _measure(
        self, to: Instruments, duration_ns: int | None, first_token_ns: int | None
    ) -> None:
        model = self._model and to.label("model", self._model)
        labels = self._identity(to, model, self._provider and to.label("provider", self._provider))
        for token_type, key in (
            ("input", names.GEN_AI_USAGE_INPUT_TOKENS),
            ("output", names.GEN_AI_USAGE_OUTPUT_TOKENS),
        ):
            if isinstance(tokens := self._details.get(key), int):
                to.tokens.record(tokens, labels | {names.GEN_AI_TOKEN_TYPE: token_type})
        if first_token_ns is not None:
            to.first_token.record(first_token_ns / 1e9, labels)
        if duration_ns is not None:
            if self.failure:
                labels = labels | {names.ERROR_TYPE: to.label("error", self.failure.type)}
            to.duration.record(duration_ns / 1e9, labels)


def _sort_of(report: Report) -> str:
    return report.kind.partition(".")[0]
