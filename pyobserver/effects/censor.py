"""Applies a `Redactor` to values in their stored form, and to streams of them.

A secret may be split across items, chunks or the events of an SSE body, and may lie inside JSON
that is itself held in a string. The redacted value must still decode, and must parse as the
original did.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote_plus

from pyobserver.effects.codec import TAG, decode, encode, is_bytes
from pyobserver.effects.edits import Edit, as_bytes, as_text, between, shifted, splice
from pyobserver.events.jsontext import dumps, loads
from pyobserver.redaction.cleaning import REDACTED
from pyobserver.redaction.redactor import Redactor

_JSON_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*"|[\w.+-]+')
_LINE = re.compile(r"(?P<field>data: ?)?(?P<payload>[^\r\n]+)")
_FORM = re.compile(r"[\w.%\[\]-]+=[^\s&]*(?:&[^\s&]*)*")
_URL_PART = re.compile(r"(?:(?<![^?&])(?P<name>[^/?&=]+)=)?(?P<value>[^/?&]+)")
# Every item of a stream repeats these fields whole, so they are not pieces of a longer text.
_LABEL = re.compile(r"type|object|role|model|status|system_fingerprint|(?:\w+_)?id")
# These say which of several interleaved texts a piece belongs to.
_SELECTOR = re.compile(r"type|tool_call_id|(?:\w+_)?index")
_SPELLINGS = ("logprobs", "token_ids")
_MAX_DEPTH = 64
_ERROR_PARTS = ("classes", "message", "args", "attributes", "cause")

_Path = tuple[Any, ...]


class _Piece(NamedTuple):
    """The string at `holder[key]`. `alone` is what the redactor made of it by itself."""

    holder: Any
    key: Any
    text: str
    alone: str


class Censor:
    def __init__(self, redactor: Redactor) -> None:
        if not isinstance(redactor, Redactor):
            raise TypeError(f"redact must be a Redactor, not {type(redactor).__name__}")
        self._redactor = redactor

    def value(self, stored: Any) -> Any:
        return self._values([stored])[0]

    def stream(self, sent: Sequence[Any]) -> list[Any]:
        """The redacted items, as many as were sent.

        All bytes items are redacted as one body, and the texts of the other items are joined in the
        same way.
        """
        chunks = iter(self._body([decode(item) for item in sent if is_bytes(item)]))
        others = iter(self._values([item for item in sent if not is_bytes(item)]))
        return [encode(next(chunks)) if is_bytes(item) else next(others) for item in sent]

    def url(self, url: str) -> str:
        return splice([url], self._in_url(url))[0]

    def _values(self, items: Sequence[Any]) -> list[Any]:
        texts: dict[_Path, list[_Piece]] = defaultdict(list)
        copies = list(items)
        for at, item in enumerate(items):
            self._take(copies, at, self._redactor.value(_plain(item)), (), texts)
        for pieces in texts.values():
            for piece, text in zip(pieces, self._together(pieces), strict=True):
                piece.holder[piece.key] = text
        pairs = zip(items, copies, strict=True)
        return [item if copy == item else _without_spellings(copy) for item, copy in pairs]

    def _take(
        self, holder: Any, key: Any, cleaned: Any, path: _Path, texts: dict[_Path, list[_Piece]]
    ) -> None:
        """Replace `holder[key]` with a copy that follows `cleaned`. Add its strings to `texts`."""
        stored = holder[key]
        if type(stored) is dict and TAG in stored:
            self._take_tagged(holder, key, cleaned, path, texts)
        elif type(stored) is str:
            is_label = type(key) is str and _LABEL.fullmatch(key)
            texts[(object(),) if is_label else path].append(_Piece(holder, key, stored, cleaned))
        elif type(stored) not in (list, dict) or not _same_shape(stored, cleaned):
            holder[key] = encode(cleaned)
        elif type(stored) is list:
            copy: Any = list(stored)
            holder[key] = copy
            for at, item in enumerate(cleaned):
                step = None if type(item) is dict and "index" in item else at
                self._take(copy, at, item, (*path, step), texts)
        else:
            holder[key] = copy = {}
            chosen = frozenset(str(pair) for pair in stored.items() if _SELECTOR.fullmatch(pair[0]))
            for name, (clean_name, item) in zip(stored, cleaned.items(), strict=True):
                kept_name = name if name in _ERROR_PARTS else clean_name
                copy[kept_name] = stored[name]
                self._take(copy, kept_name, item, (*path, chosen, name), texts)

    def _take_tagged(
        self, holder: Any, key: Any, cleaned: Any, path: _Path, texts: dict[_Path, list[_Piece]]
    ) -> None:
        stored = holder[key]
        if is_bytes(stored):
            is_hidden = cleaned == REDACTED
            holder[key] = encode(
                as_bytes(cleaned) if is_hidden else self._body([decode(stored)])[0]
            )
        elif stored[TAG] == "object":
            holder[key] = stored | {"v": (parts := dict(stored["v"]))}
            self._take(parts, "fields", cleaned, path, texts)
        elif stored[TAG] in ("dict", "tuple", "set", "frozenset", "error", "path"):
            holder[key] = copy = dict(stored)
            self._take(copy, "v", cleaned, path, texts)
        elif cleaned != stored["v"]:  # A partly redacted date or number would not decode.
            holder[key] = REDACTED

    def _together(self, pieces: Sequence[_Piece]) -> list[str]:
        """Redact the pieces both one by one and joined, since they may or may not be one text."""
        edits, at = [], 0
        for piece in pieces:
            edits += shifted([*self._in_json(piece.text), *between(piece.text, piece.alone)], at)
            at += len(piece.text)
        texts = [piece.text for piece in pieces]
        if len(texts) > 1:
            whole = "".join(texts)
            edits = [*self._in_json(whole), *edits, *self._in_text(whole)]
        return splice(texts, edits)

    def _in_text(self, text: str) -> list[Edit]:
        return between(text, self._redactor.text(text))

    def _in_json(self, text: str) -> list[Edit]:
        """The edits for JSON that is held in a string, such as a tool's arguments.

        The spacing is kept, since later requests repeat the string and must match.
        """
        if (document := _document(text)) is None:
            return []
        if (cleaned := decode(self.value(encode(document)))) == document:
            return []
        written = dumps(cleaned).decode()
        old, new = list(_JSON_SCALAR.finditer(text)), _JSON_SCALAR.findall(written)
        if len(old) != len(new):
            return [Edit(0, len(text), written)]
        pairs = zip(old, new, strict=True)
        return [Edit(*was.span(), now) for was, now in pairs if loads(was[0]) != loads(now)]

    def _in_url(self, url: str) -> list[Edit]:
        edits = self._in_text(url)
        for part in _URL_PART.finditer(url):
            name, value = unquote_plus(part["name"] or ""), unquote_plus(part["value"])
            [cleaned] = self._redactor.value({name: value}).values()
            if cleaned != value and cleaned != self._redactor.text(part["value"]):
                edits.append(Edit(*part.span("value")))
        return edits

    def _body(self, chunks: list[bytes]) -> list[bytes]:
        pieces = as_text(chunks)
        whole = "".join(pieces)
        if _document(whole) is not None:
            edits = self._in_json(whole)
        else:
            edits = self._in_url(whole) if _FORM.fullmatch(whole) else self._in_lines(whole)
        return list(map(as_bytes, splice(pieces, edits))) if edits else chunks

    def _in_lines(self, text: str) -> list[Edit]:
        """Redact the events of SSE or JSON Lines as one stream, and what lies between as text."""
        spans, events = [], []
        for line in _LINE.finditer(text):
            document = _document(line["payload"])
            if document is not None or (line["field"] and line["payload"] != "[DONE]"):
                spans.append(line.span("payload"))
                events.append(line["payload"] if document is None else encode(document))
        edits = [
            Edit(*span, cleaned if type(event) is str else dumps(decode(cleaned)).decode())
            for span, event, cleaned in zip(spans, events, self._values(events), strict=True)
            if cleaned != event
        ]
        for (_, start), (end, _) in itertools.pairwise([(0, 0), *spans, (len(text), 0)]):
            edits += shifted(self._in_text(text[start:end]), start)
        return edits


def _plain(stored: Any) -> Any:
    """The JSON without our tags, so that the redactor sees each value under its own name."""
    if type(stored) is list:
        return list(map(_plain, stored))
    if type(stored) is not dict:
        return stored
    if TAG not in stored:
        return {name: _plain(item) for name, item in stored.items()}
    if is_bytes(stored):
        return decode(stored).decode(errors="replace")
    return _plain(stored["v"]["fields"] if stored[TAG] == "object" else stored["v"])


def _same_shape(stored: Any, cleaned: Any) -> bool:
    return type(stored) is type(cleaned) and len(stored) == len(cleaned)


def _document(text: str) -> Any:
    """`text` parsed as a JSON object or array. None if it is neither, or is nested too deeply."""
    try:
        document = loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
    level = [] if document is None else [document]
    for _ in range(_MAX_DEPTH):
        inner = (one.values() if type(one) is dict else one for one in level)
        level = [one for one in itertools.chain(*inner) if type(one) in (list, dict)]
        if not level:
            return document
    return None


def _without_spellings(stored: Any) -> Any:
    """Blank out logprobs and token ids, which would spell out the redacted text again."""
    if type(stored) is list:
        return list(map(_without_spellings, stored))
    if type(stored) is not dict:
        return stored
    return {
        name: None
        if name in _SPELLINGS and type(item) in (list, dict)
        else _without_spellings(item)
        for name, item in stored.items()
    }
