"""The thread that makes the calls of a mailbox."""

from __future__ import annotations

import contextlib
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from pyobserver._signals import set_signal_mask
from pyobserver.host.recipient import Method

if TYPE_CHECKING:
    from pyobserver.host.background.loop import CallbackLoop
    from pyobserver.host.background.mailbox import Mailbox

# How long async calls in a row may keep the application's loop from its other tasks.
_STRETCH_S = 0.001
_STOP_WAIT_S = 0.01


class Job:
    """One call of an observer's method. `ask_to_stop` is called if the call times out.

    The job does not begin while `is_held()` is true, unless the queue is half full. `is_held()`
    must soon turn false.
    """

    __slots__ = (
        "args",
        "ask_to_stop",
        "began",
        "cancel",
        "is_async",
        "is_event",
        "is_held",
        "method",
    )

    def __init__(
        self,
        method: Method,
        args: tuple[Any, ...],
        *,
        is_async: bool,
        is_event: bool = False,
        ask_to_stop: Callable[[], object] | None = None,
        is_held: Callable[[], bool] | None = None,
    ) -> None:
        self.method = method
        self.args = args
        self.is_async = is_async
        self.is_event = is_event
        self.ask_to_stop = ask_to_stop
        self.is_held = is_held
        self.began = 0.0
        # This is set once the call is being awaited.
        self.cancel: Callable[[], object] | None = None

    @property
    def name(self) -> str:
        return getattr(self.method, "__name__", "a call")

    def stop(self) -> None:
        """Ask it to end. This may run the observer's cancellation callbacks."""
        if stop := self.ask_to_stop or self.cancel:
            stop()

    def stop_on_new_thread(self) -> None:
        """`stop` on a new thread, so that the observer's callbacks cannot hold up the caller."""
        stopper = threading.Thread(target=self.stop, name="pyobserver stop", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
            stopper.start()
            stopper.join(_STOP_WAIT_S)


class Worker(threading.Thread):
    """Takes jobs until its mailbox has no more for it. Nothing that a job raises gets out."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__(name=f"pyobserver {mailbox.name}", daemon=True)
        self.job: Job | None = None
        self._mailbox = mailbox

    def run(self) -> None:
        set_signal_mask(self._mailbox.mask_for_calls)
        while (job := self._mailbox.next_job(self, wait=True)) is not None:
            try:
                result = job.method(*job.args)
                if result is not None and inspect.isawaitable(result):
                    self._await_on_loop(job, result)
            except BaseException as error:
                self._mailbox.report(job, error)

    def _await_on_loop(self, job: Job, result: Awaitable[Any]) -> None:
        try:
            loop = self._mailbox.callback_loop()
            loop.run(self._await_jobs(loop, job, result))
        finally:
            if job.cancel is None:
                if inspect.iscoroutine(result):
                    result.close()
                self._mailbox.report_unstarted(job)
            elif self.job is not None and self.job.cancel is None:
                # Ctrl-C has landed between two calls on the application's loop.
                self._mailbox.report_unstarted(self.job)

    async def _await_jobs(self, loop: CallbackLoop, first: Job, result: Awaitable[Any]) -> None:
        """Await this job and the async jobs that follow it.

        Going back to the worker's thread for each job would cost far more.
        """
        import asyncio

        cancel = loop.canceller()
        job: Job | None = first
        stretch_ends = time.monotonic() + _STRETCH_S
        while job is not None:
            job.cancel = cancel
            try:
                await (result if job is first else job.method(*job.args))
            except (asyncio.CancelledError, GeneratorExit):
                self._mailbox.report_cancelled(job)
                return
            except BaseException as error:
                if _is_ctrl_c(error):
                    self._mailbox.report_cancelled(job)
                    raise
                self._mailbox.report(job, error)
            if time.monotonic() > stretch_ends:
                await asyncio.sleep(0)
                stretch_ends = time.monotonic() + _STRETCH_S
            job = self._mailbox.next_async_job(self)


def _is_ctrl_c(error: BaseException) -> bool:
    """Whether this is Ctrl-C, which must pass on.

    On the application's loop it is raised in whichever task is running, even ours.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and isinstance(error, KeyboardInterrupt)
