"""Writing to a terminal or a pipe, so that users' text stays text."""

from __future__ import annotations

import contextlib
import io
import json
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
_NOT_ASCII = re.compile(r"[^\x00-\x7e]")

_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}


def _spell_out(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def harmless(text: str) -> str:
    """`text` on one line, with each control character spelled out, as in `\\x1b`."""
    return _IN_LINE.sub(_spell_out, text)


def harmless_lines(text: str) -> str:
    """As `harmless`, but newlines and tabs stay."""
    return _IN_TEXT.sub(_spell_out, text)


def harmless_json(text: str) -> str:
    """The same JSON, with escapes for what a terminal would obey or stdout could not encode."""
    if text.isascii() and "\x7f" not in text:
        return text
    is_utf8 = (sys.stdout.encoding or "").lower().replace("-", "") == "utf8"
    return (_IN_TEXT if is_utf8 else _NOT_ASCII).sub(lambda m: json.dumps(m[0])[1:-1], text)


def print_json(document: object) -> None:
    print(harmless_json(json.dumps(document, indent=2, ensure_ascii=False)))


def wants_colour(choice: str = "auto") -> bool:
    if choice != "auto":
        return choice == "always"
    is_refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_refused


def paint(text: str, style: str) -> str:
    return f"\x1b[{_COLOURS[style]}m{text}\x1b[0m" if style and text else text


def flush() -> None:
    """Flush stdout, and raise BrokenPipeError if its reader has left.

    It raises even when there was nothing to write, so that an idle command ends too.
    """
    sys.stdout.flush()
    if reader_has_left():
        raise BrokenPipeError


def discard_output() -> None:
    """Send stdout to /dev/null after it has failed.

    Otherwise Python would try to write the buffer again at exit, and complain.
    """
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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


def accept_any_text() -> None:
    """Let stdout take any text, whatever its encoding."""
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """Make stdout ready, and show the library's warnings."""
    accept_any_text()
    logger, notices = logging.getLogger("pyobserver"), _Notices(logging.WARNING)
    logger.addHandler(notices)
    try:
        yield
    finally:
        logger.removeHandler(notices)
