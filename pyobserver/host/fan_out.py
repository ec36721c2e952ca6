"""Calls many Python observers faster than C can.

A call from Python to Python stays inside the interpreter's loop, while a call from C must enter it
again. So a busy route gets a generated function with one call on each line. If a call raises,
py_dispatch.c learns from the line number which one it was, and makes the remaining calls itself.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

from pyobserver.host.recipient import Method


def fan_out(callbacks: Sequence[Method]) -> Callable[[Any], None] | None:
    """A function that passes its argument to each callback. None unless all are in Python."""
    names: dict[str, Any] = {"__name__": __name__}
    lines = ["def notify(ctx):"]
    for number, callback in enumerate(callbacks):
        if type(callback) is types.FunctionType:
            names[f"call{number}"] = callback
            lines.append(f" call{number}(ctx)")
        elif type(callback) is types.MethodType and type(callback.__func__) is types.FunctionType:
            names[f"call{number}"], names[f"self{number}"] = callback.__func__, callback.__self__
            lines.append(f" call{number}(self{number}, ctx)")
        else:
            return None
    exec(compile("\n".join(lines), "<pyobserver fan-out>", "exec"), names)
    notify: Callable[[Any], None] = names.pop("notify")
    return notify
