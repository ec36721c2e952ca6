"""Redacts the texts in JSON values and rows, and what stands under the name of a secret."""

from __future__ import annotations

import base64
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from pyobserver.redaction.names import is_secret_in_data

REDACTED = "[redacted]"
WITHHELD = "[withheld]"
IDS = frozenset({"run_id", "parent_run_id", "call_id", "tool_call_id"})

_Row = TypeVar("_Row")

_ENVELOPE = frozenset({"v", "seq", "ts", "producer", "kind", "turn", "missed", "truncated"})
# Under these a row has more of our own names, and not yet the application's data.
_PARTS = frozenset({"turns", "tool_calls", "responses", "decisions", "event", "usage"})
_OPTION = re.compile(r"--?[\w-]{1,80}", re.ASCII)
_BYTES = "base64:"
# Shorter numbers are mostly counts, which a pattern for digits would take all of.
_LEAST_LONG_NUMBER = 100_000
_USER_OPTIONS = ("-u", "--user", "--proxy-user")


class Cleaner:
    """`text` redacts one text. With `secrets`, the names of secrets count beside `fields`."""

    def __init__(self, text: Callable[[str], str], fields: Iterable[str], *, secrets: bool) -> None:
        self._text = text
        self._fields = frozenset(name.casefold() for name in fields)
        self._secrets = secrets

    def row(self, row: _Row) -> _Row:
        if not isinstance(row, dict):
            raise TypeError(f"a redactor takes a row, which is a dict, not {type(row).__name__}")
        cleaned = {
            name: item if name in _ENVELOPE else self._own(name, item, name == "data")
            for name, item in row.items()
        }
        data = row.get("data")
        # A delta's ids spell out its text, and so the secret in it.
        if row.get("kind") == "text.delta" and isinstance(data, dict) and data != cleaned["data"]:
            cleaned["data"].pop("token_ids", None)
        return cast(_Row, cleaned)

    def _own(self, name: Any, item: Any, is_part: bool = False) -> Any:
        """What stands under one of a row's own names."""
        if name in IDS and isinstance(item, str):
            return item
        if type(item) is int and not self.hides(name):
            return item
        if not (is_part or name in _PARTS):
            return self.value(item, self.hides(name))
        if isinstance(item, list) and all(isinstance(one, dict) for one in item):
            return [self._own(name, one, True) for one in item]
        if not isinstance(item, dict):
            return self.value(item)
        return self._object(item, self._own)

    def hides(self, name: Any) -> bool:
        """Whether all that stands under this name is to go."""
        return isinstance(name, str) and (
            name.casefold() in self._fields or (self._secrets and is_secret_in_data(name))
        )

    def value(self, value: Any, is_hidden: bool = False) -> Any:
        if isinstance(value, str):
            return REDACTED if is_hidden and value else self._string(value)
        if isinstance(value, dict):
            return self._object(
                value, lambda key, one: self.value(one, is_hidden or self.hides(key))
            )
        if not isinstance(value, list | tuple):
            is_number = type(value) in (int, float)
            return REDACTED if is_number and (is_hidden or self._matches(value)) else value
        # A header is often a pair of name and value.
        if len(value) == 2 and self.hides(value[0]):
            return [self.value(value[0], is_hidden), self.value(value[1], True)]
        pairs = itertools.pairwise([None, *value])
        return [self.value(self._as_argument(before, item), is_hidden) for before, item in pairs]

    def _string(self, text: str) -> str:
        """Bytes stand in JSON as base64, which anyone can read."""
        if text.startswith(_BYTES):
            try:
                data = base64.b64decode(text[len(_BYTES) :], validate=True)
            except ValueError:
                return self._text(text)
            plain = data.decode("utf-8", "surrogateescape")
            if (clean := self._text(plain)) != plain:
                return _BYTES + base64.b64encode(clean.encode("utf-8", "surrogateescape")).decode()
        return self._text(text)

    def _matches(self, number: float) -> bool:
        """A card's or an account's number need not be a string."""
        if type(number) is not int or number < _LEAST_LONG_NUMBER:
            return False
        return self._text(digits := str(number)) != digits

    def _object(self, value: dict[Any, Any], clean: Callable[[Any, Any], Any]) -> dict[Any, Any]:
        cleaned: dict[Any, Any] = {}
        for key, item in value.items():
            name = self._text(key) if isinstance(key, str) else key
            if name != key and (name in cleaned or name in value):
                name = f"{name} {len(cleaned)}"
            cleaned[name] = clean(key, item)
        return cleaned

    def _as_argument(self, before: Any, item: Any) -> Any:
        """A command is often a list, in which an option labels the next item."""
        if not (self._secrets and isinstance(before, str) and isinstance(item, str)):
            return item
        if item.startswith("-") or not _OPTION.fullmatch(before):
            return item
        if before.lower() in _USER_OPTIONS:
            return self._text(f"-u {item}").removeprefix("-u ")
        return REDACTED if is_secret_in_data(before) else item
