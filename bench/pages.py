"""Writes a whole run of the benchmarks into the README and the manual."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path

from bench import report
from bench.race import Result
from tests.support import ROOT

RESULTS = ROOT / "docs" / "benchmark-results.md"
ROWS_IN_README = 7
PAGE = """# Benchmark results

`make bench` writes this page. [Benchmarks](benchmarks.md) has the ten main rows, and the method.
A ratio is the peer's cost over ours, so higher is better.

{machine}

![Cost against observers, producers, readers and event size](benchmarks.svg)

{table}"""


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = model[1] if model else platform.machine()
    python = f"CPython {platform.python_version()} on {platform.system()}"
    return f"{python}, {processor}, {os.cpu_count()} cores."


def _fill(path: Path, text: str) -> None:
    start, end = "<!-- results -->\n", "<!-- end of results -->"
    before, rest = path.read_text(encoding="utf-8").split(start)
    path.write_text(before + start + text + rest[rest.index(end) :], encoding="utf-8")


def write(results: list[Result]) -> None:
    from bench import charts  # Only a run that writes the pages pays for matplotlib.

    rows = list(report.rows(results))
    headlines = sorted((row for row in rows if row.place), key=lambda row: row.place)
    others = report.table(row for row in rows if not row.place)
    RESULTS.write_text(PAGE.format(machine=_machine(), table=others), encoding="utf-8")
    charts.draw(results, RESULTS.with_name("benchmarks.svg"))
    _fill(RESULTS.with_name("benchmarks.md"), f"{report.table(headlines)}\n{_machine()}\n")
    short = ("work", "cost", "peer", "ratio")
    _fill(ROOT / "README.md", f"{report.table(headlines[:ROWS_IN_README], short)}\n{_machine()}\n")
