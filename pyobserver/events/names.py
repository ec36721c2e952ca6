"""The names of hubs and consumers, which become parts of file names."""

from __future__ import annotations

import re

NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"


def check_name(name: str, of: str = "hub") -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {of}'s name must be a str, not {type(name).__name__}")
    if not re.fullmatch(NAME, name):
        raise ValueError(
            f"{name!r:.120} cannot name a {of}: use 1 to 100 of the letters A-Z and a-z, digits, "
            "'_', '.' and '-', and start with neither of the last two"
        )
    return name
