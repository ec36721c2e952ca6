"""Sets of characters, and the classes of characters that belong to exactly the same sets."""

from __future__ import annotations

import functools
import re
import sys
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyobserver._core import TEXT_EDGE

# The parser of `re` has no public name. Using it gives patterns exactly Python's syntax.
if sys.version_info >= (3, 11):
    from re import _compiler as compiler  # type: ignore[attr-defined]
    from re import _parser as parser  # type: ignore[attr-defined]
else:
    import sre_compile as compiler
    import sre_parse as parser

__all__ = ["EDGE", "CharacterSet", "classes_of", "complement", "only", "parser", "set_of"]

# The ascending code points at which a set starts and stops. TEXT_EDGE, which stands for the start
# or end of a text, may be a member too.
CharacterSet = tuple[int, ...]

EDGE = (TEXT_EDGE, TEXT_EDGE + 1)


def only(character: str) -> CharacterSet:
    return ord(character), ord(character) + 1


def complement(members: CharacterSet) -> CharacterSet:
    return tuple(sorted({0, TEXT_EDGE + 1}.symmetric_difference(members)))


def set_of(op: Any, argument: Any, flags: int) -> CharacterSet:
    """The set that a parsed item matches. The item must be one that takes a single character."""
    if op is parser.LITERAL and not flags & re.IGNORECASE:
        return only(chr(argument))
    return _ask_re(op, tuple(argument) if op is parser.IN else argument, flags)


@functools.lru_cache(maxsize=1024)
def _ask_re(op: Any, argument: Any, flags: int) -> CharacterSet:
    """Let `re` try each character, so that we follow its rules for case and categories."""
    items = argument if op is parser.IN else [(op, argument)]
    if flags & re.ASCII or not (
        flags & re.IGNORECASE or any(kind is parser.CATEGORY for kind, _ in items)
    ):
        # All characters above those that the pattern names behave alike, so trying one of them is
        # enough.
        named = [one[1] if kind is parser.RANGE else one for kind, one in items]
        count = min(max(127, *filter(None, named), 0) + 2, TEXT_EDGE)
        candidates = "".join(map(chr, range(count)))
    else:
        candidates = _all_characters()
    state = parser.State()
    state.flags = flags
    repeated = 1, parser.MAXREPEAT, parser.SubPattern(state, [(op, argument)])
    runs = compiler.compile(parser.SubPattern(state, [(parser.MAX_REPEAT, repeated)]))
    bounds = (bound for run in runs.finditer(candidates) for bound in run.span())
    return tuple(TEXT_EDGE if bound == len(candidates) else bound for bound in bounds)


@functools.cache
def _all_characters() -> str:
    encoding = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"
    return array("I", range(TEXT_EDGE)).tobytes().decode(encoding, "surrogatepass")


class Classes(NamedTuple):
    range_starts: list[int]
    range_classes: list[int]
    memberships: list[int]  # For each class, one bit for each set that it belongs to.


def classes_of(sets: Sequence[CharacterSet]) -> Classes:
    starts = sorted({0, *(bound for members in sets for bound in members if bound <= TEXT_EDGE)})
    changes = [0] * (len(starts) + 1)
    for number, members in enumerate(sets):
        for bound in members:
            changes[bisect_left(starts, bound)] ^= 1 << number
    numbers: dict[int, int] = {}
    classes, membership = [], 0
    for change in changes[:-1]:
        membership ^= change
        classes.append(numbers.setdefault(membership, len(numbers)))
    return Classes(starts, classes, list(numbers))
