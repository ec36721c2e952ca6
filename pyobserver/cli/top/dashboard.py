"""The screen of `top`. Users' text enters only as `Text` objects, which are never markup."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widgets import DataTable, Footer, Sparkline, Static

from pyobserver.cli.describe import OUTCOME_STYLES, RUN_STYLES, RUN_WORDS, verdict_style
from pyobserver.cli.formats import amount, duration, preview, short_id
from pyobserver.cli.sources import Source
from pyobserver.cli.terminal import harmless, harmless_lines
from pyobserver.cli.top.board import Board, Producer, Run
from pyobserver.cli.top.feed import BoardFeed
from pyobserver.cli.top.processes import Load, Processes
from pyobserver.runs import CallState

# Drawing the tables costs more than reading a busy hub, and holds the GIL against the reader.
_REFRESH_S = 1.0
_SHOWN_RUNS = 100
_SHOWN_CALLS = 30
_STATE_STYLES = {"live": "green", "lost": "red"}
_PRODUCER_COLUMNS = {"pid": 7, "state": 5, "CPU": 5, "memory": 9, "events": 11, "missed": 11}
_RUN_COLUMNS = {"run": 8, "state": 9, "turn": 4, "tokens": 9, "first token": 11}
_CALL_COLUMNS = {"run": 8, "tool": 14, "verdict": 9, "outcome": 10, "time": 8}
_FIGURES = {"CPU", "memory", "events", "missed", "turn", "tokens", "first token", "time"}

Rows = dict[str, Sequence[Text]]


def _cell(text: str, style: str = "") -> Text:
    return Text(harmless(preview(text, 80)), style, overflow="ellipsis")


def _figure(text: str, style: str = "") -> Text:
    return Text(text, style, justify="right", overflow="ellipsis")


class Table(DataTable[Text]):
    """A table that updates only changed cells and has fixed widths, since measuring is slow."""

    def __init__(self, title: str, widths: dict[str, int]) -> None:
        super().__init__(id=title.replace(" ", "-"), cursor_type="row", show_cursor=False)
        self.border_title = title
        self._widths = widths
        self._shown: Rows = {}

    def on_mount(self) -> None:
        for title, width in self._widths.items():
            self.add_column(_figure(title) if title in _FIGURES else title, width=width, key=title)

    @property
    def chosen(self) -> str | None:
        return list(self._shown)[self.cursor_row] if self._shown else None

    def show(self, rows: Rows, *, keep: str | None = None) -> None:
        """The cursor stays with the row `keep`, wherever that now is."""
        before, self._shown = list(self._shown.values()), rows
        for place, cells in enumerate(rows.values()):
            if place >= len(before):
                self.add_row(*cells, key=str(place))
                continue
            for title, old, new in zip(self._widths, before[place], cells, strict=True):
                if new != old:
                    self.update_cell(str(place), title, new)
        for place in range(len(rows), len(before)):
            self.remove_row(str(place))
        with self.prevent(DataTable.RowHighlighted):
            self.move_cursor(row=list(rows).index(keep) if keep in rows else 0, scroll=False)


class Dashboard(App[None]):
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#runs"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (32, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q,ctrl+c", "quit", "quit", key_display="q", priority=True),
        Binding("n", "newest", "follow the newest run"),
        Binding("tab", "focus_next", "next pane", priority=True),
    ]

    def __init__(self, source: Source, feed: BoardFeed) -> None:
        super().__init__()
        self._source, self._feed = source, feed
        self._processes = Processes(source.name) if source.kind == "hub" else None
        self._chosen_run: str | None = None
        self._summary, self._rates = Static(id="summary"), Sparkline(id="rates")
        self._stream, self._stream_pane = Static(id="stream"), VerticalScroll(id="stream-pane")
        self._runs = Table("runs", _RUN_COLUMNS)
        self._producers = Table("producers", _PRODUCER_COLUMNS)
        self._calls = Table("tool calls", _CALL_COLUMNS)

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self._rates
        with Horizontal():
            with Vertical():
                yield self._producers
                yield self._runs
            with Vertical():
                with self._stream_pane:
                    yield self._stream
                yield self._calls
        yield Footer()

    def on_mount(self) -> None:
        self._runs.show_cursor = True
        self._runs.border_subtitle = "↑ ↓ choose"
        self._stream_pane.anchor()
        self.call_after_refresh(self.redraw)
        self.set_interval(_REFRESH_S, self.redraw)

    def on_data_table_row_highlighted(self) -> None:
        # The top row is highlighted from the start, which does not mean that the user chose it.
        if self._runs.cursor_row or self._chosen_run is not None:
            self._choose(self._runs.chosen)

    def on_data_table_row_selected(self) -> None:
        self._choose(self._runs.chosen)

    def action_newest(self) -> None:
        self._chosen_run = None
        self._runs.move_cursor(row=0)
        self.redraw()

    def _choose(self, run_id: str | None) -> None:
        if run_id != self._chosen_run:
            self._chosen_run = run_id
            self._stream_pane.anchor()
            with self._feed.board() as board:
                self._show_stream(board.runs.get(run_id or ""))

    def redraw(self) -> None:
        # Without a SIGHUP, as under nohup, Textual would spin for ever on a terminal that is gone.
        if self._feed.error is not None or not (self.is_headless or os.isatty(0)):
            self.exit()
        # A key may have moved the cursor, with its message still on the way.
        if self._runs.cursor_row:
            self._choose(self._runs.chosen)
        loads = self._processes.look() if self._processes else {}
        with self._feed.board() as board:
            runs = board.newest_runs(_SHOWN_RUNS)
            chosen = None if self._chosen_run is None else board.runs.get(self._chosen_run)
            if chosen is None:
                self._chosen_run = None
            elif all(run is not chosen for run in runs):
                runs.append(chosen)
            run_rows: Rows = {run.id: _run_row(run) for run in runs}
            calls = list(reversed(board.calls))[:_SHOWN_CALLS]
            call_rows: Rows = {str(place): _call_row(*call) for place, call in enumerate(calls)}
            producer_rows: Rows = {
                name: _producer_row(name, board.producers.get(name, Producer()), loads)
                for name in [*loads, *reversed(board.producers)]
            }
            self._show_summary(board)
            self._show_stream(chosen or next(iter(runs), None))
        self._runs.show(run_rows, keep=self._chosen_run)
        self._producers.show(producer_rows)
        self._calls.show(call_rows)

    def _show_summary(self, board: Board) -> None:
        rates = board.token_rates(is_live=not self._source.is_path)
        self._rates.data = rates
        self._rates.border_title = f"{rates[-1]:,} tokens/s"
        self._rates.border_subtitle = f"last {len(rates)} s, peak {max(rates):,}"
        ended = " (ended)" if self._feed.has_ended else ""
        self._summary.border_title = _cell(f"{self._source.kind} {self._source}{ended}")
        summary = _summary(board)
        if notice := self._feed.notice.text:
            summary.append(f"\n{harmless(preview(notice, 200))}", "yellow")
        self._summary.update(summary)

    def _show_stream(self, run: Run | None) -> None:
        self._stream_pane.border_title = _cell(f"run {run.id or '-'}" if run else "stream")
        lines = [
            Text(f"{harmless(label):9} {harmless(text)}", style)
            if label
            else Text(harmless_lines(text), style)
            for label, text, style in (run.pieces if run else [("", "waiting for events", "dim")])
        ]
        if (stream := Text("\n").join(lines)) != self._stream.content:
            self._stream.update(stream)


def _summary(board: Board) -> Text:
    live = sum(run.state.outcome == "running" and bool(run.id) for run in board.runs.values())
    waits = [run.first_token_ms for run in board.runs.values() if run.first_token_ms is not None]
    p50, p99 = np.percentile(waits, [50, 99]) if waits else (None, None)
    missed = board.missed + board.orphaned
    lost = board.lost_producers
    return Text.assemble(
        (f"missed {missed:,}", "bold red" if missed else "green"),
        (f"   lost producers {lost:,}" if lost else "", "bold red"),
        (f"   damaged lines {board.damaged:,}" if board.damaged else "", "bold red"),
        f"   events {board.events:,}   runs {board.run_count:,} ({live:,} live)",
        f"   first token p50 {duration(p50)}, p99 {duration(p99)}\n",
        f"tool calls {board.call_count:,}   errors {board.tool_errors:,}",
        *(_cell(f"   {name} {n:,}", verdict_style(name)) for name, n in board.verdicts.items()),
    )


def _run_row(run: Run) -> list[Text]:
    figures = amount(run.turn), amount(run.tokens), duration(run.first_token_ms)
    outcome = run.state.outcome
    state = _cell(RUN_WORDS.get(outcome, outcome), RUN_STYLES[outcome].replace("bold", "dim"))
    return [_cell(short_id(run.id)), state, *map(_figure, figures)]


def _call_row(run_id: str, call: CallState) -> list[Text]:
    outcome = _cell(call.outcome, OUTCOME_STYLES[call.outcome])
    ruling = str(call.rulings[-1].verdict) if call.decisions else ""
    verdict = _cell(ruling.replace("confirmation_requested", "asking") or "-")
    verdict.stylize(verdict_style(ruling) if ruling else "dim")
    took = _figure(duration(call.duration_ms))
    return [_cell(short_id(run_id)), _cell(call.tool), verdict, outcome, took]


def _producer_row(name: str, producer: Producer, loads: dict[str, Load | None]) -> list[Text]:
    state = "lost" if producer.is_lost else "live" if name in loads else "-"
    percent, memory_bytes = loads.get(name) or (None, None)
    return [
        _cell(name.partition("-")[0]),
        _cell(state, _STATE_STYLES.get(state, "dim")),
        _figure("-" if percent is None else f"{percent:.0f}%"),
        _figure("-" if memory_bytes is None else f"{memory_bytes / 1e6:,.0f} MB"),
        _figure(amount(producer.events)),
        _figure(amount(producer.missed), "red" if producer.missed else ""),
    ]
