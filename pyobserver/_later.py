"""Work that a finaliser leaves for a safe moment.

A finaliser can run in the middle of any code, even code that holds a lock. So a finaliser must call
no observer and take no lock. This module takes none either: it hands the work to a helper thread,
which lives only while there is work.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import gc
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pyobserver import _core
from pyobserver._log import logger
from pyobserver._signals import block_signals

Work = Callable[[], object]

# The work may need a lock that the waiting thread holds, so every wait for it has a limit.
_PATIENCE_S = 0.25
_EXIT_PATIENCE_S = 2.0
# Work that takes longer than this keeps its thread, and the remaining work goes to a new one.
_SLOW_S = 0.05
_LINGER_S = 0.05
_TICK_S = 0.005

is_in_finaliser = _core.is_in_finaliser
is_collecting = _core.is_collecting


class _Shift:
    """The state of one helper thread: since when it has been busy, and whether it should end."""

    def __init__(self) -> None:
        self.busy_since: float | None = None
        self.is_over = False

    def is_slow(self) -> bool:
        return (since := self.busy_since) is not None and time.monotonic() - since > _SLOW_S


class _Agenda:
    """The work that waits, and the helper threads that do it."""

    def __init__(self) -> None:
        self.is_exiting = False
        self.start_afresh()

    def start_afresh(self) -> None:
        self.work: deque[Work] = deque()
        self.delayed: deque[tuple[float, Work]] = deque()
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.shifts: dict[int, _Shift] = {}
        self.has_thread = False

    def is_busy(self, *, with_slow: bool = False) -> bool:
        return bool(self.work) or any(
            shift.busy_since is not None and (with_slow or not shift.is_slow())
            for shift in self.shifts.copy().values()
        )

    def find_thread(self) -> None:
        if (self.work or self.delayed) and not self.has_thread:
            try:
                self.has_thread = True
                # `Thread.start` takes locks, so a bare `_thread` starts the helper for us.
                _thread.start_new_thread(self._supervise, ())
            except BaseException as error:
                # The next `leave` tries again, and whatever is still left is done at exit.
                self.has_thread = False
                if not isinstance(error, RuntimeError):
                    raise

    def _supervise(self) -> None:
        block_signals()
        shift, needed_at = self._begin_shift(), time.monotonic()
        while time.monotonic() - needed_at < _LINGER_S:
            time.sleep(_TICK_S)
            with contextlib.suppress(IndexError):
                while self.delayed[0][0] <= time.monotonic():
                    self.work.append(self.delayed.popleft()[1])
                    self.bell.put(None)
            if shift.is_slow() or shift.is_over:
                shift.is_over = True
                shift = self._begin_shift()
            if self.delayed or self.is_busy():
                needed_at = time.monotonic()
        shift.is_over, self.has_thread = True, False
        self.find_thread()

    def _begin_shift(self) -> _Shift:
        shift = _Shift()
        try:
            name = "pyobserver later"
            threading.Thread(target=self._serve, args=[shift], name=name, daemon=True).start()
        except RuntimeError:
            self._serve(shift, waits=False)
        return shift

    def _serve(self, shift: _Shift, *, waits: bool = True) -> None:
        self.shifts[_thread.get_ident()] = shift
        while not shift.is_over and (waits or self.work):
            if self.work:
                shift.busy_since = time.monotonic()
                self.do_first()
                shift.busy_since = None
            else:
                with contextlib.suppress(queue.Empty):
                    self.bell.get(timeout=_TICK_S)
        shift.is_over = True
        self.shifts.pop(_thread.get_ident(), None)

    def do_first(self) -> None:
        try:
            work = self.work.popleft()
        except IndexError:
            return
        _do(work)


_agenda = _Agenda()


def _do(work: Work) -> None:
    try:
        work()
    except BaseException:
        logger.exception("the work that a finaliser left has failed")


def leave(work: Work, *, delay_s: float = 0.0) -> None:
    """Have a helper thread do `work`. Work begins in order, and what it raises is logged."""
    if delay_s:
        _agenda.delayed.append((time.monotonic() + delay_s, work))
    else:
        _agenda.work.append(work)
        _agenda.bell.put(None)
    _agenda.find_thread()


def may_wait() -> bool:
    """Whether this thread may wait for work that was left.

    The garbage collector and a helper thread may not, since they would hold up that very work.
    """
    return not is_collecting() and _thread.get_ident() not in _agenda.shifts


def _leave_and_wait(works: Iterable[Work], timeout: float | None = None) -> None:
    deadline = time.monotonic() + (_PATIENCE_S if timeout is None else min(timeout, _PATIENCE_S))
    latches = []
    for work in works:
        latch = threading.Lock()
        latch.acquire()
        latches.append(latch)
        leave(partial(_core.call_all, work, latch.release))
    for latch in latches if may_wait() else ():
        latch.acquire(timeout=max(0.0, deadline - time.monotonic()))


def catch_up(hosts: Iterable[_core.Dispatcher], timeout: float | None = None) -> None:
    """Wait briefly for the events that `hosts` hold, and for the work that was left so far.

    It does not wait for work that has already proved slow.
    """
    works: list[Work] = [host._release_held for host in hosts]
    if (works or _agenda.is_busy()) and may_wait():
        _leave_and_wait(works or [lambda: None], timeout)


def finalise(work: Work) -> None:
    """Do the work of a finaliser that takes locks or calls observers, on a helper thread.

    A program that drops the last reference may count on the effect at once, so this waits briefly
    for the work if `may_wait` allows. At exit the work is done on this thread.
    """
    if sys.is_finalizing() or (_agenda.is_exiting and not is_collecting()):
        work()
    else:
        _leave_and_wait([work])


def holding_events(function: Callable[..., object], *args: Any) -> None:
    """Call `function` for a finaliser that only emits. Each host holds the events until it is safe.

    Like `finalise`, this waits briefly for their delivery if `may_wait` allows.
    """
    if _agenda.is_exiting:
        function(*args)
        return
    before = set(map(id, _core.holding_hosts()))
    _core.as_finaliser(function, *args)
    if may_wait():
        hosts = _core.holding_hosts()
        own = [host for host in hosts if id(host) not in before] or hosts
        _leave_and_wait(host._release_held for host in own)


def run_aside(work: Work) -> None:
    """Do `work` on a bare thread, where no signal handler can interrupt it, and wait briefly."""
    done = threading.Lock()
    done.acquire()

    def run() -> None:
        try:
            block_signals()
            work()
        finally:
            done.release()

    _thread.start_new_thread(run, ())
    done.acquire(timeout=_PATIENCE_S)


def finish_at_exit() -> None:
    """Wait a while for the helper threads, then do the rest here, since they are about to die."""
    deadline = time.monotonic() + (0.0 if _agenda.is_exiting else _EXIT_PATIENCE_S)
    _agenda.is_exiting = True
    _deliver_what_is_held()
    with contextlib.suppress(IndexError):
        while True:
            _agenda.work.append(_agenda.delayed.popleft()[1])
    while (_agenda.has_thread or _agenda.shifts) and _agenda.is_busy(with_slow=True):
        if time.monotonic() >= deadline:
            break
        time.sleep(_TICK_S)
    while _agenda.work:
        _agenda.do_first()
    _deliver_what_is_held()


def _deliver_what_is_held() -> None:
    for host in _core.holding_hosts():
        _do(host._finish_held)


gc.callbacks.append(_core.note_collection)
os.register_at_fork(after_in_child=_agenda.start_afresh)
atexit.register(finish_at_exit)
