"""Redacts the texts in JSON values and rows, and what stands under the name of a secret."""

from __future__ import annotations

import base64
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, cast

from pyobserver.redaction.names import is_secret_in_data

REDACTED = "[redacted]"
WITHHELD = "[withheld]"
IDS = frozenset({"run_id", "parent_run_id", "call_id", "tool_call_id"})

_Row = TypeVar("_Row")

_ENVELOPE = frozenset(
    {"v", "seq", "ts", "producer", "run_id", "kind", "turn", "missed", "truncated"}
)
# Under these keys a row has more of our own fields, and not yet the application's data.
_PARTS = frozenset({"turns", "tool_calls", "responses", "decisions", "event", "usage"})
# Observers depend on these fields of ours, so the same name in the application's `fields` does not
# hide them.
_STRUCTURE = frozenset(
    {"name", "tool", "model", "from_model", "to_model", "provider", "agent_id", "effect_id"}
    | {
        "verdict",
        "rule",
        "surface",
        "outcome",
        "stop_reason",
        "budget",
        "family",
        "action",
        "layer",
    }
    | {"kind", "type", "turn", "event"}
)
_OPTION = re.compile(r"--?[\w-]{1,80}", re.ASCII)
_BYTES = "base64:"
# Smaller numbers are mostly counts, and a pattern for digits would redact them all.
_LEAST_LONG_NUMBER = 100_000
_LONGEST_REMEMBERED_KEY = 64
_USER_OPTIONS = ("-u", "--user", "--proxy-user")


class Cleaner:
    """Redacts values and rows, using the function `text` for each string.

    Values under the names in `fields` are hidden whole. With `secrets`, so are those under the
    usual names of secrets.
    """

    def __init__(
        self,
        text: Callable[[str], str],
        fields: Iterable[str],
        *,
        secrets: bool,
        ids: Collection[str] = IDS,
    ) -> None:
        self._text = text
        self._fields = frozenset(name.casefold() for name in fields)
        self._secrets = secrets
        self._ids = ids
        # Keys are cached, since the rows of a table repeat them.
        self._known_key = functools.lru_cache(maxsize=1024)(self._key)

    def row(self, row: _Row) -> _Row:
        if not isinstance(row, dict):
            raise TypeError(f"a redactor takes a row, which is a dict, not {type(row).__name__}")
        cleaned = {
            name: item if name in _ENVELOPE else self._own(name, item, name == "data")
            for name, item in row.items()
        }
        data = row.get("data")
        # A delta's token ids spell out its text, and so the secret in it.
        if row.get("kind") == "text.delta" and isinstance(data, dict) and data != cleaned["data"]:
            cleaned["data"].pop("token_ids", None)
        return cast(_Row, cleaned)

    def _own(self, name: Any, item: Any, is_part: bool = False) -> Any:
        """Redact `item`, the value of one of our own fields in a row."""
        if name in self._ids and isinstance(item, str):
            return item
        if type(item) is int and not self.hides_own(name):
            return item
        if not (is_part or name in _PARTS):
            return self.value(item, self.hides_own(name))
        if isinstance(item, list) and all(isinstance(one, dict) for one in item):
            return [self._own(name, one, True) for one in item]
        if not isinstance(item, dict):
            return self.value(item)
        cleaned: dict[Any, Any] = {}
        for key, one in item.items():
            cleaned[_unused(self._key(key)[0], key, item, cleaned)] = self._own(key, one)
        return cleaned

    def hides(self, name: Any) -> bool:
        """Whether everything under this key is to be redacted."""
        if not isinstance(name, str):
            return False
        name = _from_bytes(name) or name
        return name.casefold() in self._fields or (self._secrets and is_secret_in_data(name))

    def hides_own(self, name: Any) -> bool:
        """As `hides`, for one of an event's own fields."""
        return name not in _STRUCTURE and self.hides(name)

    def value(self, value: Any, is_hidden: bool = False) -> Any:
        if isinstance(value, str):
            return REDACTED if is_hidden and value else self._string(value)
        if (kind := type(value)) is int:
            # A card's or an account's number need not be a string.
            is_match = value >= _LEAST_LONG_NUMBER and self._text(text := str(value)) != text
            return REDACTED if is_hidden or is_match else value
        if kind is float:
            return REDACTED if is_hidden else value
        if isinstance(value, dict):
            return self._object(value, is_hidden)
        if not isinstance(value, list | tuple):
            return value
        # A header is often a pair of name and value.
        if len(value) == 2 and self.hides(value[0]):
            return [self.value(value[0], is_hidden), self.value(value[1], True)]
        if str not in map(type, value):
            return [self.value(item, is_hidden) for item in value]
        pairs = itertools.pairwise([None, *value])
        return [self.value(self._as_argument(before, item), is_hidden) for before, item in pairs]

    def _string(self, text: str) -> str:
        if (
            text.startswith(_BYTES)
            and (plain := _from_bytes(text))
            and (clean := self._text(plain)) != plain
        ):
            return _BYTES + base64.b64encode(clean.encode("utf-8", "surrogateescape")).decode()
        return self._text(text)

    def _key(self, key: Any) -> tuple[Any, bool]:
        """The redacted key, and whether its value is to be hidden."""
        return self._string(key) if isinstance(key, str) else key, self.hides(key)

    def _object(self, value: dict[Any, Any], is_hidden: bool) -> dict[Any, Any]:
        cleaned: dict[Any, Any] = {}
        # Iterate over a copy, since another thread may be changing the dict.
        for key, item in value.copy().items():
            is_short = type(key) is str and len(key) <= _LONGEST_REMEMBERED_KEY
            name, hides = self._known_key(key) if is_short else self._key(key)
            if name != key:
                name = _unused(name, key, value, cleaned)
            if key == "value":  # A variable or a header is often a record of name and value.
                hides = hides or self.hides(value.get("name", value.get("key")))
            cleaned[name] = self.value(item, is_hidden or hides)
        return cleaned

    def _as_argument(self, before: Any, item: Any) -> Any:
        """Redact `item` if `before` is an option that names a secret, as in a command's argv."""
        if not (self._secrets and isinstance(before, str) and isinstance(item, str)):
            return item
        if item.startswith("-") or not _OPTION.fullmatch(before):
            return item
        if before.lower() in _USER_OPTIONS:
            return self._text(f"-u {item}").removeprefix("-u ")
        return REDACTED if is_secret_in_data(before) else item


def _from_bytes(text: str) -> str | None:
    """The text of bytes that JSON holds as base64, or None. Base64 hides no secret."""
    if not text.startswith(_BYTES):
        return None
    try:
        data = base64.b64decode(text[len(_BYTES) :], validate=True)
    except ValueError:
        return None
    return data.decode("utf-8", "surrogateescape")


def _unused(name: Any, key: Any, old: dict[Any, Any], new: dict[Any, Any]) -> Any:
    """`name`, with a number added if it is taken. Two keys may be redacted to the same name."""
    return f"{name} {len(new)}" if name != key and (name in new or name in old) else name
