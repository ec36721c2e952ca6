"""Knows common API keys and tokens in a text, by their form or by their label."""

from __future__ import annotations

import functools
from typing import TypeVar

from pyobserver import _core
from pyobserver.redaction.cleaning import Cleaner
from pyobserver.redaction.labels import MAYBE_QUOTE, QUOTED, caseless, labelled, phrase, setting
from pyobserver.redaction.names import CURSOR, ENDINGS, HEADERS, IN_CAPITALS, PLURALS, WORDS, any_of
from pyobserver.redaction.rule import WORD_START, Rule

_Row = TypeVar("_Row")

_KEYS = (
    r"(?:gsk_|xai-|pplx-|hf_|r8_|npm_|whsec_|[sr]k_(?:live|test)_)[A-Za-z0-9]{16,}",
    r"(?:AIza|ya29\.|glpat-|pypi-AgE|nvapi-|tvly-|lsv2_|github_pat_|gh[pousr]_)[\w-]{20,}",
    r"(?:xox[a-z]|xapp)-[A-Za-z0-9-]{10,}",  # Slack
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
    r"SG\.[\w-]{16,64}\.[\w-]{16,}",  # SendGrid
    r"(?<![-_])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
)
_BASE64 = "[A-Za-z0-9+/]"
_PEM_END = "-----END [A-Z ]{0,40}-----"
# A text may merely mention a PEM file's first line, so something like a key must follow that line.
_PEM_BODY = (
    rf"(?:(?:[^A-Za-z]|\\[nr]){{0,40}}(?:{_BASE64}{{16}}|Proc-Type:|Version:|Comment:)"
    rf"|(?s:.{{0,160}}){_BASE64}{{40}})(?s:.*?)(?:{_PEM_END}|\Z)"
    rf"|[\w\s+/=\\]{{0,200}}{_PEM_END}"
)
_BY_FORM = (
    *(f"{WORD_START}({key})" for key in _KEYS),
    # OpenAI, Anthropic and OpenRouter. A proxy's key may be short.
    rf"{WORD_START}(?:sk-learn\b|(sk-[\w-]{{4,}})(?![\w-]))",
    rf"(-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY[A-Z ]{{0,6}}-----(?:{_PEM_BODY}))",
)

_NAME = rf"(?:{any_of(*ENDINGS)}|(?<![a-z])(?:{any_of(*WORDS)}))"
# These are everyday words too, so they count only where the text has the form of data.
_NAME_IN_DATA = rf"(?:{_NAME}|{any_of(*PLURALS, *HEADERS)}|(?-i:{any_of(*IN_CAPITALS)}))"
_OPTION = rf"(?<![\w-])--?(?:[a-z]{{1,20}}-){{0,3}}{_NAME}[ \t]{{1,4}}"
_USER_OPTION = r"""(?<![\w-])(?:-u|--(?:proxy-)?user)(?:[ \t]{1,4}|=)?\\?["']?"""
_IS = rf"{MAYBE_QUOTE}[ \t]{{0,4}}[:=][ \t]{{0,4}}"
_IN_ARGUMENT = r"""[^\s"'\\]"""
# Under these schemes a path names a database or a queue, which has no "@".
_STORE = (
    r"(?:postgres(?:ql)?|mysql|mariadb|mssql|oracle|clickhouse|mongodb|rediss?|amqps?|nats|smtps?)"
    r"(?:\+\w{1,20})?"
)
_IN_URL = r"""[^\s"'<>\\]"""
# Twelve characters or more, with a digit among them.
_LONG_WORD = "|".join(
    [
        *(rf"[a-z_.~+/=*-]{{{n}}}\d[\w.~+/=*-]{{{10 - n},}}[\w=]" for n in range(11)),
        r"[a-z_.~+/=*-]{11,200}\d(?:[\w.~+/=*-]*[\w=])?",
    ]
)
_BY_LABEL = (
    rf"authorization{_IS}{MAYBE_QUOTE}(?:(?:basic|bearer|token) ([\w.~+/=-]+)|({_LONG_WORD}))",
    r"""cookie2?:[ \t]{0,4}([^\s"'=\\]{1,100}(?==)(?:=\\?"[^\s"]*"|[^\r\n"'\\])+)""",
    r"\bbearer ([\w.~+/=-]{16,})",
    r"[?&](?:key|auth|sig|(?:x-amz-|x-goog-)?signature)=([\w.~+/=%-]{8,})",
    # A URL ends where its string does, and digits before a query are a port.
    r"""://[^\s/:@",]{0,200}:(?:\d{1,5}(?:\?\w+=|')|([^\s/@"]{1,500})(?=@))""",
    # A password may hold "/" and "@", but digits before a path are a port.
    rf"""://[^\s/:"'\[]{{0,200}}:((?:\d{{1,20}}[^\s\d"'/?#]|[^\s\d"']){_IN_URL}{{0,200}})(?=@)""",
    # Digits are no port if there are too many for one, or if the path could not hold an "@".
    rf"""(?:{_STORE}://[^\s/:"'\[]{{0,200}}:(\d{{1,5}}/[^\s"'<>\\?,;&|)#]{{0,200}})"""
    rf"""|://[^\s/:"'\[]{{0,200}}:(\d{{6,20}}/{_IN_URL}{{0,200}}))(?=@)""",
    # Keys and tokens have no spaces. After "password", a short word is taken for prose or code.
    phrase("pass(?:word|wd)", first_length=8),
    phrase("pass[-_ ]?phrase", first_length=1),
    # `-u` names no user after `git push` or `sort`. A pair of numbers is no user and password
    # either, and neither is a URL.
    r"\b(?:git push|sort)(?: -[\w-]{1,20}){0,3} -u "
    rf"|{_USER_OPTION}(?:\d+:\d+\b|(?:origin|upstream):"
    rf"|[\w.@-]{{0,200}}:(?://|({_IN_ARGUMENT}+)(?!{_IN_ARGUMENT})))",
    rf"""{_OPTION}(?:{QUOTED}|(?!-)({_IN_ARGUMENT}+))""",
)
# In a sentence, only a long word is taken for the secret.
_IN_SENTENCE = (
    rf"""{_NAME}(?: (?:provided|given|supplied|received|used|is|was))?:? \\?["'`]?({_LONG_WORD})"""
)
SECRET_RULES = (
    *map(Rule, _BY_FORM),
    *map(caseless, _BY_LABEL),
    *(caseless(pattern, CURSOR) for pattern in (_IN_SENTENCE, setting(_NAME))),
    *labelled(_NAME_IN_DATA, CURSOR),
)


@functools.cache
def _matcher() -> _core.Matcher:
    # The import waits until here: program.py uses private parts of `re`, and importing pyobserver
    # should not depend on those.
    from pyobserver.redaction.program import Program

    program = Program()
    program.add_rules(SECRET_RULES)
    return program.matcher()


def clean_text(text: str) -> str:
    return _matcher().text(text)


_CLEANER = Cleaner(clean_text, (), secrets=True, ids=())


def redact_secrets(row: _Row) -> _Row:
    """A copy of a row of either file, with common keys and tokens replaced by "[redacted]".

    It knows a secret by its form, such as `sk-...`, or by its label, such as `api_key`. It sees one
    row at a time, so it misses a secret that is split over deltas: a host's `Redactor` does not.
    """
    return _CLEANER.row(row)
