"""Finds the program, and refuses a Python whose flags would keep it from loading us."""

from __future__ import annotations

import os
import re
import shutil

from pyobserver.cli.errors import UserError

_PYTHON = re.compile(r"python[\d.]*[dt]?")
_REFUSED_FLAGS = {
    "I": "ignores PYTHONPATH",
    "E": "ignores PYTHONPATH",
    "S": "loads no sitecustomize",
}


def checked(words: list[str]) -> str:
    """The path of the program that `words` run."""
    if (program := shutil.which(words[0])) is None:
        if not os.path.isfile(words[0]):
            raise UserError(f"cannot run {words[0]}: there is no such command")
        hint = f", so write: python {words[0]}" if words[0].endswith(".py") else ""
        raise UserError(f"cannot run {words[0]}: that file is no command{hint}")
    for flag in _python_flags([*_interpreter_line(program), *words]):
        if flag in _REFUSED_FLAGS:
            raise UserError(
                f"cannot watch `python -{flag}`, which {_REFUSED_FLAGS[flag]}: leave the flag out, "
                "or call pyobserver.integrations.instrument() in the program"
            )
    return program


def _interpreter_line(program: str) -> list[str]:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return []  # one may be allowed to run a file and not to read it
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []


def _python_flags(words: list[str]) -> str:
    """The one-letter options of the first Python in `words`, which may follow `env` or `uv run`."""
    rest, flags = iter(words), ""
    if not any(_PYTHON.fullmatch(os.path.basename(word)) for word in rest):
        return flags
    for word in rest:
        if word == "--check-hash-based-pycs":
            next(rest, None)
            continue
        if not (option := re.fullmatch(r"(?s)-(?=\w)([^cmWX]*)([cmWX]?)(.*)", word)):
            break
        flags += option[1]
        if option[2] in ("c", "m"):
            break
        if option[2] and not option[3]:
            next(rest, None)  # the value of -W or -X
    return flags
