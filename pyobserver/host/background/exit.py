"""Restarts every mailbox after a fork, and drains and closes them all at exit."""

from __future__ import annotations

import os
import time
import weakref
from typing import TYPE_CHECKING

from pyobserver._exit import Stage, close_at_exit

if TYPE_CHECKING:
    from pyobserver.host.background.mailbox import Mailbox

# These add up to under two seconds. Closing has its own share, so that a hung observer cannot use
# it up by draining.
_EXIT_DRAIN_S = 1.8
_EXIT_CLOSE_S = 0.15


class _Everyone:
    """All mailboxes of the process. At exit they share one deadline."""

    def __init__(self) -> None:
        self._mailboxes: weakref.WeakKeyDictionary[Mailbox, None] = weakref.WeakKeyDictionary()
        os.register_at_fork(after_in_child=self._start_afresh)

    def add(self, mailbox: Mailbox) -> None:
        self._mailboxes[mailbox] = None
        close_at_exit(self, Stage.QUEUES)

    def _newest_first(self) -> list[Mailbox]:
        return [box for ref in reversed(self._mailboxes.keyrefs()) if (box := ref()) is not None]

    def _start_afresh(self) -> None:
        for mailbox in self._newest_first():
            mailbox.start_afresh()

    def close(self) -> None:
        # All drain before any closes, since one observer may feed another's queue.
        mailboxes = [mailbox for mailbox in self._newest_first() if mailbox.is_in_use]
        deadline = time.monotonic() + _EXIT_DRAIN_S
        for mailbox in mailboxes * 2:
            mailbox.flush(deadline - time.monotonic())
        for mailbox in mailboxes:
            mailbox.finish()
        for mailbox in mailboxes:
            mailbox.close(deadline + _EXIT_CLOSE_S - time.monotonic())


everyone = _Everyone()
