"""Refuses a file or a pipe that is no ledger at once, and not with a warning for each line."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator

import pyobserver
from pyobserver import LedgerError, ObservedEvent
from pyobserver.cli.errors import UserError
from pyobserver.cli.terminal import say

STDIN = "/dev/stdin"

_MAX_LINES_BEFORE_A_ROW = 10_000
_MAX_TOLD_LINES = 100


class _Probe:
    """Reads a ledger, and keeps quiet about its damage until a row has shown that it is one."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == STDIN else path
        self.reader = pyobserver.read_ledger(path, on_damage=self._note)
        self._untold: list[LedgerError] = []
        self._is_telling = False

    def first_row(self, allowed_faults: int = 0) -> ObservedEvent | None:
        first = next(self.reader, None)
        if first is None and self.reader.damaged > allowed_faults:
            raise self._refusal()
        return first

    def tell_damage(self) -> None:
        """That so far, and from now on."""
        self._is_telling = True
        for fault in self._untold:
            say(f"{fault} (line {fault.line} is skipped)")
        self._untold.clear()

    def _note(self, fault: LedgerError) -> None:
        if self.reader.damaged <= _MAX_TOLD_LINES:
            self._untold.append(fault)
        if self._is_telling:
            self.tell_damage()
        elif self.reader.damaged == _MAX_LINES_BEFORE_A_ROW:
            raise self._refusal()

    def _refusal(self) -> UserError:
        return UserError(f"{self.name} is no ledger, as no line of it is a row: {self._untold[0]}")


def require_a_row(path: str, follow: bool) -> None:
    """Check a file or a folder, which can be read again afterwards."""
    with contextlib.suppress(FileNotFoundError), (probe := _Probe(path)).reader:
        # A follower may have come while the first row is half written.
        probe.first_row(allowed_faults=1 if follow else 0)


class PipedLedger:
    """Stands in for a `LedgerReader`. A pipe can be read only once, so it is checked on the way.

    The filters are applied here, since a row that they leave out still shows it to be a ledger.
    """

    def __init__(self, path: str, kinds: Iterable[str] | None, run_id: str | None) -> None:
        self._probe = _Probe(path)
        self._kinds = None if kinds is None else frozenset(kinds)
        self._run_id = run_id
        self._passed_over: collections.Counter[str] = collections.Counter()
        self.orphaned = 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._probe.reader, name)

    def __iter__(self) -> Iterator[ObservedEvent]:
        probe = self._probe
        if (first := probe.first_row()) is None:
            return
        probe.tell_damage()
        rows = itertools.chain([first], probe.reader)
        yield from rows if self._kinds is None and self._run_id is None else self._chosen(rows)
        if probe.reader.damaged > _MAX_TOLD_LINES:
            say(f"{probe.name} has {probe.reader.damaged} damaged lines in all")

    def _chosen(self, rows: Iterable[ObservedEvent]) -> Iterator[ObservedEvent]:
        """The `missed` of a row that is left out rides on the next of its producer."""
        kinds, passed_over = self._kinds, self._passed_over
        for seen in rows:
            if (kinds is None or seen.kind in kinds) and self._run_id in (None, seen.run_id):
                if count := passed_over.pop(seen.producer, 0):
                    seen = seen.__replace__(missed=min(seen.missed + count, (1 << 63) - 1))
                yield seen
            elif seen.missed:
                passed_over[seen.producer] += seen.missed
        self.orphaned = passed_over.total()
