"""How `stats` and `audit` read a source to its end, and what counts as the end of a live one."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterable, Iterator

from pyobserver import ObservedEvent
from pyobserver.cli import options
from pyobserver.cli.sources import Events, Source, add_source
from pyobserver.cli.terminal import say

_HUB_TIMEOUT_S = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    options.add_run(parser)
    parser.add_argument(
        "--snapshot", action="store_true", help="read what a hub holds now, and not until it ends"
    )
    options.add_strict(parser)


@contextlib.contextmanager
def reading(
    args: argparse.Namespace, kinds: Iterable[str] | None = None
) -> Iterator[tuple[Events, Iterable[ObservedEvent | None]]]:
    """The source, and its events with None at each pause. Ctrl-C ends a hub's and no more."""
    source: Source = args.source
    chosen = {"kinds": kinds, "run_id": args.run, "strict": args.strict}
    with source.open(timeout=_HUB_TIMEOUT_S, **chosen) as events:
        if source.kind == "ledger":
            yield events, events.with_pauses()
        elif args.snapshot:
            yield events, _held_now(events, 0 if source.kind == "hub" else 1.0)
        else:
            with contextlib.suppress(KeyboardInterrupt):
                say(f"reading {source} until it ends, or until Ctrl-C; --snapshot would not wait")
                yield events, events.with_pauses()


def _held_now(events: Events, idle_s: float) -> Iterator[ObservedEvent]:
    now_ns = time.time_ns()
    for batch in events.batches(idle_s):
        yield from batch
        if all(seen.time_ns > now_ns for seen in batch):
            return
