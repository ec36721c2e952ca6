"""Which run the code in this task or thread is inside of."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pyobserver._core import current_scope

# A scope is a list, so that csrc/python/py_dispatch.c can walk the chain without calling Python.
Scope = list[Any]
_HOST, _RUN_ID, _OUTER, _RUN = range(4)


def _chain() -> Iterator[Scope]:
    scope = current_scope.get(None)
    while scope is not None:
        if scope[_HOST] is not None:
            yield scope
        scope = scope[_OUTER]


def enter(host: object, run_id: str, run: object) -> tuple[Scope, Any]:
    # Ended runs are left out, or a task that starts its successor would build an endless chain.
    outer = next((scope for scope in _chain() if not scope[_RUN].ended), None)
    scope = [host, run_id, outer, run]
    return scope, current_scope.set(scope)


def leave(scope: Scope, token: Any) -> None:
    """Safe from any task, and in any order."""
    if current_scope.get(None) is scope:
        try:
            current_scope.reset(token)
            return
        except ValueError:
            pass
    # The context that entered is out of reach, so the scope is struck out where it stands.
    scope[_HOST] = scope[_RUN] = None


def enclosing_runs() -> Iterator[Any]:
    """Innermost first."""
    return (run for scope in _chain() if (run := scope[_RUN]) is not None)
