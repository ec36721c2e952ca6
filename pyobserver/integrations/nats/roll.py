"""Notices the producers that went while no bridge was watching, whose rings are gone with them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
import time
from pathlib import Path

from pyobserver import ObservedEvent, ProducerLostContext, list_hubs
from pyobserver.integrations.nats import store, wire
from pyobserver.integrations.nats.link import Link


def _this_folder_of_hubs() -> str:
    """The same after a restart or a reboot, and another on each machine."""
    machine = b""
    with contextlib.suppress(OSError):
        machine = Path("/etc/machine-id").read_bytes()
    place = socket.gethostname(), machine, os.geteuid(), os.environ.get("PYOBSERVER_DIR")
    return hashlib.sha256(ascii(place).encode()).hexdigest()[:32]


class Roll:
    """The producers of the local hub `hub`, as the server last heard of them."""

    def __init__(self, link: Link, name: str, hub: str) -> None:
        self._link, self._hub = link, hub
        place = f"{_this_folder_of_hubs()}.{wire.name_token(hub)}"
        self._key = f"{wire.name_token(name)}.bridge.{place}"
        saved = link.run(functools.partial(store.load, key=self._key))
        self._saved: dict[str, int] = dict(saved["producers"]) if saved else {}

    def _present(self) -> dict[str, int]:
        hubs = [hub for hub in list_hubs() if hub.name == self._hub]
        return {one.producer: one.pid for hub in hubs for one in hub.producers}

    def vanished(self) -> list[ObservedEvent]:
        """A `producer.lost` for each that the last bridge was reading, and that is gone."""
        present = self._present()
        return [
            ObservedEvent(ProducerLostContext(pid), producer, 0, time.time_ns())
            for producer, pid in self._saved.items()
            if producer not in present
        ]

    def update(self, patience_s: float | None) -> None:
        """Call it once all that the hub had is stored."""
        if (present := self._present()) != self._saved:
            document = {"producers": list(present.items())}
            save = functools.partial(store.save, key=self._key, document=document)
            self._link.run(save, patience_s)
            self._saved = present
