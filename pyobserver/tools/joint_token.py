"""The token of a gated call, which has two parents: its session's token and its run's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pyobserver.host.cancellation import CancellationToken, Cause


class JointToken(CancellationToken):
    """Cancelled with any of its parents, none of which keeps it alive.

    It asks them each time. A callback on a parent would leave a moment in which the run is
    cancelled and the call could still start.
    """

    __slots__ = ("_others", "_own")

    def __init__(self, parent: CancellationToken, *others: CancellationToken) -> None:
        self._own, self._others = parent.child(), others

    @property
    def _cause(self) -> Cause | None:
        cause: Cause | None = self._own._cause
        for other in self._others:
            cause = cause or other._cause
        return cause

    @property
    def cancelled(self) -> bool:
        return self._cause is not None

    def child(self) -> CancellationToken:
        return JointToken(self._own, *self._others)

    def cancel(self, by: str = "", reason: str = "") -> None:
        self._own._claim(self._cause or Cause.of(by, reason))
        self._own.cancel()

    @contextlib.contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        # The relay calls back once, however many of the parents are cancelled.
        relay = CancellationToken()
        with relay.on_cancel(callback), contextlib.ExitStack() as stack:
            for token in (self._own, *self._others):
                stack.enter_context(token.on_cancel(relay.cancel))
            yield

    def __reduce__(self) -> tuple[Any, ...]:
        return JointToken, (self._own, *self._others)
