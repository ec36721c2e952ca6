"""Checks the `kinds` and `run_id` by which a reader chooses events."""

from __future__ import annotations

from collections.abc import Iterable


def kind_filter(kinds: Iterable[str] | str | None) -> frozenset[str] | None:
    """The kinds as plain strings. One kind may be given bare, and None stands for all."""
    if kinds is None:
        return None
    wanted = [kinds] if isinstance(kinds, str | type) else list(kinds)
    for kind in wanted:
        if not isinstance(kind, str):
            raise TypeError(f"kinds must be EventKinds or strings like 'text.delta', not {kind!r}")
    return frozenset(map(str.__str__, wanted))


def run_filter(run_id: str | None) -> str | None:
    if run_id is not None and not isinstance(run_id, str):
        raise TypeError(f"run_id must be a str, such as run.id, not {type(run_id).__name__}")
    return run_id
