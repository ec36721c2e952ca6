"""The control segment through which the producers and readers of one name find each other."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import time
from typing import Any

from pyobserver import _core
from pyobserver._core import ffi, lib
from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.hub import tombstones
from pyobserver.hub.folder import CONTROL, DRAFT, Address, list_files, remove
from pyobserver.hub.segment import Segment, unreadable


def _pointer(mapping: _core.Mapping) -> Any:
    return ffi.cast("struct channel *", ffi.from_buffer(mapping))


def check_control(control: Segment, mapping: _core.Mapping) -> None:
    status = lib.channel_check(_pointer(mapping), control.size)
    if status == lib.SEGMENT_OK and control.size != tombstones.CONTROL_BYTES:
        status = lib.SEGMENT_DAMAGED
    if status != lib.SEGMENT_OK:
        raise unreadable(control, status)


class Channel:
    """A membership. Members hold a shared lock on the control file; without any it is swept.

    No step waits for a lock, so a stopped process holds nobody up.
    """

    def __init__(self, address: Address, control: Segment, mapping: _core.Mapping) -> None:
        self.address = address
        self.control = control
        self.mapping = mapping
        self._shared = _pointer(mapping)

    @classmethod
    def join(cls, folder: str, name: str) -> Channel:
        ignored: set[Address] = set()
        for attempt in itertools.count(1):
            with contextlib.suppress(FileNotFoundError):
                return cls._join_existing(folder, name, ignored) or cls._found(
                    folder, name, ignored
                )
            # Two founders have removed each other's drafts, so each waits a random time. The
            # `random` module is avoided, since its state belongs to the user.
            time.sleep(os.urandom(1)[0] / 255 * min(attempt, 50) / 1000)
        raise AssertionError

    @classmethod
    def _join_existing(cls, folder: str, name: str, ignored: set[Address]) -> Channel | None:
        for address, files in list_files(folder, name).items():
            if not files[CONTROL] or address in ignored:
                continue
            with contextlib.ExitStack() as undo:
                control = undo.enter_context(Segment.open(address.path(CONTROL), writable=True))
                try:
                    mapping = control.map_apart()
                    check_control(control, mapping)
                except HubError as error:
                    if error.errno is not None or not control.try_lock(fcntl.LOCK_EX):
                        raise
                    # A crash before an upgrade may have left it. It must not block the name.
                    logger.warning("ignoring a segment that nobody uses: %s", error)
                    ignored.add(address)
                    continue
                if not control.try_lock(fcntl.LOCK_SH):
                    remove(control.path)  # A sweeper holds it and is about to remove it.
                    continue
                os.stat(control.path)  # This raises if it was swept just before we had the lock.
                undo.pop_all()
                return cls(address, control, mapping)
        return None

    @classmethod
    def _found(cls, folder: str, name: str, ignored: set[Address]) -> Channel:
        """Create the channel. Of two founders, at least one sees and removes the other's draft."""
        address = Address(folder, name, os.urandom(6).hex())
        control = Segment.draft(address.path(DRAFT), tombstones.CONTROL_BYTES, fcntl.LOCK_SH)
        try:
            mapping = control.map_apart()
            lib.channel_create(_pointer(mapping))
            for rival, files in list_files(folder, name).items():
                if rival != address and "" in files[DRAFT]:
                    remove(rival.path(DRAFT))
            if {one for one, files in list_files(folder, name).items() if files[CONTROL]} - ignored:
                raise FileNotFoundError("a rival was first")
            control.rename(address.path(CONTROL))
        except BaseException:
            control.discard()
            raise
        return cls(address, control, mapping)

    @property
    def rings_announced(self) -> int:
        return int(lib.channel_rings(self._shared))

    def wake(self) -> None:
        lib.channel_wake(self._shared)
