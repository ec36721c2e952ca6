"""The one rule for `flush` and `close` of a sink while events are still on their way to it.

An event that an observer emits waits until the current event is delivered. So does an event from a
signal handler that has interrupted an observer. An event that a finaliser emits is held by its
host. None of these has reached a sink yet.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

from pyobserver import _core, _later

# An observer of the held events may need a lock that the caller holds, so the wait always has a
# limit.
_PATIENCE_S = 2.0
_POLL_S = 0.001


def flush_in_turn(
    sink: object, flush: Callable[[float | None], bool], timeout: float | None = None
) -> bool:
    """Call `flush` with the time that is left. False instead, if events have yet to reach `sink`.

    In this module, a `sink` of None is taken to be registered with every host.
    """
    if any(_reaches(host, sink) for host in _core.waiting_hosts()):
        return False
    timeout = _wait_for_held(sink, _holders(sink), timeout)
    return not _holders(sink) and flush(timeout)


def close_in_turn(
    sink: object, close: Callable[[float | None], object], timeout: float | None = None
) -> bool:
    """Call `close` now and return True, or return False and have it called after the events.

    This waits for the events of every host, since another observer may pass them on to `sink`.
    """
    left = _wait_for_held(sink, _core.holding_hosts(), timeout)
    hosts = [
        one for one in _core.holding_hosts() if _later.is_in_finaliser() or _reaches(one, sink)
    ]
    rest = partial(_after_held, hosts, partial(close, timeout if hosts else left))
    return not _core.after_waiting_events(rest) and rest()


def _after_held(hosts: list[_core.Dispatcher], close: Callable[[], object]) -> bool:
    while hosts:
        if hosts.pop()._after_held(partial(_after_held, hosts, close)):
            return False
    close()
    return True


def _wait_for_held(
    sink: object, hosts: list[_core.Dispatcher], timeout: float | None
) -> float | None:
    """Wait for held events to reach `sink`. Returns what is left of `timeout`."""
    began = time.monotonic()
    _later.catch_up(hosts, timeout)
    if not hosts or not _later.may_wait():
        return timeout
    deadline = began + (_PATIENCE_S if timeout is None else timeout)
    while _holders(sink) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return None if timeout is None else max(0.0, deadline - time.monotonic())


def _holders(sink: object) -> list[_core.Dispatcher]:
    """The hosts that hold events for `sink`.

    A host whose callback is running here does not count: for that callback, the held events are
    simply later ones.
    """
    return [
        host
        for host in _core.holding_hosts()
        if _reaches(host, sink) and (_later.is_in_finaliser() or not host._postpones())
    ]


def _reaches(host: _core.Dispatcher, sink: object) -> bool:
    """Whether `sink` is registered with `host`, or with a host that is."""
    hosts = [host]
    for one in hosts:
        for entry in getattr(one, "_entries", ()):
            observer = entry.recipient.observer
            if sink is None or observer is sink:
                return True
            if isinstance(observer, _core.Dispatcher) and all(observer is not h for h in hosts):
                hosts.append(observer)
    return False
