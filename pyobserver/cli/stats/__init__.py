"""Sum up SOURCE: runs, turns, tokens and cost by model, time to first token, gaps between tokens,
tool times and errors, and what was lost."""

from __future__ import annotations

import argparse
from typing import Any

from pyobserver.cli import options, reporting, terminal
from pyobserver.cli.formats import amount, counted, dollars, duration, table, tokens, total_cost
from pyobserver.cli.progress import progress
from pyobserver.cli.selection import Selection
from pyobserver.cli.stats.tally import TOKEN_FIELDS, Tally
from pyobserver.runs.internal import with_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_arguments(parser)
    options.add_run(parser)
    options.add_prices(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    selection = Selection(args)
    tally = Tally(options.prices(args), selection if selection.is_narrow else None)
    with (
        reporting.reading(args, run=args.run) as reading,
        progress((events := reading.events).reader),
    ):
        if args.source.has_fast_columns:
            for columns in reading.columns(tally.tracker):
                tally.add_columns(columns)
        else:
            for batch in reading.batches(tally.tracker):
                tally.add_all(batch)
    report = with_losses(tally.report(), events.orphaned, events.damaged)
    if args.run is None and args.since is None:
        reading.tell_of_earlier_events()
    # A producer's death passes the filter by run.
    if report["events"] == report["lost_producers"] * (args.run is not None) and (
        selection.is_narrow or args.run is not None
    ):
        terminal.say("no event matches the filters")
    if args.json:
        terminal.print_json(report)
    else:
        sections = _overview(report), _latency(report), _models(report), _tools(report)
        print("\n\n".join(filter(None, sections)))
        reporting.advise_on_prices(report["unpriced_calls"])


def _known(report: dict[str, Any], name: str) -> int | None:
    """A report's sum is 0 where no model call has reported that count."""
    return report[name] if any(one[name] is not None for one in report["models"].values()) else None


def _overview(report: dict[str, Any]) -> str:
    span = ""
    if report["events"]:
        span = f" over {duration(report['seconds'] * 1000)}, from {report['first_ts'][:19]}Z"
    lines = {
        "events": amount(report["events"]) + span,
        "runs": "{runs:,} ({failure:,} failed, {cancelled:,} cancelled, {lost:,} lost, "
        "{running:,} running)".format(**report, **report["outcomes"]),
        "turns": amount(report["turns"]),
        "tokens": tokens(_known(report, "input_tokens"), _known(report, "output_tokens")),
        "cost": total_cost(report["cost"], report["unpriced_calls"]),
        "tool calls": f"{report['tool_calls']:,} ({counted(report['tool_errors'], 'error')})",
        "verdicts": ", ".join(f"{count:,} {name}" for name, count in report["verdicts"].items()),
        "losses": "{missed:,} missed, {truncated:,} truncated, ".format(**report)
        + f"{counted(report['lost_producers'], 'lost producer')}, "
        + counted(report["damaged_lines"], "damaged line"),
    }
    return "\n".join(f"{name:12}{terminal.harmless(text)}" for name, text in lines.items() if text)


def _spread(summary: dict[str, Any]) -> list[str]:
    return [duration(summary[name]) for name in ("p50", "p99", "max")]


def _latency(report: dict[str, Any]) -> str:
    measures = {"first token": report["first_token_ms"], "between tokens": report["token_gap_ms"]}
    measures["whole run"] = report["run_duration_ms"]
    rows = [[name, amount(m["count"]), *_spread(m)] for name, m in measures.items() if m["count"]]
    return table(["LATENCY", "COUNT", "P50", "P99", "MAX"], rows) if rows else ""


def _models(report: dict[str, Any]) -> str:
    rows = [
        [model, *(amount(sums[name]) for name in ("calls", *TOKEN_FIELDS)), dollars(sums["cost"])]
        for model, sums in report["models"].items()
    ]
    header = ["MODEL", "CALLS", "INPUT", "OUTPUT", "CACHED", "CACHE WRITE", "REASONING", "COST"]
    return table(header, rows) if rows else ""


def _tools(report: dict[str, Any]) -> str:
    rows = [
        [name, amount(tool["calls"]), amount(tool["errors"]), *_spread(tool["duration_ms"])]
        for name, tool in report["tools"].items()
    ]
    return table(["TOOL", "CALLS", "ERRORS", "P50", "P99", "MAX"], rows) if rows else ""
