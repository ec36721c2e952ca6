"""One reading of a source, folded into the table of runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyobserver as po
from pyobserver.integrations.web.index import documents
from pyobserver.integrations.web.index.database import (
    ENDED,
    ENDED_IN_PREVIEW,
    OPEN,
    OPEN_IN_PREVIEW,
)
from pyobserver.integrations.web.index.documents import RunNote, TurnNote
from pyobserver.integrations.web.index.run_table import RunTable
from pyobserver.runs import MAX_OPEN_RUNS, Prices, RunState, RunTracker, TurnState

# What the fold's objects take beside their text.
_DELTA_BYTES = 64
_EVENT_BYTES = 500
_BOUNDARIES = (po.RunStartContext, po.RunEndContext)


class Reading:
    """A run is written when it ends. Open runs are written by `sync`, when somebody asks.

    A preview begins in the middle of the source, so it leaves out runs whose start it has not seen.
    """

    def __init__(
        self,
        table: RunTable,
        prices: Prices | None,
        *,
        is_preview: bool = False,
        on_other: Callable[[po.ObservedEvent, str | None], object] | None = None,
    ) -> None:
        self._table, self._is_preview, self._on_other = table, is_preview, on_other
        self._ended: list[RunState] = []
        self.tracker = RunTracker(self._ended.append, max_open=MAX_OPEN_RUNS, prices=prices)
        self.open: dict[str, RunState] = {}
        """By key."""
        self._changed: set[RunState] = set()
        self.max_bytes: int | None = None
        """If set, the sizes of open runs are counted, and `write` keeps their sum below it."""
        self._bytes = 0

    def add(self, batch: list[po.ObservedEvent]) -> None:
        """`on_other` gets each event but a plain delta, with the key of its run."""
        add, text, thinking = self.tracker.add, po.TextDeltaContext, po.ThinkingDeltaContext
        for seen in batch:
            event: Any = seen.event
            if seen.missed:
                self._mark_gap(seen)
            run, part = add(seen)
            is_delta = type(event) is text or type(event) is thinking
            # Nearly all events are deltas that follow another, and those are only counted.
            turn = part.note if is_delta and part else None
            if run and turn and turn.is_streaming and not (seen.missed or seen.truncated):
                run.note.deltas += 1
                run.note.size += (size := _DELTA_BYTES + len(event.delta))
                self._bytes += size
                continue
            if run is not None:
                self._note(seen, run, part, is_delta)
            if self._on_other:
                self._on_other(seen, run.note.key if run else None)

    def _mark_gap(self, seen: po.ObservedEvent) -> None:
        """Nobody knows whose events were lost, so each open run of the producer gets a mark."""
        for run in self.tracker.runs_of(seen.producer):
            self._add_gap(run, seen)

    def _add_gap(self, run: RunState, seen: po.ObservedEvent) -> None:
        gap = {"at": documents.at(seen.time_ns), "missed": seen.missed, "turn": run.note.turn}
        run.note.gaps.append(gap)
        self._count_change(run, _EVENT_BYTES)

    def _note(self, seen: po.ObservedEvent, run: RunState, part: object, is_delta: bool) -> None:
        if (note := run.note) is None:
            note = run.note = RunNote(self._new_key(seen))
            self.open[note.key] = run
            if seen.missed and run.missed:
                self._add_gap(run, seen)
        if type(part) is TurnState:
            turn = part.note = part.note or TurnNote(seen.time_ns)
            turn.is_streaming, note.turn = is_delta, part.index
            if type(seen.event) is po.TurnEndContext:
                turn.ended_ns = seen.time_ns
        is_unfolded = part is None and type(seen.event) not in _BOUNDARIES
        if is_unfolded or seen.truncated:
            note.notes.append((seen.turn, documents.note_of(seen, with_data=is_unfolded)))
        self._count_change(run, (self.max_bytes and _EVENT_BYTES + 2 * len(seen.to_json())) or 0)

    def _count_change(self, run: RunState, size: int) -> None:
        run.note.changes += 1
        run.note.size += size
        self._bytes += size
        self._changed.add(run)

    def _new_key(self, first: po.ObservedEvent) -> str:
        key = plain = documents.run_key(first)
        # A file may hold the same rows twice, and `stats` counts such a run twice.
        copies = 1
        while key in self.open or (not self._is_preview and self._table.rank(key) == ENDED):
            key = f"{plain}-{(copies := copies + 1)}"
        return key

    @property
    def is_too_large(self) -> bool:
        return self.max_bytes is not None and self._bytes > self.max_bytes

    def write(self) -> None:
        """Write the runs that have ended. If memory is short, the largest lose their text first."""
        if self.is_too_large:
            for run in sorted(self.open.values(), key=lambda run: -run.note.size):
                if 2 * self._bytes > (self.max_bytes or 0):
                    self._shed(run)
        ended, self._ended[:] = list(self._ended), []
        for run in ended:
            self.open.pop(run.note.key)
            self._changed.discard(run)
            self._bytes -= run.note.size
        self._put(ended, ENDED_IN_PREVIEW if self._is_preview else ENDED)

    def _shed(self, run: RunState) -> None:
        note, whole = run.note, documents.contents_of(run)
        self.tracker.shed(run)
        note.shed, note.notes, note.gaps = None, [], []
        left = documents.contents_of(run)
        note.shed = whole | {n: whole[n] - left[n] for n in ("turns", "calls", "failed_calls")}
        self._count_change(run, -note.size)

    def sync(self) -> None:
        changed, self._changed = self._changed, set()
        self._put(list(changed), OPEN_IN_PREVIEW if self._is_preview else OPEN)

    def touch_all(self) -> None:
        """Have `sync` write every open run again."""
        self._changed.update(self.open.values())

    def _put(self, runs: list[RunState], rank: int) -> None:
        for run in runs:
            if not (self._is_preview and run.started_ns is None):
                self._table.put(run, rank)
