"""For `flush` and `close` of a sink, when they are called inside an observer or a finaliser.

A signal handler that interrupts an observer is inside it too. What these emit waits its turn, and
has reached no sink yet.
"""

from __future__ import annotations

from pyobserver import _core

events_are_waiting = _core.events_are_waiting
"""Whether this thread has emitted events that no observer has got. Then `flush` must fail."""

after_waiting_events = _core.after_waiting_events
"""If so, has a function called once they are delivered, and returns True. For `close`."""
