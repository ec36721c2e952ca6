"""Knows e-mail addresses, phone numbers, card numbers and IBANs in a text."""

from __future__ import annotations

from pyobserver._core import CHECK_CARD, CHECK_IBAN
from pyobserver.redaction.rule import WORD_START, Rule

# Latin, Greek and Cyrillic letters only. In a script without spaces, the whole sentence around an
# address would match.
_LETTER = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0370-\u052f"
_IN_MAILBOX = rf"[{_LETTER}\d_.%+-]"
_EMAIL = (
    rf"(?<!{_IN_MAILBOX})\.*({_IN_MAILBOX}{{1,128}}@"
    rf"(?:[{_LETTER}\d-]{{1,63}}\.){{1,6}}[{_LETTER}]{{2,24}})"
)
_GAP = r"[ \u00a0\u202f-]"
_PHONE = rf"{WORD_START}(\+[1-9](?:(?:\)?(?:{_GAP}|\.)?\(?)\d){{7,14}})(?!\d)"
# The digits after a decimal point are not a card number, and no card network's numbers start with
# 0, 1 or 7 to 9.
_CARD = (
    rf"(?:(?<!\.){WORD_START}|(?<!\d)\.)"
    rf"([2-6]\d{{3}}(?:{_GAP}?\d{{4}}){{2}}{_GAP}?(?:\d{{1,4}}|\d{{4}}{_GAP}?\d{{1,3}})"
    rf"|3\d{{3}}{_GAP}\d{{6}}{_GAP}\d{{4,5}})(?![A-Za-z0-9])"
)
_IBAN = rf"{WORD_START}([A-Z]{{2}}\d\d(?:{_GAP}?[A-Z0-9]){{11,30}})(?![A-Za-z0-9])"

PERSONAL_RULES = (Rule(_EMAIL), Rule(_PHONE), Rule(_CARD, CHECK_CARD), Rule(_IBAN, CHECK_IBAN))
