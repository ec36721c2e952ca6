"""Keeping a subscription's events undecoded. The work is in py_tape.c and py_sorter.c."""

from __future__ import annotations

from pyobserver import _core
from pyobserver.events import records

Copy = tuple[str, int, int, bytes]
"""Records that followed each other: their producer, the first one's seq, their count and bytes."""


class Tape(_core.Tape):
    """One run's events. Those that a `Sorter` adds are decoded each time that they are read."""

    __slots__ = ()
    _decode = staticmethod(records.decode)


class Sorter(_core.Sorter):
    """Its `take` gives a subscription's next event that no expected tape takes."""

    __slots__ = ()
    _decode = staticmethod(records.decode)
