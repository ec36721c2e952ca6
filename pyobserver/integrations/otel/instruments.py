"""The tracer and the metrics that all runs of one observer share."""

from __future__ import annotations

from opentelemetry import metrics, trace

from pyobserver.integrations.otel import names, values
from pyobserver.integrations.otel.values import Attributes, Failure

# The bounds that the conventions advise.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4.0**power for power in range(14)]
_AGENT_SECONDS = [0.1 * 2**power for power in range(13)]
_CALLS = [2.0**power for power in range(8)]
_MAX_LABEL_VALUES = 100


class Instruments:
    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None,
        meter_provider: metrics.MeterProvider | None,
        content: bool,
        provider: str,
        agent_name: str,
    ) -> None:
        self.content = content
        self.provider, self.agent_name = values.text(provider), values.text(agent_name)
        self.tracer = trace.get_tracer(
            "pyobserver", tracer_provider=tracer_provider, schema_url=names.SCHEMA_URL
        )
        meter = metrics.get_meter(
            "pyobserver", meter_provider=meter_provider, schema_url=names.SCHEMA_URL
        )

        def histogram(name: str, unit: str, about: str, bounds: list[float]) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=bounds
            )

        self._durations = [
            histogram(name, "s", "Length of a model call", _SECONDS)
            for name in (names.INFERENCE_DURATION, names.GEN_AI_CLIENT_OPERATION_DURATION)
        ]
        self._first_chunks = [
            histogram(name, "s", "Wait for the first chunk of a model call", _SECONDS)
            for name in (
                names.INFERENCE_TIME_TO_FIRST_CHUNK,
                names.GEN_AI_CLIENT_OPERATION_TIME_TO_FIRST_CHUNK,
            )
        ]
        self._tokens_by_type = histogram(
            names.GEN_AI_CLIENT_TOKEN_USAGE, "{token}", "Tokens of a model call", _TOKENS
        )
        self._input_tokens = histogram(
            names.INFERENCE_INPUT_TOKENS, "{token}", "Input tokens of a model call", _TOKENS
        )
        self._output_tokens = histogram(
            names.INFERENCE_OUTPUT_TOKENS, "{token}", "Output tokens of a model call", _TOKENS
        )
        self._token_counters = {
            key: meter.create_counter(name, "{token}", f"Sum of {key} over all model calls")
            for key, name in names.TOKEN_COUNTERS.items()
        }
        self._tool_duration = histogram(names.TOOL_DURATION, "s", "Length of a tool call", _SECONDS)
        self._run_duration = histogram(names.AGENT_DURATION, "s", "Length of a run", _AGENT_SECONDS)
        self._model_calls = histogram(
            names.AGENT_INFERENCE_CALLS, "{inference_call}", "Model calls of a run", _CALLS
        )
        self._tool_calls = histogram(
            names.AGENT_TOOL_CALLS, "{tool_call}", "Tool calls of a run", _CALLS
        )
        self.missed = meter.create_counter(
            names.EVENTS_MISSED, "{event}", "Events lost on their way to this observer"
        )
        self.lost = meter.create_counter(
            names.PRODUCERS_LOST, "{producer}", "Producers that died without closing their hub"
        )
        self._label_values: dict[str, set[str]] = {}

    def measure_tokens(
        self, labels: Attributes, counts: Attributes, failure: Failure | None
    ) -> None:
        """`counts` has the attributes of a model call's span."""
        # Events do not say which tokens are of text, images or sound.
        of_any_kind = labels | {names.TOKEN_MODALITY: names.UNKNOWN}
        for key, counter in self._token_counters.items():
            if isinstance(count := counts.get(key), int) and count > 0:
                is_reasoning = key == names.GEN_AI_USAGE_REASONING_OUTPUT_TOKENS
                counter.add(count, labels if is_reasoning else of_any_kind)
        for token_type, key, per_call in (
            ("input", names.GEN_AI_USAGE_INPUT_TOKENS, self._input_tokens),
            ("output", names.GEN_AI_USAGE_OUTPUT_TOKENS, self._output_tokens),
        ):
            if isinstance(count := counts.get(key), int):
                self._tokens_by_type.record(count, labels | {names.GEN_AI_TOKEN_TYPE: token_type})
            # The conventions want a value for every call, and 0 if the provider gave none.
            per_call.record(count if isinstance(count, int) else 0, self._with(failure, labels))

    def measure_model_call(
        self,
        labels: Attributes,
        duration_ns: int | None,
        first_chunk_ns: int | None,
        failure: Failure | None,
    ) -> None:
        if first_chunk_ns is not None:
            for histogram in self._first_chunks:
                histogram.record(first_chunk_ns / 1e9, labels)
        if duration_ns is not None:
            for histogram in self._durations:
                histogram.record(duration_ns / 1e9, self._with(failure, labels))

    def measure_tool(self, tool: str, duration_ns: int, failure: Failure | None) -> None:
        labels = values.attributes(
            {
                names.GEN_AI_TOOL_NAME: self.label("tool", values.text(tool)),
                names.GEN_AI_AGENT_NAME: self.agent_name,
            }
        )
        self._tool_duration.record(duration_ns / 1e9, self._with(failure, labels))

    def measure_run(
        self, duration_ns: int, model_calls: int, tool_calls: int, failure: Failure | None
    ) -> None:
        labels = values.attributes(
            {
                names.GEN_AI_OPERATION_NAME: names.INVOKE_AGENT,
                names.GEN_AI_AGENT_NAME: self.agent_name,
            }
        )
        self._run_duration.record(duration_ns / 1e9, self._with(failure, labels))
        self._model_calls.record(model_calls, labels)
        self._tool_calls.record(tool_calls, labels)

    def _with(self, failure: Failure | None, labels: Attributes) -> Attributes:
        return labels | {names.ERROR_TYPE: self.label("error", failure.type)} if failure else labels

    def label(self, key: str, value: str) -> str:
        """The SDK keeps a series for every value that it sees, so later values share `_OTHER`."""
        known = self._label_values.setdefault(key, set())
        if len(known) < _MAX_LABEL_VALUES:
            known.add(value)
        return value if value in known else names.OTHER
