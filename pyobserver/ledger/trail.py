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
from pyobserver.ledger.lines import Block, Part
from pyobserver.ledger.names import EVENTS_FILE, part_pattern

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
        self._original = {part.identity for part in rotated}
        self._done: set[Identity] = set() if is_folder else set(self._original)
        self._lines_read: dict[int | None, int] = {}
        self._finished_bytes = self.bytes_read = 0
        self.total_bytes = sum(size for _, size, _ in self._original - self._done)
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
        for block in self._counted(live, live.blocks()):
            yield block
            if 0 < size < live.bytes_read:
                return
        if live.is_mid_line and time.time() - live.status().st_mtime < 1:
            time.sleep(_WRITE_TIME_S)
            for block in self._counted(live, live.blocks()):
                yield block
                return
        yield from live.rest()

    def _follow(self, live: Part, wait: Callable[[], bool]) -> Generator[Block, None, bool]:
        """Read it until another file has its place. False if told to stop first."""
        while True:
            was_moved = self._was_moved(live)
            status = live.status()
            yield from self._counted(live, live.blocks())
            if live.was_emptied():
                break
            if was_moved:
                yield from live.rest()
                self._done.add(_identity(status))
                break
            yield IDLE
            if not wait():
                return False
        self._finish(live)
        return True

    def _was_moved(self, live: Part) -> bool:
        """A writer may still add to a moved file, until the new one has its first row."""
        try:
            status = os.stat(self._live_path)
        except FileNotFoundError:
            return False
        return status.st_size > 0 and not os.path.samestat(status, live.status())

    def _counted(self, part: Part, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            self.bytes_read = self._finished_bytes + part.bytes_read
            self.total_bytes = max(self.total_bytes, self.bytes_read)
            yield block

    def _finish(self, part: Part) -> None:
        self._finished_bytes = self.bytes_read
        if part.first_line is not None:
            self._lines_read[part.first_line] = part.lines_read

    def _rotated_before(self, live: Part | None) -> Iterator[Block]:
        while True:
            for path, identity in self._settled_list():
                if identity in self._done:
                    continue
                if live is not None and identity[0] == live.status().st_ino:
                    return
                if (part := _open(path)) is None:
                    break
                with contextlib.closing(part):
                    if part.status().st_ino != identity[0]:
                        break
                    yield from self._read_rotated(part, is_new=identity not in self._original)
                self._done.add(identity)
            else:
                return

    def _read_rotated(self, part: Part, *, is_new: bool) -> Iterator[Block]:
        """A part that appeared while we read may be a copy of one that we know, or part of one."""
        for block in self._counted(part, itertools.chain(part.blocks(), part.rest())):
            known = self._lines_read.get(part.first_line, 0) if is_new else 0
            if (skipped := known + 1 - block.line) <= 0:
                yield block
            elif not block.fault and part.lines_read > known:
                yield Block(block.path, known + 1, block.text.split(b"\n", skipped)[-1])
        self._finish(part)

    def _settled_list(self) -> list[_Rotated]:
        """A listing can miss a file that is renamed meanwhile, so a second must bear it out."""
        first = self._list()
        while (second := self._list())[: len(first)] != first:
            first = second
        return first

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
                with contextlib.suppress(FileNotFoundError):
                    part = _Rotated(path, _identity(os.stat(path)))
                    series.setdefault(match.lastgroup, []).append((order, part))
        ordered = [[part for _, part in sorted(series[key])] for key in sorted(series, key=str)]
        return ordered[0] if len(ordered) == 1 else list(heapq.merge(*ordered, key=_began_ns))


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
