"""When a bridge that is a consumer commits, and how far."""

from __future__ import annotations

import collections
import time
from collections.abc import Set

from pyobserver import EventReader, HubError
from pyobserver.cli.terminal import say

_INTERVAL_S = 0.25


class Commits:
    """A failed commit gets only a notice: it causes repeats after a restart, but no loss."""

    def __init__(self, reader: EventReader) -> None:
        self._reader = reader
        self._due = 0.0
        self._complaint = ""

    def is_due(self) -> bool:
        if is_due := time.monotonic() >= self._due:
            self._due = time.monotonic() + _INTERVAL_S
        return is_due

    def commit(self, cursor: str | None = None) -> None:
        try:
            self._reader.commit(cursor)
        except HubError as error:
            if (complaint := error.strerror or str(error)) != self._complaint:
                say(f"{complaint}; going on without a commit")
            self._complaint = complaint
        else:
            self._complaint = ""


class SafePlace:
    """Finds the cursors from which a restart would lose no span.

    A cursor is safe once every span that was open there has ended, and all spans that had ended by
    then are exported. So the place advances even if some span is always open.
    """

    def __init__(self) -> None:
        self._ending: tuple[str, Set[object]] | None = None
        self._exporting: collections.deque[tuple[str, int]] = collections.deque()

    def advance(
        self, cursor: str, unfinished: Set[object], spans_ended: int, spans_exported: int
    ) -> str | None:
        """Take note of how things stand at `cursor`. Returns a cursor that has become safe."""
        if not unfinished:
            self._await_export(cursor, spans_ended)
            self._ending = None
        elif self._ending is None or self._ending[1].isdisjoint(unfinished):
            if self._ending:
                self._await_export(self._ending[0], spans_ended)
            self._ending = cursor, unfinished
        safe = None
        while self._exporting and self._exporting[0][1] <= spans_exported:
            safe = self._exporting.popleft()[0]
        return safe

    def _await_export(self, cursor: str, spans_ended: int) -> None:
        # One entry for each count keeps the queue short over an outage of any length.
        if self._exporting and self._exporting[-1][1] == spans_ended:
            self._exporting.pop()
        self._exporting.append((cursor, spans_ended))
