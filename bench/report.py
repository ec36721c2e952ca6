"""Turn the results of a run into a Markdown table, and put it in the docs."""

from __future__ import annotations

import os
import platform
import re
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench.race import OURS, Result

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"
CHARTED_PYTHON = "3.11"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cost(value: float, unit: str) -> str:
    if unit == "ns" and value >= 10_000:
        value, unit = (value / 1e6, "ms") if value >= 1e6 else (value / 1e3, "µs")
    return f"{figure(value)} {unit}"


def _ratio(value: float) -> str:
    return f"1/{figure(1 / value)}" if 0 < value < 0.25 else f"{value:.2f}"


def _spread(values: list[float]) -> tuple[float, float]:
    if len(values) < 4:
        return min(values), max(values)
    low, _, high = statistics.quantiles(values)
    return low, high


def _rows(result: Result) -> Iterator[tuple[str, ...]]:
    ours = _cost(result.median(), result.unit)
    peers = [name for name in result.costs if name != OURS]
    if not peers:
        yield result.work, ours, "", "", "", ""
    for position, peer in enumerate(peers):
        ratios = result.ratios(peer)
        ratio = statistics.median(ratios)
        low, high = _spread(ratios)
        verdict = ""
        if (target := result.targets.get(peer)) is not None:
            verdict = f"{_ratio(target)}: {'met' if ratio <= target else '**missed**'}"
        yield (
            *((result.work, ours) if position == 0 else ("", "")),
            peer,
            _cost(result.median(peer), result.unit),
            _ratio(ratio) + f" ({_ratio(low)} to {_ratio(high)})" * (len(ratios) > 1),
            verdict,
        )


def table(results: Iterable[Result]) -> str:
    heading = ("work", OURS, "peer", "its cost", "ratio (spread)", "target")
    rows = [heading, ("---",) * len(heading), *(row for one in results for row in _rows(one))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    python = f"CPython {platform.python_version()} on {platform.system()}"
    return f"{python}, {processor}, {os.cpu_count()} cores."


def write_docs(results: list[Result]) -> Path:
    """Replace the section of this Python version, or add one."""
    version = "{}.{}".format(*sys.version_info)
    start, end = f"<!-- results {version} -->", "<!-- end of results -->"
    page = PAGE.read_text(encoding="utf-8")
    if start not in page:
        page += f"\n## CPython {version}\n\n{start}{end}\n"
    before, _, rest = page.partition(start)
    section = f"{start}\n{_machine()}\n\n{table(results)}{end}"
    PAGE.write_text(before + section + rest.partition(end)[2], encoding="utf-8")
    if version == CHARTED_PYTHON:
        from bench import charts

        charts.draw(results, PAGE.with_suffix(".svg"))
    return PAGE
