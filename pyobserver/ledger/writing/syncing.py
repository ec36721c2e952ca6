"""Keeps the files that are not yet on the disk, so that any thread can sync them without a lock."""

from __future__ import annotations

import errno
import os

from pyobserver._signals import let_handlers_pass

_MAX_UNSYNCED_FILES = 32


class _File:
    """A file with its own descriptor, which outlasts rotation and any thread's sync."""

    fd = -1

    def __init__(self, fd: int) -> None:
        self.fd, self.changes, self.synced = fd, 1, 0

    def __del__(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)


class Unsynced:
    """The files that need syncing.

    Any thread may call `sync`, and only the writer the other methods. All raise OSError.
    """

    def __init__(self) -> None:
        self._files: list[_File] = []
        self._live: _File | None = None

    def begin_file(self, folder: str) -> None:
        """Have the folder synced too: a new file survives a power cut only if its name does."""
        self._live = None
        self._add(_File(os.open(folder, os.O_RDONLY)))

    def note_write(self, fd: int) -> None:
        if self._live is None:
            self._add(live := _File(os.dup(fd)))
            self._live = live
        else:
            self._live.changes += 1

    def _add(self, new: _File) -> None:
        self._files = [*(file for file in self._files if file.synced != file.changes), new]
        if len(self._files) > _MAX_UNSYNCED_FILES:
            self.sync()

    def sync(self) -> bool:
        """Put what was written on the disk. Says whether there was anything."""
        due = [(file, file.changes) for file in self._files if file.synced != file.changes]
        for file, changes in due:
            try:
                os.fsync(file.fd)
            except OSError as error:
                let_handlers_pass(error)
                # The kernel reports a failure once, so trying again would prove nothing.
                file.synced = changes
                # EINVAL means a device or a folder that has nothing to sync.
                if error.errno != errno.EINVAL:
                    raise
            file.synced = changes
        return bool(due)
