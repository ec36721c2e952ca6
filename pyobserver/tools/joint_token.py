"""The token of a gated call, which has two parents: its session's token and its run's."""

from __future__ import annotations

from typing import Any

from pyobserver.host.cancellation import CancellationToken, Cause


class JointToken(CancellationToken):
    """Cancelled when any of its parents is. No parent keeps it alive.

    It checks its parents each time that it is asked. With a callback on a parent, there would be a
    moment in which the run is cancelled and the call could still start.
    """

    __slots__ = ("_others", "_own")

    def __init__(self, parent: CancellationToken, *others: CancellationToken) -> None:
        # `_own` must be a plain token, since only that has the C state for `_claim`. So a gated
        # call inside another one takes its parent apart.
        if isinstance(parent, JointToken):
            others, parent = (*parent._others, *others), parent._own
        self._own: CancellationToken = parent.child()
        self._others: tuple[CancellationToken, ...] = others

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

    def _lineage(self) -> list[CancellationToken]:
        return [token for one in (self._own, *self._others) for token in one._lineage()]

    def __reduce__(self) -> tuple[Any, ...]:
        return JointToken, (self._own, *self._others)
