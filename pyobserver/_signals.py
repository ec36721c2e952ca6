"""Leaves signals to the application.

The exceptions of its signal handlers are never swallowed, and our threads receive no signals.
"""

from __future__ import annotations

# The wrappers in `signal` make an enum of each number, which is slow and may call a `repr`.
import _signal  # type: ignore[import-not-found]
import inspect
import signal
import sys
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType, TracebackType

_SIGNALS: frozenset[int] = frozenset(_signal.valid_signals())
# The signals of faults stay unblocked: a blocked fault kills the process without running its
# handler.
_BLOCKABLE = tuple(_SIGNALS - {signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV})


def block_signals() -> None:
    """Block signals on this thread. Each thread that we start calls this first."""
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _BLOCKABLE)


def signal_mask() -> frozenset[int]:
    return frozenset(_signal.pthread_sigmask(_signal.SIG_BLOCK, ()))


def set_signal_mask(mask: Iterable[int]) -> None:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised `error`, as its traceback shows."""
    entry = error.__traceback__
    # Skip the frame that caught the error. Reading its locals would tie the frame and the error
    # into a reference cycle.
    if entry is not None and _is_a_caller(entry.tb_frame):
        entry = entry.tb_next
    while entry is not None:
        if _is_of_handler(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _is_a_caller(frame: FrameType) -> bool:
    caller: FrameType | None = sys._getframe(1)
    while caller is not None and caller is not frame:
        caller = caller.f_back
    return caller is not None


def _is_of_handler(frame: FrameType) -> bool:
    """Whether this is the frame of a signal handler.

    A handler's arguments give it away: a signal's number, and then the frame that it interrupted.
    If it has deleted or rebound them, we compare its code with that of the installed handlers. That
    test alone would not do: the handler may have been removed by now, and a decorated handler
    shares its code with other functions.
    """
    found = inspect.getargvalues(frame)
    arguments = [found.locals.get(name) for name in found.args]
    if found.varargs:
        rest = found.locals.get(found.varargs)
        arguments += rest if type(rest) is tuple else [None]
    for number, given in pairwise(arguments):
        is_number = type(number) in (int, signal.Signals) and number in _SIGNALS
        if is_number and given is not None and given is frame.f_back:
            return True
    has_let_go = any(one is None or type(one) is FrameType for one in arguments)
    return has_let_go and any(_code_of(_signal.getsignal(one)) is frame.f_code for one in _SIGNALS)


def _code_of(handler: object) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def let_handlers_pass(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it.

    Call this first in any `except` that would swallow the error.
    """
    if is_from_handler(error):
        raise error


class suppress_own:
    """As `contextlib.suppress`, but a signal handler's exception passes."""

    def __init__(self, kind: type[BaseException]) -> None:
        self._kind = kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> bool:
        return isinstance(error, self._kind) and not is_from_handler(error)
