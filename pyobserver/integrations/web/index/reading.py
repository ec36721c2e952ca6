"""One reading of a source, folded into the table of runs."""

from __future__ import annotations

import itertools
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
from pyobserver.integrations.web.index.documents import Data, RunNote, TurnNote
from pyobserver.integrations.web.index.run_table import RunTable
from pyobserver.runs import MAX_OPEN_RUNS, Prices, RunState, RunTracker, TurnState
from pyobserver.runs.internal import FirstTokens, preview, shed

# What the fold's objects take beside their text.
_DELTA_BYTES = 64
_EVENT_BYTES = 500
# Progress is looked for among this many of a run's newest calls, and is else a note.
_CALLS_WITH_PROGRESS = 256
_BOUNDARIES = (po.RunStartContext, po.RunEndContext)


def _take_progress(seen: po.ObservedEvent, run: RunState) -> bool:
    """Whether it is the progress of one of the run's calls, of which only the latest is kept."""
    event = seen.event
    if type(event) is po.UserEventContext and isinstance(event.event, po.Progress):
        for call in itertools.islice(reversed(run.calls), _CALLS_WITH_PROGRESS):
            if call.call_id == event.call_id:
                run.note.progress[call] = preview(event.event.text, None)
                return True
    return False


class Reading:
    """A run is written when it ends. Open runs are written by `sync`, when somebody asks.

    A preview begins in the middle of the source, so it leaves out runs whose start it has not seen.
    """

    def __init__(
        self,
        table: RunTable,
        prices: Prices | None,
        max_bytes: int,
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
        self._late: dict[str, list[Data]] = {}
        """The notes of events that came after the end of their run, by its key."""
        self._max_bytes, self._bytes = max_bytes, 0
        self.changes = 0
        """It rises with each event, except a delta that follows another."""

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
                turn.last_ns = seen.time_ns
                run.note.deltas += 1
                run.note.size += (size := _DELTA_BYTES + len(event.delta))
                self._bytes += size
                continue
            self.changes += 1
            if run is not None:
                self._note(seen, run, part, is_delta)
            if self._on_other:
                self._on_other(seen, run.note.key if run else self._note_late(seen))

    def _note_late(self, seen: po.ObservedEvent) -> str | None:
        """A tool or a bill may outlast its run. Returns the key of that run, if it is held."""
        if not seen.run_id:
            return None
        unwritten = (run.note.key for run in reversed(self._ended) if run.id == seen.run_id)
        if key := next(unwritten, None) or self._table.latest_ended(seen.run_id):
            self._late.setdefault(key, []).append(documents.note_of(seen, with_data=True))
        return key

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
            note = run.note = RunNote(self._new_key(seen), seen.time_ns)
            self.open[note.key] = run
            if seen.missed and run.missed:
                self._add_gap(run, seen)
        note.last_ns, kind = max(note.last_ns, seen.time_ns), type(seen.event)
        if type(part) is TurnState:
            turn = part.note = part.note or TurnNote(seen.time_ns, seen.time_ns)
            turn.is_streaming, turn.last_ns, note.turn = is_delta, seen.time_ns, part.index
            if kind is po.TurnEndContext:
                turn.ended_ns = seen.time_ns
            if is_delta:
                note.first_tokens.begin_reply(part)
            elif kind in FirstTokens.ENDINGS:
                note.first_tokens.end_reply(seen.event, part)
        is_unfolded = part is None and kind not in _BOUNDARIES and not _take_progress(seen, run)
        if is_unfolded or seen.truncated:
            note.notes.append((seen.turn, documents.note_of(seen, with_data=is_unfolded)))
        self._count_change(run, _EVENT_BYTES + 2 * len(seen.to_json()))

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
        return self._bytes > self._max_bytes

    def write(self, *, has_room: bool) -> None:
        """Write the runs that have ended. If memory is short, the largest lose their text.

        If the database `has_room`, that never happens to a run which is about to be written.
        """
        if not has_room:
            self._make_room()
        ended, self._ended[:] = list(self._ended), []
        late, self._late = self._late, {}
        for run in ended:
            self.open.pop(run.note.key)
            self._changed.discard(run)
            self._bytes -= run.note.size
        self._make_room()
        self._put(ended, ENDED_IN_PREVIEW if self._is_preview else ENDED)
        for key, notes in late.items():
            self._table.add_late_notes(key, notes)

    def _make_room(self) -> None:
        if self.is_too_large:
            for run in sorted(self.open.values(), key=lambda run: -run.note.size):
                if 2 * self._bytes > self._max_bytes:
                    self._shed(run)

    def _shed(self, run: RunState) -> None:
        note, whole = run.note, documents.contents_of(run)
        shed(self.tracker, run)
        note.shed, note.notes, note.gaps, note.progress = None, [], [], {}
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
