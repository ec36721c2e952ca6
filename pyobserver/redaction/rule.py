"""The form of our own patterns."""

from __future__ import annotations

from typing import NamedTuple

from pyobserver import _core

# The start of a word. A letter or digit may come before it only as the end of an escape, as in JSON
# held in a string.
WORD_START = r"(?:(?<![A-Za-z0-9])|\\[nrt]|%[0-9A-F]{2})"


class Rule(NamedTuple):
    """A pattern in ASCII mode. It may look one character ahead or behind.

    Redaction starts at the pattern's group. What comes before the group is a label, which stays. A
    branch without a group is an exception: where it matches, neither a later branch nor a later
    start may match.
    """

    pattern: str
    check: int = _core.CHECK_NONE
    # Whether every way to match counts, and not only the one that `re` prefers.
    finds_all: bool = False
