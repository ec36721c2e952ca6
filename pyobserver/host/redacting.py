"""Puts a `Redactor` between a host and its observers."""

from __future__ import annotations

from pyobserver import _core
from pyobserver.redaction.cleaning import WITHHELD
from pyobserver.redaction.events import STAND_INS, EventRedaction
from pyobserver.redaction.logs import redact_logs_with
from pyobserver.redaction.redactor import Redactor


def start_redacting(host: _core.Dispatcher, redactor: Redactor) -> EventRedaction:
    if not isinstance(redactor, Redactor):
        raise TypeError(
            f"a host's redact must be a Redactor, not a {type(redactor).__name__}: only that can "
            "follow a secret from one delta to the next"
        )
    redaction = EventRedaction(redactor)
    host._redact_with(redactor._matcher, redaction.clean, STAND_INS, WITHHELD)
    redact_logs_with(redaction)
    return redaction
