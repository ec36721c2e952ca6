"""Finds what stands under a name once data has become text: JSON, a `repr`, code or settings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from pyobserver.redaction.rule import Rule

_QUOTE = r"""\\{0,3}["']"""
MAYBE_QUOTE = rf"{_QUOTE}?"
_SPACE = r"[ \t]{0,4}"
_GAP = r"(?:\s|\\[nrt])*"
_PREFIX = "[bfru]{0,2}"
# How many levels of brackets may lie between two values under one name.
_DEPTH = 4


def _strings(quote: str) -> list[tuple[str, str]]:
    """Pairs of patterns: a string's quote, and one character of the string.

    There is a pair for a plain string, and for one that is held in one or two other strings.
    """
    plain = rf"[^{quote}\\\n]"
    return [
        # The `repr` of JSON doubles a backslash, and leaves the quote after it as it is.
        (quote, rf"(?:{plain}|\\.|\\\\{quote}(?![\s,:\]}})\\'\"]))"),
        (rf"\\{quote}", rf"(?:\\?{plain}|\\\\(?:{plain}|\\.))"),
        (rf"\\\\\\?{quote}", rf"(?:\\*{plain})"),
    ]


_STRINGS = [*_strings('"'), *_strings("'")]
_TRIPLE_QUOTED = [rf"{q * 3}((?:{q}{{0,2}}[^{q}])+)" for q in "\"'"]
QUOTED = rf"{_PREFIX}(?:{'|'.join([*(f'{q}({one}+)' for q, one in _STRINGS), *_TRIPLE_QUOTED])})"
_NUMBER = r"(-?\d(?:[\w.+-]*\w)?)"
_SCALAR = f"(?:{QUOTED}|{_NUMBER})"


def _items(depth: int) -> str:
    """A pattern that passes over whole strings and closed brackets."""
    strings = "|".join(rf"{quote}{one}*{quote}(?!\w)" for quote, one in _STRINGS)
    nested = rf"|[\[{{(]{_items(depth - 1)}[\]}})]" if depth else ""
    return rf"""(?:[^"'\\\[\]{{}}()]|\\[nrt]|{strings}{nested})*"""


_ITEMS = _items(_DEPTH)
# This matches each string and number in brackets, other than a key. The brackets of a call count
# too, as in `SecretStr("x")`.
_IN_BRACKETS = (
    rf"(?:[\w.]{{1,40}}(?=\())?(?:[\[{{(]{_ITEMS})*"
    rf"(?:\{{{_ITEMS}:|[\[(](?:{_ITEMS}[,=])?){_GAP}{_SCALAR}"
)
_ANNOTATION = r":[ \t]?[a-z][\w.\[\], |]{0,40}="

_PLAIN = r"""[^\s"'&,;\\]"""
# The rest of an unquoted value. It goes on over a backslash, unless that spells a line break or a
# tab, and over a separator, unless another setting follows.
_REST = rf"""(?:{_PLAIN}|\\+[^\s"'\\nrt])*(?:[&,;]+[^\s"'&,;\\=]+(?!{_PLAIN}))*"""
_NO_BRACKET = r"""[^\s"'&,;\\\[{]"""


def labelled(name: str, exception: str = "") -> list[Rule]:
    """Rules for the values under a key that matches `name`, unless `exception` matches its end."""
    key = rf"{MAYBE_QUOTE}\]?{_SPACE}(?::|=>?|:=){_SPACE}|{_ANNOTATION}{_SPACE}"
    pair = rf"""[\[(]{_GAP}{_PREFIX}{_QUOTE}[\w-]{{0,40}}{name}{_QUOTE},{_GAP}"""
    record = rf"{_QUOTE},{_GAP}{_QUOTE}value{_QUOTE}:{_SPACE}"
    patterns = (
        rf"(?:{name}(?:{key}|{record})|{pair})(?:{QUOTED}|{_IN_BRACKETS})",
        rf"{name}(?:{_QUOTE}{_SPACE}:{_SPACE}{_NUMBER}|{_SPACE}[:=]{_SPACE}(\d{{4,}}\b))",
        rf"""{name}=(?:[bfru]{{1,2}}(?=["'])|({_PLAIN}{_REST}))""",
    )
    return [caseless(pattern, exception) for pattern in patterns]


def setting(name: str) -> str:
    """A pattern for `name: value` or `name = value`. A short value is taken for prose."""
    value = rf"{_PLAIN}{{8}}{_REST}|{_PLAIN}+(?=\\)"
    in_markdown = r"(?:\*\*|`):|:\*\*(?= )"
    return rf"{name}(?:{in_markdown}|[ \t]{{1,4}}=|:){_SPACE}({value})"


def phrase(name: str, first_length: int) -> str:
    """A pattern for a line of settings whose value is several words.

    The first word must have `first_length` characters or more. The label must begin its line or
    its string, since a sentence goes on after a secret.
    """
    start = r"""(?:(?<![^\r\n"'])|\\n)(?:[ \t\ufeff*>#-]|\\t)*"""
    label = rf"{start}[\w.-]*{name}(?:[ \t]+=|:)[ \t]*"
    # A type, or a reference to a secret that is kept elsewhere, is matched and left as it is.
    code = r"(?:(?:str|bytes|SecretStr) [|=]|Optional\[|\$?\{\{|\$\{)"
    word = r"""(?:[^\s"'\\]|'(?=\w)|\\+[^\s"'\\nrt])+"""
    return rf"{label}(?:{code}|({_PLAIN}{{{first_length}}}(?:{word})?(?:[ \t]+{word})+))"


def caseless(pattern: str, exception: str = "") -> Rule:
    return Rule(f"(?i){exception}|{pattern}" if exception else f"(?i){pattern}", finds_all=True)


def field_rules(fields: Iterable[str]) -> list[Rule]:
    # Our rules ignore the case of ASCII letters only, so other names are listed in each case.
    cases = {case for one in fields for case in (one, one.lower(), one.upper(), one.capitalize())}
    names = {text.lower() if text.isascii() else text for one in cases for text in spellings(one)}
    if not (names := names - {""}):
        return []
    name = rf"(?:(?<![\w-])|\\[nrt]|(?<![\w-])--)(?:{'|'.join(map(re.escape, sorted(names)))})"
    line = rf"""{name}(?:[ \t]{{1,4}}=|:){_SPACE}({_NO_BRACKET}(?:[^\r\n"\\]|\\[^nr"])*)"""
    return [*labelled(name), caseless(line)]


def spellings(text: str) -> set[str]:
    """`text` as it is, and as JSON or `repr` would escape it, once or twice."""
    return {twice for once in _escaped(text) for twice in _escaped(once)}


def _escaped(text: str) -> set[str]:
    in_json = [json.dumps(text, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False)]
    # `repr` escapes a single quote only in a string that has a double one too.
    data = text.encode("utf-8", "surrogatepass")
    in_repr = [repr(f'{text}"')[1:-2], repr(data + b'"')[2:-2]]
    unquoted = (one.replace("\\'", "'") for one in in_repr)
    return {text, *in_json, in_json[0].replace("/", "\\/"), *in_repr, *unquoted}
