"""Prometheus gauges of how far behind the readers of a hub and the consumers of a journal are."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pyobserver import ConsumerInfo, HubInfo, ReaderInfo, list_consumers, list_hubs
from pyobserver.sources import Location, locate

_logger = logging.getLogger("pyobserver")


class LagCollector(Collector):
    """Looks at a hub, by its name, or a journal, by its path, at each scrape.

    It reads no events, so it may be registered in any process. Other sources give no samples.
    """

    def __init__(self, source: str | os.PathLike[str] | Location) -> None:
        self._where = locate(source)
        # It outlasts the hub, since consumers go on falling behind while no producer is open.
        self._journal: str | None = None
        self._complaint = ""

    def collect(self) -> Iterator[Metric]:
        hubs = self._find_hubs()
        readers = {one.reader: one for hub in hubs for one in hub.readers}
        yield from _gauges("reader", "read", readers)
        yield from _gauges("consumer", "committed", {one.name: one for one in self._consumers()})
        unsaved = sum(one.state == "unsaved" for hub in hubs for one in hub.producers)
        text = "Rings of ended producers that could not be saved into their journal yet."
        yield GaugeMetricFamily("pyobserver_unsaved_rings", text, unsaved)

    def _find_hubs(self) -> list[HubInfo]:
        where = self._where
        if where.kind == "hub":
            hubs = [hub for hub in list_hubs(unsaved=True) if hub.name == where.name]
            self._journal = next((hub.journal for hub in hubs if hub.journal), self._journal)
            return hubs
        # A journal may have appeared at a path that held nothing at first.
        if where.kind == "nats" or locate(Path(where.name)).kind != "journal":
            return []
        self._journal = folder = os.path.realpath(where.name)
        hubs = list_hubs(unsaved=True)
        return [hub for hub in hubs if hub.journal and os.path.realpath(hub.journal) == folder]

    def _consumers(self) -> list[ConsumerInfo]:
        try:
            return list_consumers(self._journal) if self._journal else []
        except OSError as error:
            # The other metrics matter most when something is wrong, so the scrape goes on.
            if str(error) != self._complaint:
                _logger.warning("cannot show the lag of consumers: %s", error)
            self._complaint = str(error)
            return []


def _gauges(
    role: str, done: str, lags: Mapping[str, ReaderInfo | ConsumerInfo]
) -> tuple[Metric, Metric]:
    name, rest = f"pyobserver_{role}_lag", f"that a {role} has not {done}."
    events = GaugeMetricFamily(f"{name}_events", f"Events {rest}", labels=[role])
    seconds = GaugeMetricFamily(f"{name}_seconds", f"Age of the oldest event {rest}", labels=[role])
    for label, lag in lags.items():
        if lag.events_behind is not None and lag.seconds_behind is not None:
            events.add_metric([label], lag.events_behind)
            seconds.add_metric([label], lag.seconds_behind)
    return events, seconds
