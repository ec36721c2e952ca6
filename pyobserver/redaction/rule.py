"""The form of our own patterns."""

from __future__ import annotations

from typing import NamedTuple

from pyobserver import _core

# Not within a word, unless the letter before belongs to an escape, as in JSON held in a string.
WORD_START = r"(?:(?<![A-Za-z0-9])|\\[nrt]|%[0-9A-F]{2})"


class Rule(NamedTuple):
    """A pattern in ASCII mode. It may look one character ahead or behind.

    Redaction starts at its group, and what comes before that is a label, which stays. A branch
    without a group is an exception: where it matches, later branches and later starts do not.
    """

    pattern: str
    check: int = _core.CHECK_NONE
    finds_all: bool = False  # every way to match counts, and not only the one that `re` prefers
