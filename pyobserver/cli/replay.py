"""Publish the events of a journal or a ledger into a hub at the pace at which they happened, each
with its original time, producer and seq."""

from __future__ import annotations

import argparse
import math
import os
import time
from collections.abc import Iterator

from pyobserver import ObservedEvent, deliver
from pyobserver.cli import options, publishing, terminal
from pyobserver.cli.errors import UsageError
from pyobserver.cli.formats import counted, duration
from pyobserver.cli.progress import progress
from pyobserver.cli.run_names import open_run
from pyobserver.cli.sources import Events, Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ledger", metavar="PATH", help="a journal, a ledger, or -")
    publishing.add_hub(parser)
    parser.add_argument(
        "--speed",
        metavar="X",
        type=_speed,
        default=1.0,
        help="so many times as fast; 0 or max for no pauses at all (default: 1)",
    )
    parser.add_argument(
        "--max-pause",
        metavar="SECONDS",
        type=options.positive,
        default=5.0,
        help="shorten longer silences to this; inf keeps them (default: 5)",
    )
    options.add_run(parser)
    options.add_json(parser)
    options.add_strict(parser)


def _speed(text: str) -> float:
    return math.inf if text in ("0", "0.0", "max") else options.positive(text)


class _Paced:
    """Gives each event when it is due, and counts."""

    def __init__(self, events: Events, speed: float, max_pause_s: float) -> None:
        self._events, self._speed, self._max_pause_s = events, speed, max_pause_s
        self.count = self.missed = 0

    @property
    def orphaned(self) -> int:
        return self._events.orphaned

    def __iter__(self) -> Iterator[ObservedEvent]:
        pace, latest_ns = publishing.Pace(), None
        is_paced = self._speed < math.inf
        for seen in self._events:
            # Rows of several processes are not quite in the order of their times.
            if is_paced and (latest_ns is None or seen.time_ns > latest_ns):
                gap_ns = 0 if latest_ns is None else seen.time_ns - latest_ns
                pace.wait(min(gap_ns / 1e9 / self._speed, self._max_pause_s))
                latest_ns = seen.time_ns
            self.count += 1
            self.missed += seen.missed
            yield seen


def run(args: argparse.Namespace) -> None:
    if args.hub is None and args.journal is None:
        raise UsageError("give --hub NAME, --journal DIR or both")
    if args.journal and os.path.realpath(args.journal) == os.path.realpath(args.ledger):
        raise UsageError(f"replaying {args.ledger} into itself would store each event twice")
    with (
        open_run(Source.at_path(args.ledger), args.run, strict=args.strict) as events,
        publishing.open_hub(args.hub, args.capacity, args.journal) as hub,
    ):
        if args.wait:
            publishing.await_subscriber(hub)
        paced, began = _Paced(events, args.speed, args.max_pause), time.monotonic()
        with progress(events.reader):
            deliver(paced, hub, raise_errors=True)
        publishing.require_saved(hub)
        seconds = round(time.monotonic() - began, 6)
    faults = {
        "missed": paced.missed + paced.orphaned,
        "damaged_lines": events.damaged,
        "dropped": hub.dropped,
    }
    if args.json:
        terminal.print_json({"hub": hub.name, "events": paced.count, "seconds": seconds, **faults})
    else:
        what = f"replayed {counted(paced.count, 'event')} into {args.hub or args.journal!r}"
        notes = [f"; {name.replace('_', ' ')}: {n:,}" for name, n in faults.items() if n]
        print(f"{what} in {duration(seconds * 1000)}{''.join(notes)}")
