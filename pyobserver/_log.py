"""The package's logger, and a rate limit for faults that repeat with every event."""

from __future__ import annotations

import logging
import time
from collections.abc import Hashable

from pyobserver._signals import suppress_own

logger = logging.getLogger("pyobserver")

_QUIET_S = 10.0
_MAX_KEYS = 1024


class Throttle:
    """Logs a fault at once, then at most every ten seconds with a count of those held back."""

    def __init__(self) -> None:
        self._held_back: dict[Hashable, tuple[float, int]] = {}

    def warning(
        self, key: Hashable, message: str, *args: object, exc_info: BaseException | None = None
    ) -> None:
        """Log unless `key` was logged a moment ago. Never raises, whatever the handlers do."""
        self._log(logging.WARNING, key, message, args, exc_info)

    def error(
        self, key: Hashable, message: str, *args: object, exc_info: BaseException | None = None
    ) -> None:
        self._log(logging.ERROR, key, message, args, exc_info)

    def _log(
        self,
        level: int,
        key: Hashable,
        message: str,
        args: tuple[object, ...],
        exc_info: BaseException | None,
    ) -> None:
        now = time.monotonic()
        quiet_until, count = self._held_back.get(key, (now, 0))
        if now < quiet_until:
            self._held_back[key] = quiet_until, count + 1
            return
        if len(self._held_back) >= _MAX_KEYS:
            self._held_back.clear()
        self._held_back[key] = now + _QUIET_S, 0
        if count:
            message += f" (and {count} more times since the last report)"
        with suppress_own(Exception):
            logger.log(level, message, *args, exc_info=exc_info, stacklevel=3)
