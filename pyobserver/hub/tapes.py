"""Keeps a subscription's events undecoded. The work is in py_tape.c and py_sorter.c."""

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
    """Copies events onto their runs' tapes. `take` returns the next event that has no tape."""

    __slots__ = ()
    _decode = staticmethod(records.decode)
