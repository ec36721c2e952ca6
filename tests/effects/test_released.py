"""Recordings of the release replay, although it kept what is masked today."""

import textwrap
from pathlib import Path

import pytest

from pyobserver import Redactor
from pyobserver.effects import Cassette, Dispatcher, Effect, Recording, Replayer
from tests.support import released, require, run_python

SAMPLE = Path(__file__).with_name("released.jsonl")
# The release made the sample by running this with `record=True`.
PROGRAM = """
    from typing import Annotated
    import httpx2
    from langchain_core.tools import InjectedToolCallId
    from pyobserver.effects import Cassette, http_client, recorded

    PHRASE = "made-up-correct-horse"

    @recorded
    def berths(port, call_id: Annotated[str, InjectedToolCallId]):
        return "tool"

    def converse(path, *, live=(), note="sk-madeup0123456789", **options):
        live = iter(live)
        server = httpx2.MockTransport(lambda _: httpx2.Response(200, text=next(live)))
        with Cassette(path, **options) as cassette:
            client = http_client(cassette, transport=server, base_url="http://127.0.0.1")
            replies = [
                client.get("/?passphrase=wrong&page=1"),
                client.get("/?page=1"),
                client.post(f"/?passphrase={PHRASE}&key=k", json={"repeats": PHRASE}),
                client.post("/", headers={"x-passphrase": PHRASE}, content=f"repeats {PHRASE}"),
                client.post("/", json={"note": note}),
            ]
            answers = [*(reply.text for reply in replies), berths("Oslo", "c1")]
        cassette.assert_all_used()
        return answers
"""
ANSWERS = [*"abcde", "tool"]


@pytest.fixture
def converse():
    require("httpx2")
    require("langchain_core")
    program = {}
    exec(textwrap.dedent(PROGRAM), program)
    return program["converse"]


def test_the_sample_replays_in_its_order(converse):
    assert "passphrase=wrong" in SAMPLE.read_text()
    assert converse(SAMPLE) == ANSWERS


def test_a_redactor_that_is_added_later_applies_to_its_requests_too(converse):
    assert converse(SAMPLE, note="sk-standin0123456789", redact=Redactor()) == ANSWERS


def test_the_sample_is_what_the_release_writes_and_today_less_is_stored(converse, tmp_path):
    old, new = tmp_path / "old.jsonl", tmp_path / "new.jsonl"
    run_python(f"{PROGRAM}\n    converse({str(old)!r}, live='abcde', record=True)", **released())
    assert repr(Recording.load(old).records) == repr(Recording.load(SAMPLE).records)
    converse(new, live="abcde", record=True)
    assert [word for word in ("passphrase", "horse", "c1") if word in new.read_text()] == []


def test_an_effect_of_the_application_that_looks_like_http_is_matched_as_it_is(tmp_path):
    effects = [Effect("http", {"method": "GET", "url": f"/?key={key}"}) for key in "ab"]
    with Cassette(tmp_path / "c", record=True) as cassette:
        for effect in effects:
            cassette.dispatcher(lambda effect, _: effect.request["url"]).call(effect)
    replaying = Dispatcher(Replayer(cassette.recording))
    assert [replaying.call(effect) for effect in reversed(effects)] == ["/?key=b", "/?key=a"]
