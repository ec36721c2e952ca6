from importlib.metadata import entry_points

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


REDACTED_TEST = """
    import os, pytest
    from pyobserver import Redactor
    from pyobserver.effects import recorded

    pytestmark = pytest.mark.cassette(redact=Redactor(values=[os.environ["PIN"]]))

    @recorded
    def unlock(pin):
        return f"{pin} fits"

    def test_unlock(cassette):
        assert unlock(os.environ["PIN"]).endswith(" fits")
"""


def test_the_marker_takes_a_redactor_and_a_stand_in_replays(run_pytest, tmp_path):
    assert "1 passed" in run_pytest(REDACTED_TEST, "--pyobserver-record", PIN="kelp-4471")
    assert "4471" not in (tmp_path / "cassettes/test_app/test_unlock.jsonl").read_text()
    assert "1 passed" in run_pytest(REDACTED_TEST, PIN="stand-in")
