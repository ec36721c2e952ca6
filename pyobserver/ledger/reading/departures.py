"""Finds the producers of a ledger that are gone, by what writing/presence.py leaves beside it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from pyobserver._signals import suppress_own
from pyobserver.events import jsontext
from pyobserver.ledger.debts import debts_in
from pyobserver.ledger.names import ENDED_FILE, EVENTS_FILE, LOCK_PATTERN

_LOOK_INTERVAL_S = 0.2


class Departures:
    """Tracks the producers that are gone.

    One that `look` finds may still have unread rows, so `take` returns it only after `confirm`.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._known: set[str] = set()
        self._found: list[str] = []
        self._confirmed: list[str] = []
        self._ended_bytes = 0
        self._due = 0.0

    def look(self, *, is_urgent: bool) -> None:
        if not is_urgent and time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _LOOK_INTERVAL_S
        if (folder := self._folder()) is None:
            return
        # Look at the lock files first. A writer that closes meanwhile adds itself to the list of
        # ended producers and then removes its lock, so it is still found.
        for source in (self._dead, self._ended):
            with suppress_own(OSError):
                for producer in source(folder):
                    if producer not in self._known:
                        self._known.add(producer)
                        self._found.append(producer)

    def confirm(self) -> None:
        """Call this once all rows written before the last `look` have been received."""
        self._confirmed += self._found
        self._found.clear()

    def take(self) -> list[str]:
        taken, self._confirmed = self._confirmed, []
        return taken

    def debt(self) -> int:
        """How many events writers lost in closing on a full disk, and no row reports yet."""
        folder = self._folder()
        return 0 if folder is None else sum(debts_in(folder).values())

    def _folder(self) -> str | None:
        """The ledger's folder, or None if the path is a rotated part or some other file.

        Such a file may lack a producer's last rows, so no end can be reported for it.
        """
        if os.path.isdir(self._path):
            return self._path
        folder, name = os.path.split(self._path)
        return (folder or ".") if name == EVENTS_FILE else None

    def _dead(self, folder: str) -> Iterator[str]:
        for lock in filter(None, map(LOCK_PATTERN.fullmatch, os.listdir(folder))):
            if lock["producer"] not in self._known and _is_abandoned(os.path.join(folder, lock[0])):
                yield lock["producer"]

    def _ended(self, folder: str) -> Iterator[str]:
        with open(os.path.join(folder, ENDED_FILE), "rb") as file:
            # The list may have been deleted and begun again.
            if os.fstat(file.fileno()).st_size < self._ended_bytes:
                self._ended_bytes = 0
            file.seek(self._ended_bytes)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                with contextlib.suppress(ValueError):
                    if line.strip() and isinstance(producer := jsontext.loads(line), str):
                        yield producer
                self._ended_bytes += len(line)


def _is_abandoned(lock_path: str) -> bool:
    with suppress_own(OSError), open(lock_path, "rb") as file:
        if file.read(32) == b"%d" % os.fstat(file.fileno()).st_ino:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False
