"""Print the events of SOURCE as they come, from the oldest that it holds. It waits for a hub that
is not there yet, and ends with the hub or what is stored unless it is to --follow."""

from __future__ import annotations

import argparse

from pyobserver import EventKind
from pyobserver.cli import options, terminal
from pyobserver.cli.errors import UsageError
from pyobserver.cli.run_names import open_run
from pyobserver.cli.selection import Selection
from pyobserver.cli.sources import Source, add_source
from pyobserver.cli.transcript import VALUE_CHARS, LedgerRows, Rows, Transcript


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    options.add_json(parser, "ledger rows, one on each line")
    parser.add_argument("-f", "--follow", action="store_true", help="wait for more at the end")
    options.add_start(parser)
    options.add_list(parser, "--kind", "KIND", "only these kinds, such as tool.call,tool.result")
    options.add_run(parser)
    options.add_filters(parser)
    parser.add_argument("--full", action="store_true", help="do not cut long values short")
    parser.add_argument("--color", choices=["auto", "always", "never"], default="auto")
    options.add_strict(parser)


def run(args: argparse.Namespace) -> None:
    if args.start == "now" and args.source.kind == "ledger":
        raise UsageError("--start now is not for a ledger, which is read from its first row")
    for kind in sorted(set(args.kind or ()) - set(EventKind)):
        terminal.say(f"{kind!r} is none of the kinds that this version knows")
    limit = None if args.full else VALUE_CHARS
    rows = LedgerRows if args.source.kind == "journal" and not args.kind else Rows
    output = rows() if args.json else Transcript(terminal.wants_colour(args.color), limit)
    if not _show(args.source, output, args):
        stored = Source.at_path(args.source.name)
        terminal.say(f"following the {stored.kind} ./{stored}, which came first")
        _show(stored, output, args)


def _show(source: Source, output: Rows | Transcript, args: argparse.Namespace) -> bool:
    """Print the events. Return False if a folder appeared under the awaited hub's name."""
    may_switch = args.follow and args.start == "oldest" and source.is_awaited()
    selection, has_shown = Selection(args), False
    # Only `run.start` names a run's session, so `--session` needs that kind too.
    kinds = [*args.kind, "run.start"] if args.kind and args.session is not None else args.kind
    settings = {"start": args.start, "follow": args.follow, "strict": args.strict}
    if source.kind == "journal" and args.session is None:
        settings["since"] = options.as_datetime(args.since)
    with open_run(source, args.run, kinds=kinds, **settings) as events:
        chosen = events.with_pauses()
        if selection.is_narrow:
            chosen = selection.choose(chosen, args.kind)
        told = 0

        def tell_orphans() -> None:
            nonlocal told
            if (orphaned := events.orphaned + selection.passed_over) > told:
                output.show_loss(orphaned - told)
                told = orphaned

        try:
            for seen in chosen:
                if seen is not None:
                    may_switch = False
                    # `producer.lost` passes the filters by run and by kind, so it counts as a match
                    # only if it was asked for.
                    has_shown |= seen.kind != "producer.lost" or seen.kind in (args.kind or ())
                    output.show(seen)
                elif may_switch and source.has_become_a_folder():
                    return False
                else:
                    tell_orphans()
                    output.pause()
        finally:
            tell_orphans()
            output.end()
    if not has_shown and (selection.is_narrow or args.kind or args.run is not None):
        terminal.say("no event matches the filters")
    return True
