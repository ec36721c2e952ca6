import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import pyobserver as po
from pyobserver.control import RemoteConfirm
from pyobserver.tools import PatternPolicy, ToolCall, ToolContext, ToolGate
from tests.support import require, unavailable


@pytest.fixture(scope="package")
def window():
    """One window for all tests. Its time zone is far from UTC, so that a local time would show."""
    api = require("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        unavailable("needs chromium")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        size = {"width": 1440, "height": 900}
        yield browser.new_context(viewport=size, timezone_id="Asia/Kathmandu")


@pytest.fixture
def new_page(window):
    """Open a tab that must raise no error, break no policy and ask no other server for anything."""
    faults, servers = [], set()

    def note(line):
        if not line.text.startswith("Failed to load resource"):
            faults.append(line.text)

    def open_page():
        page = window.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note)
        page.on("request", lambda request: servers.add(request.url.split("/")[2]))
        return page

    yield open_page
    for page in window.pages:
        page.close()
    assert not faults
    assert len(servers) <= 1


@pytest.fixture
def page(new_page):
    return new_page()


class Agent:
    """A host under control, whose gate asks about `deploy` and denies `delete_*`."""

    def __init__(self, hub, threads):
        self.host = po.ObserverHost()
        self.host.register(hub)
        policy = PatternPolicy(ask="deploy", deny="delete_*", allow="*")
        self._threads = threads
        self.gate = ToolGate(policy, confirm=RemoteConfirm(hub, timeout=100))

    def call(self, turn, tool, arguments, call_id="c1"):
        call = ToolCall(call_id, tool, arguments)
        context = ToolContext("s1")
        return self.gate.run(lambda ctx, **_: "done", call, context, turn=turn, actor="bot")

    def ask(self, turn, arguments, call_id="c1"):
        """The future result of a call that waits for approval."""
        return self._threads.submit(self.call, turn, "deploy", arguments, call_id)


@pytest.fixture
def agent(tmp_path):
    # The hub closes first, which rejects the calls that still wait.
    with (
        ThreadPoolExecutor() as threads,
        po.EventHub(name="chat", control=True, journal=tmp_path / "journal") as hub,
    ):
        yield Agent(hub, threads)
