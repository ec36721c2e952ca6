"""Compiles exact strings and regular expressions for csrc/include/redaction/automaton.h.

No matcher on PyPI does this job. RE2 cannot say that a text may yet become a match. `regex` can,
but it backtracks, so that some texts cost it exponential time.
"""

from __future__ import annotations

import itertools
import re
from array import array
from collections.abc import Iterable
from typing import Any

from pyobserver import _core
from pyobserver._core import NODE_AHEAD, NODE_BEHIND, NODE_CHAR, NODE_MARK, NODE_MATCH, NODE_SPLIT
from pyobserver.redaction.characters import (
    EDGE,
    CharacterSet,
    classes_of,
    complement,
    only,
    parser,
    set_of,
)
from pyobserver.redaction.cleaning import REDACTED
from pyobserver.redaction.rule import Rule

MAX_HELD_CHARS = 512
# A pattern's size is limited, since each character may cost a visit to every node. `x{1000}` has a
# thousand nodes.
MAX_PATTERN_NODES = 20_000

_ONE_CHARACTER = (parser.LITERAL, parser.NOT_LITERAL, parser.ANY, parser.IN)
_REFUSED = {
    "ASSERT": "look-around",
    "ASSERT_NOT": "look-around",
    "FAILURE": "look-around",
    "GROUPREF": "a back-reference",
    "GROUPREF_EXISTS": "a back-reference",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


class Program:
    """Nodes are made from the last to the first, so that each knows the one that follows it."""

    def __init__(self) -> None:
        self._nodes: list[list[int]] = []
        self._rules: list[tuple[int, int]] = []
        self._sets: dict[CharacterSet, int] = {}
        self._held_chars = MAX_HELD_CHARS
        self._is_own = False
        self._last_allowed = 0

    def add_value(self, value: str) -> None:
        node = self._node(NODE_MATCH)
        for character in reversed(value):
            node = self._test(NODE_CHAR, only(character), node)
        self._rules.append((self._node(NODE_MARK, node), _core.CHECK_NONE))
        self._held_chars = max(self._held_chars, len(value))

    def add_pattern(self, pattern: str, flags: int) -> None:
        """Add a user's pattern. The message of a ValueError continues "The pattern ..."."""
        self._is_own = False
        try:
            entry = self._pattern(pattern, flags)
        except (re.error, OverflowError) as error:
            raise ValueError(f"is no regular expression: {error}") from None
        except RecursionError:
            raise ValueError("is nested too deeply") from None
        self._rules.append((self._node(NODE_MARK, entry), _core.CHECK_NONE))

    def add_rules(self, rules: Iterable[Rule]) -> None:
        self._is_own = True
        for rule in rules:
            entry = self._pattern(rule.pattern, re.ASCII, rule.finds_all)
            self._rules.append((entry, rule.check))

    def matcher(self) -> _core.Matcher:
        starts, classes, memberships = classes_of(list(self._sets))
        looked_back_at = sum({1 << arg for op, arg, _, _ in self._nodes if op == NODE_BEHIND})
        firsts: dict[int, int] = {}
        behind = [firsts.setdefault(one & looked_back_at, at) for at, one in enumerate(memberships)]
        flat = itertools.chain.from_iterable
        arrays = flat(self._nodes), flat(self._rules), starts, classes, behind
        nodes, rules, *tables = (array("I", numbers).tobytes() for numbers in arrays)
        sets = bytes(one >> number & 1 for number in self._sets.values() for one in memberships)
        return _core.Matcher(nodes, rules, *tables, sets, self._held_chars, REDACTED)

    def _node(self, op: int, then: int = 0, argument: int = 0) -> int:
        self._nodes.append([op, argument, then, len(self._rules)])
        return len(self._nodes) - 1

    def _test(self, op: int, members: CharacterSet, then: int) -> int:
        return self._node(op, then, self._sets.setdefault(members, len(self._sets)))

    def _pattern(self, pattern: str, flags: int, finds_all: bool = False) -> int:
        parsed = parser.parse(pattern, flags)
        self._last_allowed = len(self._nodes) + MAX_PATTERN_NODES
        return self._sequence(parsed, parsed.state.flags, self._node(NODE_MATCH, 0, finds_all))

    def _sequence(self, items: Any, flags: int, then: int) -> int:
        for op, argument in reversed(items.data):
            then = self._item(op, argument, flags, then)
        return then

    def _item(self, op: Any, argument: Any, flags: int, then: int) -> int:
        if op in _ONE_CHARACTER:
            return self._test(NODE_CHAR, set_of(op, argument, flags), then)
        if op is parser.BRANCH:
            return self._first_of([self._sequence(one, flags, then) for one in argument[1]])
        if op is parser.SUBPATTERN:
            group, added, removed, items = argument
            if added & (re.ASCII | re.UNICODE):
                flags &= ~(re.ASCII | re.UNICODE)
            entry = self._sequence(items, int((flags | added) & ~removed), then)
            return self._node(NODE_MARK, entry) if group and self._is_own else entry
        if op is parser.MAX_REPEAT or op is parser.MIN_REPEAT:
            return self._repeat(argument, op is parser.MAX_REPEAT, flags, then)
        if op is parser.AT:
            return self._anchor(argument, flags, then)
        if self._is_own and op in (parser.ASSERT, parser.ASSERT_NOT):
            direction, ((kind, what),) = argument
            members = set_of(kind, what, flags)
            members = members if op is parser.ASSERT else complement(members)
            return self._test(NODE_AHEAD if direction > 0 else NODE_BEHIND, members, then)
        raise ValueError(
            f"has {_REFUSED.get(str(op), op)}, which cannot be matched in one pass over a stream"
        )

    def _first_of(self, entries: list[int]) -> int:
        node = entries[-1]
        for entry in reversed(entries[:-1]):
            node = self._node(NODE_SPLIT, entry, node)
        return node

    def _repeat(self, argument: Any, is_greedy: bool, flags: int, then: int) -> int:
        least, most, items = argument

        def body(after: int) -> int:
            if not self._is_own and max(len(self._nodes), least) > self._last_allowed:
                raise ValueError(f"is too large: its repeats make over {MAX_PATTERN_NODES} steps")
            return self._sequence(items, flags, after)

        def optional(split: int, entry: int) -> int:
            better, worse = (entry, then) if is_greedy else (then, entry)
            self._nodes[split][1:3] = worse, better
            return split

        node = then
        if most is parser.MAXREPEAT:
            loop = self._node(NODE_SPLIT)
            node = optional(loop, body(loop))
        else:
            for _ in range(most - least):
                node = optional(self._node(NODE_SPLIT), body(node))
        for _ in range(least):
            node = body(node)
        return node

    def _anchor(self, anchor: Any, flags: int, then: int) -> int:
        line_edge = only("\n") + EDGE
        if anchor is parser.AT_BEGINNING and flags & re.MULTILINE:
            return self._test(NODE_BEHIND, line_edge, then)
        if anchor in (parser.AT_BEGINNING, parser.AT_BEGINNING_STRING):
            return self._test(NODE_BEHIND, EDGE, then)
        if anchor in (parser.AT_END, parser.AT_END_STRING):
            # `$` also matches before a last newline, and in a stream any newline may be the last.
            return self._test(NODE_AHEAD, line_edge if anchor is parser.AT_END else EDGE, then)
        word = set_of(parser.IN, [(parser.CATEGORY, parser.CATEGORY_WORD)], flags)
        sides = [word, complement(word)]
        pairs = zip(sides, sides[::-1] if anchor is parser.AT_BOUNDARY else sides, strict=True)
        return self._first_of(
            [self._test(NODE_BEHIND, one, self._test(NODE_AHEAD, two, then)) for one, two in pairs]
        )
