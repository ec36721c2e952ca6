"""Tells the exception of a signal handler, which is the application's, from one of ours."""

from __future__ import annotations

import inspect
from types import FrameType, TracebackType


def is_from_handler(error: BaseException) -> bool:
    """A handler shows in the traceback as a function that was given its caller's frame."""
    entry = error.__traceback__
    while entry is not None:
        if _was_given_its_caller(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _was_given_its_caller(frame: FrameType) -> bool:
    found = inspect.getargvalues(frame)
    arguments = [found.locals.get(name) for name in found.args]
    if type(rest := found.locals.get(found.varargs or "")) is tuple:
        arguments += rest
    return frame.f_back is not None and any(one is frame.f_back for one in arguments)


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
