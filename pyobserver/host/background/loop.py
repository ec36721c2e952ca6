"""The event loop on which a mailbox awaits the calls of an async observer."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

_POLL_S = 0.1
_MAX_THREADS = 16


class _OwnLoop(asyncio.SelectorEventLoop):
    """Runs the work of `to_thread` and `getaddrinfo` on daemon threads.

    The standard executor is joined at exit without a limit, and refuses work during the drain.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._thread_name = f"{name} helper"
        self._work: deque[tuple[concurrent.futures.Future[Any], Callable[[], Any]]] = deque()
        self._work_lock = threading.Lock()
        self._thread_count = 0

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        with self._work_lock:
            self._work.append((future, lambda: func(*args)))
            has_room = self._thread_count < _MAX_THREADS
            self._thread_count += has_room
        if has_room:
            try:
                threading.Thread(target=self._do_work, name=self._thread_name, daemon=True).start()
            except RuntimeError:  # Python 3.12 starts no thread at exit.
                self._do_work()
        return asyncio.wrap_future(future, loop=self)

    def _do_work(self) -> None:
        while True:
            with self._work_lock:
                if not self._work:
                    self._thread_count -= 1
                    return
                future, function = self._work.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


class CallbackLoop:
    """The application's loop, or else one on a thread of its own."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None, name: str) -> None:
        self._is_own = loop is None
        self._loop = loop or _OwnLoop(name)
        self._lacks_thread = False
        if self._is_own:
            try:
                threading.Thread(target=self._run_own, name=name, daemon=True).start()
            except RuntimeError:  # Python 3.12 starts no thread at exit.
                self._lacks_thread = True

    def _run_own(self) -> None:
        try:
            self._loop.run_forever()
            for task in (left_over := asyncio.all_tasks(self._loop)):
                task.cancel()
            if left_over:
                self._loop.run_until_complete(asyncio.wait(left_over, timeout=1.0))
        finally:
            self._loop.close()

    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self._loop

    def run(self, work: Coroutine[Any, Any, None]) -> None:
        """Wait, on another thread, until `work` has ended or the loop has closed."""
        if self._lacks_thread:
            # The caller's thread runs the loop. The mailbox reports work that was cut short.
            with contextlib.suppress(RuntimeError, asyncio.CancelledError):
                self._loop.run_until_complete(work)
            return
        ended = threading.Event()
        tasks = []  # a loop refers to its tasks only weakly

        def start() -> None:
            tasks.append(self._loop.create_task(work))
            tasks[0].add_done_callback(lambda _: ended.set())

        if self._call_soon(start):
            while not ended.wait(_POLL_S) and not self._loop.is_closed():
                pass
        if tasks and not tasks[0].done():
            # The loop closed before the task ended. The mailbox reports that, so asyncio need not.
            tasks[0]._log_destroy_pending = False  # type: ignore[attr-defined]
        work.close()

    def canceller(self) -> Callable[[], object]:
        """A function by which any thread can cancel the task that is running now."""
        task = asyncio.current_task()
        assert task is not None
        return lambda: self._call_soon(task.cancel)

    def _call_soon(self, callback: Callable[[], object]) -> bool:
        try:
            self._loop.call_soon_threadsafe(callback)
        except RuntimeError:  # it is closed
            return False
        return True

    def close(self) -> None:
        if self._is_own:
            self._call_soon(self._loop.stop)
