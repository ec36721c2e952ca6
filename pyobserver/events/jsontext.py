"""All JSON text goes through here: orjson where it is exact, the standard library elsewhere."""

from __future__ import annotations

import json
from typing import Any

import orjson

from pyobserver._core import has_long_integer, is_plain_json
from pyobserver.events.convert import to_json_value

# These are legal in a JSON string, but `str.splitlines` and some editors end a line at each.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]

# The C code calls this. It checks the value and the text itself, and so runs no bytecode.
dumps_plain = orjson.dumps


def dumps(value: object, *, sort_keys: bool = False) -> bytes:
    """Compact UTF-8 JSON on one line. What JSON cannot hold goes through `to_json_value`."""
    if not is_plain_json(value):
        value = to_json_value(value)
    text = _by_orjson(value, sort_keys) or _by_standard_library(value, sort_keys)
    if not text.isascii():
        for raw, escaped in _LINE_BREAKS:
            text = text.replace(raw, escaped)
    return text


def _by_orjson(value: object, sort_keys: bool) -> bytes | None:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except TypeError:  # a lone surrogate, or an int beyond 64 bits
        return None


def _by_standard_library(value: object, sort_keys: bool) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort_keys)
    # Only a surrogate cannot be encoded, and Python's escape for one is JSON's too.
    return text.encode("utf-8", "backslashreplace")


def loads(text: bytes | str) -> Any:
    """Parse JSON exactly, or raise ValueError. A bare NaN or infinity becomes its string."""
    if isinstance(text, str):
        text = text.encode("utf-8", "surrogatepass")
    if not has_long_integer(text):
        try:
            return orjson.loads(text)
        except ValueError:
            pass
    try:
        return json.loads(text.decode("utf-8", "surrogatepass"), parse_constant=str)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
