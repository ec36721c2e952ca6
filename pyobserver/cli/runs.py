"""Print one line for each run of SOURCE, newest last: its outcome, time, tokens and cost, and the
start of its query. Times are UTC."""

from __future__ import annotations

import argparse
import collections
import json
from collections.abc import Iterator
from typing import Any

from pyobserver import ObservedEvent, UsageContext
from pyobserver.cli import options, reporting, terminal
from pyobserver.cli.describe import RUN_STYLES
from pyobserver.cli.formats import (
    amount,
    counted,
    dollars,
    duration,
    preview,
    short_id,
    table,
    total_cost,
    utc_time,
)
from pyobserver.cli.progress import progress
from pyobserver.cli.stretches import Stretches
from pyobserver.runs import RunFilter, RunState, RunTracker, sum_costs

_QUERY_CHARS = 200
_SHOWN_QUERY_CHARS = 48
_FILTERS = ("session", "since", "until", "outcome", "search")
_HEADER = ("STARTED (UTC)", "RUN", "OUTCOME", "TIME", "IN", "OUT", "COST", "QUERY")

Summary = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_arguments(parser)
    parser.add_argument(
        "--outcome", choices=list(RUN_STYLES), action="append", help="only runs that ended so"
    )
    parser.add_argument("--search", metavar="TEXT", help="only runs with this text, in any case")
    parser.add_argument("--limit", metavar="N", type=options.count, help="only the newest N")
    options.add_prices(parser)
    options.add_json(parser, "one JSON array")


def run(args: argparse.Namespace) -> None:
    wanted = RunFilter(
        session_id=args.session,
        since=options.as_datetime(args.since),
        until=options.as_datetime(args.until),
        outcome=args.outcome,
        search=args.search,
    )
    found: list[tuple[int, Summary]] = []

    def keep_newest() -> None:
        found.sort(key=lambda one: one[0])
        del found[: -(args.limit or len(found))]

    def add(state: RunState) -> None:
        if wanted.matches(state):
            found.append((state.started_ns or state.first_ns, _summary(state)))
            if args.limit and len(found) > 2 * args.limit:
                keep_newest()

    tracker = RunTracker(add, keep=lambda value: value, prices=options.prices(args))
    # A journal's index skips what is older.
    since = options.as_datetime(args.since) if args.source.kind == "journal" else None
    strays = 0
    with reporting.reading(args, since=since) as reading, progress(reading.events.reader):
        for seen in _events(reading, tracker, args):
            strays += tracker.add(seen)[0] is None and type(seen.event) is UsageContext
    for state in tracker.open.values():
        add(state)
    keep_newest()
    runs = [summary for _, summary in found]
    if args.json:
        lines = (terminal.harmless_json(json.dumps(one, ensure_ascii=False)) for one in runs)
        print("[\n" + ",\n".join(lines) + "\n]" if runs else "[]")
    elif runs:
        _print_table(runs)
    is_filtered = any(getattr(args, name) is not None for name in _FILTERS)
    if not runs:
        terminal.say("no run matches the filters" if is_filtered else f"{args.source} has no runs")
    if strays and not is_filtered:
        calls = counted(strays, "model call")
        terminal.say(f"left out: {calls} outside a run or after its end, which stats counts")
    if args.since is None:
        reading.tell_of_earlier_events()
    if missed := reading.events.reader.missed:
        terminal.say(f"the source missed {counted(missed, 'event')}: runs may be absent or in part")


def _events(
    reading: reporting.Reading, tracker: RunTracker, args: argparse.Namespace
) -> Iterator[ObservedEvent]:
    """Unless the text is searched, the first delta of a stretch tells all that we need of it."""
    if args.search or not args.source.has_fast_columns:
        for batch in reading.batches(tracker):
            yield from batch
    else:
        for columns in filter(len, reading.columns(tracker)):
            yield from (seen for seen, _, _ in Stretches(columns))


def _summary(state: RunState) -> Summary:
    return {
        "run_id": state.id,
        "session_id": state.session_id,
        "parent_run_id": state.parent_run_id,
        "outcome": state.outcome,
        "error": state.error,
        "stop_reason": state.stop_reason,
        "started_at": None if state.started_ns is None else utc_time(state.started_ns),
        "duration_ms": state.duration_ms,
        "turns": len(state.turns),
        "tool_calls": len(state.calls),
        "usage": state.usage.to_record(),
        "cost": state.cost,
        "unpriced_calls": state.unpriced_calls,
        "missed": state.missed,
        "query": preview(state.query, _QUERY_CHARS),
    }


def _print_table(runs: list[Summary]) -> None:
    shorts = {run_id: short_id(run_id) for run_id in {one["run_id"] for one in runs}}
    uses = collections.Counter(shorts.values())
    rows = [
        [
            (one["started_at"] or "-")[:19].replace("T", " "),
            short if uses[short := shorts[one["run_id"]]] == 1 else one["run_id"],
            one["outcome"],
            duration(one["duration_ms"]),
            amount(one["usage"]["input_tokens"]),
            amount(one["usage"]["output_tokens"]),
            dollars(one["cost"]) + "+" * (one["cost"] is not None and one["unpriced_calls"] > 0),
            preview(one["query"], _SHOWN_QUERY_CHARS),
        ]
        for one in runs
    ]
    print(table(_HEADER, rows))
    unpriced = sum(one["unpriced_calls"] for one in runs)
    # The total is a notice, so that each line of the output is a run.
    total = total_cost(sum_costs(one["cost"] for one in runs), unpriced)
    terminal.say(f"{counted(len(runs), 'run')}, cost {total}")
    reporting.advise_on_prices(unpriced)
