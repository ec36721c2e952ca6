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

    `earliest_ns` stands for the time of the request. Unless the stream's end tells that, it is when
    the turn or attempt began, or when the call or tool before it in that turn ended. A `request`
    event is no better, since `tap` emits that only once the server has answered.
    """

    earliest_ns: int | None
    query: str = ""
    first_delta_ns: int | None = None
    latest_ns: int | None = None
    ended_ns: int | None = None
    next_earliest_ns: int | None = None
    has_led_to_tool: bool = False
    # It holds only a further `usage` of the call before it, which was billed for several models.
    is_further_bill: bool = False
    failure: Failure | None = None
    _duration_ns: int | None = None
    _first_token_ns: int | None = None
    _model: str = ""
    _asked_model: str = ""
    _provider: str = ""
    _reported: set[str] = field(default_factory=set)
    _details: Attributes = field(default_factory=dict)
    _texts: dict[type, str] = field(default_factory=dict)

    @property
    def is_over(self) -> bool:
        """Whether what goes wrong in its turn from now on is not this call's fault."""
        return bool(self._reported) or self.has_led_to_tool

    @property
    def has_just_ended(self) -> bool:
        """Whether its reply has ended, and no tool has run since."""
        return self.ended_ns is not None and not self.has_led_to_tool

    def add_request(self, model: str) -> None:
        self._asked_model = values.text(model or "")

    def tool_ended(self, time_ns: int) -> None:
        if self.latest_ns is None:
            self.earliest_ns = time_ns
        else:
            self.next_earliest_ns = time_ns

    def add_delta(
        self, event: TextDeltaContext | ThinkingDeltaContext, time_ns: int, content: bool
    ) -> None:
        if self.first_delta_ns is None:
            self.first_delta_ns, self.is_further_bill = time_ns, False
        self.latest_ns, self.has_led_to_tool = time_ns, False
        if content and len(so_far := self._texts.get(type(event), "")) <= values.CONTENT_CHARS:
            self._texts[type(event)] = so_far + event.delta[: values.CONTENT_CHARS + 1]

    def has(self, report: Report) -> bool:
        """A call has one report of each sort, so another one belongs to the next call."""
        return _sort_of(report) in self._reported

    def add_report(self, report: Report, time_ns: int, content: bool) -> None:
        self._reported.add(_sort_of(report))
        self._model = values.text(report.model) if report.model else self._model
        self.is_further_bill &= isinstance(report, UsageContext)
        if isinstance(report, UsageContext):
            self.latest_ns = self.latest_ns or time_ns
            self._add_usage(report)
            return
        self.latest_ns = self.ended_ns = self.ended_ns or time_ns
        if isinstance(report, Ending) and (ago_ns := values.nanoseconds(report.since_sent_ms)):
            self.earliest_ns = max(self.ended_ns - ago_ns, 0)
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
            names.USAGE_CACHE_WRITE_INPUT_TOKENS: usage.cache_write_tokens,
            names.GEN_AI_USAGE_CACHE_CREATION_INPUT_TOKENS: usage.cache_write_tokens,
            names.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS: usage.reasoning_tokens,
        }
        self._details |= values.attributes({key: values.count(n) for key, n in counts.items()})
        provider = values.text(usage.provider or "")
        self._provider = names.PROVIDERS.get(provider, provider)
        if (cost := as_amount(usage.cost)) is not None:
            self._details[names.COST] = float(cost)

    def write(
        self, to: Instruments, parent: Context | None, common: Attributes, end_ns: int
    ) -> None:
        start_ns, duration_ns, first_chunk_ns = self._times(end_ns)
        if start_ns is None:
            start_ns = self.first_delta_ns or end_ns
            common = common | {names.START_UNSEEN: True}
        # Events often name only one model, and back ends differ in which of the two they look for.
        asked, answered = self._asked_model or self._model, self._model or self._asked_model
        attributes = common | _identity(to, asked, answered, self._provider) | self._details
        if first_chunk_ns is not None:
            attributes[names.GEN_AI_RESPONSE_TIME_TO_FIRST_CHUNK] = first_chunk_ns / 1e9
        if first_chunk_ns is not None or self.first_delta_ns is not None:
            attributes[names.GEN_AI_REQUEST_STREAM] = True
        if self.failure:
            attributes.setdefault(names.GEN_AI_RESPONSE_FINISH_REASONS, ["error"])
        if self.query:
            attributes[names.GEN_AI_INPUT_MESSAGES] = values.input_messages(self.query)
        if self._texts and names.GEN_AI_OUTPUT_MESSAGES not in attributes:
            reply, thinking = (
                self._texts.get(kind, "") for kind in (TextDeltaContext, ThinkingDeltaContext)
            )
            reason = "error" if self.failure else "unknown"
            tell = values.output_messages(reply, thinking, (), reason)
            attributes[names.GEN_AI_OUTPUT_MESSAGES] = tell
        name = f"{names.CHAT} {asked}".rstrip()
        span = to.tracer.start_span(
            name, parent, SpanKind.CLIENT, attributes, start_time=min(start_ns, end_ns)
        )
        values.end_span(span, end_ns, self.failure)
        labels = _identity(
            to,
            asked and to.label("model", asked),
            answered and to.label("model", answered),
            self._provider and to.label("provider", self._provider),
        )
        to.measure_tokens(labels, self._details, self.failure)
        if not self.is_further_bill:
            to.measure_model_call(labels, duration_ns, first_chunk_ns, self.failure)

    def _times(self, end_ns: int) -> tuple[int | None, int | None, int | None]:
        """Its start, its length and its time to the first chunk, each None if it is unknown."""
        start_ns, first_chunk_ns = self.earliest_ns, self._first_token_ns
        if self._duration_ns is None:
            duration_ns = None if start_ns is None else max(end_ns - start_ns, 0)
        else:
            # A stream is timed from when its reading began, which can be after the server has made
            # the request wait for its headers. That wait belongs to both times.
            reading_ns = max(end_ns - self._duration_ns, 0)
            start_ns = reading_ns if start_ns is None else start_ns
            waited_ns = max(reading_ns - start_ns, 0)
            duration_ns = self._duration_ns + waited_ns
            first_chunk_ns = None if first_chunk_ns is None else first_chunk_ns + waited_ns
        if first_chunk_ns is None and self.first_delta_ns is not None and start_ns is not None:
            first_chunk_ns = max(self.first_delta_ns - start_ns, 0)
        return start_ns, duration_ns, first_chunk_ns


def _identity(to: Instruments, asked: str, answered: str, provider: str) -> Attributes:
    is_given = to.provider != names.UNKNOWN
    return values.attributes(
        {
            names.GEN_AI_OPERATION_NAME: names.CHAT,
            names.GEN_AI_PROVIDER_NAME: provider if provider and not is_given else to.provider,
            names.GEN_AI_REQUEST_MODEL: asked,
            names.GEN_AI_RESPONSE_MODEL: answered,
        }
    )


def _sort_of(report: Report) -> str:
    return report.kind.partition(".")[0]
