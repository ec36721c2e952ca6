"""Print one line for each tool call: who asked, what the gate decided and why, and what came of
it. A call that never finished is marked. Times are UTC."""

from __future__ import annotations

import argparse
import csv
import io
import json
import re
from collections.abc import Callable
from typing import Any

import pyobserver as po
from pyobserver.cli import options, reporting, terminal
from pyobserver.cli.describe import OUTCOME_STYLES
from pyobserver.cli.formats import counted, duration, short_id
from pyobserver.cli.progress import progress
from pyobserver.runs import Audit, CallState
from pyobserver.runs.internal import (
    AUDIT_FIELDS,
    AUDITED_KINDS,
    AUDITED_OUTCOMES,
    has_traits,
    traits_of,
)

_FILTERS = ("run", "session", "since", "until", "tool", "verdict", "actor", "outcome")
_VALUE_CHARS = 500
# Calls are printed in the order they began, unless more than this many wait for an earlier one.
_REORDER = 4096
# What a spreadsheet would run as a formula, or change by reading it as a number.
_NOT_PLAIN = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\n]|(0\d+|\d{16,}|[\d.]+[eE][+-]?\d+)\Z")

Record = dict[str, Any]
Write = Callable[[str], object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reporting.add_arguments(parser)
    options.add_run(parser)
    options.add_list(parser, "--tool", "NAME", "only these tools; * and ? are wildcards")
    options.add_list(parser, "--verdict", "VERDICT", "only calls with such a step, as in denied")
    options.add_list(parser, "--actor", "NAME", "only calls that these asked for")
    parser.add_argument(
        "--outcome", choices=AUDITED_OUTCOMES, action="append", help="only calls that ended so"
    )
    parser.add_argument("--full", action="store_true", help="do not cut long values short")
    formats = parser.add_mutually_exclusive_group()
    options.add_json(formats, "one JSON array")
    formats.add_argument("--csv", action="store_true", help="print CSV that is safe to open")


def run(args: argparse.Namespace) -> None:
    for verdict in sorted(set(args.verdict or ()) - set(po.Verdict)):
        terminal.say(f"{verdict!r} is none of the gate's verdicts: {', '.join(po.Verdict)}")
    output = _Json() if args.json else _Csv() if args.csv else _Text(terminal.wants_colour())
    audit = Audit(None if args.full else _VALUE_CHARS)
    waiting: list[CallState] = []
    missed, requests, printed, crowded_at = 0, 0, 0, 2 * _REORDER

    def release(write: Write, among: int, *, even_pending: bool = False) -> None:
        nonlocal printed
        older, waiting[:among] = waiting[:among], []
        waiting[:0] = [call for call in older if not (call.is_over or even_pending)]
        for call in older:
            if (call.is_over or even_pending) and _is_wanted(call, args):
                printed += 1
                write(output.line(audit.record(call)))

    with (
        reporting.reading(args, AUDITED_KINDS, args.run) as reading,
        progress(reading.events.reader) as write,
    ):
        for batch in reading.batches(audit.tracker):
            for seen in batch:
                missed += seen.missed
                requests += type(seen.event) is po.ToolCallReceivedContext
                if (call := audit.add(seen)) and not call.note:
                    call.note = True
                    waiting.append(call)
                    if len(waiting) >= crowded_at:
                        release(write, len(waiting) - _REORDER)
                        crowded_at = len(waiting) + _REORDER
            if args.source.kind == "hub":
                release(write, len(waiting))
                terminal.flush()
    release(lambda text: print(text, end=""), len(waiting), even_pending=True)
    print(output.foot(), end="")
    if requests and not audit.count:
        asked = counted(requests, "tool call")
        terminal.say(f"a model asked for {asked}, but the source shows none being run or judged")
    elif not printed and any(getattr(args, name) is not None for name in _FILTERS):
        terminal.say("no tool call matches the filters")
    if missed := missed + reading.events.orphaned:
        terminal.say(
            f"the source missed {counted(missed, 'event')}: calls may be absent or in part"
        )


def _is_wanted(call: CallState, args: argparse.Namespace) -> bool:
    began_ns, session = call.began_ns or 0, None if args.session is None else [args.session]
    wanted = {name: getattr(args, name) for name in ("tool", "verdict", "actor", "outcome")}
    return (
        (args.since is None or began_ns >= args.since)
        and (args.until is None or began_ns // 1000 <= args.until // 1000)
        and (
            not (session or any(wanted.values()))
            or has_traits(traits_of(call), session=session, **wanted)
        )
    )


class _Text:
    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def line(self, call: Record) -> str:
        return _line(call, self._colour) + "\n"

    def foot(self) -> str:
        return ""


def _line(call: Record, colour: bool) -> str:
    outcome = call["outcome"]
    details = (
        call["actor"] and f"by {call['actor']}",
        call["surface"] and f"via {call['surface']}",
        " > ".join(call["verdicts"]),
        call["rule"] and f"rule {call['rule']}",
        call["decided_by"] and f"decided by {call['decided_by']}",
        call["reason"] and f"({call['reason']})",
        {"unfinished": "never finished", "running": "never finished in this source"}.get(outcome),
        call["duration_ms"] is not None and f"in {duration(call['duration_ms'])}",
        call["output"] if outcome in ("error", "stopped", "unfinished") else "",
    )
    where = terminal.harmless(f"{call['ts'][:19]}Z {short_id(call['run_id']):8}")
    what = "  ".join([f"{call['tool']} [{call['call_id']}]", *(part for part in details if part)])
    mark = terminal.paint(f"{outcome:10}", OUTCOME_STYLES[outcome] if colour else "")
    return f"{where}  {mark} {terminal.harmless(what)}"


class _Json:
    """An array that is written as it grows, with one call on each line."""

    def __init__(self) -> None:
        self._separator = "[\n"

    def line(self, call: Record) -> str:
        before, self._separator = self._separator, ",\n"
        return before + terminal.harmless_json(json.dumps(call, ensure_ascii=False))

    def foot(self) -> str:
        return "[]\n" if self._separator == "[\n" else "\n]\n"


class _Csv:
    """The header waits for the first call, so that a source that is refused prints nothing."""

    def __init__(self) -> None:
        self._header = ",".join(AUDIT_FIELDS) + "\r\n"

    def line(self, call: Record) -> str:
        record = call | {"verdicts": " ".join(call["verdicts"])}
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
