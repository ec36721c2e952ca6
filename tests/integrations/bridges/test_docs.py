from tests.support import doc_examples, require, run_python


def test_the_examples_of_the_nats_page_run(server, monkeypatch):
    monkeypatch.setenv("NATS_URL", server.url)
    forwarding, subscribing = doc_examples("docs/nats.md")
    assert run_python(forwarding).stderr == run_python(subscribing).stderr == ""


def test_the_example_of_the_opentelemetry_page_runs():
    require("opentelemetry.sdk")
    [example] = doc_examples("docs/otel.md")
    assert run_python(example).stderr == ""
