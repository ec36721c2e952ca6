"""Fills the board of `top` from a thread, so that reading goes on while it is drawn."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from pyobserver import HubClosed, Subscription
from pyobserver.cli.sources import Events
from pyobserver.cli.top.board import Board

_IDLE_S = 0.1
_MAX_ROWS, _MIN_ROWS = 65_536, 256
# How long one batch may keep the board from the screen.
_SLICE_S = 0.02


class _LatestNotice(logging.Handler):
    """Keeps the last warning, such as that a source's server is down. The screen hides stderr."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.text = f"{time.strftime('%H:%M:%SZ', time.gmtime())} {record.getMessage()}"


class BoardFeed:
    """`error` is what stopped the reading, if anything did. `notice.text` is the last warning."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self._board = Board()
        self._lock = threading.Lock()
        self._is_wanted = self._is_stopped = False
        self._thread = threading.Thread(target=self._read, name="pyobserver-top", daemon=True)
        self.error: Exception | None = None
        self.has_ended = False
        self.notice = _LatestNotice(logging.WARNING)

    def __enter__(self) -> BoardFeed:
        logging.getLogger("pyobserver").addHandler(self.notice)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped = True
        self._thread.join()
        logging.getLogger("pyobserver").removeHandler(self.notice)

    @contextlib.contextmanager
    def board(self) -> Iterator[Board]:
        """The board, which does not change inside this `with`."""
        self._is_wanted = True
        with self._lock:
            self._is_wanted = False
            yield self._board

    def _read(self) -> None:
        try:
            if isinstance(self._events.reader, Subscription):
                with contextlib.suppress(HubClosed):
                    self._read_columns(self._events.reader)
            else:
                self._read_events()
        except Exception as error:
            self.error = error
        self._note_losses()
        self.has_ended = True

    def _read_columns(self, subscription: Subscription) -> None:
        rows = _MIN_ROWS
        while not self._is_stopped:
            columns = subscription.recv_columns(rows, _IDLE_S)
            with self._lock:
                began = time.thread_time()
                self._board.add_columns(columns)
                cost_s = time.thread_time() - began
                is_behind = len(columns) == rows
            if cost_s > _SLICE_S:
                rows = max(rows // 2, _MIN_ROWS)
            elif is_behind:
                rows = min(rows * 2, _MAX_ROWS)
            self._note_losses()
            # Once the reader has caught up, a pause makes its batches larger and spares the
            # producer some wake-ups.
            self._rest(0 if is_behind else 0.005)

    def _read_events(self) -> None:
        for batch in self._events.batches(_IDLE_S):
            if self._is_stopped:
                return
            with self._lock:
                self._board.add_events(batch)
            self._note_losses()
            self._rest(0)

    def _note_losses(self) -> None:
        with self._lock:
            self._board.tracker.consult(self._events.reader)
        self._board.orphaned, self._board.damaged = self._events.orphaned, self._events.damaged

    def _rest(self, seconds: float) -> None:
        # Python's locks are not fair. Without a pause, this thread would take the lock again before
        # the screen could.
        if seconds or self._is_wanted:
            time.sleep(seconds or 0.001)
