"""Close a stream, sync or async, by whichever method it has."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Awaitable

from pyobserver._signals import suppress_own

# The loop holds its tasks only weakly.
_closing_tasks: set[object] = set()


def _close(source: object, is_async: bool) -> Awaitable[object] | None:
    """Call the source's closing method. Returns its awaitable, if it is async."""
    names = ("aclose", "close") if is_async else ("close", "aclose")
    method = next(filter(None, (getattr(source, name, None) for name in names)), None)
    result = method() if method else None
    return result if inspect.isawaitable(result) else None


async def aclose_quietly(source: object) -> None:
    with suppress_own(Exception):
        if pending := _close(source, is_async=True):
            await pending


def close_quietly(source: object, is_async: bool) -> None:
    """Close a source from code that cannot await, and ignore any error in doing so."""
    with suppress_own(Exception):
        if is_async:
            task = sys.modules["asyncio"].get_running_loop().create_task(aclose_quietly(source))
            _closing_tasks.add(task)
            task.add_done_callback(_closing_tasks.discard)
        else:
            _close(source, is_async)
