"""The one queue between a run and an observer that must not hold it up."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from pyobserver._log import Throttle
from pyobserver.events.observed import ObservedEvent
from pyobserver.host.background.backlog import Backlog, Item, Order
from pyobserver.host.background.exit import everyone
from pyobserver.host.background.worker import Job, Worker
from pyobserver.host.recipient import report_failure

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from pyobserver.host.background.loop import CallbackLoop

MAX_STUCK_CALLS = 16
_HELD_POLL_S = 0.001


class Mailbox:
    """Turns items into calls, in order, on a worker. Putting never waits for a call.

    A watchdog replaces a worker whose call outlasts `call_timeout`. The old one ends when its
    call returns; while MAX_STUCK_CALLS have not, there is no new one and the backlog grows.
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
        self._jobs_for = jobs_for
        self._call_timeout = call_timeout
        self._closing = self._ended = self._given_up = False
        self._begin(max_queue, loop)
        # Threads start now, since none can be started once the interpreter is exiting.
        if has_async:
            self.callback_loop()
        with self.lock:
            self._start_threads()
        everyone.add(self)

    def _begin(self, max_queue: int, loop: AbstractEventLoop | None) -> None:
        # Re-entrant, since a signal handler or a finalizer may emit at any point.
        self.lock = threading.RLock()
        self._arrived = threading.Condition(self.lock)
        self._advanced = threading.Condition(self.lock)
        self._job_began = threading.Condition(self.lock)
        self._backlog = Backlog(max_queue)
        self._jobs: deque[Job] = deque()
        self._jobs_position = 0
        self._announced = 0
        self._worker: Worker | None = None
        self._watchdog: threading.Thread | None = None
        self._stuck: list[Worker] = []
        self._worker_sleeps = self._watchdog_sleeps = False
        self._flushers = 0
        self._app_loop = loop
        self._callback_loop: CallbackLoop | None = None
        self._throttle = Throttle()

    def start_afresh(self) -> None:
        """In the child of a fork: the threads are gone, and the backlog is the parent's."""
        self._ended = self._closing
        self._begin(self._backlog.capacity, None)

    @property
    def dropped(self) -> int:
        return self._backlog.dropped

    @property
    def is_in_use(self) -> bool:
        """False once given up on, and in the child of a fork that has put nothing."""
        return not self._given_up and (self._worker is not None or self._backlog.entered > 0)

    def put(self, item: Item) -> bool:
        """Returns whether an event was dropped: then call `report_drop`, holding no lock."""
        with self.lock:
            if self._closing:
                self._backlog.dropped += (is_event := isinstance(item, ObservedEvent))
                return is_event
            if self._announced:
                self._pass_on_missed(item.missed if isinstance(item, ObservedEvent) else 0)
            has_dropped = self._backlog.add(item)
            if self._worker_sleeps or self._worker is None:
                self._wake()
            return has_dropped

    def announce_missed(self, count: int) -> None:
        """Held back: the next event usually carries the same loss, which must be told only once."""
        with self.lock:
            self._announced += count

    def _pass_on_missed(self, carried: int = 0) -> None:
        orphaned, self._announced = self._announced - carried, 0
        if orphaned > 0:
            self.put(orphaned)

    def _wake(self) -> None:
        self._worker_sleeps = False
        self._arrived.notify()
        self._start_threads()

    def _start_threads(self) -> None:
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
            self._worker = None
            if self._watchdog is not None and self._watchdog.ident is None:
                self._watchdog = None
            self._throttle.error("thread", "no thread for observer %s: %s", self.name, error)

    def next_job(self, worker: Worker, *, wait: bool) -> Job | None:
        """End the worker's job and give it the next. Without `wait`, only a ready async one."""
        with self.lock:
            worker.job = None
            if self._flushers:
                self._advanced.notify_all()
            while worker is self._worker:
                if self._jobs:
                    if not self._is_held(self._jobs[0]):
                        return self._assign(worker) if wait or self._jobs[0].is_async else None
                    if not wait:
                        return None
                    self._arrived.wait(_HELD_POLL_S)
                elif items := self._backlog.take():
                    self._jobs_position = self._backlog.left
                    for item in items:
                        self._jobs.extend(self._jobs_for(item))
                    if self._flushers:
                        self._advanced.notify_all()
                elif not wait:
                    return None
                elif self._closing:
                    self._end()
                    return None
                else:
                    self._worker_sleeps = True
                    self._arrived.wait()
            if wait:
                self._stuck.remove(worker)
                self._start_threads()
            return None

    def _is_held(self, job: Job) -> bool:
        backlog = self._backlog
        if job.is_held is None or 2 * (backlog.entered - backlog.left) >= backlog.capacity:
            return False
        return job.is_held()

    def is_worth_waiting_for(self, patience_s: float) -> bool:
        """Whether it has work, and no call that is stuck or has run for `patience_s`."""
        # The caller holds the lock of another mailbox, and so must not wait for this one.
        if not self.lock.acquire(blocking=False):
            return True
        try:
            if self._worker is None or self._stuck:
                return False
            if (job := self._worker.job) is not None:
                return time.monotonic() - job.began < patience_s
            return not self._has_passed(self._backlog.entered)
        finally:
            self.lock.release()

    def _assign(self, worker: Worker) -> Job:
        job = worker.job = self._jobs.popleft()
        job.began = time.monotonic()
        if self._watchdog_sleeps:
            self._watchdog_sleeps = False
            self._job_began.notify()
        return job

    def _end(self) -> None:
        self._ended = True
        self._worker = None
        self._advanced.notify_all()
        self._job_began.notify()
        if self._callback_loop is not None:
            self._callback_loop.close()

    def callback_loop(self) -> CallbackLoop:
        from pyobserver.host.background.loop import CallbackLoop

        with self.lock:
            if self._callback_loop is None:
                self._callback_loop = CallbackLoop(self._app_loop, f"pyobserver {self.name} loop")
            return self._callback_loop

    def _watch(self) -> None:
        while (job := self._next_overdue()) is not None:
            message = "observer %s is still in %s after %g s, and is no longer awaited"
            self._throttle.warning("overdue", message, self.name, job.name, self._call_timeout)
            job.stop()
            with self.lock:
                self._advanced.notify_all()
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
        with self.lock:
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
        with self.lock:
            self._pass_on_missed()
            position = self._backlog.entered
            return self._wait_for(lambda: self._has_passed(position), timeout)

    def _has_passed(self, position: int) -> bool:
        is_busy = self._jobs or (self._worker is not None and self._worker.job is not None)
        return self._backlog.left >= position and not (is_busy and self._jobs_position <= position)

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        if self._would_wait_for_itself():
            return condition()
        self._flushers += 1
        try:
            limit = None if timeout is None else min(timeout, threading.TIMEOUT_MAX)
            return self._advanced.wait_for(condition, limit)
        finally:
            self._flushers -= 1

    def _would_wait_for_itself(self) -> bool:
        on_loop = self._callback_loop is not None and self._callback_loop.is_current()
        return on_loop or threading.current_thread() is self._worker

    def finish(self, *, close_observer: bool) -> None:
        """Take no more. The threads end once the backlog is handled."""
        with self.lock:
            if not self._closing:
                self._pass_on_missed()
                self._closing = True
                if close_observer:
                    self._backlog.add(Order.CLOSE)
                self._wake()

    def close(self, timeout: float | None) -> None:
        """Finish, and drop what is not handled in time. The observer is closed last."""
        with self.lock:
            if self._given_up:
                return
            self.finish(close_observer=True)
            if self._wait_for(lambda: self._ended, timeout) or self._would_wait_for_itself():
                return
            self._given_up = True
            has_close_waiting = self._backlog.left < self._backlog.entered
            count = self._backlog.drop_down_to(0)
            if has_close_waiting:
                self._backlog.add(Order.CLOSE)
            running = self._worker and self._worker.job
        message = "observer %s did not finish in time for closing: %d events dropped"
        self._throttle.warning("close", message, self.name, count)
        if running and running.is_event:
            running.stop_from_afar()
        if self.loss_grace_s:
            with self.lock:
                self._wait_for(lambda: self._ended, self.loss_grace_s)

    def report(self, job: Job, error: BaseException) -> None:
        report_failure(self._throttle, self.name, job.name, error)

    def report_drop(self) -> None:
        cause = "is closed" if self._closing else "is too slow and its queue is full"
        message = "observer %s %s: %d events dropped so far"
        self._throttle.warning(cause, message, self.name, cause, self.dropped)

    def report_unstarted(self, job: Job) -> None:
        with self.lock:
            self._backlog.dropped += job.is_event
        message = "observer %s has lost its event loop: %d events dropped so far"
        self._throttle.warning("loop", message, self.name, self.dropped)

    def report_cancelled(self, job: Job) -> None:
        self._throttle.warning("cancelled", "observer %s was cancelled in %s", self.name, job.name)
