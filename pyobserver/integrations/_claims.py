"""Which hosts already hear of the model call that is under way, so that none counts it twice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from pyobserver import ObserverHost

_Value = TypeVar("_Value")
_claimed: ContextVar[tuple[ObserverHost, ...]] = ContextVar("pyobserver_claimed", default=())


def is_claimed(host: ObserverHost) -> bool:
    return host in _claimed.get()


def claiming(hosts: Iterable[ObserverHost]) -> contextlib.AbstractContextManager[None]:
    """Within it, an observed client skips these hosts, since its caller reports the call."""
    return setting(_claimed, (*_claimed.get(), *hosts))


@contextlib.contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        # The garbage collector may close a dropped coroutine in another context, where this fails.
        with contextlib.suppress(ValueError):
            variable.reset(token)
