import pytest

from pyobserver.effects import Cassette, Recording
from tests.model_server import ModelServer
from tests.support import doc_examples, require

PAGE = "docs/replay.md"
IN_PYTEST, *SCRIPTS = doc_examples(PAGE)


@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_the_examples_hold(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(script, {})


def test_the_first_example_records_and_replays(tmp_path, monkeypatch):
    require("openai")
    example = {}
    exec(IN_PYTEST, example)
    with ModelServer(lambda request: {"choices": [{"message": {"content": "Mild."}}]}) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        for record in (True, False):
            with Cassette(tmp_path / "agent.jsonl", record=record) as cassette:
                example["test_agent"](cassette)
    cassette.assert_all_used()
    assert (len(server.requests), len(cassette.recording.records)) == (1, 2)


def test_the_file_that_is_shown_loads(tmp_path):
    [text] = doc_examples(PAGE, "json")
    (tmp_path / "shown.jsonl").write_text(text)
    assert Recording.load(tmp_path / "shown.jsonl").records[0].items == ["Hel", b"\xff"]
