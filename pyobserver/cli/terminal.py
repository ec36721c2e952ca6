"""Writing to a terminal or a pipe, so that users' text stays text."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import re
import select
import sys
from collections.abc import Iterator

# C0 and C1 controls, line separators, the marks that reorder text, and lone surrogates.
_HARMFUL = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_IN_TEXT = re.compile(f"[{_HARMFUL}]")
_IN_LINE = re.compile(rf"[\t\n{_HARMFUL}]")


def _spell_out(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def harmless(text: str) -> str:
    """`text` on one line, with each control character spelled out, as in `\\x1b`."""
    return _IN_LINE.sub(_spell_out, text)


def harmless_lines(text: str) -> str:
    """As `harmless`, but newlines and tabs stay."""
    return _IN_TEXT.sub(_spell_out, text)


def say(message: str) -> None:
    """Tell the user something on stderr, apart from the command's output."""
    with contextlib.suppress(OSError):
        print(f"pyobserver: {harmless(message)}", file=sys.stderr, flush=True)


def reader_has_left() -> bool:
    """Whether stdout is a pipe or a socket whose other end is closed."""
    poll = select.poll()
    try:
        poll.register(sys.stdout, select.POLLERR | select.POLLHUP)
    except (OSError, TypeError, ValueError):
        return False
    return bool(poll.poll(0))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        cause = f" ({type(error).__name__}: {error})" if error else ""
        say(record.getMessage() + cause)


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """Let stdout take any text whatever its encoding, and show the library's warnings."""
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, notices = logging.getLogger("pyobserver"), _Notices(logging.WARNING)
    logger.addHandler(notices)
    try:
        yield
    finally:
        logger.removeHandler(notices)
