"""How the commands that report read a source to its end, and what counts as the end of a hub."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from pyobserver import Columns, HubClosed, ObservedEvent
from pyobserver.cli import options
from pyobserver.cli.errors import UserError
from pyobserver.cli.formats import counted
from pyobserver.cli.run_names import open_run
from pyobserver.cli.sources import BATCH, Events, Source, add_source
from pyobserver.cli.terminal import say
from pyobserver.runs import RunTracker

Batch = TypeVar("Batch", list[ObservedEvent], Columns)

_HUB_TIMEOUT_S = 5.0
_IDLE_S = 0.1
_COLUMN_ROWS = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    options.add_filters(parser)
    parser.add_argument(
        "--snapshot", action="store_true", help="read what a hub holds now, and not until it ends"
    )
    options.add_strict(parser)


@contextlib.contextmanager
def reading(
    args: argparse.Namespace,
    kinds: Iterable[str] | None = None,
    run: str | None = None,
    **more: Any,
) -> Iterator[Reading]:
    source: Source = args.source
    settings = {"timeout": _HUB_TIMEOUT_S, "strict": args.strict, "stored_only": True, **more}
    with open_run(source, run, kinds=kinds, with_deaths=True, **settings) as events:
        batches = Reading(events)
        if source.kind != "hub":
            yield batches
        elif args.snapshot:
            batches.end_soon()
            yield batches
        else:
            notice = f"reading the hub {source.name!r} until it ends, or until Ctrl-C"
            with _on_first_signal(batches.end_soon):
                say(f"{notice}; see --snapshot")
                yield batches


def advise_on_prices(unpriced_calls: int) -> None:
    if unpriced_calls and importlib.util.find_spec("genai_prices") is None:
        say("for the prices of well-known models: in pyobserver's clone, pip install '.[cost]'")


class Reading:
    """The batches of a source. After each batch, the tracker is told which runs are lost."""

    def __init__(self, events: Events) -> None:
        self.events = events
        self._end_ns: int | None = None
        self._earlier_by_producer: dict[str, int] = {}

    def end_soon(self) -> None:
        """End after what has been published by now."""
        self._end_ns = time.time_ns()

    def batches(self, tracker: RunTracker) -> Iterator[list[ObservedEvent]]:
        take = self.events.reader.recv_batch
        return self._read(tracker, take, BATCH, lambda batch: min(s.time_ns for s in batch))

    def columns(self, tracker: RunTracker) -> Iterator[Columns]:
        take = self.events.reader.recv_columns
        for columns in self._read(tracker, take, _COLUMN_ROWS, lambda one: one.time_ns.min()):
            for place, producer in enumerate(columns.producers):
                if producer not in self._earlier_by_producer:
                    for row in (columns.producer == place).nonzero()[0][:1]:
                        earlier = columns.seq.item(row) - 1 - columns.missed.item(row)
                        self._earlier_by_producer[producer] = max(earlier, 0)
            yield columns

    def tell_of_earlier_events(self) -> None:
        """Say how many events the source had discarded before we began to read.

        Those are not among the reader's `missed`. Call this after reading `columns` without a
        filter.
        """
        if earlier := sum(self._earlier_by_producer.values()):
            gone = counted(earlier, "earlier event")
            say(f"the source no longer holds {gone}: runs may be absent or in part")

    def _read(
        self,
        tracker: RunTracker,
        take: Callable[[int, float], Batch],
        size: int,
        earliest_ns: Callable[[Batch], int],
    ) -> Iterator[Batch]:
        is_last = False
        while not is_last:
            end_ns = self._end_ns
            try:
                batch = take(size, _IDLE_S)
            except HubClosed:
                is_last = True
            except ValueError as error:
                raise UserError(str(error)) from None
            else:
                yield batch
                # Only a batch that was asked for after `end_soon` can show that nothing is left.
                # Times alone cannot, since replayed and relayed events keep their old times.
                is_last = end_ns is not None and (len(batch) < size or earliest_ns(batch) > end_ns)
            tracker.consult(self.events.reader)


@contextlib.contextmanager
def _on_first_signal(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` at the first SIGINT or SIGTERM, instead of raising.

    An exception could strike in the middle of a sum. A second signal interrupts as usual.
    """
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
