"""One pass through a ledger, from a place on. It never waits for rows."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Generator, Iterable

from pyobserver.ledger.reading.departures import Departures
from pyobserver.ledger.reading.lines import Block
from pyobserver.ledger.reading.places import Place, newest_place, oldest_place, skip_to
from pyobserver.ledger.reading.stretches import Parser, Stretch
from pyobserver.ledger.reading.trail import DRY, IDLE, Trail


class Reading:
    """One pass. `report` gets the path, number and fault of each line that is not a valid row."""

    def __init__(
        self, path: str, follow: bool, strict: bool, report: Callable[[str, int, str], None]
    ) -> None:
        self.path = path
        self.stopped = threading.Event()
        self.departures = Departures(path)
        self._follow, self._strict, self._report = follow, strict, report
        self._has_looked_last = False
        # Until a path exists, there is no telling whether it will be a file or a folder.
        self.trail = None if follow and not os.path.exists(path) else Trail(path)
        if self.trail and not follow:
            self.trail.require()

    @property
    def is_pipe(self) -> bool:
        return self.trail is not None and self.trail.is_pipe

    def begin(self, start: str) -> tuple[Place, Generator[Stretch | None, None, None]]:
        """The place that `start` stands for, and the stretches from there on.

        The stretches include a None wherever there is nothing more to read for now.
        """
        if not isinstance(start, str):
            raise TypeError(
                f'start must be "oldest", "now" or a cursor, not {type(start).__name__}'
            )
        self.departures.look(is_urgent=True)
        if start not in ("oldest", "now"):
            place = Place.parse(start)
        elif self.trail is None or self.is_pipe:
            place = Place.before_any_row()
        else:
            is_now = start == "now"
            place = newest_place(self.trail.live_path) if is_now else oldest_place(self.path)
        if start == "oldest" or place.is_before_any_row:
            return place, self._stretches(place, [], self._blocks())
        return place, self._resumed(place)

    def again(self, place: Place) -> Generator[Stretch | None, None, None]:
        """As `begin`, after an interrupt has ended the generator that `begin` returned."""
        self._has_looked_last = False
        yield from self.begin(str(place))[1]

    def _resumed(self, place: Place) -> Generator[Stretch | None, None, None]:
        if self.is_pipe:
            raise ValueError(f"{self.path} is a pipe, which cannot be read from a cursor")
        self.trail = Trail(self.path, looks_back=True)
        blocks = self._blocks()
        try:
            return self._stretches(place, [skip_to(place, self.trail, blocks)], blocks)
        except BaseException:
            blocks.close()
            raise

    def _goes_on(self) -> bool:
        """Whether to look for more rows. After `stop` there is one last look."""
        if self._has_looked_last:
            return False
        self._has_looked_last = self.stopped.is_set()
        self.departures.look(is_urgent=self._has_looked_last)
        return True

    def _blocks(self) -> Generator[Block, None, None]:
        while self.trail is None:
            if os.path.exists(self.path):
                self.trail = Trail(self.path)
            else:
                yield IDLE
                if not self._goes_on():
                    return
        yield from self.trail.blocks(self._goes_on if self._follow else None)

    def _stretches(
        self, place: Place, first: Iterable[Block], blocks: Generator[Block, None, None]
    ) -> Generator[Stretch | None, None, None]:
        parser, was_idle = Parser(place, self._report, self._strict), False
        with contextlib.closing(blocks):
            for block in itertools.chain(first, blocks):
                if block is IDLE:
                    self.departures.confirm()
                # One IDLE is not enough to stop at: a look that began before the last block was
                # read may have missed a rotation.
                if block is DRY or (block is IDLE and was_idle):
                    yield None
                    if block is DRY and not self._goes_on():
                        return
                else:
                    yield from parser.stretches(block)
                was_idle = block is IDLE
