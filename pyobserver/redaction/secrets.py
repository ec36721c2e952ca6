"""A ready `redact`, for common API keys and tokens."""

from __future__ import annotations

import re
from typing import TypeVar

from pyobserver.redaction.cleaning import REDACTED, Cleaner
from pyobserver.redaction.names import ENDINGS, WORDS

_Row = TypeVar("_Row")

_NAME = (
    rf"(?:(?<!page)(?<!page_)(?<!next_)(?:{'|'.join(ENDINGS).replace(' ', '[-_ ]?')})"
    rf"|(?<![a-z])(?:{'|'.join(WORDS)}))"
)

# Not within a word, unless the letter before belongs to an escape, as in JSON held in a string.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_KEYS = (
    r"sk-(?!learn\b)[\w-]{4,}",  # OpenAI, Anthropic, OpenRouter; a proxy's may be short
    r"(?:gsk_|xai-|pplx-|hf_|r8_|npm_|whsec_|[sr]k_(?:live|test)_)[A-Za-z0-9]{16,}",
    r"(?:AIza|ya29\.|glpat-|pypi-AgE|nvapi-|tvly-|lsv2_|github_pat_|gh[pousr]_)[\w-]{20,}",
    r"(?:xox[a-z]|xapp)-[A-Za-z0-9-]{10,}",  # Slack
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
    r"SG\.[\w-]{16,64}\.[\w-]{16,}",  # SendGrid
    r"(?<![-_])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
)
_KEY = re.compile(
    rf"{_START}(?:{'|'.join(_KEYS)})"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?s:.*?)(?:-----END [A-Z ]{0,40}-----|\Z)",
    re.ASCII,
)
_OPTION = rf"(?<![\w-])--?(?:[a-z]{{1,20}}-){{0,3}}{_NAME}"
_USER_OPTION = r"(?<![\w-])(?:-u|--(?:proxy-)?user)"
# What stands before a secret that has no form of its own. The first group stays.
_LABELLED = [
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        r"""(authorization\\?["']?[ \t]{0,4}[:=][ \t]{0,4}\\?["']?(?:basic|bearer|token) )"""
        r"[\w.~+/=-]+",
        r"(\bbearer )[\w.~+/=-]{16,}",
        r"([?&](?:key|auth|sig|(?:x-amz-|x-goog-)?signature)=)[\w.~+/=%-]{8,}",
        rf"""({_USER_OPTION}(?:[ \t]{{1,4}}|=)?\\?["']?(?!\d+:\d+\b)[\w.@-]{{0,200}}:(?!//))"""
        r"""[^\s"'\\]+""",
        rf"""({_OPTION}[ \t]{{1,4}}\\?(["']))(?:(?!\\?\2).)+""",
        rf"""({_OPTION}[ \t]{{1,4}})(?!-)[^\s"'\\]+""",
        # In a sentence, only a long word with a digit is taken for the secret.
        rf"""({_NAME}(?: (?:provided|given|supplied|received|used|is|was))?:? \\?["'`]?)"""
        r"(?=[\w.~+/=*-]{12})(?=[\w.~+/=*-]{0,200}\d)[\w.~+/=*-]*[\w=]",
        r"(://[^\s/:@]{0,200}:)[^\s/@]{1,500}(?=@)",
        rf"""({_NAME}\\?["']?[ \t]{{0,4}}[:=][ \t]{{0,4}}\\?(["']))(?:(?!\\?\2).)+""",
        rf"""({_NAME}(?:=|(?:[ \t]{{1,4}}=|:)[ \t]{{0,4}}(?=[^\s"'&,;]{{8}})))[^\s"'&,;\\]+""",
    )
]
_LABEL = re.compile(rf"{_NAME}|authorization|bearer |://|[?&][akxs]|-u", re.ASCII | re.IGNORECASE)


def redact_secrets(row: _Row) -> _Row:
    """A copy of a row of either file, with common keys and tokens replaced by "[redacted]".

    It knows a secret by its form, such as `sk-...`, or by its label, such as `api_key`. It sees one
    row at a time, so it cannot catch a secret that is split over deltas: use `deltas=False`.
    """
    return Cleaner(clean_text, (), True).row(row)


def clean_text(text: str) -> str:
    if len(text) < 7:
        return text
    text = _KEY.sub(REDACTED, text)
    if _LABEL.search(text):
        for pattern in _LABELLED:
            text = pattern.sub(rf"\1{REDACTED}", text)
    return text
