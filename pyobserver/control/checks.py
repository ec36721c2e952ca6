"""The argument checks and errors that `Control` and `RemoteConfirm` share."""

from __future__ import annotations

import math

from pyobserver.events.errors import HubError

# A timeout this long counts as no timeout. A longer one's deadline would not fit in 64 bits.
FOREVER_S = 1e9


def check_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r:.40}")
    if math.isnan(timeout) or timeout <= 0:
        raise ValueError(f"timeout must be above 0 seconds, or None, not {timeout}")
    return None if timeout >= FOREVER_S else timeout


def lacks_control(name: str) -> HubError:
    return HubError(f"the hub {name!r} takes no requests: open it with EventHub(control=True)")
