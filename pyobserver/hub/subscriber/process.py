"""SubscriberProcess: an observer in a process of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from pyobserver._exit import let_emitters_finish
from pyobserver._log import logger
from pyobserver.events.errors import HubError
from pyobserver.events.names import check_name
from pyobserver.hub.cursor import parse_start
from pyobserver.hub.discovery import attach_reaching_back
from pyobserver.hub.hub import EventHub
from pyobserver.hub.journaled.reading import read_journal
from pyobserver.hub.selection import Selection
from pyobserver.hub.subscriber import child as subscriber_child
from pyobserver.journal.settings import journal_path

if TYPE_CHECKING:
    from typing_extensions import Self

# We stop before multiprocessing closes its own queues, which the observer may be writing to.
_EXIT_PRIORITY = 20
_PROCESS_NAME = "pyobserver-subscriber"


def _disown_children() -> None:
    """At exit, the child of a bare os.fork would try to join its parent's subscribers."""
    children = multiprocessing.process._children  # type: ignore[attr-defined]
    children -= {child for child in children if child.name == _PROCESS_NAME}


os.register_at_fork(after_in_child=_disown_children)


class _Recipe:
    """The factory and its arguments reach the child as bytes, so it can report a failed load."""

    def __init__(self, factory: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._parts = factory, args

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return bytes, (bytes(ForkingPickler.dumps(self._parts)),)
        except Exception as error:
            raise TypeError(
                "the factory and its arguments must be picklable, such as a class at the top "
                f"level of a module: {error}"
            ) from error


class SubscriberProcess:
    """Spawns a child that builds `factory(*args)` and delivers a hub's events to it.

    The keywords are those of `attach`. The child ends with the hub, unless it is to `follow`. It
    ignores Ctrl-C; if this process dies, it drains for at most 2 s and closes the observer.
    It also reads a journal by its path. With a `consumer`, it commits what it has delivered and
    stops at the observer's first exception, and the next child of that name goes on from there.
    If the child fails, the reason is logged here and kept in `error`.
    """

    def __init__(
        self,
        hub_or_name: EventHub | str | os.PathLike[str],
        factory: Callable[..., object],
        *args: Any,
        start: str = "now",
        kinds: Iterable[str] | None = None,
        run_id: str | None = None,
        follow: bool = False,
        poll_interval: float | None = None,
        consumer: str | None = None,
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "factory must be a class or function that builds the observer in the child, "
                f"not a {type(factory).__name__}"
            )
        if consumer is not None:
            check_name(consumer, "consumer")
        reading = start, Selection.of(kinds, run_id), follow, consumer
        source = hub_or_name.name if isinstance(hub_or_name, EventHub) else hub_or_name
        if isinstance(source, os.PathLike) or (isinstance(source, str) and os.sep in source):
            name = journal_path(source)
            parse_start(start, None)
            self._open_source = partial(read_journal, name, *reading, poll_interval)
        else:
            parse_start(start, name := check_name(source))
            self._open_source = partial(attach_reaching_back, name, *reading, False, poll_interval)
        self._label = f"{getattr(factory, '__qualname__', type(factory).__name__)} on {name!r}"
        self._recipe = _Recipe(factory, args)
        self._process: BaseProcess | None = None
        self._owner = os.getpid()
        self._settled = threading.Event()
        self._was_ready = False
        self.pid: int | None = None
        self.exitcode: int | None = None
        self.error: str | None = None

    def start(self) -> Self:
        """Returns once the child is attached. Raises HubError, with the reason, if it fails."""
        if self._process is not None:
            raise RuntimeError(f"the subscriber {self._label} has already been started")
        self._process = process = self._spawn()
        self._owner, self.pid = os.getpid(), process.pid
        self._at_exit = multiprocessing.util.Finalize(
            None, self._stop_at_exit, exitpriority=_EXIT_PRIORITY
        )
        self._monitor = threading.Thread(target=self._watch, name="pyobserver-child", daemon=True)
        self._monitor.start()
        try:
            self._settled.wait()
        except BaseException:
            self.stop(0)
            raise
        if not self._was_ready:
            self.stop()
            raise HubError(f"the subscriber {self._label} could not start: {self.error}")
        return self

    def _spawn(self) -> BaseProcess:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, os.getpid(), self._open_source, self._recipe
        process = context.Process(target=subscriber_child.main, args=arguments, name=_PROCESS_NAME)
        # The child inherits the mask, so Ctrl-C cannot hit it while Python starts. Starting the
        # tracker would undo the mask.
        multiprocessing.resource_tracker.ensure_running()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            with theirs:
                process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return process

    def _watch(self) -> None:
        process = self._process
        assert process is not None
        with contextlib.suppress(EOFError, OSError):
            while self._pipe in multiprocessing.connection.wait([self._pipe, process.sentinel]):
                if (message := self._pipe.recv()) == subscriber_child.READY:
                    self._was_ready = True
                    self._settled.set()
                else:
                    self.error = message
        process.join()
        # Another thread that starts a process may have reaped the child, and not yet stored its
        # exit code.
        for _ in range(100):
            if process.exitcode is None:
                time.sleep(0.01)
        self.exitcode = process.exitcode
        if self.exitcode or not self._was_ready:
            self.error = self.error or self._describe_exit()
            if self._was_ready:
                logger.error("the subscriber %s failed: %s", self._label, self.error)
        self._settled.set()

    def _describe_exit(self) -> str:
        if self.exitcode is not None and self.exitcode < 0:
            with contextlib.suppress(ValueError):
                return f"it was killed by {signal.Signals(-self.exitcode).name}"
        hint = "; a script must start it under `if __name__ == '__main__':`"
        return f"it exited with code {self.exitcode}{'' if self._was_ready else hint}"

    def is_alive(self) -> bool:
        return self._process is not None and self._monitor.is_alive()

    def stop(self, timeout: float | None = 5.0) -> None:
        """Drain what has been published, close the observer and join the child.

        What is unread after `timeout` seconds goes to `on_missed`. A child that hangs is ended
        about a second later. Stopping twice is harmless.
        """
        if self._process is None or self._owner != os.getpid():
            return
        with contextlib.suppress(OSError):
            self._pipe.send(timeout)
        self._monitor.join(None if timeout is None else timeout + 3 * subscriber_child.GRACE_S)
        if self._monitor.is_alive():
            self.error = f"it did not stop within {timeout} s, and was killed"
            self._process.kill()
            self._monitor.join()
        self._at_exit.cancel()
        self._pipe.close()
        with contextlib.suppress(ValueError):
            self._process.close()

    def _stop_at_exit(self) -> None:
        let_emitters_finish()
        self.stop()

    def __enter__(self) -> Self:
        return self if self._process is not None else self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<SubscriberProcess {self._label}, pid {self.pid}>"
