"""One way to open any SOURCE: a hub's name, a journal's or ledger's path, or a NATS URL.

`add_source(parser)` makes `args.source` a `Source`, and `args.source.open(...)` gives `Events`:
use it in `with`, and read it by `for`, `deliver` or `batches`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import pyobserver
from pyobserver import EventReader, HubClosed, HubNotFound, ObservedEvent
from pyobserver.cli.errors import UserError
from pyobserver.cli.ledger_check import STDIN, PipedLedger, require_a_row
from pyobserver.cli.terminal import say
from pyobserver.sources import Location, is_undecided, locate, read_events

BATCH = 4096
_AWAITING_NAP_S = 0.05


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        type=Source.parse,
        help="a hub's name, a journal's folder, a ledger's file or folder, or nats://host/name",
    )


class Source(Location):
    """A `Location` that the command line opens, with notices and with errors in one line."""

    @staticmethod
    def parse(text: str) -> Source:
        if not text:
            raise UserError("SOURCE is empty: give a hub's name, a path or a NATS URL")
        if text == "-":
            return Source.at_path(text)
        with _one_line():
            found = locate(text)
        return Source(found.kind, found.name, found.url)

    @staticmethod
    def at_path(path: str) -> Source:
        """The journal or the ledger there, even if a hub has that name."""
        if path == "-":
            return Source("ledger", STDIN)
        if not path:
            raise UserError("the path is empty")
        with _one_line():
            return Source(locate(Path(path)).kind, os.path.expanduser(path))

    @property
    def is_path(self) -> bool:
        return self.kind in ("journal", "ledger")

    @property
    def has_fast_columns(self) -> bool:
        """Other sources make their columns from event objects."""
        return self.kind in ("hub", "journal")

    def is_awaited(self) -> bool:
        """Whether it is a hub that is not open yet."""
        return self.kind == "hub" and all(hub.name != self.name for hub in pyobserver.list_hubs())

    def has_become_a_folder(self) -> bool:
        """Whether a bare word that was taken for a hub to come now names a journal or a ledger."""
        is_filled = os.path.isdir(self.name) and not is_undecided(self.name)
        return is_filled and Source.parse(self.name).is_path

    def open(
        self,
        *,
        start: str = "oldest",
        follow: bool = False,
        timeout: float | None = None,
        kinds: Iterable[str] | None = None,
        run_id: str | None = None,
        since: datetime | float | None = None,
        consumer: str | None = None,
        catch_up: bool = True,
        strict: bool = False,
        stored_only: bool = False,
    ) -> Events:
        """Start reading. Without `follow` the events end with the hub, or with what a path holds.

        A hub that is not open is waited for, with a notice, for `timeout` seconds or for ever.
        NATS knows no end, so it is always followed, unless `stored_only` asks for what it has now.
        """
        if self.kind == "nats":
            follow = not stored_only
        options: dict[str, Any] = {"start": start, "kinds": kinds, "run_id": run_id, "since": since}
        with _one_line():
            if self.kind == "hub":
                return Events(self._attach(timeout, follow, consumer, catch_up, **options))
            if self.kind == "ledger" and consumer is None:
                return self._read_ledger(follow, strict, **options)
            reader = read_events(self, follow=follow, consumer=consumer, **options)
            return Events(reader, is_live=follow, refuses_damage=strict and self.kind == "journal")

    def _read_ledger(self, follow: bool, strict: bool, **options: Any) -> Events:
        is_to_come = follow and not os.path.exists(self.name)
        if is_to_come:
            say(f"waiting for the ledger or journal {self.name}")
        while follow and is_undecided(self.name):
            if not strict:
                return Events(read_events(self, follow=True, **options))
            # Only a ledger's own reader can be strict, so we have to know first what comes.
            time.sleep(_AWAITING_NAP_S)
        if follow and (appeared := Source.at_path(self.name)).kind == "journal":
            return appeared.open(follow=True, strict=strict, **options)
        is_stored = is_to_come or os.path.isfile(self.name) or os.path.isdir(self.name)
        if is_stored:
            require_a_row(self.name, follow)
        elif strict:
            follow = False  # a pipe ends when its writer does
        else:
            return Events(PipedLedger(self.name, **options))
        reader: EventReader
        if strict:
            reader = pyobserver.read_ledger(self.name, follow=follow, strict=True, **options)
        else:
            reader = read_events(self, follow=follow, **options)
        return Events(reader, is_live=follow or not is_stored)

    def _attach(
        self,
        timeout: float | None,
        follow: bool,
        consumer: str | None,
        catch_up: bool,
        since: datetime | float | None,
        **options: Any,
    ) -> EventReader:
        if is_awaited := self.is_awaited():
            say(f"waiting for the hub {self.name!r} (for a journal or ledger, write ./{self.name})")
        may_have_passed = options["run_id"] is not None and not is_awaited
        try:
            if consumer is None and since is None and not may_have_passed:
                return pyobserver.attach(
                    self.name, timeout=timeout, follow=follow, catch_up=catch_up, **options
                )
            with contextlib.ExitStack() as stack:
                if is_awaited and (consumer is not None or not follow):
                    # `read_events` reaches back into a journal, but it has a timeout of its own.
                    stack.enter_context(pyobserver.attach(self.name, kinds=(), timeout=timeout))
                return read_events(self, follow=follow, since=since, consumer=consumer, **options)
        except HubNotFound as error:
            raise UserError(f"{error}; nor is there a ledger at ./{self.name}") from None


@contextlib.contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from None


class Events:
    """An open source. `reader` is the `EventReader` behind it.

    `is_live` is false if it ends with what is stored, and never waits for a producer.
    """

    def __init__(self, reader: Any, *, is_live: bool = True, refuses_damage: bool = False) -> None:
        self.reader = reader
        self.is_live = is_live
        self._refuses_damage = refuses_damage

    @property
    def orphaned(self) -> int:
        """Lost events that no event's `missed` tells of, because none came after them."""
        return int(getattr(self.reader, "orphaned", 0))

    @property
    def damaged(self) -> int:
        """Lines of a ledger that were skipped."""
        return int(getattr(self.reader, "damaged", 0))

    def __iter__(self) -> Iterator[ObservedEvent]:
        with _one_line():
            yield from self.reader

    def batches(self, idle_s: float = 0.25) -> Iterator[list[ObservedEvent]]:
        """The events as they come, and an empty list whenever none came for `idle_s`."""
        with _one_line(), contextlib.suppress(HubClosed):
            while True:
                yield self.reader.recv_batch(BATCH, idle_s)
                self._refuse_damage()

    def _refuse_damage(self) -> None:
        if self._refuses_damage and self.reader.found_damage:
            raise UserError("the journal is damaged, and --strict does not pass over that")

    def with_pauses(self) -> Iterator[ObservedEvent | None]:
        """The events, and None wherever the next may be long in coming: the time to flush."""
        if not self.is_live:
            yield from self
            return
        for batch in self.batches():
            yield from batch
            yield None

    def close(self) -> None:
        self.reader.close()

    def __enter__(self) -> Events:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close()
        if error_type is None:
            self._refuse_damage()
