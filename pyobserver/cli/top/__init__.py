"""Watch SOURCE on a dashboard: producers, runs, tokens/s, time to first token, tool calls and
losses. Choose a run with the arrow keys to read its stream; q quits."""

from __future__ import annotations

import argparse
import os
import sys

from pyobserver.cli.errors import UserError
from pyobserver.cli.sources import add_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)


def run(args: argparse.Namespace) -> int | None:
    from pyobserver.cli.top.dashboard import Dashboard
    from pyobserver.cli.top.feed import BoardFeed

    if args.source.kind == "ledger":
        os.stat(os.path.expanduser(args.source.name))
    if not (os.isatty(0) and sys.stdout.isatty()):
        raise UserError("top needs a terminal: for a pipe or a file, use tail or stats")
    with args.source.open(follow=True, catch_up=False) as events, BoardFeed(events) as feed:
        dashboard = Dashboard(args.source, feed)
        dashboard.run()
    if feed.error is not None:
        raise feed.error
    return dashboard.return_code
