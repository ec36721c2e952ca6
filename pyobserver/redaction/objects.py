"""Makes a redacted JSON value of any object."""

from __future__ import annotations

from typing import Any

from pyobserver._core import is_plain_json
from pyobserver.events.convert import Conversion
from pyobserver.redaction.cleaning import Cleaner


def clean_object(cleaner: Cleaner, value: Any, is_hidden: bool = False) -> Any:
    # The cleaner makes a copy, so plain data needs none before that.
    plain = value if is_plain_json(value) else _NamedTupleConversion(cleaner).convert(value)
    return cleaner.value(plain, is_hidden)


class _NamedTupleConversion(Conversion):
    """Hides the secret fields of named tuples, whose names are lost once they become lists."""

    def __init__(self, cleaner: Cleaner) -> None:
        super().__init__()
        self._cleaner = cleaner

    def _expand(self, value: Any) -> Any:
        items = super()._expand(value)
        names = getattr(type(value), "_fields", ()) if issubclass(type(value), tuple) else ()
        if not names or type(items) is not list:
            return items
        hidden = {at for at, name in enumerate(names) if self._cleaner.hides(name)}
        return [
            self._cleaner.value(item, True) if at in hidden else item
            for at, item in enumerate(items)
        ]
