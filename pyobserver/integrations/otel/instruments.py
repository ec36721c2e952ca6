"""The tracer and the metrics that all runs of one observer share."""

from __future__ import annotations

from opentelemetry import metrics, trace

from pyobserver.integrations.otel import names, values

# The bounds that the conventions advise.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4.0**power for power in range(14)]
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
        self.tracer = trace.get_tracer("pyobserver", tracer_provider=tracer_provider)
        meter = metrics.get_meter("pyobserver", meter_provider=meter_provider)

        def histogram(name: str, unit: str, about: str, bounds: list[float]) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, about, explicit_bucket_boundaries_advisory=bounds
            )

        self.tokens = histogram(
            names.GEN_AI_CLIENT_TOKEN_USAGE, "{token}", "Tokens of a model call", _TOKENS
        )
        self.duration = histogram(
            names.GEN_AI_CLIENT_OPERATION_DURATION, "s", "Length of a model call", _SECONDS
        )
        self.first_token = histogram(
            names.GEN_AI_CLIENT_OPERATION_TIME_TO_FIRST_CHUNK,
            "s",
            "Wait for the first token of a model call",
            _SECONDS,
        )
        self.missed = meter.create_counter(
            names.EVENTS_MISSED, "{event}", "Events lost on their way to this observer"
        )
        self.lost = meter.create_counter(
            names.PRODUCERS_LOST, "{producer}", "Producers that died without closing their hub"
        )
        self._label_values: dict[str, set[str]] = {}

    def label(self, key: str, value: str) -> str:
        """The SDK keeps a series for every value it has seen, so only the first ones get theirs."""
        known = self._label_values.setdefault(key, set())
        if len(known) < _MAX_LABEL_VALUES:
            known.add(value)
        return value if value in known else names.OTHER
