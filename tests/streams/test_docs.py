"""The examples of docs/streams.md."""

from tests.streams.wire import text_body
from tests.support import doc_examples, require

PAGE = "docs/streams.md"


def test_the_example_of_tap_prints_the_reply(server, monkeypatch, capsys):
    require("anthropic")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
    server.queue(text_body("anthropic", ["Hi", "!"]))
    exec(doc_examples(PAGE)[0], {})
    assert capsys.readouterr().out == "Hi!"


def test_the_other_examples_print_what_the_page_shows(capsys):
    for example, shown in zip(doc_examples(PAGE)[1:], doc_examples(PAGE, "text"), strict=True):
        exec(example, {})
        assert capsys.readouterr().out == shown
