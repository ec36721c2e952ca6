"""Requests compared: which fields count, and where two of them differ."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pyobserver.effects.edits import holes_in
from pyobserver.events.jsontext import dumps
from pyobserver.redaction.cleaning import REDACTED

Pattern = tuple[str, ...]
# Where the HTTP clients and `@recorded` put the caller's own fields.
_ENVELOPES = ("body", "input")
# The pattern takes the quotes too, since a redacted number has become a string.
_HOLE = re.compile(rf"""["']?{re.escape(REDACTED)}["']?""")
_ABSENT: Any = object()
_SHOWN_CHARS = 120


def parse_ignored(paths: Iterable[str] | str) -> frozenset[Pattern]:
    patterns = set()
    for path in [paths] if isinstance(paths, str) else paths:
        if not isinstance(path, str) or not (steps := tuple(re.findall(r"[^.\[\]]+", path))):
            raise ValueError(f"a field to ignore is a path such as 'messages.*.id', not {path!r}")
        patterns |= {steps, *((envelope, *steps) for envelope in _ENVELOPES)}
    return frozenset(patterns)


def without(value: Any, patterns: frozenset[Pattern]) -> Any:
    """`value` without the fields that a pattern names. `*` is one step, and `**` any number."""
    if not patterns or type(value) not in (dict, list):
        return value
    kept = {}
    for key, item in value.items() if type(value) is dict else enumerate(value):
        rest = frozenset(tail for pattern in patterns for tail in _after(pattern, str(key)))
        if () not in rest:
            kept[key] = without(item, rest)
    return kept if type(value) is dict else list(kept.values())


def _after(pattern: Pattern, step: str) -> Iterator[Pattern]:
    if pattern[0] == "**":
        yield pattern
        yield from _after(pattern[1:], step) if pattern[1:] else [()]
    elif pattern[0] in ("*", step):
        yield pattern[1:]


def fits(redacted: Any, value: Any) -> bool:
    """Whether `value` is `redacted` with something in the place of each "[redacted]"."""
    if redacted == REDACTED:
        return value is not _ABSENT
    if type(redacted) is not str or type(value) is not str:
        return False
    return holes_in(value, _HOLE.split(redacted)) is not None


class Difference(NamedTuple):
    path: str
    recorded: Any
    asked: Any

    def __str__(self) -> str:
        recorded, asked = _text(self.recorded), _text(self.asked)
        same = next(
            (
                at
                for at, pair in enumerate(zip(recorded, asked, strict=False))
                if len(set(pair)) > 1
            ),
            min(len(recorded), len(asked)),
        )
        start = 0 if same < _SHOWN_CHARS - 20 else same - _SHOWN_CHARS // 2
        return (
            f"{self.path or 'the request'}: recorded {_excerpt(recorded, start)}, "
            f"asked {_excerpt(asked, start)}"
        )


def _text(value: Any) -> str:
    return "nothing" if value is _ABSENT else dumps(value).decode()


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_CHARS
    return ("…" if start else "") + text[start:end] + ("…" if len(text) > end else "")


def differences(recorded: Any, asked: Any, path: str = "") -> Iterator[Difference]:
    """Every place where two JSON values differ, in the order of the recorded one."""
    if type(recorded) is dict and type(asked) is dict:
        for key in recorded | asked:
            inner = f"{path}.{key}" if path else key
            yield from differences(recorded.get(key, _ABSENT), asked.get(key, _ABSENT), inner)
    elif type(recorded) is list and type(asked) is list:
        for index in range(max(len(recorded), len(asked))):
            pair = (side[index] if index < len(side) else _ABSENT for side in (recorded, asked))
            yield from differences(next(pair), next(pair), f"{path}[{index}]")
    elif type(recorded) is not type(asked) or repr(recorded) != repr(asked):  # 0.0 == -0.0
        yield Difference(path, recorded, asked)


def distance(found: Iterable[Difference]) -> int:
    """The number of leaves that differ, so that a missing message outweighs a changed word."""
    return sum(max(_leaves(one.recorded), _leaves(one.asked)) for one in found)


def _leaves(value: Any) -> int:
    if type(value) in (dict, list):
        return sum(map(_leaves, value.values() if type(value) is dict else value)) or 1
    return 1
