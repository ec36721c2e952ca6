"""A user's values as text."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from pyobserver.events.convert import to_json_value


def preview(value: object, limit: int | None) -> str:
    """A string as it is and anything else as JSON, cut to `limit` characters."""
    text = value if isinstance(value, str) else json.dumps(to_json_value(value), ensure_ascii=False)
    return text if limit is None or len(text) <= limit else text[: limit - 1] + "…"


def role_and_content(message: Any) -> tuple[str, object]:
    """Splits a request's message. Each provider has its own form, and most forms name a role."""
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        return "message", message
    rest = {key: value for key, value in message.items() if key != "role" and value is not None}
    return preview(role, 20), rest["content"] if rest.keys() == {"content"} else rest


def texts_in(values: list[Any]) -> Iterator[str]:
    """Each key and each plain value, at any depth. It empties the list."""
    while values:
        if type(value := values.pop()) is str:
            yield value
        elif isinstance(value, dict):
            values += *value, *value.values()
        elif isinstance(value, list | tuple):
            values += value
        elif value is not None:
            yield str(value)
