"""Notices the producers that went while no bridge was watching, whose rings are gone with them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import hashlib
import os
import socket
import time
from pathlib import Path

from pyobserver import ObservedEvent, ProducerLostContext, list_hubs
from pyobserver.integrations.nats import store, wire
from pyobserver.integrations.nats.connection import Connection
from pyobserver.integrations.nats.link import Link, Work


def _this_folder_of_hubs() -> str:
    """An id for this machine's folder of hubs, which stays the same over restarts and reboots."""
    machine = b""
    with contextlib.suppress(OSError):
        machine = Path("/etc/machine-id").read_bytes()
    place = socket.gethostname(), machine, os.geteuid(), os.environ.get("PYOBSERVER_DIR")
    return hashlib.sha256(ascii(place).encode()).hexdigest()[:32]


class Roll:
    """The producers of the local hub `hub`, as the server last heard of them."""

    def __init__(self, link: Link, name: str, hub: str) -> None:
        self._link, self._name, self._hub = link, name, hub
        self._saving: concurrent.futures.Future[None] | None = None
        place = f"{_this_folder_of_hubs()}.{wire.name_token(hub)}"
        self._key = f"{wire.name_token(name)}.bridge.{place}"
        saved = link.run(functools.partial(store.load, key=self._key))
        self._saved: dict[str, int] = dict(saved["producers"]) if saved else {}

    def _present(self) -> dict[str, int]:
        hubs = [hub for hub in list_hubs() if hub.name == self._hub]
        return {one.producer: one.pid for hub in hubs for one in hub.producers}

    def vanished(self) -> list[ObservedEvent]:
        """A `producer.lost` for each producer that the last bridge was reading and that is gone."""
        present = self._present()
        return [
            ObservedEvent(ProducerLostContext(pid), producer, 0, time.time_ns())
            for producer, pid in self._saved.items()
            if producer not in present
        ]

    def update(self) -> None:
        """Start to save who is present. Call it only when all events read so far are stored.

        It does not wait, since the bucket's server may be down while the stream's is up.
        Raises HubError if the server refused the last save.
        """
        if self._saving is not None:
            if not self._saving.done():
                return
            self._saving.result()
        if (present := self._present()) != self._saved:
            self._saving = self._link.submit(self._link.insist(self._saver(present)))

    def close(self) -> None:
        """Save who is present, and wait for that. Raises HubError if it cannot be done in time."""
        is_unsure = self._saving is not None and self._saving.cancel()
        if (present := self._present()) != self._saved or is_unsure:
            self._link.submit(self._link.conclude(self._saver(present))).result()

    def _saver(self, present: dict[str, int]) -> Work[None]:
        async def save(connection: Connection) -> None:
            await store.save(connection, self._name, self._key, {"producers": [*present.items()]})
            self._saved = present

        return save
