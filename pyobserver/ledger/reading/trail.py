"""Walks the files of a ledger from oldest to newest, while writers and logrotate move them."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import stat
import time
from collections.abc import Callable, Generator, Iterator

from pyobserver.ledger.names import EVENTS_FILE
from pyobserver.ledger.reading.lines import Block, Part
from pyobserver.ledger.reading.parts import Rotated, identity_of, open_part, rotated_parts

_WRITE_TIME_S = 0.02
_MAX_PIPE_BYTES = 1 << 20
IDLE = Block("", 0, b"")
"""Stands for the moment at which everything written so far has been read."""
DRY = Block("", 0, b"")
"""Stands for a pipe that has nothing for now, and whose end is still to come."""


class Trail:
    """The files to read.

    A folder means all its parts. A file's path means that file, and any file that later takes its
    name.

    With `looks_back`, a file's path also means its rotated parts, since a cursor may lie in one of
    them.
    """

    def __init__(self, path: str, *, looks_back: bool = False) -> None:
        is_folder = os.path.isdir(path)
        self.live_path = os.path.join(path, EVENTS_FILE) if is_folder else path
        has_parts, rotated = is_folder or looks_back, self._list()
        self._done = set() if has_parts else {part.identity for part in rotated}
        self._is_leaving_part = self.is_pipe = False
        # A part that is not among these may be a copy of a file that is also read, as after
        # `gzip -k`.
        self._originals = {one.identity for one in rotated if one.path != f"{self.live_path}.gz"}
        self._copies: set[int | None] = set()
        self._lines_read: dict[int | None, int] = {}
        self._finished_bytes = self.bytes_read = 0
        self.total_bytes = sum(part.identity[1] for part in rotated) if has_parts else 0
        try:
            status = os.stat(self.live_path)
        except FileNotFoundError:
            self.exists = has_parts and bool(rotated)
        else:
            self.total_bytes += status.st_size
            self.exists, self.is_pipe = True, not stat.S_ISREG(status.st_mode)

    def bytes_held(self) -> int:
        """An upper bound on the bytes that are unread at this moment."""
        return (
            _MAX_PIPE_BYTES if self.is_pipe else Trail(self.live_path, looks_back=True).total_bytes
        )

    def leave_part(self) -> None:
        """Give no more of the file that the last block came from."""
        self._is_leaving_part = True

    def require(self) -> None:
        if not self.exists:
            raise FileNotFoundError(errno.ENOENT, "there is no ledger", self.live_path)

    def blocks(self, goes_on: Callable[[], bool] | None) -> Generator[Block, None, None]:
        """Without `goes_on`, the blocks that are there now.

        With it, also new ones, until it returns False.
        """
        while True:
            live = open_part(self.live_path)
            try:
                size = live.status().st_size if live else 0
                yield from self._rotated_before(live)
                if live is not None and goes_on is not None:
                    if not (yield from self._follow(live, goes_on)):
                        return
                    continue
                if live is not None:
                    yield from self._read_up_to(live, size)
            finally:
                if live is not None:
                    live.close()
            yield IDLE
            if goes_on is None or not goes_on():
                return

    def _read_up_to(self, live: Part, size: int) -> Iterator[Block]:
        """Read until just past `size`.

        Otherwise a ledger that is fed its own rows would never end.
        """
        for block in self._unread(live, live.blocks()):
            yield block
            if 0 < size < live.bytes_read:
                return
        while live.is_dry:
            yield DRY
            yield from self._unread(live, live.blocks())
        if live.was_emptied():
            self._finish(live)
            yield from self._rotated_before(None)
            return
        if live.is_mid_line and not self.is_pipe and time.time() - live.status().st_mtime < 1:
            time.sleep(_WRITE_TIME_S)  # A writer may be in the middle of that line.
            if finished := next(self._unread(live, live.blocks()), None):
                yield finished
                return
        yield from self._unread(live, live.rest())

    def _follow(self, live: Part, goes_on: Callable[[], bool]) -> Generator[Block, None, bool]:
        """Read `live` until another file takes its place. Returns False if told to stop first."""
        while True:
            if not live.bytes_read:
                # The file is empty, but rows may have come and been rotated away by copying
                # meanwhile.
                yield from self._rotated_before(live)
            is_succeeded = self._is_succeeded(live)
            status = live.status()
            yield from self._unread(live, live.blocks())
            if live.was_emptied():
                break
            if is_succeeded:
                yield from self._unread(live, live.rest())
                self._done.add(identity_of(status))
                break
            yield IDLE
            if not goes_on():
                return False
        self._finish(live)
        return True

    def _is_succeeded(self, live: Part) -> bool:
        """Whether a newer file has a row. Until then a writer may still add to a moved file."""
        own = live.status()
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(status := os.stat(self.live_path), own):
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
                yield block.without(skipped)
            if self._is_leaving_part:
                self._is_leaving_part = False
                self.bytes_read = self._finished_bytes + part.status().st_size
                return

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
                if (part := open_part(path)) is None:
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

    def _settled_list(self) -> tuple[list[Rotated], bool]:
        """The oldest parts, and whether those are all of them.

        A listing can miss a file that is renamed meanwhile, so only what two listings agree on is
        returned.
        """
        first = self._list()
        while (second := self._list())[: len(first)] != first:
            first = second
        return first, first == second

    def _list(self) -> list[Rotated]:
        return rotated_parts(self.live_path)
