"""Bytes, `tap`, `observe_client` and a whole reply give the same events for every shared reply."""

import json

import pytest

from pyobserver.integrations import observe_client
from tests.streams.paths import Paths, announced, comparable, of
from tests.streams.recorded import recordings
from tests.streams.sdks import Responses
from tests.streams.whole import whole_reply
from tests.streams.wire import FORMATS
from tests.support import SHARED, shared

COUNTS = ("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_tokens")


@pytest.mark.parametrize("format", [*FORMATS, "gemini-interactions", "bedrock-converse"])
def test_every_recorded_reply_is_right_by_every_path(format, server):
    rows = [row for row in (*recordings(), *recordings("more-streams")) if row.format == format]
    assert len(rows) >= 9
    paths = Paths(format, server)
    for row in rows:
        events = paths.agreed(row.body)
        row.check(events)
        if not row.is_whole:
            whole = whole_reply(row)
            closing = [event for event in events if not event.kind.endswith(".delta")]
            assert comparable(paths.read("read_reply", whole)) == comparable(closing), row.file


def misread_replies():
    file = SHARED / "replies" / "expected.jsonl"
    rows = map(json.loads, file.read_bytes().splitlines()) if file.exists() else ()
    return [
        pytest.param(row, path, id=f"{row['file']}-{path}") for row in rows for path in row["paths"]
    ]


def test_the_misread_replies_are_there():
    shared("replies")
    assert len(misread_replies()) > 0


@pytest.mark.parametrize(("row", "path"), misread_replies())
def test_a_reply_that_was_misread_comes_out_right(row, path, server, host, log):
    if path == "background":
        for file in (*row["before"], row["file"]):
            server.queue(shared("replies", file))
        sdk = Responses(server.url)
        job = observe_client(sdk.client, host).responses.create(
            model="m", input="Hello", background=True
        )
        while job.status != "completed":
            assert log.kinds == ["run.start", "turn.start"]
            job = sdk.client.responses.retrieve(job.id)
        events = [seen.event for seen in log.events]
    else:
        events = Paths(row["format"], server).read(
            path, shared("replies", row["file"]).read_bytes()
        )

    (outcome,) = of(events, "stream.success") + of(events, "stream.failure")
    (response,) = of(events, "response")
    assert outcome.kind == f"stream.{row['outcome']}"
    assert row.get("error", "") in getattr(outcome, "error", "")
    assert (response.text, response.thinking) == (row.get("whole_text", row["text"]), "")
    deltas = "".join(event.delta for event in of(events, "text.delta"))
    assert deltas == (row["text"] if row["file"].endswith(".sse") else "")
    assert announced(events) == [(c["call_id"], c["name"], c["input"]) for c in row["tool_calls"]]
    usages = of(events, "usage")
    sums = {name: sum(getattr(usage, name) or 0 for usage in usages) for name in COUNTS}
    assert (sums if usages else None) == row["usage"]
