"""How values, times and tables are put into words."""

from __future__ import annotations

import math
import re
import time
import unicodedata
from collections.abc import Sequence

from pyobserver.cli.terminal import harmless
from pyobserver.runs import as_amount
from pyobserver.runs.internal import preview as preview

_NUMBER = re.compile(r"\$?[-\d,.]+( ?(%|[µm]?s|MB)|\+)?")


def duration(value: object) -> str:
    if (ms := as_amount(value)) is None:
        return "-"
    if ms < 1:
        return f"{ms * 1000:.1f} µs" if ms < 0.01 else f"{ms * 1000:.0f} µs"
    return f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:,.2f} s"


def amount(value: object) -> str:
    return "-" if as_amount(value) is None else f"{value:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def utc_time(time_ns: int) -> str:
    """The time in the form of a ledger row's `ts`."""
    second, rest_ns = divmod(time_ns, 1_000_000_000)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)) + f".{rest_ns // 1000:06d}Z"


def utc_clock(time_ns: int) -> str:
    second, rest_ns = divmod(time_ns, 1_000_000_000)
    return time.strftime("%H:%M:%S", time.gmtime(second)) + f".{rest_ns // 1_000_000:03d}Z"


def tokens(given: int | None, made: int | None) -> str:
    if given is None and made is None:
        return "unknown"
    counts = ("unknown" if count is None else f"{count:,}" for count in (given, made))
    return "{} in, {} out".format(*counts)


def dollars(cost: float | None) -> str:
    """The cost, with enough decimals that a small one never reads as zero."""
    if cost is None:
        return "-"
    decimals = 2 if cost >= 1 or not cost else max(4, 1 - math.floor(math.log10(cost)))
    return f"${cost:,.{decimals}f}"


def total_cost(cost: float | None, unpriced_calls: int) -> str:
    known = "unknown" if cost is None else dollars(cost)
    if not unpriced_calls:
        return known
    return f"{known} ({counted(unpriced_calls, 'model call')} could not be priced)"


def short_id(run_id: str) -> str:
    """Shorten an id. Random hex ids differ at their start, and other ids mostly at their end."""
    if len(run_id) <= 8:
        return run_id or "-"
    return run_id[:8] if re.fullmatch(r"[0-9a-f]+", run_id) else "…" + run_id[-7:]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char)
        for char in text
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. Columns of numbers are aligned to the right."""
    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        to_right = all(_NUMBER.fullmatch(cell) for cell in cells)
        texts = [harmless(preview(cell, 80)) for cell in (title, *cells)]
        widest = max(map(_width, texts))
        padded = ((text, " " * (widest - _width(text))) for text in texts)
        columns.append([gap + text if to_right else text + gap for text, gap in padded])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
