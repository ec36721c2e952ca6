"""How `stats` and `audit` read a source to its end, and what counts as the end of a hub."""

from __future__ import annotations

import argparse
import contextlib
import signal
import time
from collections.abc import Callable, Iterable, Iterator

from pyobserver import ObservedEvent
from pyobserver.cli import options
from pyobserver.cli.sources import BATCH, Events, Source, add_source
from pyobserver.cli.terminal import say

_HUB_TIMEOUT_S = 5.0
_IDLE_S = 0.1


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
    """The source, and its events. Those of a hub have None at each pause."""
    source: Source = args.source
    with source.open(
        timeout=_HUB_TIMEOUT_S, kinds=kinds, run_id=args.run, strict=args.strict, stored_only=True
    ) as events:
        if source.kind != "hub":
            yield events, events
            return
        stream = _HubStream(events)
        if args.snapshot:
            stream.end_soon()
            yield events, stream
            return
        with _on_first_signal(stream.end_soon):
            say(f"reading the hub {source.name!r} until it ends, or until Ctrl-C; see --snapshot")
            yield events, stream


class _HubStream:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._end_ns: int | None = None

    def end_soon(self) -> None:
        """End after what has been published by now."""
        self._end_ns = time.time_ns()

    def __iter__(self) -> Iterator[ObservedEvent | None]:
        end_ns = self._end_ns
        for batch in self._events.batches(_IDLE_S):
            yield from batch
            # Only a batch that was asked for after the end can tell that nothing is left.
            # Times alone cannot: replayed and relayed events keep their old ones.
            if end_ns is not None and (
                len(batch) < BATCH or all(seen.time_ns > end_ns for seen in batch)
            ):
                return
            yield None
            end_ns = self._end_ns


@contextlib.contextmanager
def _on_first_signal(action: Callable[[], None]) -> Iterator[None]:
    """An exception could strike in the middle of a sum. A second signal does interrupt."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        action()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
