"""Leaves signals to the application: its handlers' exceptions pass, and our threads take none."""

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
# A fault that is blocked kills the process without asking its handler.
_BLOCKABLE = tuple(_SIGNALS - {signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV})


def block_signals() -> None:
    """Call it first on a thread of ours."""
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _BLOCKABLE)


def signal_mask() -> frozenset[int]:
    return frozenset(_signal.pthread_sigmask(_signal.SIG_BLOCK, ()))


def set_signal_mask(mask: Iterable[int]) -> None:
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def is_from_handler(error: BaseException) -> bool:
    """Whether a frame in its traceback is that of a signal handler."""
    entry = error.__traceback__
    # Reading the locals of the frame that has caught it would tie the two into a cycle.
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
    """A handler is given a signal's number and then its caller's frame.

    One that has let go of these is known by its code. That alone would not do, since a handler may
    be taken out before we look, and shares the code of a decorator with other functions.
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
    """Call it first in an `except` that would swallow the error."""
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
