"""Walks the files of a ledger from oldest to newest, while writers and logrotate move them."""

from __future__ import annotations

import contextlib
import errno
import heapq
import itertools
import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from pyobserver.events.timestamps import parse_time
from pyobserver.ledger.names import EVENTS_FILE, part_pattern
from pyobserver.ledger.reading.lines import Block, Part

_WRITE_TIME_S = 0.02
_FIRST_TIME = re.compile(rb'"ts"\s*:\s*"([^"]+)"')
IDLE = Block("", 0, b"")
"""Stands for the moment at which everything written so far has been read."""

# Renaming changes none of it, and an inode that is used again differs in the rest.
Identity = tuple[int, int, int]


class _Rotated(NamedTuple):
    path: str
    identity: Identity


def _identity(status: os.stat_result) -> Identity:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Trail:
    """A folder stands for all its parts, and a file for itself and what later takes its name."""

    def __init__(self, path: str) -> None:
        is_folder = os.path.isdir(path)
        self._live_path = os.path.join(path, EVENTS_FILE) if is_folder else path
        self._folder, name = os.path.split(self._live_path)
        self._pattern = part_pattern(name)
        rotated = self._list()
        self._done = set() if is_folder else {part.identity for part in rotated}
        # Any other part may be a copy of a file that is also read, as after `gzip -k`.
        self._originals = {one.identity for one in rotated if one.path != f"{self._live_path}.gz"}
        self._copies: set[int | None] = set()
        self._lines_read: dict[int | None, int] = {}
        self._finished_bytes = self.bytes_read = 0
        self.total_bytes = sum(part.identity[1] for part in rotated) if is_folder else 0
        try:
            self.total_bytes += os.stat(self._live_path).st_size
        except FileNotFoundError:
            self.exists = is_folder and bool(rotated)
        else:
            self.exists = True

    def require(self) -> None:
        if not self.exists:
            raise FileNotFoundError(errno.ENOENT, "there is no ledger", self._live_path)

    def blocks(self, wait: Callable[[], bool] | None) -> Iterator[Block]:
        """Without `wait`, what is there now. With it, all that comes until it returns False."""
        while True:
            live = _open(self._live_path)
            try:
                size = live.status().st_size if live else 0
                yield from self._rotated_before(live)
                if live is not None and wait is not None:
                    if not (yield from self._follow(live, wait)):
                        return
                    continue
                if live is not None:
                    yield from self._read_up_to(live, size)
            finally:
                if live is not None:
                    live.close()
            yield IDLE
            if wait is None or not wait():
                return

    def _read_up_to(self, live: Part, size: int) -> Iterator[Block]:
        """Stops soon after `size`, or a ledger that is fed its own rows would never end."""
        for block in self._unread(live, live.blocks()):
            yield block
            if 0 < size < live.bytes_read:
                return
        if live.was_emptied():
            self._finish(live)
            yield from self._rotated_before(None)
            return
        if live.is_mid_line and time.time() - live.status().st_mtime < 1:
            time.sleep(_WRITE_TIME_S)  # its writer may be in the middle of it
            if finished := next(self._unread(live, live.blocks()), None):
                yield finished
                return
        yield from self._unread(live, live.rest())

    def _follow(self, live: Part, wait: Callable[[], bool]) -> Generator[Block, None, bool]:
        """Read it until another file has its place. False if told to stop first."""
        while True:
            if not live.bytes_read:
                # An empty file shows no sign of rows that came and were copied away meanwhile.
                yield from self._rotated_before(live)
            is_succeeded = self._is_succeeded(live)
            status = live.status()
            yield from self._unread(live, live.blocks())
            if live.was_emptied():
                break
            if is_succeeded:
                yield from self._unread(live, live.rest())
                self._done.add(_identity(status))
                break
            yield IDLE
            if not wait():
                return False
        self._finish(live)
        return True

    def _is_succeeded(self, live: Part) -> bool:
        """A writer may still add to a moved file, until a newer one has a row."""
        own = live.status()
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(status := os.stat(self._live_path), own):
                return False
            if status.st_size:
                return True
        others = {part.identity for part in self._list()} - self._done
        return any(inode != own.st_ino for inode, _, _ in others)

    def _unread(
        self, part: Part, blocks: Iterator[Block], is_copy: bool = False
    ) -> Iterator[Block]:
        """Leaves out the lines that were read from a copy of this part, or from its original."""
        for block in blocks:
            self.bytes_read = self._finished_bytes + part.bytes_read
            self.total_bytes = max(self.total_bytes, self.bytes_read)
            has_twin = is_copy or part.first_line in self._copies
            known = self._lines_read.get(part.first_line, 0) if has_twin else 0
            if (skipped := known + 1 - block.line) <= 0:
                yield block
            elif not block.fault and part.lines_read > known:
                yield Block(block.path, known + 1, block.text.split(b"\n", skipped)[-1])

    def _finish(self, part: Part) -> None:
        self._finished_bytes = self.bytes_read
        if part.first_line is not None:
            known = self._lines_read.get(part.first_line, 0)
            self._lines_read[part.first_line] = max(part.lines_read, known)

    def _rotated_before(self, live: Part | None) -> Iterator[Block]:
        while True:
            rotated, is_all = self._settled_list()
            for path, identity in rotated:
                if identity in self._done:
                    continue
                if live is not None and identity[0] == live.status().st_ino:
                    return
                if (part := _open(path)) is None:
                    break
                with contextlib.closing(part):
                    if part.status().st_ino != identity[0]:
                        break
                    yield from self._read_rotated(part, is_copy=identity not in self._originals)
                self._done.add(identity)
            else:
                if is_all:
                    return

    def _read_rotated(self, part: Part, *, is_copy: bool) -> Iterator[Block]:
        yield from self._unread(part, itertools.chain(part.blocks(), part.rest()), is_copy)
        self._finish(part)
        if is_copy:
            self._copies.add(part.first_line)

    def _settled_list(self) -> tuple[list[_Rotated], bool]:
        """The oldest parts, and whether there are no more.

        A listing can miss a file that is renamed meanwhile, so a second must bear it out.
        """
        first = self._list()
        while (second := self._list())[: len(first)] != first:
            first = second
        return first, first == second

    def _list(self) -> list[_Rotated]:
        try:
            names = set(os.listdir(self._folder or "."))
        except (FileNotFoundError, PermissionError):
            return []
        series: dict[str | None, list[tuple[list[int], _Rotated]]] = {}
        for name in names:
            # While both are there, the compressed one is still being written.
            is_twin = name.endswith(".gz") and name[:-3] in names
            if (match := self._pattern.fullmatch(name)) and (not is_twin or match["packed"]):
                path = os.path.join(self._folder, name)
                sign = -1 if match["age"] else 1
                order = [sign * int(number) for number in re.findall("[0-9]+", name)]
                if part := _look_at(path) or _look_at(f"{path}.gz"):
                    series.setdefault(match.lastgroup, []).append((order, part))
        ordered = [[part for _, part in sorted(series[key])] for key in sorted(series, key=str)]
        return ordered[0] if len(ordered) == 1 else list(heapq.merge(*ordered, key=_began_ns))


def _look_at(path: str) -> _Rotated | None:
    try:
        return _Rotated(path, _identity(os.stat(path)))
    except FileNotFoundError:
        return None


def _open(path: str) -> Part | None:
    try:
        return Part(path)
    except FileNotFoundError:
        return None


def _began_ns(rotated: _Rotated) -> int:
    """Names order the parts of one way of rotating. Between two ways, only the rows can tell."""
    with contextlib.suppress(OSError, ValueError), contextlib.closing(Part(rotated.path)) as part:
        if match := _FIRST_TIME.search(next(part.blocks(), IDLE).text):
            return parse_time(match[1].decode())
    return 0
