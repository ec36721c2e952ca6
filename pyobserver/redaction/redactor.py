"""`Redactor`: what to take out of texts, values and rows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, TypeVar

from pyobserver.events.convert import to_json_value
from pyobserver.redaction.cleaning import REDACTED, Cleaner
from pyobserver.redaction.secrets import clean_text

_Row = TypeVar("_Row")


class Redactor:
    """Replaces what it matches with "[redacted]"."""

    def __init__(
        self,
        values: Iterable[str] = (),
        patterns: Iterable[str | re.Pattern[str]] = (),
        fields: Iterable[str] = (),
        secrets: bool = True,
        pii: bool = False,
        key: bytes | str | None = None,
    ) -> None:
        exact = sorted(filter(None, values), key=len, reverse=True)
        self._patterns = [re.compile(one) for one in (*map(re.escape, exact), *patterns)]
        self._secrets = secrets
        self._cleaner = Cleaner(self.text, fields, secrets)

    def text(self, text: str) -> str:
        """`text`, with "[redacted]" for each match."""
        for pattern in self._patterns:
            text = pattern.sub(REDACTED, text)
        return clean_text(text) if self._secrets else text

    def value(self, value: Any) -> Any:
        """A redacted copy of a JSON value. Anything else is first made one, as in a row."""
        return self._cleaner.value(to_json_value(value))

    def __call__(self, row: _Row) -> _Row:
        """A redacted copy of a ledger's row or a trajectory's record, with its ids as they were."""
        return self._cleaner.row(row)
