"""Keeps what a host redacts out of our own log lines, whose tracebacks may quote anything."""

from __future__ import annotations

import logging
import weakref

from pyobserver._log import logger
from pyobserver._signals import let_handlers_pass
from pyobserver.redaction.cleaning import WITHHELD
from pyobserver.redaction.events import EventRedaction

# A line does not say which host it is about, so the redactor of every host sees it.
_in_use: weakref.WeakKeyDictionary[EventRedaction, None] = weakref.WeakKeyDictionary()


def redact_logs_with(redaction: EventRedaction) -> None:
    """Redact our log lines with `redaction` for as long as its host exists."""
    _in_use[redaction] = None
    logger.addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    # keyrefs() copies in one step, so other threads may go on adding.
    redactors = dict.fromkeys(one.redactor for weak in _in_use.keyrefs() if (one := weak()))
    if not redactors:
        return True
    try:
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        texts = clean = [record.getMessage(), trace]
        for redactor in redactors:
            clean = list(map(redactor.text, clean))
        if clean == texts:
            return True
    except Exception as error:
        let_handlers_pass(error)
        clean = [WITHHELD, ""]
    record.msg, record.exc_text = clean
    record.args, record.exc_info = (), None
    return True
