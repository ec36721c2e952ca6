"""How far behind the readers of a hub and the consumers of a journal are."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pyobserver import _core
from pyobserver.events.errors import HubError
from pyobserver.hub.folder import Address, Files, pid_of
from pyobserver.hub.journaled.producer import StoredProducer
from pyobserver.hub.journaled.roster import own_hubs
from pyobserver.hub.members import NOT_READY, Ring, live_readers, producer_key
from pyobserver.hub.selection import Selection
from pyobserver.journal.consumers import Consumer
from pyobserver.journal.cursor import JournalCursor
from pyobserver.journal.folder import JournalFolder, Listing, holds_journal
from pyobserver.journal.settings import journal_path


@dataclass(frozen=True)
class ReaderInfo:
    """`seconds_behind` is the age of its oldest unread event. An older release shows no lag."""

    reader: str
    pid: int
    events_behind: int | None
    seconds_behind: float | None


@dataclass(frozen=True)
class ConsumerInfo:
    """Its lag counts what it has not committed. A consumer whose file is damaged shows no lag."""

    name: str
    events_behind: int | None
    seconds_behind: float | None


@dataclass(frozen=True)
class JournalInfo:
    """`events` is how many are kept, and the two times are those of the first and the last."""

    path: str
    bytes: int
    events: int
    first_ns: int | None
    last_ns: int | None
    open_producers: int
    consumers: tuple[ConsumerInfo, ...]


def _age_s(times_ns: Iterable[int | None]) -> float:
    oldest_ns = min(filter(None, times_ns), default=None)
    return 0.0 if oldest_ns is None else max(time.time_ns() - oldest_ns, 0) / 1e9


def describe_readers(address: Address, files: Files, rings: list[Ring]) -> Iterator[ReaderInfo]:
    for reader in live_readers(address, files):
        if reader.watermark == NOT_READY:
            continue
        if (shown := reader.positions()) is None:
            yield ReaderInfo(reader.member, pid_of(reader.member), None, None)
            continue
        unread = {}
        for ring in rings:
            unseen = 0 if ring.serial > reader.watermark else ring.head
            if (position := shown.get(producer_key(ring.producer), unseen)) < ring.head:
                unread[ring] = position
        events = sum(ring.head - position for ring, position in unread.items())
        seconds = _age_s(_time_in_ring(ring, position) for ring, position in unread.items())
        yield ReaderInfo(reader.member, pid_of(reader.member), events, seconds)


def _time_in_ring(ring: Ring, position: int) -> int | None:
    """Returns the time of the first event from `position` on that can still be read."""
    assert ring.mapping is not None
    source = _core.Source(ring.producer)
    source.use_ring(ring.mapping)
    if ring.link and ring.link.serial:
        source.use_files(os.fsencode(ring.link.folder), ring.link.serial, 0, 0, None, False)
    source.seek(position)
    return source.find_next_time()


class _Survey:
    """One look at a journal, which changes nothing in it."""

    def __init__(self, folder: JournalFolder, listing: Listing) -> None:
        self._folder, self._listing, self._hubs = folder, listing, own_hubs()
        self._lengths: dict[int, int] = {}

    @contextlib.contextmanager
    def _producer(self, serial: int) -> Iterator[StoredProducer]:
        label = self._folder.label_of(serial, self._listing)
        producer = StoredProducer.open(self._folder, serial, label, self._hubs, maps=False)
        try:
            yield producer
        finally:
            producer.release_ring()

    def lives(self, serial: int) -> bool:
        with self._producer(serial) as producer:
            producer.look_for_end(probe=True, may_save=False)
            return producer.extent is None

    def length(self, serial: int) -> int:
        if serial not in self._lengths:
            with self._producer(serial) as producer:
                self._lengths[serial] = producer.published
        return self._lengths[serial]

    def time_at(self, serial: int, position: int) -> int | None:
        with self._producer(serial) as producer:
            producer.read_files((self._listing.parts.get(serial) or [0])[0], Selection())
            producer.seek(position)
            return producer.find_next_time()

    def unread(self, cursor: JournalCursor) -> dict[int, int]:
        """The position of each producer that has events after the cursor."""
        places = dict.fromkeys(range(cursor.highest + 1, self._listing.highest + 1), 0)
        places |= {serial: place.position for serial, place in cursor.places.items()}
        return {serial: at for serial, at in sorted(places.items()) if at < self.length(serial)}

    def count(self, unread: dict[int, int]) -> int:
        return sum(self.length(serial) - position for serial, position in unread.items())

    def first_time_ns(self, unread: dict[int, int]) -> int | None:
        """A producer that opened after the oldest event so far cannot have an older one."""
        first_ns = None
        for serial, position in unread.items():
            label = self._folder.label_of(serial, self._listing)
            if label and (first_ns is None or label.opened_ns < first_ns):
                first_ns = min(
                    filter(None, (first_ns, self.time_at(serial, position))), default=None
                )
        return first_ns

    def consumer(self, name: str) -> ConsumerInfo:
        try:
            cursor = Consumer(self._folder.path, name).read()
        except (OSError, ValueError):
            cursor = None
        if cursor is None:
            return ConsumerInfo(name, None, None)
        unread = self.unread(cursor)
        return ConsumerInfo(name, self.count(unread), _age_s([self.first_time_ns(unread)]))


def _existing_journal(path: str | os.PathLike[str]) -> JournalFolder:
    if not holds_journal(folder := journal_path(path)):
        raise HubError(f"there is no journal in {folder}")
    return JournalFolder(folder)


def list_consumers(path: str | os.PathLike[str]) -> list[ConsumerInfo]:
    """List a journal's consumers, sorted by name. It is cheaper than `inspect_journal`."""
    folder = _existing_journal(path)
    listing = folder.list()
    return list(map(_Survey(folder, listing).consumer, sorted(listing.consumers)))


def inspect_journal(path: str | os.PathLike[str]) -> JournalInfo:
    """The size, span and consumers of the journal in a folder."""
    folder = _existing_journal(path)
    oldest, listing = folder.oldest(), folder.list()
    survey = _Survey(folder, listing)
    kept = survey.unread(oldest)
    ends = (survey.time_at(serial, survey.length(serial) - 1) for serial in kept)
    size = 0
    for file in (folder.catalog_path, *(os.path.join(folder.path, one) for one in listing.names)):
        with contextlib.suppress(FileNotFoundError):
            size += os.path.getsize(file)
    return JournalInfo(
        folder.path,
        size,
        survey.count(kept),
        survey.first_time_ns(kept),
        max(filter(None, ends), default=None),
        sum(map(survey.lives, listing.markers)),
        tuple(map(survey.consumer, sorted(listing.consumers))),
    )


def forget_consumer(path: str | os.PathLike[str], name: str) -> None:
    """Remove a consumer that has no live reader, so that it holds no events back any more."""
    Consumer(_existing_journal(path).path, name).forget()
