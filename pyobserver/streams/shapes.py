"""Read parsed JSON and an SDK's objects alike. A value of the wrong type reads as absent."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from pyobserver.events.skim import fields_or_else
from pyobserver.events.values import forgive_value

Fields: TypeAlias = Mapping[str, Any]


def _fields_of_other(value: Any) -> Fields:
    # A proxy may pass for a dict or a model. The dict comes first, since one whose keys are also
    # attributes may answer anything when asked for those below.
    if isinstance(value, dict):
        return value
    declared: Fields = getattr(value, "__dict__", {})
    try:
        extra = value.__pydantic_extra__
    except (AttributeError, KeyError):
        extra = None
    if extra is None and isinstance(value, Mapping):
        return value
    return {**declared, **extra} if isinstance(extra, dict) and extra else declared


fields: Callable[[object], Fields] = partial(fields_or_else, _fields_of_other)
"""One level of an object. Dumping a whole pydantic model would cost more than its folding."""


def items(value: object) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else ()


def string(value: object) -> str:
    if type(value) is str:
        return value
    # An SDK's enum is a str that prints as its name.
    return str.__str__(value) if isinstance(value, str) else ""


def count(*candidates: object) -> int | None:
    """The first candidate that is a whole number, as a count or an index must be."""
    for value in candidates:
        if value is None:
            continue
        if type(value) is int and 0 <= value < 2**63:
            return value
        if type(value) is float and value.is_integer() and 0 <= value < 2**63:
            return int(value)
    return None


def total(*counts: int | None) -> int | None:
    """The sum of those that are known, if any is."""
    return None if counts.count(None) == len(counts) else sum(filter(None, counts))


def joined(pieces: list[str]) -> str:
    """Servers that count in UTF-16 can end a piece between the two halves of a character."""
    text = "".join(pieces)
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def error_message(error: object) -> str:
    """What a provider's error object says, after its type or code."""
    details = fields(error)
    labels = (details.get(key) for key in ("type", "status", "code"))
    label = next((label for label in labels if label and label != "error"), None)
    try:
        message = string(details.get("message")) or (str(dict(details)) if details else str(error))
        return f"{message} ({label})" if label else message
    except BaseException as failure:
        forgive_value(failure)
        return f"<{type(error).__name__}>"
