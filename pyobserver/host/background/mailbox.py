"""The one queue between a run and an observer that must not hold it up."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from pyobserver import _core, _later
from pyobserver._log import Throttle
from pyobserver._signals import block_signals, set_signal_mask, signal_mask
from pyobserver.host.background.backlog import Backlog, Item, Order
from pyobserver.host.background.exit import everyone
from pyobserver.host.background.worker import Job, Worker
from pyobserver.host.recipient import report_failure
from pyobserver.host.waiting import close_in_turn, flush_in_turn

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from pyobserver.host.background.loop import CallbackLoop

MAX_STUCK_CALLS = 16
_HELD_POLL_S = 0.001
_FLUSH_POLL_S = 0.05


class Mailbox:
    """Turns items into calls, in order, on a worker. Putting never waits for a call.

    A watchdog replaces a worker whose call outlasts `call_timeout`. The old worker ends when its
    call returns. While MAX_STUCK_CALLS workers are stuck, no new one starts and the backlog grows.

    Only the workers, the watchdog and async calls take the lock. Putting, flushing and closing take
    none, so an exception or a signal handler that interrupts them leaves nothing locked or half
    done.
    """

    loss_grace_s = 0.0

    def __init__(
        self,
        name: str,
        jobs_for: Callable[[Item], Iterable[Job]],
        *,
        max_queue: int,
        call_timeout: float | None,
        loop: AbstractEventLoop | None = None,
        has_async: bool = False,
    ) -> None:
        if not isinstance(max_queue, int) or max_queue < 1:
            raise ValueError(f"max_queue must be a whole number from 1 up, not {max_queue!r}")
        if call_timeout is not None and not call_timeout > 0:
            raise ValueError(f"the timeout must be above 0 seconds, or None, not {call_timeout!r}")
        self.name = name
        # This returns the observer that is registered with hosts.
        self.owner: Callable[[], object] = lambda: None
        # Calls run under the creator's signal mask, since a process that an observer starts
        # inherits the mask and must still receive signals.
        self.mask_for_calls = signal_mask()
        self._jobs_for = jobs_for
        self._call_timeout = call_timeout
        self.inbox = _core.Inbox()
        self._ended = self._given_up = False
        self._begin(min(max_queue, sys.maxsize // 2), loop)
        # Threads start now, since none can be started once the interpreter is exiting.
        if has_async:
            self.callback_loop()
        self._start_threads()
        everyone.add(self)

    def _begin(self, max_queue: int, loop: AbstractEventLoop | None) -> None:
        self._lock = threading.RLock()
        self._job_began = threading.Condition(self._lock)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.inbox.start(max_queue, self._bell.put, self._attend)
        self._backlog = Backlog(self.inbox)
        self._jobs: deque[Job] = deque()
        self._worker: Worker | None = None
        self._watchdog: threading.Thread | None = None
        self._stuck: list[Worker] = []
        self._watchdog_sleeps = False
        self._flushers: set[threading.Lock] = set()
        self._app_loop = loop
        self._callback_loop: CallbackLoop | None = None
        self._throttle = Throttle()

    def start_afresh(self) -> None:
        """In the child of a fork: the threads are gone, and the backlog is the parent's."""
        self._ended = self.inbox.is_closed
        self._begin(self.inbox.capacity, None)

    @property
    def dropped(self) -> int:
        return self.inbox.dropped

    @property
    def is_in_use(self) -> bool:
        """False after `close` has timed out, and in a forked child that has put nothing yet."""
        return not self._given_up and (self._worker is not None or self.inbox.entered > 0)

    def put(self, item: Item) -> None:
        self.inbox.put(item)
        self.inbox.attend()

    def _attend(self, has_dropped: bool) -> None:
        """Start a worker if needed and log drops. The inbox calls this on the putting thread."""
        self._find_worker()
        if has_dropped:
            cause = "is closed" if self.inbox.is_closed else "is too slow and its queue is full"
            message = "observer %s %s: %d events dropped so far"
            self._throttle.warning(cause, message, self.name, cause, self.dropped)

    def _find_worker(self) -> None:
        if self.inbox.lacks_worker:
            try:
                _later.run_aside(self._start_threads)
            except RuntimeError as error:
                self._report_no_thread(error)

    def _report_no_thread(self, error: RuntimeError) -> None:
        self._throttle.error("thread", "no thread for observer %s: %s", self.name, error)

    def _start_threads(self) -> None:
        with self._lock:
            self.inbox.lacks_worker = False
            if self._worker is not None or self._ended or len(self._stuck) >= MAX_STUCK_CALLS:
                return
            try:
                if self._call_timeout is not None and self._watchdog is None:
                    name = f"pyobserver {self.name} watchdog"
                    self._watchdog = threading.Thread(target=self._watch, name=name, daemon=True)
                    self._watchdog.start()
                self._worker = Worker(self)
                self._worker.start()
            except RuntimeError as error:
                # The next item tries again.
                self._worker, self.inbox.lacks_worker = None, True
                if self._watchdog is not None and self._watchdog.ident is None:
                    self._watchdog = None
                self._report_no_thread(error)

    def next_job(self, worker: Worker, *, wait: bool) -> Job | None:
        """End the worker's job and give it the next.

        Without `wait`, it gets a job only if an async one is ready.
        """
        while True:
            with self._lock:
                worker.job = None
                if worker is not self._worker:
                    if wait:
                        self._stuck.remove(worker)
                        self._start_threads()
                    return None
                # Read this before refilling. Otherwise a last item could be put, and the inbox
                # closed, between the two.
                was_closed = self.inbox.is_closed
                has_jobs = self._refill()
                if has_jobs and not self._is_held(self._jobs[0]):
                    return self._assign(worker) if wait or self._jobs[0].is_async else None
                if not wait:
                    return None
                if was_closed and not has_jobs:
                    self._end()
                    return None
            if has_jobs:
                time.sleep(_HELD_POLL_S)
            else:
                block_signals()
                self._bell.get()
                set_signal_mask(self.mask_for_calls)

    def next_async_job(self, worker: Worker) -> Job | None:
        """`next_job` for the event loop, whose thread may be the one that gets Ctrl-C."""
        try:
            return self.next_job(worker, wait=False)
        except BaseException:
            # An exception at the very end of a `with` leaves its lock held.
            with contextlib.suppress(RuntimeError):
                self._lock.release()
            raise

    def _refill(self) -> bool:
        """Turn the next items into jobs if none is left. Returns whether there are jobs."""
        while not self._jobs:
            self._note_progress()
            try:
                if not (items := self._backlog.take()):
                    return False
                self._jobs.extend([job for item in items for job in self._jobs_for(item)])
            except BaseException:
                # On the application's loop, Ctrl-C can land here.
                self.inbox.dropped += bool(self.inbox.in_hand and not self._jobs)
                raise
        return True

    def _note_progress(self) -> None:
        """Wake the threads that wait in `flush`. Call it only while no call is being awaited."""
        if not self._jobs:
            self.inbox.in_hand = 0
        if self._flushers:
            for latch in self._flushers.copy():
                # The flusher has not woken from the last release yet.
                with contextlib.suppress(RuntimeError):
                    latch.release()

    def _is_held(self, job: Job) -> bool:
        inbox = self.inbox
        if job.is_held is None or 2 * (inbox.entered - inbox.left) >= inbox.capacity:
            return False
        return job.is_held()

    def is_worth_waiting_for(self, patience_s: float) -> bool:
        """Whether it has work, and no call that is stuck or has run for `patience_s`."""
        # The caller holds the lock of another mailbox, and so must not wait for this one.
        if not self._lock.acquire(blocking=False):
            return True
        try:
            if self._worker is None or self._stuck:
                return False
            if (job := self._worker.job) is not None:
                return time.monotonic() - job.began < patience_s
            return not self.inbox.has_passed(self.inbox.entered)
        finally:
            self._lock.release()

    def _assign(self, worker: Worker) -> Job:
        if self._watchdog_sleeps:
            self._job_began.notify()
            self._watchdog_sleeps = False
        job = self._jobs[0]
        job.began = time.monotonic()
        worker.job = job
        del self._jobs[0]
        return job

    def _end(self) -> None:
        self._ended = True
        self._worker = None
        self._note_progress()
        self._job_began.notify()
        if self._callback_loop is not None:
            self._callback_loop.close()

    def callback_loop(self) -> CallbackLoop:
        from pyobserver.host.background.loop import CallbackLoop

        with self._lock:
            if self._callback_loop is None:
                self._callback_loop = CallbackLoop(self._app_loop, f"pyobserver {self.name} loop")
            return self._callback_loop

    def _watch(self) -> None:
        block_signals()
        while (job := self._next_overdue()) is not None:
            message = "observer %s is still in %s after %g s, and is no longer awaited"
            self._throttle.warning("overdue", message, self.name, job.name, self._call_timeout)
            job.stop()
            with self._lock:
                if self._worker is None:
                    self._note_progress()
                self._start_threads()
                if self._worker is not None:
                    continue
                waiting = [worker.job for worker in self._stuck]
            # A thread cannot be made to end, but a task can.
            if cancel := next((job.cancel for job in waiting if job and job.cancel), None):
                cancel()
            message = "observer %s has %d calls stuck, and gets no more until one returns"
            self._throttle.error("stuck", message, self.name, len(waiting))

    def _next_overdue(self) -> Job | None:
        """Wait for a call to outlast its time, and take its worker off duty."""
        assert self._call_timeout is not None
        with self._lock:
            while not self._ended:
                if (worker := self._worker) is None or (job := worker.job) is None:
                    self._watchdog_sleeps = True
                    self._job_began.wait()
                elif (left_s := job.began + self._call_timeout - time.monotonic()) > 0:
                    self._job_began.wait(min(left_s, threading.TIMEOUT_MAX))
                else:
                    self._stuck.append(worker)
                    self._worker = None
                    return job
            return None

    def flush(self, timeout: float | None) -> bool:
        """Wait until what was put so far has been handled, dropped or given up on."""
        return flush_in_turn(self.owner(), self._flush, timeout)

    def _flush(self, timeout: float | None) -> bool:
        mark = self.inbox.mark()
        return self._wait_for(lambda: self.inbox.has_passed(mark), timeout)

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        if condition() or self._would_wait_for_itself():
            return condition()
        self._find_worker()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        latch = threading.Lock()
        try:
            self._flushers.add(latch)
            while not condition():
                if not (left_s := deadline - time.monotonic()) > 0:
                    return False
                latch.acquire(timeout=min(left_s, _FLUSH_POLL_S))
            return True
        finally:
            self._flushers.discard(latch)

    def _would_wait_for_itself(self) -> bool:
        on_loop = self._callback_loop is not None and self._callback_loop.is_current()
        return on_loop or threading.current_thread() is self._worker

    def finish(self) -> None:
        """Take no more. Once the backlog is handled, the observer is closed and the threads end."""
        self.inbox.close(Order.CLOSE)
        self._find_worker()

    def close(self, timeout: float | None) -> None:
        """Finish, and drop what is not handled in time. The observer is closed last."""
        close_in_turn(self.owner(), self._close, timeout)

    def _close(self, timeout: float | None) -> None:
        if self._given_up:
            return
        self.finish()
        if self._wait_for(lambda: self._ended, timeout) or self._would_wait_for_itself():
            return
        count = self.inbox.drop_all_but_last()
        self._given_up = True
        running = worker.job if (worker := self._worker) else None
        message = "observer %s did not finish in time for closing: %d events dropped"
        self._throttle.warning("close", message, self.name, count)
        if running and running.is_event:
            running.stop_on_new_thread()
        if self.loss_grace_s:
            self._wait_for(lambda: self._ended, self.loss_grace_s)

    def report(self, job: Job, error: BaseException) -> None:
        report_failure(self._throttle, self.name, job.name, error)

    def report_unstarted(self, job: Job) -> None:
        # The job was interrupted while being assigned, and will be assigned again.
        if job in self._jobs.copy():
            return
        self.inbox.dropped += job.is_event
        message = "observer %s has lost its event loop: %d events dropped so far"
        self._throttle.warning("loop", message, self.name, self.dropped)

    def report_cancelled(self, job: Job) -> None:
        self._throttle.warning("cancelled", "observer %s was cancelled in %s", self.name, job.name)
