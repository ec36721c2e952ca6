"""Print one line for each tool call: who asked, what the gate decided and why, and what came of
it. A call that never finished is marked. Times are UTC."""

from __future__ import annotations

import argparse
import csv
import fnmatch
import io
import json
import re
from collections.abc import Callable

import pyobserver as po
from pyobserver.cli import options, reporting, terminal
from pyobserver.cli.calls import Call, CallTracker
from pyobserver.cli.describe import OUTCOME_STYLES
from pyobserver.cli.formats import counted, duration, short_id, utc_time
from pyobserver.cli.progress import progress

_KINDS = "tool.received", "tool.call", "gate.decision", "tool.result", "run.end", "producer.lost"
_FIELDS = (
    *("ts", "run_id", "turn", "call_id", "tool", "actor", "surface", "session_id"),
    *("verdict", "verdicts", "reason", "rule", "outcome", "duration_ms"),
    *("input", "output", "args_digest"),
)
_VALUE_CHARS = 500
# So many later calls may wait for an earlier one, to be printed in the order they began.
_REORDER = 4096
# What a spreadsheet would run as a formula, or change by reading it as a number.
_NOT_PLAIN = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\n]|(0\d+|\d{16,}|[\d.]+[eE][+-]?\d+)\Z")

Write = Callable[[str], object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_arguments(parser)
    options.add_list(parser, "--tool", "NAME", "only these tools; * and ? are wildcards")
    options.add_list(parser, "--verdict", "VERDICT", "only calls with such a step, as in denied")
    options.add_list(parser, "--actor", "NAME", "only calls that these asked for")
    parser.add_argument(
        "--outcome", choices=list(OUTCOME_STYLES), action="append", help="only calls that ended so"
    )
    when = "this time: ISO 8601, or an age such as 15m, 2h or 7d"
    parser.add_argument("--since", metavar="TIME", type=options.moment, help=f"from {when}")
    parser.add_argument("--until", metavar="TIME", type=options.moment, help=f"up to {when}")
    parser.add_argument("--full", action="store_true", help="do not cut long values short")
    formats = parser.add_mutually_exclusive_group()
    options.add_json(formats, "one JSON array")
    formats.add_argument("--csv", action="store_true", help="print CSV that is safe to open")


def run(args: argparse.Namespace) -> None:
    for verdict in sorted(set(args.verdict or ()) - set(po.Verdict)):
        terminal.say(f"{verdict!r} is none of the gate's verdicts: {', '.join(po.Verdict)}")
    output = _Json() if args.json else _Csv() if args.csv else _Text(terminal.wants_colour())
    tracker = CallTracker(None if args.full else _VALUE_CHARS)
    waiting: list[Call] = []
    missed, requests, calls, crowded_at = 0, 0, 0, 2 * _REORDER

    def release(write: Write, among: int, *, even_pending: bool = False) -> None:
        older, waiting[:among] = waiting[:among], []
        waiting[:0] = [call for call in older if not (call.is_over or even_pending)]
        for call in older:
            if (call.is_over or even_pending) and _is_wanted(call, args):
                write(output.line(call))

    with reporting.reading(args, _KINDS) as (events, stream), progress(events.reader) as write:
        for seen in stream:
            if seen is None:
                release(write, len(waiting))
                terminal.flush()
                continue
            missed += seen.missed
            match event := seen.event:
                case po.RunEndContext():
                    tracker.end_run(seen.run_id)
                case po.ProducerLostContext():
                    tracker.end_producer(seen.producer)
                case po.ToolCallReceivedContext():
                    requests += 1
                case po.ToolPreContext() | po.GateDecisionContext() | po.ToolPostContext():
                    call, is_new = tracker.add(seen, event)
                    if is_new:
                        calls += 1
                        waiting.append(call)
            if len(waiting) >= crowded_at:
                release(write, len(waiting) - _REORDER)
                crowded_at = len(waiting) + _REORDER
    release(lambda text: print(text, end=""), len(waiting), even_pending=True)
    print(output.foot(), end="")
    if requests and not calls:
        asked = counted(requests, "tool call")
        terminal.say(f"a model asked for {asked}, but the source shows none being run or judged")
    if missed := missed + events.orphaned:
        terminal.say(
            f"the source missed {counted(missed, 'event')}: calls may be absent or in part"
        )


def _is_wanted(call: Call, args: argparse.Namespace) -> bool:
    return (
        (not args.tool or any(_matches(call.tool, pattern) for pattern in args.tool))
        and (not args.verdict or any(verdict in call.verdicts for verdict in args.verdict))
        and (not args.actor or call.actor in args.actor)
        and (not args.outcome or call.outcome in args.outcome)
        and (args.since is None or call.time_ns >= args.since)
        and (args.until is None or call.time_ns // 1000 <= args.until // 1000)
    )


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _record(call: Call) -> dict[str, object]:
    return {"ts": utc_time(call.time_ns)} | {name: getattr(call, name) for name in _FIELDS[1:]}


class _Text:
    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def line(self, call: Call) -> str:
        return _line(call, self._colour) + "\n"

    def foot(self) -> str:
        return ""


def _line(call: Call, colour: bool) -> str:
    outcome = call.outcome
    details = (
        call.actor and f"by {call.actor}",
        call.surface and f"via {call.surface}",
        " > ".join(call.verdicts),
        call.rule and f"rule {call.rule}",
        call.reason and f"({call.reason})",
        "never finished" if outcome == "unfinished" else "",
        call.duration_ms is not None and f"in {duration(call.duration_ms)}",
        call.output if outcome in ("error", "stopped") else "",
    )
    where = terminal.harmless(f"{utc_time(call.time_ns)[:19]}Z {short_id(call.run_id):8}")
    what = "  ".join([f"{call.tool} [{call.call_id}]", *(part for part in details if part)])
    mark = terminal.paint(f"{outcome:10}", OUTCOME_STYLES[outcome] if colour else "")
    return f"{where}  {mark} {terminal.harmless(what)}"


class _Json:
    """An array that is written as it grows, with one call on each line."""

    def __init__(self) -> None:
        self._separator = "[\n"

    def line(self, call: Call) -> str:
        before, self._separator = self._separator, ",\n"
        return before + terminal.harmless_json(json.dumps(_record(call), ensure_ascii=False))

    def foot(self) -> str:
        return "[]\n" if self._separator == "[\n" else "\n]\n"


class _Csv:
    """The header waits for the first call, so that a source that is refused prints nothing."""

    def __init__(self) -> None:
        self._header = ",".join(_FIELDS) + "\r\n"

    def line(self, call: Call) -> str:
        record = _record(call) | {"verdicts": " ".join(call.verdicts)}
        text = io.StringIO()
        # Quoting all text keeps a cell whole where the separator is taken to be a semicolon.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(map(_cell, record.values()))
        header, self._header = self._header, ""
        return header + text.getvalue()

    def foot(self) -> str:
        return self._header


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = terminal.harmless_lines(value)
    return f"'{text}" if _NOT_PLAIN.match(text) else text
