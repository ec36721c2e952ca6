"""A producer's journal: joining it, and every wait for its thread."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from pyobserver import _core
from pyobserver._core import lib
from pyobserver._log import Throttle
from pyobserver.events.deadline import Deadline
from pyobserver.hub.segment import NO_ROOM, Segment
from pyobserver.journal.folder import unwritable
from pyobserver.journal.settings import Journal

# Waits are this short so that signal handlers run soon. They run on the main thread, which does not
# wake if another thread took the signal.
_LONGEST_SLEEP_S = 0.05

# These were closed while their threads were blocked on the disk. Each keeps its ring's lock until
# its thread ends.
_unfinished: set[Saving] = set()


class Progress(NamedTuple):
    """Positions in a ring. What is `stored` is in the file, and synced if need be."""

    published: int = 0
    stored: int = 0
    lost_until: int = 0
    is_stuck: bool = True

    def has(self, since: int, until: int) -> bool | None:
        """Whether the journal has all positions between the two, or None if that is undecided."""
        if self.lost_until > since or (self.is_stuck and self.stored < until):
            return False
        return True if self.stored >= until else None


class Saving:
    def __init__(self, journal: Journal, ring: Segment, mapping: _core.Mapping) -> None:
        self._journal, self._ring = journal, ring
        self._throttle, self._failures_logged = Throttle(), 0
        self.saver = _core.Saver(mapping, os.fsencode(ring.path), journal.wait_s > 0)

    def join(self, *, may_raise: bool) -> None:
        """Join the journal. If that fails and does not raise, the thread goes on trying."""
        code = self.saver.join()
        if code and may_raise and code not in NO_ROOM:
            raise unwritable(str(self._journal.directory), code)
        if code:
            self._log_failure(code)

    def log_failures(self) -> int:
        """The thread cannot log, so the producer does. Returns how many there have been."""
        if (failures := self.saver.failures) != self._failures_logged:
            self._failures_logged = failures
            self._log_failure(self.saver.last_error)
        return failures

    def _log_failure(self, code: int) -> None:
        self._throttle.error(
            code,
            "the journal %s cannot be written (%s): the run goes on, and what leaves the ring "
            "meanwhile will count as missed",
            self._journal.directory,
            "it has a newer format" if code == lib.JOURNAL_OTHER_VERSION else os.strerror(code),
        )

    def wait_for_room(self, lacks_room: Callable[[], bool]) -> None:
        if lacks_room() and not self._wait_until(lambda: not lacks_room(), self._journal.wait_s):
            self.saver.give_up_waiting()
            self._throttle.error(
                "stall",
                "the journal %s freed no room for %g s: the run goes on, and what leaves the ring "
                "until the journal has caught up will count as missed",
                self._journal.directory,
                self._journal.wait_s,
            )

    def progress(self) -> Progress:
        saver = self.saver
        stored = saver.saved if self._journal.fsync is None else saver.synced
        return Progress(
            saver.head, stored, saver.lost_until, saver.is_failing or saver.has_finished
        )

    def wait_until_stored(self, since: int, until: int, deadline: Deadline) -> None:
        """It returns early once the positions from `since` to `until` cannot all be stored."""
        self.saver.want_sync()
        self._wait_until(lambda: self.progress().has(since, until) is not None, math.inf, deadline)

    def _wait_until(
        self, is_done: Callable[[], bool], stall_s: float, deadline: Deadline | None = None
    ) -> bool:
        """Returns False at the deadline, or once nothing has been saved for `stall_s` seconds."""
        saver, saved, give_up_at = self.saver, -1, 0.0
        deadline = deadline or Deadline(None)
        saver.wake()
        while True:
            ticket = saver.arm()
            if is_done():
                return True
            if saver.saved != saved:
                saved, give_up_at = saver.saved, time.monotonic() + stall_s
            seconds = deadline.at_most(min(give_up_at - time.monotonic(), _LONGEST_SLEEP_S))
            if not seconds:
                return False
            saver.wait(ticket, seconds)

    def finish(self) -> bool:
        """Save and seal the closed ring, and let go of it. False if the thread has not ended."""
        saver = self.saver
        saver.finish()
        _unfinished.add(self)
        stall_s = 0 if saver.has_stalled else self._journal.wait_s
        has_finished = self._wait_until(lambda: saver.has_finished, stall_s)
        for saving in _unfinished.copy():
            if saving.saver.has_finished:
                saving._ring.close()
                _unfinished.discard(saving)
        self.log_failures()
        if saver.lost_until:
            message = "the journal %s lacks some events, which its readers will count as missed"
            self._throttle.error("loss", message, self._journal.directory)
        return has_finished
