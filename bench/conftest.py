from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest

from bench import pages, report
from bench.race import Race, Result

_results: list[Result] = []


@pytest.fixture
def race(benchmark: Any) -> Race:
    return Race(benchmark, _results)


@pytest.fixture(autouse=True)
def hub_folder(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    tmpfs = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(prefix="pyobserver-bench-", dir=tmpfs) as folder:
        monkeypatch.setenv("PYOBSERVER_DIR", folder)
        yield


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--write-docs", action="store_true", help="put the results in docs/")


def pytest_terminal_summary(terminalreporter: Any, exitstatus: int, config: Any) -> None:
    if not _results:
        return
    terminalreporter.section("ratios to peers")
    terminalreporter.write(report.table(report.rows(_results)))
    if not config.option.write_docs:
        return
    if exitstatus or {"skipped", "deselected"} & terminalreporter.stats.keys():
        terminalreporter.write_line("docs/ is left as it was, since some rows are missing")
    else:
        pages.write(_results)
        terminalreporter.write_line(f"written to {pages.RESULTS}")
