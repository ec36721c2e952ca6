"""Closes what is still open when the process ends normally, a multiprocessing child included."""

from __future__ import annotations

import atexit
import enum
import os
import sys
import threading
import weakref
from typing import Protocol

from pyobserver._later import finish_at_exit
from pyobserver._log import logger


class Closable(Protocol):
    def close(self) -> object: ...


class Stage(enum.IntEnum):
    """The order of closing at exit. Queues go first, since they drain into the sinks."""

    QUEUES = 0
    SINKS = 1


_registered: weakref.WeakKeyDictionary[Closable, Stage] = weakref.WeakKeyDictionary()


def close_at_exit(closable: Closable, stage: Stage) -> None:
    """Call `closable.close()` at exit if it still exists. Closing twice must be harmless."""
    _registered[closable] = stage
    _child_exit.watch()


def _close(stage: Stage) -> None:
    # keyrefs() copies in one step, so other threads may go on registering.
    for reference in reversed(_registered.keyrefs()):
        if (closable := reference()) is not None and _registered.get(closable) is stage:
            try:
                closable.close()
            except Exception:
                logger.exception("could not close %r at exit", closable)


def let_emitters_finish() -> None:
    """At exit only: wait for the threads that may still emit, and drain the queues."""
    if _is_multiprocessing_child() and threading.main_thread().is_alive():
        # A child of multiprocessing runs its finalizers before it waits for its threads, so we wait
        # here, by the call that it would make next. That call also stops the idle threads of
        # executors.
        threading._shutdown()  # type: ignore[attr-defined]
    finish_at_exit()
    _close(Stage.QUEUES)


def _close_all() -> None:
    let_emitters_finish()
    _close(Stage.SINKS)


def _is_multiprocessing_child() -> bool:
    process = sys.modules.get("multiprocessing.process")
    return process is not None and process.parent_process() is not None


class _ChildExit:
    """Closes things in a child of multiprocessing, which may skip `atexit`.

    Such a child may leave by `os._exit`, and then only the finalizers of multiprocessing run.
    """

    def __init__(self) -> None:
        self._watching = False

    def watch(self) -> None:
        # A program that has not imported multiprocessing has no such children, so we need not
        # import it either.
        if self._watching or (util := sys.modules.get("multiprocessing.util")) is None:
            return
        self._watching = True
        # A new child drops the finalizers that it inherited and then runs the after-fork hooks, so
        # a hook must add our finalizer again.
        util.register_after_fork(self, _ChildExit._add_finalizer)
        self._add_finalizer()

    def _add_finalizer(self) -> None:
        sys.modules["multiprocessing.util"].Finalize(None, self._finalize, exitpriority=-1000)

    @staticmethod
    def _finalize() -> None:
        if _is_multiprocessing_child():
            _close_all()


_child_exit = _ChildExit()
atexit.register(_close_all)
os.register_at_fork(before=_child_exit.watch)
