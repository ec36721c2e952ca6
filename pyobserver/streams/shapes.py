"""Read parsed JSON and an SDK's objects alike. A value of the wrong type reads as absent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from pyobserver.events.values import forgive_value

Fields: TypeAlias = Mapping[str, Any]
_NO_FIELDS: Fields = {}


def fields(value: Any) -> Fields:
    """One level of an object. Dumping a whole pydantic model would cost more than its folding."""
    if type(value) is dict:
        return value
    if value is None:
        return _NO_FIELDS
    # One whose keys are also attributes may answer anything when asked for those below.
    if isinstance(value, dict):
        return value
    declared: Fields = getattr(value, "__dict__", _NO_FIELDS)
    # Pydantic keeps apart what a provider adds to the format, and most of LiteLLM's fields.
    try:
        extra = value.__pydantic_extra__
    except (AttributeError, KeyError):
        extra = None
    if extra is None and not hasattr(type(value), "__pydantic_extra__"):
        return value if isinstance(value, Mapping) else declared
    return {**declared, **extra} if isinstance(extra, dict) and extra else declared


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
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is int and 0 <= value < 2**63:
            return value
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
