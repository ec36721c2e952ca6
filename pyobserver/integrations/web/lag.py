"""Prometheus gauges of how far behind the readers of a hub and the consumers of a journal are."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pyobserver.integrations.web.origin import Lags, Origin


class LagCollector(Collector):
    """Looks at a hub or a journal at each scrape. Other sources give no samples."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def collect(self) -> Iterator[Metric]:
        readers, consumers, unsaved = self._origin.lag()
        yield from _gauges("reader", "read", readers)
        yield from _gauges("consumer", "committed", consumers)
        text = "Rings of ended producers that could not be saved into their journal yet."
        yield GaugeMetricFamily("pyobserver_unsaved_rings", text, unsaved)


def _gauges(role: str, done: str, lags: Lags) -> tuple[Metric, Metric]:
    name, rest = f"pyobserver_{role}_lag", f"that a {role} has not {done}."
    events = GaugeMetricFamily(f"{name}_events", f"Events {rest}", labels=[role])
    seconds = GaugeMetricFamily(f"{name}_seconds", f"Age of the oldest event {rest}", labels=[role])
    for label, lag in lags.items():
        if lag.events_behind is not None and lag.seconds_behind is not None:
            events.add_metric([label], lag.events_behind)
            seconds.add_metric([label], lag.seconds_behind)
    return events, seconds
