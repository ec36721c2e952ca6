"""One way to open any SOURCE: a hub's name, a ledger's path or a `nats://host/name` URL.

`add_source(parser)` makes `args.source` a `Source`, and `args.source.open(...)` gives `Events`:
use it in `with`, and read it by `for`, `deliver` or `batches`.
"""

from __future__ import annotations

import argparse
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import pyobserver
from pyobserver import HubClosed, HubNotFound, ObservedEvent
from pyobserver.cli.errors import UserError
from pyobserver.cli.ledger_check import STDIN, PipedLedger, require_a_row
from pyobserver.cli.terminal import say

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(?:(.*)@)?([^/]*)/?(.*?)/?", re.DOTALL)
_NATS_SCHEMES = ("nats", "tls")
_HUB_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_LEDGER_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz")
BATCH = 4096


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        type=Source.parse,
        help="a hub's name, a ledger's file or folder, or nats://host/name",
    )


@dataclass(frozen=True)
class Source:
    """Where events come from. `name` is the hub's name or the ledger's path.

    `str(source)` is fit to show: it leaves out the credentials that `url`, the server's, may hold.
    """

    kind: Literal["hub", "ledger", "nats"]
    name: str
    url: str = field(default="", repr=False)

    @staticmethod
    def parse(text: str) -> Source:
        """A bare word is an open hub, else a ledger that exists, else a hub yet to open."""
        if not text:
            raise UserError("SOURCE is empty: give a hub's name, a ledger's path or a NATS URL")
        if url := _URL.fullmatch(text):
            return _nats_source(*url.groups(""))
        if not _HUB_NAME.fullmatch(text):
            return Source.ledger(text)
        is_ledger = _looks_like_ledger(text) and not _is_open_hub(text)
        return Source("ledger" if is_ledger else "hub", text)

    @staticmethod
    def ledger(path: str) -> Source:
        return Source("ledger", STDIN if path == "-" else os.path.expanduser(path))

    def is_awaited(self) -> bool:
        """Whether it is a hub that is not open yet."""
        return self.kind == "hub" and not _is_open_hub(self.name)

    def has_become_a_ledger(self) -> bool:
        """Whether a bare word that was taken for a hub yet to open now names a ledger."""
        return bool(glob.glob(f"{self.name}/events*")) and self.is_awaited()

    def __str__(self) -> str:
        if self.kind == "nats":
            return f"{re.sub('://.*@', '://', self.url)}/{self.name}"
        return self.name

    def open(
        self,
        *,
        start: str = "oldest",
        follow: bool = False,
        timeout: float | None = None,
        kinds: Iterable[str] | None = None,
        run_id: str | None = None,
        strict: bool = False,
        stored_only: bool = False,
    ) -> Events:
        """Start reading. Without `follow` the events end with the hub, or with the ledger's file.

        A hub that is not open is waited for, with a notice, for `timeout` seconds or for ever.
        A ledger is read from its first row whatever `start` says. NATS knows no end, so it is
        always followed, unless `stored_only` asks for just what it has now.
        """
        filters: dict[str, Any] = {"kinds": kinds, "run_id": run_id}
        try:
            if self.kind == "hub":
                return Events(self._attach(timeout, start=start, follow=follow, **filters))
            if self.kind == "nats":
                from pyobserver.integrations import nats

                reader = nats.subscribe(
                    self.url, self.name, start, follow=not stored_only, **filters
                )
                return Events(reader, is_live=not stored_only)
            return self._read_ledger(follow, strict, **filters)
        except ValueError as error:
            raise UserError(str(error)) from None

    def _read_ledger(self, follow: bool, strict: bool, **filters: Any) -> Events:
        is_stored = os.path.isfile(self.name) or os.path.isdir(self.name)
        if is_stored:
            require_a_row(self.name, follow)
        elif follow and not os.path.exists(self.name):
            say(f"waiting for the ledger {self.name}")
        elif strict:
            follow = False  # a pipe ends when its writer does
        else:
            return Events(PipedLedger(self.name, **filters))
        reader = pyobserver.read_ledger(self.name, follow=follow, strict=strict, **filters)
        return Events(reader, is_live=follow or not is_stored)

    def _attach(self, timeout: float | None, **options: Any) -> pyobserver.Subscription:
        if self.is_awaited():
            say(f"waiting for the hub {self.name!r} (for a ledger, write ./{self.name})")
        try:
            return pyobserver.attach(self.name, timeout=timeout, **options)
        except HubNotFound as error:
            raise UserError(f"{error}; nor is there a ledger at ./{self.name}") from None


def _nats_source(scheme: str, credentials: str, server: str, name: str) -> Source:
    if scheme.lower() not in _NATS_SCHEMES:
        raise UserError(f"cannot read {scheme}:// URLs: a SOURCE's URL is nats://host/name")
    if not server or not name:
        raise UserError("a NATS URL needs a server and a hub's name, as in nats://host:4222/chat")
    login = f"{credentials}@" if credentials else ""
    return Source("nats", name, f"{scheme.lower()}://{login}{server}")


def _is_open_hub(name: str) -> bool:
    return any(hub.name == name for hub in pyobserver.list_hubs())


def _looks_like_ledger(word: str) -> bool:
    if os.path.isdir(word):
        # A project's package is often named as its hub is, and holds no ledger.
        return not os.listdir(word) or bool(glob.glob(f"{word}/events*"))
    return os.path.exists(word) or word.endswith(_LEDGER_SUFFIXES)


class Events:
    """An open source. `reader` is the subscription, or the ledger's reader, behind it.

    `is_live` is false if it ends with what is stored, and never waits for a producer.
    """

    def __init__(self, reader: Any, *, is_live: bool = True) -> None:
        self.reader = reader
        self.is_live = is_live

    @property
    def orphaned(self) -> int:
        """Lost events that no event's `missed` tells of, because none came after them."""
        return int(getattr(self.reader, "orphaned", 0))

    @property
    def damaged(self) -> int:
        """Lines of a ledger that were skipped."""
        return int(getattr(self.reader, "damaged", 0))

    def __iter__(self) -> Iterator[ObservedEvent]:
        try:
            yield from self.reader
        except ValueError as error:
            raise UserError(str(error)) from None

    def batches(self, idle_s: float = 0.25) -> Iterator[list[ObservedEvent]]:
        """The events as they come, and an empty list whenever none came for `idle_s`."""
        try:
            while True:
                yield self.reader.recv_batch(BATCH, idle_s)
        except HubClosed:
            return
        except ValueError as error:
            raise UserError(str(error)) from None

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

    def __exit__(self, *_: object) -> None:
        self.close()
