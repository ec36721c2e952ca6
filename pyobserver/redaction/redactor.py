"""`Redactor`: what to take out of texts, values and rows."""

from __future__ import annotations

import functools
import hmac
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, final

from pyobserver import _core
from pyobserver.redaction.cleaning import Cleaner
from pyobserver.redaction.labels import field_rules, spellings
from pyobserver.redaction.objects import clean_object
from pyobserver.redaction.personal import PERSONAL_RULES
from pyobserver.redaction.secrets import SECRET_RULES

_Row = TypeVar("_Row")

_keys_by_pid: dict[int, bytes] = {}


@final
class Redactor:
    """Replaces what it matches with "[redacted]". Threads and hosts may share one.

    It matches the exact strings in `values`, the regular expressions in `patterns`, and whatever
    stands under a key in `fields`. `secrets` adds common keys and tokens. `pii` adds e-mail
    addresses, international phone numbers, card numbers and IBANs. `key` is the HMAC key of a
    gate's `args_digest`; without it each process has a random one.
    """

    def __init__(
        self,
        values: Iterable[str] = (),
        patterns: Iterable[str | re.Pattern[str]] = (),
        fields: Iterable[str] = (),
        secrets: bool = True,
        pii: bool = False,
        key: bytes | str | None = None,
    ) -> None:
        for name, switch in ("secrets", secrets), ("pii", pii):
            if isinstance(switch, Iterable):
                raise TypeError(f"{name} must be True or False: give your own strings as values=")
        if key is not None and not isinstance(key, bytes | str):
            raise TypeError(f"key must be bytes or a str, not {type(key).__name__}")
        if key is not None and not key:
            raise ValueError("key is empty: leave it out to get a random one")
        self._key = key.encode("utf-8", "surrogatepass") if isinstance(key, str) else key
        values, fields = _listed("values", values), _listed("fields", fields)
        patterns = _listed("patterns", patterns, re.Pattern)
        self._arguments = values, patterns, fields, bool(secrets), bool(pii)
        self._matcher = _compile(values, patterns, fields, secrets, pii)
        self._cleaner = Cleaner(self._matcher.text, fields, secrets=secrets)

    def text(self, text: str) -> str:
        """`text`, with "[redacted]" for each match. Matches that overlap count as one."""
        return self._matcher.text(text)

    def value(self, value: Any) -> Any:
        """A redacted copy of a JSON value. Any other value is first converted, as for a row."""
        return clean_object(self._cleaner, value)

    def __call__(self, row: _Row) -> _Row:
        """A redacted copy of a ledger's row or a trajectory's record, with its ids as they were."""
        return self._cleaner.row(row)

    def _digest(self, data: bytes) -> str:
        key = self._key or _keys_by_pid.setdefault(os.getpid(), os.urandom(32))
        return hmac.digest(key, data, "sha256").hex()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Redactor, key=self._key), self._arguments

    def __repr__(self) -> str:
        values, patterns, fields, secrets, pii = self._arguments
        counts = f"{len(values)} values, {len(patterns)} patterns, {len(fields)} fields"
        return f"<Redactor of {counts}, {secrets=}, {pii=}>"


def _listed(name: str, given: Any, *other_types: type) -> tuple[Any, ...]:
    """`given` as a checked tuple. No error message quotes it, since it may be a secret."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list of strings, not one {type(given).__name__}")
    items = tuple(given)
    for index, item in enumerate(items):
        if not isinstance(item, (str, *other_types)):
            raise TypeError(f"{name}[{index}] must be a str, not {type(item).__name__}")
    return items


def _compile(
    values: Iterable[str],
    patterns: Iterable[str | re.Pattern[str]],
    fields: Iterable[str],
    secrets: bool,
    pii: bool,
) -> _core.Matcher:
    # The import waits until here: program.py uses private parts of `re`, and importing pyobserver
    # should not depend on those.
    from pyobserver.redaction.program import Program

    program = Program()
    # An empty value, as from an environment variable that is not set, is ignored.
    for value in sorted({text for one in values if one for text in spellings(one)}):
        program.add_value(value)
    for index, one in enumerate(patterns):
        pattern, flags = (one, 0) if isinstance(one, str) else (one.pattern, one.flags)
        if not isinstance(pattern, str):
            raise TypeError(f"patterns[{index}] must be a pattern of str, not of bytes")
        try:
            program.add_pattern(pattern, flags)
        except ValueError as error:
            raise ValueError(f"patterns[{index}] {error}") from None
    program.add_rules(field_rules(fields))
    program.add_rules(SECRET_RULES if secrets else ())
    program.add_rules(PERSONAL_RULES if pii else ())
    return program.matcher()
