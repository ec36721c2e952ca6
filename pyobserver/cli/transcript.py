"""Prints events: as a transcript for people, or as ledger rows."""

from __future__ import annotations

import os
import secrets
import sys
import time
from dataclasses import dataclass, field

import pyobserver as po
from pyobserver.cli import terminal
from pyobserver.cli.describe import Line, describe
from pyobserver.cli.formats import counted, short_id, utc_clock

VALUE_CHARS = 200

_INDENT = "\n" + " " * 34
_HOLD_S = 1.0
_HOLD_CHARS = 2000
_MAX_RUNS = 4096


class Rows:
    def show(self, seen: po.ObservedEvent) -> None:
        sys.stdout.write(terminal.harmless_json(seen.to_json()) + "\n")

    def show_loss(self, count: int) -> None:
        """Report a loss that is in no row's `missed`."""
        terminal.say(f"missed {counted(count, 'event')}")

    def pause(self) -> None:
        terminal.flush()

    def end(self) -> None:
        sys.stdout.flush()


class LedgerRows(Rows):
    """Rows that may be kept as a ledger, so each loss gets a row too, as in a ledger."""

    def show_loss(self, count: int) -> None:
        super().show_loss(count)
        notice = po.CustomContext("pyobserver.missed", {"count": count})
        producer = f"{os.getpid()}-{secrets.token_hex(6)}"
        self.show(po.ObservedEvent(notice, producer, 1, time.time_ns(), missed=count))


@dataclass
class _Passage:
    """Deltas of one run and kind that belong on one line."""

    run_id: str
    label: str
    turn: int
    time_ns: int
    pieces: list[str] = field(default_factory=list)
    chars: int = 0
    since: float = field(default_factory=time.monotonic)


class Transcript:
    """One run's text streams onto the last line. Other runs' text is held for up to a second.

    Runs that stream at once would otherwise take a line for each token. Each run keeps its order.
    """

    def __init__(self, colour: bool, limit: int | None = VALUE_CHARS) -> None:
        self._paint = terminal.paint if colour else lambda text, style: text
        self._limit = limit
        self._open: _Passage | None = None
        self._held: dict[str, _Passage] = {}
        self._streamed: dict[tuple[str, int], None] = {}

    def show(self, seen: po.ObservedEvent) -> None:
        event = seen.event
        if seen.missed:
            self.show_loss(seen.missed, seen.time_ns, f" of the producer {seen.producer}")
        if isinstance(event, po.TextDeltaContext):
            self._stream(seen, "text", event.turn, event.delta)
        elif isinstance(event, po.ThinkingDeltaContext):
            self._stream(seen, "thinking", event.turn, event.delta)
        else:
            if isinstance(event, po.ResponseContext):
                self._show_unless_streamed(seen, event)
            elif isinstance(event, po.AttemptResetContext):
                # The next attempt may not stream, and then only its response has the text.
                self._streamed.pop((seen.run_id, event.turn), None)
            self._line(seen.time_ns, seen.run_id, describe(event, self._limit))
        if seen.truncated:
            notice = Line("cut", "that event was truncated on its way", "yellow")
            self._line(seen.time_ns, seen.run_id, notice)

    def show_loss(self, count: int, time_ns: int | None = None, whose: str = "") -> None:
        self._release_all()
        notice = Line("missed", counted(count, "event") + whose, "red")
        self._line(time.time_ns() if time_ns is None else time_ns, "", notice)

    def pause(self) -> None:
        if self._held and time.monotonic() - next(iter(self._held.values())).since > _HOLD_S:
            self._release_all()
        terminal.flush()

    def end(self) -> None:
        self._release_all()
        self._end_line()
        sys.stdout.flush()

    def _show_unless_streamed(self, seen: po.ObservedEvent, response: po.ResponseContext) -> None:
        key = seen.run_id, response.turn
        if key not in self._streamed:
            self._stream(seen, "thinking", response.turn, str(response.thinking or ""))
            self._stream(seen, "text", response.turn, str(response.text or ""))
        self._streamed.pop(key, None)

    def _stream(self, seen: po.ObservedEvent, label: str, turn: int, delta: str) -> None:
        if not delta:
            return
        run_id = seen.run_id
        is_open = self._open is not None and self._open.run_id == run_id
        passage = self._open if is_open else self._held.get(run_id)
        if passage is None or passage.label != label or passage.turn != turn:
            self._release(run_id)
            passage = self._held[run_id] = _Passage(run_id, label, turn, seen.time_ns)
            self._streamed[run_id, turn] = None
            if len(self._streamed) > _MAX_RUNS:
                del self._streamed[next(iter(self._streamed))]
        if passage is self._open:
            self._write_text(passage, delta)
            return
        passage.pieces.append(delta)
        passage.chars += len(delta)
        if len(self._held) > _MAX_RUNS:
            self._release_all()
        elif self._open is None or self._open.run_id == run_id or passage.chars > _HOLD_CHARS:
            self._release(run_id)

    def _release(self, run_id: str) -> None:
        if passage := self._held.pop(run_id, None):
            self._begin_line(passage.time_ns, run_id, passage.label, "dim")
            self._open = passage
            self._write_text(passage, "".join(passage.pieces))

    def _release_all(self) -> None:
        for run_id in list(self._held):
            self._release(run_id)

    def _write_text(self, passage: _Passage, text: str) -> None:
        # Further lines are indented, so that a model's text cannot pass for a line of ours.
        text = terminal.harmless_lines(text).replace("\n", _INDENT)
        sys.stdout.write(self._paint(text, "dim" if passage.label == "thinking" else ""))

    def _line(self, time_ns: int, run_id: str, line: Line) -> None:
        self._release(run_id)
        self._begin_line(time_ns, run_id, line.label, line.style)
        sys.stdout.write(self._paint(terminal.harmless(line.text), line.style) + "\n")

    def _begin_line(self, time_ns: int, run_id: str, label: str, style: str) -> None:
        self._end_line()
        where = self._paint(f"{utc_clock(time_ns)} {terminal.harmless(short_id(run_id)):8}", "dim")
        sys.stdout.write(f"{where}  {self._paint(f'{terminal.harmless(label):9}', style)} ")

    def _end_line(self) -> None:
        if self._open is not None:
            self._open = None
            sys.stdout.write("\n")


class Printer(po.EventObserver):
    """Prints each event at once."""

    def __init__(self, output: Rows | Transcript) -> None:
        self._output = output

    def on_event(self, seen: po.ObservedEvent, /) -> None:
        self._output.show(seen)
        self._output.pause()

    def close(self) -> None:
        self._output.end()
