"""Fills an index from a journal, with readers of its own.

Indexing a long journal takes minutes, and the streams must not wait for that. So the main reading
gives way to them, and previews show the runs that it has not come to yet.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from pyobserver import EventReader, HubClosed, HubError
from pyobserver.integrations.web.index.reading import Reading
from pyobserver.integrations.web.index.run_index import RunIndex
from pyobserver.sources import Location, read_events

# A preview of the newest runs has enough of them for a first screen.
_FEWEST_RUNS, _MOST_RUNS = 60, 180
_MAX_PREVIEWS = 4
_BATCH = 256
# How long a preview may hold the event loop: at each step, and before the first request.
_STEP_S, _FIRST_STEP_S = 0.01, 0.5
_GIVING_WAY_S, _TICK_S = 0.05, 0.25
_RETENTION_S = 5.0


class _Preview(NamedTuple):
    """With a `key`, it lasts until that run has ended. Without, it lasts while indexing does."""

    reader: EventReader
    reading: Reading
    key: str | None


class JournalIndexer:
    """`where` is the journal in `folder`, or a hub that writes to it."""

    def __init__(self, index: RunIndex, where: Location, folder: str) -> None:
        self._index, self._where, self._folder = index, where, Path(folder)
        self._next_retention_at = 0.0
        # With `since`, a hub's name leads back into its journal.
        index.source = self._reader = read_events(where, since=0, follow=True)
        index.is_indexing = True
        self.gives_way = False
        """Set it while the streams are behind."""
        self._previews: list[_Preview] = []
        self._task = asyncio.create_task(self._read(), name="pyobserver-index")
        self._task.add_done_callback(self._tell_of_failure)
        with contextlib.suppress(HubError, OSError):  # The main reading reports these.
            if (since_s := self._time_of_newest_runs()) is not None:
                self._preview(since_s, None, _FIRST_STEP_S)

    async def _read(self) -> None:
        while True:
            is_previewing = sum(self._step(one, _STEP_S) for one in list(self._previews))
            try:
                batch = await self._reader.arecv_batch(_BATCH, 0 if self._previews else _TICK_S)
            except HubClosed:
                return
            except (HubError, OSError, ValueError) as error:
                self._index.fail(error)
                await asyncio.sleep(_TICK_S)
                continue
            self._index.add(batch)
            for producer in self._reader.take_ended():
                self._index.end_producer(producer)
            if time.monotonic() > self._next_retention_at:
                self._follow_retention()
            await asyncio.sleep(_GIVING_WAY_S if self.gives_way and not is_previewing else 0)

    def _tell_of_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._index.fail(error)

    def _follow_retention(self) -> None:
        """What the journal's owner has set to be deleted must not live on in the index."""
        self._next_retention_at = time.monotonic() + _RETENTION_S
        with (
            contextlib.suppress(HubError, OSError, ValueError),  # The main reading reports these.
            read_events(self._folder, follow=True) as reader,
        ):
            if times := [seen.time_ns for seen in reader.recv_batch(_BATCH, 0) if seen.seq]:
                self._index.drop_before(min(times))

    def _starts(self, since_s: float) -> list[float]:
        """The times of the first runs from then on, in Unix seconds."""
        times: list[float] = []
        with read_events(self._where, kinds=["run.start"], since=since_s, follow=True) as reader:
            while len(times) < _MOST_RUNS and (batch := reader.recv_batch(_MOST_RUNS, 0)):
                times += [seen.time_ns / 1e9 for seen in batch if seen.seq]
        return times

    def _time_of_newest_runs(self) -> float | None:
        """Found by bisection, since a journal's index goes by time. None if it has few runs."""
        give_up_at = time.thread_time() + _FIRST_STEP_S
        if len(times := self._starts(0)) < _MOST_RUNS:
            return None
        early, late = min(times), time.time()
        while late - early > 1e-5 and time.thread_time() < give_up_at:
            times = self._starts(middle := (early + late) / 2)
            if len(times) >= _MOST_RUNS:
                early = middle
            elif len(times) < _FEWEST_RUNS:
                late = middle
            else:
                return middle
        return early

    def look_ahead(self, key: str) -> None:
        """Begin to read a run that the main reading has not come to, at the time in its key."""
        is_new = all(preview.key != key for preview in self._previews)
        if self._index.is_indexing and is_new and len(self._previews) < _MAX_PREVIEWS:
            with contextlib.suppress(HubError, OSError, ValueError):
                self._preview((int(key[:16]) - 1) / 1e6, key, _STEP_S)

    def _preview(self, since_s: float, key: str | None, first_step_s: float) -> None:
        reader = read_events(self._where, since=since_s, follow=True)
        self._previews.append(preview := _Preview(reader, self._index.begin_preview(), key))
        self._step(preview, first_step_s)

    def _step(self, preview: _Preview, seconds: float) -> bool:
        """Read for about this long. Returns whether there may be more to read now."""
        (reader, reading, key), stop_at = preview, time.thread_time() + seconds
        with contextlib.suppress(HubError, OSError, ValueError):
            while self._index.is_indexing:
                self._index.add_to_preview(reading, batch := reader.recv_batch(_BATCH, 0), reader)
                if key is not None and key not in reading.open:
                    break
                if not batch or time.thread_time() > stop_at:
                    return bool(batch)
        self._previews.remove(preview)
        reader.close()
        self._index.end_preview(reading)
        return False

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        for reader in (self._reader, *(preview.reader for preview in self._previews)):
            reader.close()
