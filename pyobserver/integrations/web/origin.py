"""What can be found out about a source without reading its events."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from pyobserver import ConsumerInfo, HubInfo, ReaderInfo, list_consumers, list_hubs
from pyobserver.sources import Location, locate

_logger = logging.getLogger("pyobserver")

Lags = dict[str, ReaderInfo | ConsumerInfo]


class Origin:
    """It looks again at each call, since hubs come and go. None stands for an unknown source."""

    def __init__(self, source: str | os.PathLike[str] | Location | None) -> None:
        self.where = None if source is None else locate(source)
        # It outlasts the hub, since consumers go on falling behind while no producer is open.
        self._journal: str | None = None
        self._complaint = ""

    def hubs(self) -> list[HubInfo]:
        """The hub of that name, or those that write to the journal."""
        if (where := self.where) is None or where.kind == "nats":
            return []
        if where.kind == "hub":
            hubs = [hub for hub in list_hubs(unsaved=True) if hub.name == where.name]
            self._journal = next((hub.journal for hub in hubs if hub.journal), self._journal)
            return hubs
        # A journal may have appeared at a path that held nothing at first.
        if locate(Path(where.name)).kind != "journal":
            return []
        self._journal = folder = os.path.realpath(where.name)
        hubs = list_hubs(unsaved=True)
        return [hub for hub in hubs if hub.journal and os.path.realpath(hub.journal) == folder]

    def journal(self) -> str | None:
        """The folder of its journal, if it has one."""
        self.hubs()
        return self._journal

    def absent_hub(self) -> str | None:
        """Its name, if it is a hub that is not open."""
        where = self.where
        return where.name if where and where.kind == "hub" and not self.hubs() else None

    def is_stored(self) -> bool:
        """Whether its events are kept on a disk, unlike those of a ring or a pipe."""
        if (where := self.where) is None:
            return False
        if where.kind == "hub":
            return self.journal() is not None
        return where.kind == "nats" or os.path.isfile(where.name) or os.path.isdir(where.name)

    def lag(self) -> tuple[Lags, Lags, int]:
        """Its readers and its consumers by name, and how many rings wait to be saved."""
        hubs = self.hubs()
        readers: Lags = {one.reader: one for hub in hubs for one in hub.readers}
        unsaved = sum(one.state == "unsaved" for hub in hubs for one in hub.producers)
        return readers, {one.name: one for one in self._consumers()}, unsaved

    def _consumers(self) -> list[ConsumerInfo]:
        try:
            return list_consumers(self._journal) if self._journal else []
        except OSError as error:
            # The other figures matter most when something is wrong, so this is only logged.
            if str(error) != self._complaint:
                _logger.warning("cannot show the lag of consumers: %s", error)
            self._complaint = str(error)
            return []
