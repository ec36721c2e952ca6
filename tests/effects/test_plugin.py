import os
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points

import pytest

from pyobserver.effects import Cassette, http_client
from tests.model_server import ModelServer
from tests.support import require, run_python

TOOL_TESTS = """
    import contextlib, os, pytest
    from pyobserver.effects import recorded

    @recorded
    def price(item):
        return os.environ["PRICE"] + item

    @pytest.mark.parametrize("item", ["a/b", "a:b"])
    def test_price(cassette, item):
        assert price(item) == "3" + item

    @pytest.mark.cassette("named.jsonl", ignore=["item"])
    def test_marked(cassette):
        assert price(str(os.getpid())).startswith("3")

    def test_swallowed(cassette):
        with contextlib.suppress(Exception):
            price(os.environ.get("ITEM", "tea"))
"""
SDK_TEST = """
    import contextlib, os, anthropic
    from pyobserver.effects import http_client

    def test_agent(cassette):
        sdk = anthropic.Anthropic(
            base_url=os.environ["URL"], api_key="k", http_client=http_client(cassette)
        )
        with contextlib.suppress(anthropic.APIConnectionError):
            sdk.messages.create(model=os.environ["MODEL"], max_tokens=1, messages=[])
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(code, *flags, **environment):
        (tmp_path / "test_app.py").write_text(textwrap.dedent(code))
        # Other plugins would only slow it down.
        environment = os.environ | environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "pyobserver._pytest_plugin", *flags]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


def test_the_fixture_records_under_the_flag_and_otherwise_replays(run_pytest, tmp_path):
    before = run_pytest(TOOL_TESTS, PRICE="3")
    assert "4 failed" in before
    assert "does not exist: run pytest with --pyobserver-record" in before
    assert "4 passed" in run_pytest(TOOL_TESTS, "--pyobserver-record", PRICE="3")
    assert (tmp_path / "named.jsonl").exists()
    assert len(list(tmp_path.glob("cassettes/test_app/*.jsonl"))) == 3
    # Tests that fail while recording must leave their good cassettes alone.
    assert "3 failed" in run_pytest(TOOL_TESTS, "--pyobserver-record", PRICE="9")
    after = run_pytest(TOOL_TESTS, ITEM="coffee")
    assert "1 failed, 3 passed in" in after
    assert 'input.item: recorded "tea", asked "coffee"' in after


def test_a_mismatch_fails_the_test_though_the_sdk_made_it_a_connection_error(run_pytest, tmp_path):
    require("anthropic")
    cassette = Cassette(tmp_path / "cassettes/test_app/test_agent.jsonl", record=True)
    with ModelServer(lambda request: {}) as server:
        with cassette, http_client(cassette) as client:
            question = {"model": "a", "max_tokens": 1, "messages": []}
            client.post(f"{server.url}/v1/messages", json=question)
        output = run_pytest(SDK_TEST, URL=server.url, MODEL="b")
        assert len(server.requests) == 1
    assert "1 failed in" in output
    assert 'body.model: recorded "a", asked "b"' in output


def test_the_plugin_is_registered_and_loading_it_loads_nothing_else():
    [entry] = entry_points(group="pytest11", name="pyobserver")
    code = f"""
        import sys, {entry.module}
        print(*sorted(name for name in sys.modules if name.startswith(("pyobserver", "orjson"))))
    """
    assert run_python(code).stdout.split() == ["pyobserver", entry.module]
