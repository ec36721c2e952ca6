"""Knows common API keys and tokens in a text, by their form or by their label."""

from __future__ import annotations

import functools
from typing import TypeVar

from pyobserver import _core
from pyobserver.redaction.cleaning import Cleaner
from pyobserver.redaction.names import CURSORS, ENDINGS, WORDS
from pyobserver.redaction.program import Program, Rule

_Row = TypeVar("_Row")

# Not within a word, unless the letter before belongs to an escape, as in JSON held in a string.
WORD_START = r"(?:(?<![A-Za-z0-9])|\\[nrt]|%[0-9A-F]{2})"

_KEYS = (
    r"(?:gsk_|xai-|pplx-|hf_|r8_|npm_|whsec_|[sr]k_(?:live|test)_)[A-Za-z0-9]{16,}",
    r"(?:AIza|ya29\.|glpat-|pypi-AgE|nvapi-|tvly-|lsv2_|github_pat_|gh[pousr]_)[\w-]{20,}",
    r"(?:xox[a-z]|xapp)-[A-Za-z0-9-]{10,}",  # Slack
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
    r"SG\.[\w-]{16,64}\.[\w-]{16,}",  # SendGrid
    r"(?<![-_])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
)
_BY_FORM = (
    *(f"{WORD_START}({key})" for key in _KEYS),
    # OpenAI, Anthropic and OpenRouter. A proxy's key may be short.
    rf"{WORD_START}(?:sk-learn\b|(sk-[\w-]{{4,}})(?![\w-]))",
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?s:.*?)"
    r"(?:-----END [A-Z ]{0,40}-----|\Z))",
)

_NAME = rf"(?:{'|'.join(ENDINGS).replace(' ', '[-_ ]?')}|(?<![a-z])(?:{'|'.join(WORDS)}))"
_CURSOR = rf"(?:{'|'.join(CURSORS)})_?token"
_OPTION = rf"(?<![\w-])--?(?:[a-z]{{1,20}}-){{0,3}}{_NAME}[ \t]{{1,4}}"
_USER_OPTION = r"""(?<![\w-])(?:-u|--(?:proxy-)?user)(?:[ \t]{1,4}|=)?\\?["']?"""
_IS = r"""\\?["']?[ \t]{0,4}[:=][ \t]{0,4}"""
_QUOTED = r"""\\?(?:"((?:\\*[^"\\\n])+)|'((?:\\*[^'\\\n])+))"""
_IN_ARGUMENT = r"""[^\s"'\\]"""
_IN_SETTING = r"""[^\s"'&,;\\]"""
# Twelve characters or more, with a digit among them.
_LONG_WORD = "|".join(
    [
        *(rf"[a-z_.~+/=*-]{{{n}}}\d[\w.~+/=*-]{{{10 - n},}}[\w=]" for n in range(11)),
        r"[a-z_.~+/=*-]{11,200}\d(?:[\w.~+/=*-]*[\w=])?",
    ]
)
_BY_LABEL = (
    rf"""authorization{_IS}\\?["']?(?:basic|bearer|token) ([\w.~+/=-]+)""",
    r"\bbearer ([\w.~+/=-]{16,})",
    r"[?&](?:key|auth|sig|(?:x-amz-|x-goog-)?signature)=([\w.~+/=%-]{8,})",
    r"://[^\s/:@]{0,200}:([^\s/@]{1,500})(?=@)",
    # A pair of numbers is a user and a group, and two slashes make a URL.
    rf"{_USER_OPTION}(?:\d+:\d+\b|[\w.@-]{{0,200}}:(?://|({_IN_ARGUMENT}+)(?!{_IN_ARGUMENT})))",
    rf"{_OPTION}(?:{_QUOTED}|(?!-)({_IN_ARGUMENT}+))",
    # In a sentence, only a long word is taken for the secret.
    rf"""{_CURSOR}|{_NAME}(?: (?:provided|given|supplied|received|used|is|was))?:? \\?["'`]?"""
    rf"({_LONG_WORD})",
    rf"{_CURSOR}|{_NAME}{_IS}{_QUOTED}",
    rf"{_CURSOR}|{_NAME}(?:=({_IN_SETTING}+)"
    rf"|(?:[ \t]{{1,4}}=|:)[ \t]{{0,4}}({_IN_SETTING}{{8,}}|{_IN_SETTING}+(?=\\)))",
)
SECRET_RULES = (*map(Rule, _BY_FORM), *(Rule(f"(?i){pattern}") for pattern in _BY_LABEL))


@functools.cache
def _matcher() -> _core.Matcher:
    program = Program()
    program.add_rules(SECRET_RULES)
    return program.matcher()


def clean_text(text: str) -> str:
    return _matcher().text(text)


def redact_secrets(row: _Row) -> _Row:
    """A copy of a row of either file, with common keys and tokens replaced by "[redacted]".

    It knows a secret by its form, such as `sk-...`, or by its label, such as `api_key`. It sees one
    row at a time, so it misses a secret that is split over deltas: a host's `Redactor` does not.
    """
    return Cleaner(clean_text, (), secrets=True).row(row)
