"""A run's name on the command line: its whole id, or a unique start or end of that."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from pyobserver import EventReader, HubClosed, ObservedEvent, ProducerLostContext
from pyobserver.cli.errors import UserError
from pyobserver.cli.sources import BATCH, Events, Source
from pyobserver.sources import read_related

MIN_CHARS = 7
_LISTED_IDS = 5


def bare(name: str) -> str:
    """`name` without the "…" that `short_id` puts before the end of an id."""
    return name[1:] if name.startswith("…") and len(name) > MIN_CHARS else name


def may_name(name: str, run_id: str) -> bool:
    if (part := bare(name)) != name:
        return run_id.endswith(part)
    is_part = len(name) >= MIN_CHARS and (run_id.startswith(name) or run_id.endswith(name))
    return is_part or run_id == name


def the_one(name: str, ids: Collection[str]) -> str | None:
    """Which of the matching `ids` is meant by `name`. Raises UserError if that is ambiguous."""
    if name in ids:
        return name
    if len(ids) > 1:
        some = ", ".join(sorted(ids)[:_LISTED_IDS]) + (", …" if len(ids) > _LISTED_IDS else "")
        raise UserError(f"{name!r} matches several runs, so give more of the id: {some}")
    return next(iter(ids), None)


def open_run(
    source: Source,
    name: str | None,
    *,
    kinds: Iterable[str] | None = None,
    with_deaths: bool = False,
    **settings: Any,
) -> Events:
    """As `source.open`, for one run. `with_deaths` keeps a ledger's `producer.lost`."""
    if name is None:
        return source.open(kinds=kinds, **settings)
    if source.kind != "ledger" or (settings.get("follow") and _is_stored(source.name)):
        return source.open(kinds=kinds, run_id=look_up(source, name), **settings)
    events = source.open(**settings)
    events.reader = _OneRun(events.reader, name, kinds, with_deaths)
    return events


def _is_stored(path: str) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)


def look_up(source: Source, name: str) -> str:
    """The whole id for `name`, among the runs that the source holds now.

    If none matches, `name` is taken as the whole id of a run that is still to come.
    """
    if len(name) < MIN_CHARS or source.is_awaited():
        return name
    ids: set[str] = set()
    if source.kind == "journal":
        events = Events(read_related(source.name, bare(name), kinds=["run.start", "run.end"]))
    elif source.kind == "ledger" and os.path.isdir(source.name) and not os.listdir(source.name):
        return name
    else:
        events = source.open(stored_only=True)
    with events, contextlib.suppress(HubClosed):
        is_live = source.kind == "hub"
        while name not in ids:
            batch = events.reader.recv_batch(BATCH, 0 if is_live else None)
            ids.update(one for one in {seen.run_id for seen in batch} if may_name(name, one))
            if is_live and len(batch) < BATCH:
                break
    return the_one(name, ids) or name


class _OneRun:
    """Stands in for the reader of a ledger, which may be a pipe and so is read only once.

    A run whose whole id is the name wins, and may come later. So if the name matches only a part of
    a run's id, that run's events are held until the end.
    """

    def __init__(
        self, reader: EventReader, name: str, kinds: Iterable[str] | None, with_deaths: bool
    ) -> None:
        self._reader, self._name, self._with_deaths = reader, name, with_deaths
        self._kinds = None if kinds is None else frozenset(kinds)
        self._is_over = False
        self._ids: set[str] = set()
        self._held: list[ObservedEvent] = []
        self._losses: collections.Counter[str] = collections.Counter()

    def __getattr__(self, name: str) -> object:
        return getattr(self._reader, name)

    def __iter__(self) -> Iterator[ObservedEvent]:
        with contextlib.suppress(HubClosed):
            while True:
                yield from self.recv_batch(BATCH, 1)

    @property
    def orphaned(self) -> int:
        return self._reader.orphaned + (self._losses.total() if self._is_over else 0)

    def take_ended(self) -> list[str]:
        return [] if self._held else self._reader.take_ended()

    def recv_batch(self, max_events: int, timeout: float | None) -> list[ObservedEvent]:
        try:
            batch = self._reader.recv_batch(max_events, timeout)
        except HubClosed:
            the_one(self._name, self._ids)
            held, self._held, self._is_over = self._held, [], True
            if not held:
                raise
            return held
        name = self._name
        if name not in self._ids:
            self._ids.update(one for one in {seen.run_id for seen in batch} if may_name(name, one))
        wanted = {name} if name in self._ids else self._ids if len(self._ids) == 1 else set()
        chosen = list(self._choose(batch, wanted))
        if wanted and name not in wanted:
            self._held += chosen
            return []
        for seen in self._held:
            self._losses[seen.producer] += seen.missed
        self._held = []
        return chosen

    def _choose(self, batch: list[ObservedEvent], ids: set[str]) -> Iterator[ObservedEvent]:
        """The events to keep. A skipped row's `missed` is added to its producer's next event."""
        kinds, losses = self._kinds, self._losses
        for seen in batch:
            if (seen.run_id in ids and (kinds is None or seen.kind in kinds)) or (
                type(seen.event) is ProducerLostContext and self._with_deaths and ids
            ):
                count = min(losses.pop(seen.producer, 0) + seen.missed, (1 << 63) - 1)
                yield seen if count == seen.missed else seen.__replace__(missed=count)
            elif seen.missed:
                losses[seen.producer] += seen.missed
