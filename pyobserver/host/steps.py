"""Steps that an exception between two bytecodes can neither skip nor repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from pyobserver import _core

Step = Callable[[], object]

call_all = _core.call_all
"""Calls every step, whatever they raise, and then raises the first of their errors."""


def once(function: Callable[[Any], object], argument: object) -> Step:
    """A step that calls `function(argument)` only the first time that it is made.

    The step is pure C, so no exception can come between using it up and making the call.
    """
    return partial(next, map(function, [argument]), None)


def together(steps: Iterable[Step]) -> Step:
    return partial(call_all, *steps)
