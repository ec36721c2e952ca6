"""Work that a finaliser leaves for a safe moment.

A finaliser can run in the middle of any code, also code that holds a lock. So it calls no observer
and takes no lock. Nothing here takes one either: the work goes to a thread, which lives only while
there is some.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from pyobserver import _core
from pyobserver._log import logger

Work = Callable[[], object]

# The work may need a lock that the waiting thread holds, so no wait for it is longer.
_PATIENCE_S = 0.25
_POLL_S = 0.0005

is_in_finaliser = _core.is_in_finaliser
is_collecting = _core.is_collecting


class _Agenda:
    def __init__(self) -> None:
        self.is_exiting = False
        self.start_afresh()

    def start_afresh(self) -> None:
        self.work: deque[tuple[float, Work]] = deque()
        self.has_thread = False
        self.thread_id = 0
        self.hurry_until = 0.0

    def find_thread(self) -> None:
        if self.work and not self.has_thread:
            try:
                self.has_thread = True
                _thread.start_new_thread(self._start_thread, ())
            except BaseException as error:
                # The next work tries again, and so does the exit.
                self.has_thread = False
                if not isinstance(error, RuntimeError):
                    raise

    def _start_thread(self) -> None:
        # Starting a `Thread` takes locks, so a bare thread does it.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self._serve, name="pyobserver later", daemon=True).start()
        except RuntimeError:
            self._serve()

    def _serve(self) -> None:
        self.thread_id = _thread.get_ident()
        self.do_work()
        self.thread_id, self.has_thread = 0, False
        self.find_thread()

    def do_work(self) -> None:
        while self.work:
            try:
                due, work = self.work.popleft()
                while self.hurry_until < time.monotonic() < due:
                    time.sleep(_POLL_S)
                work()
            except BaseException:
                logger.exception("the work that a finaliser left has failed")


_agenda = _Agenda()


def leave(work: Work, *, delay_s: float = 0.0) -> None:
    """Have our thread do `work`, in order. What it raises is logged."""
    _agenda.work.append((time.monotonic() + delay_s, work))
    _agenda.find_thread()


def catch_up(timeout: float | None = None) -> None:
    """Give the work that was left so far a moment to get done, as before closing a sink."""
    if not (_agenda.work or _agenda.has_thread) or _agenda.thread_id == _thread.get_ident():
        return
    deadline = time.monotonic() + (_PATIENCE_S if timeout is None else min(timeout, _PATIENCE_S))
    _agenda.hurry_until = max(_agenda.hurry_until, deadline)
    _agenda.find_thread()
    while _agenda.has_thread and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    _agenda.hurry_until = 0.0


def finalise(work: Work) -> None:
    """For a finaliser whose work takes locks or calls observers.

    A program that drops the last reference may count on the effect, so then this waits a moment.
    """
    if sys.is_finalizing() or (_agenda.is_exiting and not is_collecting()):
        work()
        return
    leave(work)
    if not is_collecting():
        catch_up()


def holding_events(function: Callable[..., object], *args: Any) -> None:
    """For a finaliser that only emits: each host holds the events for a safe moment.

    It waits a moment when `finalise` would.
    """
    if _agenda.is_exiting:
        function(*args)
        return
    _core.as_finaliser(function, *args)
    if not is_collecting():
        catch_up()


def run_aside(work: Work) -> None:
    """Do `work` on a bare thread, where no signal handler can cut it short, and wait a moment."""
    done = threading.Lock()
    done.acquire()

    def run() -> None:
        try:
            work()
        finally:
            done.release()

    _thread.start_new_thread(run, ())
    done.acquire(timeout=_PATIENCE_S)


def finish_at_exit() -> None:
    catch_up()
    _agenda.is_exiting, _agenda.hurry_until = True, float("inf")
    if not _agenda.has_thread:
        _agenda.do_work()


gc.callbacks.append(_core.note_collection)
os.register_at_fork(after_in_child=_agenda.start_afresh)
atexit.register(finish_at_exit)
