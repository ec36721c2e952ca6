"""Cancel an open run, with its sub-agents and its tool calls."""

from __future__ import annotations

import argparse

from pyobserver.cli import terminal
from pyobserver.cli.controlling import add_by_and_reason, add_hub, by_and_reason, controlling
from pyobserver.cli.errors import UserError
from pyobserver.cli.run_names import look_up
from pyobserver.cli.sources import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_hub(parser)
    parser.add_argument(
        "run", metavar="RUN", help="the run's id, or 7 or more characters from either end"
    )
    add_by_and_reason(parser)


def run(args: argparse.Namespace) -> None:
    with controlling(args) as control:
        # Try the name as a whole id first. That works even if the ring holds no event of the run.
        if not control.cancel(run_id := args.run, **by_and_reason(args)):
            run_id = look_up(Source("hub", args.name), args.run)
            if run_id == args.run or not control.cancel(run_id, **by_and_reason(args)):
                raise UserError(
                    f"no run {run_id!r} is open in the hub {args.name!r}: "
                    "it is unknown, ended or cancelled already"
                )
    print(f"cancelled {terminal.harmless(run_id)}")
