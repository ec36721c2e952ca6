"""OpenTelemetry spans and metrics of runs, model calls and tools, by the GenAI conventions."""

try:
    import opentelemetry.trace as _trace  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "this needs OpenTelemetry: in pyobserver's clone, pip install '.[otel]'", name=error.name
    ) from None

from pyobserver.integrations.otel.observer import OpenTelemetryObserver

__all__ = ["OpenTelemetryObserver"]
