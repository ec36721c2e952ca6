"""Refuses a file or a pipe that is not a ledger with one error, not a warning for each line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pyobserver
from pyobserver import HubClosed, LedgerError, ObservedEvent
from pyobserver.cli.errors import UserError
from pyobserver.cli.terminal import say

STDIN = "/dev/stdin"

_MAX_LINES_BEFORE_A_ROW = 10_000
_MAX_TOLD_LINES = 100


class _Probe:
    """Reads a ledger, and reports no damage until a valid row has shown that it is a ledger."""

    def __init__(self, path: str, **filters: Any) -> None:
        self._name = "standard input" if path == STDIN else path
        self._reader = pyobserver.read_ledger(path, on_damage=self._note, **filters)
        self._untold: list[LedgerError] = []

    def _note(self, fault: LedgerError) -> None:
        if self._reader.damaged <= _MAX_TOLD_LINES:
            self._untold.append(fault)
        if self._reader.damaged == _MAX_LINES_BEFORE_A_ROW:
            self._require_a_row()

    def _require_a_row(self, allowed_faults: int = 0) -> None:
        if not self._reader.rows_read and self._reader.damaged > allowed_faults:
            cause = self._untold[0]
            raise UserError(f"{self._name} is no ledger, as no line of it is a row: {cause}")

    def check(self, allowed_faults: int) -> None:
        with self._reader:
            next(self._reader, None)
            self._require_a_row(allowed_faults)


def require_a_row(path: str, follow: bool) -> None:
    """Check a file or a folder, which can be read again afterwards."""
    with contextlib.suppress(FileNotFoundError):
        # With `follow`, one bad line is allowed, since the first row may be half written.
        _Probe(path).check(allowed_faults=1 if follow else 0)


class PipedLedger(_Probe):
    """Stands in for a `LedgerReader`.

    A pipe can be read only once, so it is checked as it is read.
    """

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)

    def __iter__(self) -> Iterator[ObservedEvent]:
        with contextlib.suppress(HubClosed):
            while True:
                yield from self.recv_batch(timeout=1)

    def recv_batch(
        self, max_events: int = 4096, timeout: float | None = None
    ) -> list[ObservedEvent]:
        try:
            batch = self._reader.recv_batch(max_events, timeout)
        except HubClosed:
            self._require_a_row()
            self._tell_damage()
            if self._reader.damaged > _MAX_TOLD_LINES:
                say(f"{self._name} has {self._reader.damaged} damaged lines in all")
            raise
        self._tell_damage()
        return batch

    def _tell_damage(self) -> None:
        while self._untold and self._reader.rows_read:
            fault = self._untold.pop(0)
            say(f"{fault} (line {fault.line} is skipped)")
