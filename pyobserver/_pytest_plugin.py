"""The `cassette` fixture. Every pytest run loads this module, so its imports wait for use."""

from __future__ import annotations

import re
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pyobserver.effects import Cassette

_FLAG = "--pyobserver-record"
_MAX_NAME_CHARS = 120
_MAX_SHOWN = 3


class _Use:
    """A cassette, and what is known of the test that has it."""

    def __init__(self, cassette: Cassette) -> None:
        self.cassette = cassette
        self.network = cassette._network
        self.passed = False

    def take_complaint(self) -> str:
        """The mismatches and refusals since the last call, as text. Any of them fails the test."""
        refused = self.take_attempts("block_network refused") if self.network.block else ""
        return "\n".join(filter(None, [self._take_mismatches(), refused]))

    def take_attempts(self, verb: str) -> str:
        attempts = self.network.attempts
        if not attempts:
            return ""
        shown = ", ".join(attempts[:_MAX_SHOWN])
        if len(attempts) > _MAX_SHOWN:
            shown += f" and {len(attempts) - _MAX_SHOWN} more"
        attempts.clear()
        return (
            f"while replaying {self.cassette.path.name}, {verb} {shown}: send the call through "
            "http_client(cassette) or @recorded, or add its host to allow_hosts"
        )

    def _take_mismatches(self) -> str:
        """Each distinct mismatch is reported once, although an SDK's retries repeat it."""
        cassette = self.cassette
        messages = list(dict.fromkeys(map(str, cassette.mismatches)))
        cassette.mismatches.clear()
        if not messages:
            return ""
        lines = [f"ReplayMismatch: {message}" for message in messages[:_MAX_SHOWN]]
        if len(messages) > _MAX_SHOWN:
            lines.append(f"and {len(messages) - _MAX_SHOWN} more")
        state = "lacks the call" if cassette.path.exists() else "does not exist"
        return "\n".join([*lines, f"{cassette.path} {state}: run pytest with {_FLAG} to record it"])


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pyobserver").addoption(
        _FLAG, action="store_true", help="make real calls, and save them in each test's cassette"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "cassette(path=None, *, match, ignore, pace, keep_events, redact, block_network, "
        "allow_hosts): options of the cassette fixture",
    )


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Add the fixture to each test marked with `block_network`, even if it does not ask."""
    for item in items:
        is_blocked = any(one.kwargs.get("block_network") for one in item.iter_markers("cassette"))
        if is_blocked and "cassette" not in (names := getattr(item, "fixturenames", ["cassette"])):
            names.append("cassette")


@pytest.fixture
def cassette(request: pytest.FixtureRequest) -> Iterator[Cassette]:
    """This test's `Cassette`: it replays, or records under --pyobserver-record."""
    from pyobserver.effects import Cassette

    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("cassette"))):
        options |= dict(zip(["path"], marker.args, strict=False)) | marker.kwargs
    path = request.path.parent / (options.pop("path", None) or _default_path(request))
    use = _Use(Cassette(path, record=request.config.getoption(_FLAG), **options))
    request.node._pyobserver_use = use
    use.cassette._insert(watch_network=True)
    yield use.cassette
    use.cassette._eject(failed=not use.passed)
    # The warning waits until now. Under `-W error` it is an exception, which the code under test
    # could have swallowed.
    if not use.network.block and (attempts := use.take_attempts("the test tried the network with")):
        warnings.warn(pytest.PytestWarning(attempts), stacklevel=1)


def _default_path(request: pytest.FixtureRequest) -> Path:
    import hashlib

    classes = [node.name for node in request.node.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, request.node.name])
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:_MAX_NAME_CHARS]
    if safe != name:  # Without the hash, two parameters could share a file.
        safe += "-" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return Path("cassettes", request.path.stem, f"{safe}.jsonl")


# This is the old style of wrapper, since the new style would keep an older pytest from starting.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    use: _Use | None = getattr(item, "_pyobserver_use", None)
    if use is None or (report.when == "setup" and report.passed):
        return
    if report.when == "call":
        use.passed = report.passed or hasattr(report, "wasxfail")
    if not (complaint := use.take_complaint()):
        return
    if report.failed and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("unrecorded calls", complaint)
    else:
        # A skip or an expected failure fails too, since the missing record may have caused it.
        earlier = f"{report.longrepr}\n" if report.failed else ""
        report.outcome, report.longrepr = "failed", earlier + complaint
        vars(report).pop("wasxfail", None)
