"""Tells a chunk's fault, which must not reach the run, from an exception that must."""

from __future__ import annotations

import traceback

from pyobserver._log import Throttle
from pyobserver._signals import is_from_handler
from pyobserver.streams.fold import Emit

_throttle = Throttle()


def passing_errors(emit: Emit) -> Emit:
    """For a host with `raise_errors`. The wrapper's frame marks what its observers raise."""
    return lambda *delta: _emit_for_observers(emit, *delta)


def _emit_for_observers(emit: Emit, *delta: object) -> object:
    return emit(*delta)


def forgive(error: Exception) -> None:
    """Log what reading a chunk raised. That of an observer or a signal handler is raised again."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(one.f_code is _emit_for_observers.__code__ for one in frames) or is_from_handler(error):
        raise error
    name = type(error).__name__
    _throttle.warning(name, "reading a piece of a model's reply raised %s: it is left out", name)
