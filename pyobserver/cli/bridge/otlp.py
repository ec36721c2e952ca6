"""The OTLP pipeline of `pyobserver bridge`, which waits rather than drop a span uncounted."""

from __future__ import annotations

import hashlib
import logging
import os
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator

from pyobserver import ObservedEvent
from pyobserver.cli.terminal import harmless

_BATCH_SPANS = 512
_BATCH_CHARS = 1 << 20
_QUEUED_SPANS = 4096
_LINGER_S = 0.5
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 10.0
_METRIC_INTERVAL_MS = 10_000
_logger = logging.getLogger("pyobserver")


def endpoint(url: str, signal: str) -> str:
    """Where a collector takes `signal`, from its base URL or from that of its traces."""
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("an OTLP/HTTP collector's URL looks like http://host:4318")
    if "@" in parts.netloc:
        raise ValueError("give the collector's credentials in OTEL_EXPORTER_OTLP_HEADERS")
    base = parts.path.rstrip("/").removesuffix("/v1/traces")
    return parts._replace(path=f"{base}/v1/{signal}").geturl()


class EventIds(IdGenerator):
    """Makes ids from the event being delivered, so that a span sent again has the ids it had."""

    def __init__(self) -> None:
        self._seen: ObservedEvent | None = None
        self._made = 0

    def following(self, events: Iterable[ObservedEvent]) -> Iterator[ObservedEvent]:
        for self._seen in events:
            self._made = 0
            yield self._seen

    def _next(self, size: int) -> int:
        self._made += 1
        key = (seen := self._seen) and (seen.producer, seen.seq, seen.time_ns), self._made
        digest = hashlib.blake2b(ascii(key).encode(), digest_size=size).digest()
        return int.from_bytes(digest, "big") or 1

    def generate_span_id(self) -> int:
        return self._next(8)

    def generate_trace_id(self) -> int:
        return self._next(16)


class PatientProcessor(SpanProcessor):
    """Exports in batches on a thread. The SDK's own would drop most spans of a large ledger.

    If it `insists`, it sends a batch until the collector takes it, and none counts as failed.
    """

    def __init__(self, exporter: SpanExporter, insists: bool) -> None:
        self.ended = self.exported = self.failed = 0
        self._exporter, self._insists = exporter, insists
        self._queue: queue.Queue[ReadableSpan | None] = queue.Queue(_QUEUED_SPANS)
        self._is_closing = self._has_given_up = False
        self._thread = threading.Thread(target=self._work, name="pyobserver-otlp", daemon=True)
        self._thread.start()

    def on_end(self, span: ReadableSpan) -> None:
        self.ended += 1
        self._queue.put(span)

    def _work(self) -> None:
        is_open = True
        while is_open:
            batch, is_open = self._next_batch()
            if batch and not self._has_given_up and self._export(batch):
                self.exported += len(batch)
            elif batch:
                self.failed += len(batch)
                if not self._has_given_up:
                    _logger.warning("the collector did not take %d spans", len(batch))
                self._has_given_up = self._is_closing

    def _next_batch(self) -> tuple[list[ReadableSpan], bool]:
        batch: list[ReadableSpan] = []
        span, chars = self._queue.get(), 0
        deadline = time.monotonic() + _LINGER_S
        while span is not None:
            batch.append(span)
            chars += sum(len(one) for one in (span.attributes or {}).values() if type(one) is str)
            if len(batch) == _BATCH_SPANS or chars >= _BATCH_CHARS:
                return batch, True
            try:
                span = self._queue.get(timeout=max(deadline - time.monotonic(), 0))
            except queue.Empty:
                return batch, True
        return batch, False

    def _export(self, batch: list[ReadableSpan]) -> bool:
        if (is_taken := self._try_export(batch)) or not self._insists:
            return is_taken
        _logger.warning("the collector did not take %d spans; trying again", len(batch))
        pause_s = _FIRST_RETRY_S
        while True:
            time.sleep(pause_s)
            if self._try_export(batch):
                _logger.warning("the collector works again")
                return True
            pause_s = min(pause_s * 2, _LONGEST_RETRY_S)

    def _try_export(self, batch: list[ReadableSpan]) -> bool:
        try:
            return self._exporter.export(batch) is SpanExportResult.SUCCESS
        except Exception:
            _logger.exception("exporting spans failed")
            return False

    def stop_waiting(self) -> None:
        """After the next failure, count the rest as failed without sitting out their timeouts."""
        self._is_closing = True

    def shutdown(self) -> None:
        self.stop_waiting()
        self._queue.put(None)
        self._thread.join()
        self._exporter.shutdown()


class Pipeline:
    """Providers that export to one collector. The usual OTEL_ variables apply."""

    def __init__(
        self, url: str, service: str | None, fallback: str, with_metrics: bool, is_consumer: bool
    ) -> None:
        resource = Resource.create({SERVICE_NAME: harmless(service)} if service else {})
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: harmless(fallback)}))
        self.spans = PatientProcessor(OTLPSpanExporter(endpoint(url, "traces")), is_consumer)
        self.ids = EventIds()
        self.tracer_provider = TracerProvider(
            resource=resource,
            shutdown_on_exit=False,
            id_generator=self.ids if is_consumer else None,
        )
        self.tracer_provider.add_span_processor(self.spans)
        readers = []
        if with_metrics:
            is_set = "OTEL_METRIC_EXPORT_INTERVAL" in os.environ
            exporter = OTLPMetricExporter(endpoint(url, "metrics"))
            interval_ms = None if is_set else _METRIC_INTERVAL_MS
            readers.append(PeriodicExportingMetricReader(exporter, interval_ms))
        self.meter_provider = MeterProvider(readers, resource, shutdown_on_exit=False)

    def close(self) -> None:
        # Side by side, so that a collector that is down costs one timeout and not two.
        metrics = threading.Thread(target=self.meter_provider.shutdown, daemon=True)
        metrics.start()
        self.tracer_provider.shutdown()
        metrics.join()
