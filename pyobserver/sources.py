"""From a hub's name, a path or a NATS URL to its reader."""

from __future__ import annotations

import errno
import glob
import os
import re
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pyobserver._log import logger
from pyobserver.events.names import NAME, check_name
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.reader import EventReader
from pyobserver.hub.discovery import attach_reaching_back, is_open
from pyobserver.hub.journaled.reading import read_journal, save_unjoined_rings
from pyobserver.hub.selection import Selection
from pyobserver.journal.cursor import PREFIX
from pyobserver.journal.folder import holds_journal, names_journal_file
from pyobserver.ledger.names import EVENTS_FILE
from pyobserver.ledger.reading.reader import read_ledger

__all__ = ["Location", "is_undecided", "locate", "read_events", "read_related"]

# The login runs to the last "@". Several servers may follow, each with a scheme of its own.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(?:(.*)@)?((?:://|[^/])*)/?(.*?)/?", re.DOTALL)
_NATS_SCHEMES = ("nats", "tls")
_LEDGER_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz")
_AWAITING_NAP_S = 0.02


@dataclass(frozen=True)
class Location:
    """Where events come from. `name` is a hub's name, here or on a NATS server, or a path.

    `str(location)` is fit to show: it leaves out the credentials that the server's `url` may hold.
    """

    kind: Literal["hub", "journal", "ledger", "nats"]
    name: str
    url: str = field(default="", repr=False)

    def __str__(self) -> str:
        if self.kind == "nats":
            return f"{re.sub('://.*@', '://', self.url)}/{self.name}"
        return self.name


def locate(source: str | os.PathLike[str] | Location) -> Location:
    """What `source` names. A bare word is an open hub, else what is stored there, else a hub.

    A path at which nothing is stored yet counts as a ledger's. Raises ValueError for a bad URL.
    """
    if isinstance(source, Location):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a source is a hub's name, a path or a URL, not {type(source).__name__}")
    if not (text := os.fsdecode(source)):
        raise ValueError("the source is empty: give a hub's name, a path or a NATS URL")
    if isinstance(source, str):
        if url := _URL.fullmatch(text):
            return _nats_location(*url.groups(""))
        if re.fullmatch(NAME, text) and (not _looks_stored(text) or is_open(text)):
            return Location("hub", text)
    path = os.path.expanduser(text)
    if names_journal_file(path):
        folder = os.path.dirname(path) or "."
        raise ValueError(f"{path} is one file of a journal: give its folder, {folder}")
    return Location("journal" if holds_journal(path) else "ledger", path)


def _nats_location(scheme: str, credentials: str, server: str, name: str) -> Location:
    if scheme.lower() not in _NATS_SCHEMES:
        raise ValueError(f"cannot read {scheme}:// URLs: a source's URL is nats://host/name")
    if not server or not name:
        raise ValueError("a NATS URL needs a server and a hub's name, as in nats://host:4222/chat")
    login = f"{credentials}@" if credentials else ""
    return Location("nats", name, f"{scheme.lower()}://{login}{server}")


def _holds_ledger(folder: str) -> bool:
    return bool(glob.glob(f"{glob.escape(folder)}/events*"))


def _looks_stored(word: str) -> bool:
    if os.path.isdir(word):
        # A project's package is often named as its hub is, and holds no events.
        return not os.listdir(word) or _holds_ledger(word) or holds_journal(word)
    return os.path.exists(word) or word.endswith(_LEDGER_SUFFIXES)


def is_undecided(path: str) -> bool:
    """Whether the path holds neither a journal nor a ledger, and either may yet appear there."""
    if os.path.isdir(path):
        return not (_holds_ledger(path) or holds_journal(path))
    return not (os.path.lexists(path) or path.endswith(_LEDGER_SUFFIXES))


def read_events(
    source: str | os.PathLike[str] | Location,
    *,
    start: str = "oldest",
    kinds: Iterable[str] | None = None,
    run_id: str | None = None,
    since: datetime | float | None = None,
    follow: bool = False,
    consumer: str | None = None,
) -> EventReader:
    """Read a hub by its name, a journal or a ledger by its path, or `nats://host/name`.

    `start` is "oldest", "now" or a reader's `cursor`. `since` is a `datetime` or Unix seconds.
    Without `follow`, a hub is read until it closes, and any other source as far as it goes now.
    `consumer` names a place that `commit()` keeps in a journal's folder. A new one is at `start`.
    """
    where, selection = locate(source), Selection.of(kinds, run_id, since)
    if consumer is not None:
        check_name(consumer, "consumer")
    if where.kind == "hub":
        reaches_back = since is not None or run_id is not None
        return attach_reaching_back(where.name, start, selection, follow, consumer, reaches_back)
    is_awaited = where.kind == "ledger" and is_undecided(where.name)
    wants_journal = consumer is not None or (isinstance(start, str) and start.startswith(PREFIX))
    # A journal may have appeared since the path was located.
    is_journal = where.kind == "journal" or (where.kind == "ledger" and holds_journal(where.name))
    if is_journal or (is_awaited and (wants_journal or save_unjoined_rings(where.name))):
        return _read_journal(where.name, start, selection, follow, consumer)
    if consumer is not None:
        what = "a ledger" if where.kind == "ledger" else "on NATS"
        raise ValueError(f"only a journal keeps consumers, and {where} is {what}")
    options: dict[str, Any] = {"kinds": selection.kinds, "run_id": run_id, "since": since}
    if where.kind == "nats":
        from pyobserver.integrations import nats

        return nats.subscribe(where.url, where.name, start, follow=follow, **options)
    if is_awaited and follow and start in ("now", "oldest"):
        return _AwaitedReader(os.path.abspath(where.name), options)
    if is_awaited and not follow:
        raise FileNotFoundError(errno.ENOENT, "there is no ledger or journal", where.name)
    return read_ledger(where.name, start=start, follow=follow, **options)


def read_related(
    source: str | os.PathLike[str] | Location, name: str, *, kinds: Iterable[str] | None = None
) -> EventReader:
    """At least the events of runs whose id is, starts with or ends with `name`.

    The `run.start` of each of their sub-agents comes too. On a journal this uses the index, which
    knows the start or end of an id only from 7 characters on. Other sources are read whole.
    """
    where = locate(source)
    if where.kind != "journal":
        return read_events(where, kinds=kinds)
    selection = Selection.of(kinds, name)._replace(wants_relatives=True)
    return _read_journal(where.name, "oldest", selection, False, None)


def _read_journal(
    path: str, start: str, selection: Selection, follow: bool, consumer: str | None
) -> EventReader:
    if os.path.exists(ledger := os.path.join(path, EVENTS_FILE)):
        logger.warning("%s holds a journal, which is read; for the ledger, give %s", path, ledger)
    return read_journal(path, start, selection, follow, consumer)


class _AwaitedReader(EventReader):
    """Follows a path until a journal or a ledger appears there, and then reads all of that."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._source_name, self._options = path, options
        self._reader: EventReader | None = None
        self._is_closed = False

    def _found(self) -> EventReader | None:
        if not (self._reader or self._is_closed or is_undecided(self._source_name)):
            self._reader = read_events(self._source_name, follow=True, **self._options)
        return self._reader

    def _take_batch(self, max_events: int, /) -> list[ObservedEvent]:
        return reader._take_batch(max_events) if (reader := self._found()) else []

    def _take_columns(self, max_events: int, /) -> tuple[Any, ...] | None:
        return reader._take_columns(max_events) if (reader := self._found()) else None

    def _is_over(self) -> bool:
        return self._is_closed

    def _backlog(self) -> Callable[[], bool]:
        return self._reader._backlog() if self._reader else lambda: False

    def _pause(self, seconds: float) -> None:
        if self._reader:
            self._reader._pause(seconds)
        else:
            time.sleep(min(seconds, _AWAITING_NAP_S))

    async def _apause(self, seconds: float) -> None:
        import asyncio

        if self._reader:
            await self._reader._apause(seconds)
        else:
            await asyncio.sleep(min(seconds, _AWAITING_NAP_S))

    @property
    def missed(self) -> int:
        return self._reader.missed if self._reader else 0

    @property
    def orphaned(self) -> int:
        return self._reader.orphaned if self._reader else 0

    @property
    def damaged(self) -> int:
        return int(getattr(self._reader, "damaged", 0))

    @property
    def cursor(self) -> str:
        return self._reader.cursor if self._reader else "oldest"

    def take_ended(self) -> list[str]:
        return self._reader.take_ended() if self._reader else []

    def open_runs(self, producer: str) -> Container[str] | None:
        return self._reader.open_runs(producer) if self._reader else None

    def close(self) -> None:
        self._is_closed = True
        if self._reader:
            self._reader.close()
