"""The CPU and memory of the processes that publish into a hub."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import psutil

from pyobserver import list_hubs


class Load(NamedTuple):
    """`cpu_percent` is of one core, and None at the first look."""

    cpu_percent: float | None
    memory_bytes: int


class Processes:
    """Looks up only live producers, since the pid in a relayed event may have been reused."""

    def __init__(self, hub_name: str) -> None:
        self._hub_name = hub_name
        self._known: dict[str, psutil.Process] = {}

    def look(self) -> dict[str, Load | None]:
        """Each live producer, with its load since the last look if that can be read."""
        hubs = [hub for hub in list_hubs() if hub.name == self._hub_name]
        pids = {p.producer: p.pid for hub in hubs for p in hub.producers if p.state == "live"}
        loads: dict[str, Load | None] = dict.fromkeys(pids)
        known, self._known = self._known, {}
        for name, pid in pids.items():
            with contextlib.suppress(psutil.Error):
                process = self._known[name] = known.get(name) or psutil.Process(pid)
                percent = process.cpu_percent()
                loads[name] = Load(percent if name in known else None, process.memory_info().rss)
        return loads
