"""Print one run of SOURCE as a tree: what the model was asked, what it said, its tool calls with
their decisions, and its sub-agents. Times are UTC."""

from __future__ import annotations

import argparse
import json

from pyobserver.cli import options, reporting, terminal
from pyobserver.cli.show.family import Member, find_family
from pyobserver.cli.show.tree import tree
from pyobserver.cli.sources import add_source

_VALUE_CHARS = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "run", metavar="RUN", help="its id, or 7 or more characters from either end of that"
    )
    parser.add_argument(
        "--nth", metavar="N", type=options.count, help="of the runs that have had that id, the Nth"
    )
    parser.add_argument("--full", action="store_true", help="do not cut long values short")
    options.add_prices(parser)
    options.add_json(parser, "its record")
    options.add_strict(parser)
    parser.set_defaults(snapshot=True)


def run(args: argparse.Namespace) -> None:
    family = find_family(args, options.prices(args))
    if args.json:
        terminal.print_json(_record(family))
        return
    colour = terminal.wants_colour()
    for depth, label, text, style in tree(family, None if args.full else _VALUE_CHARS):
        head = f"{'  ' * depth}{terminal.harmless(label):9} "
        # Indented, so that a model's text cannot pass for a line of ours.
        body = terminal.harmless_lines(text).replace("\n", f"\n{' ' * (len(head) - 2)}| ")
        print((terminal.paint(head, style if colour else "") + body).rstrip())
    reporting.advise_on_prices(sum(member.run.unpriced_calls for member in family))


def _record(family: list[Member]) -> dict[str, object]:
    root, *others = (json.loads(member.run.to_json()) for member in family)
    return {**root, "sub_agents": others}
