"""The moment at which a call with a timeout gives up."""

from __future__ import annotations

import math
import time


class Deadline:
    __slots__ = ("_at",)

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds or None, not nan")
        self._at = math.inf if timeout is None else time.monotonic() + timeout

    def has_passed(self) -> bool:
        return time.monotonic() >= self._at

    def at_most(self, seconds: float) -> float:
        return max(min(seconds, self._at - time.monotonic()), 0.0)
