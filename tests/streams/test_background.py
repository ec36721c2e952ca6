"""The reply of a background job is reported once, by the request that finds it finished."""

import asyncio

import pytest

from pyobserver import TurnEndContext
from pyobserver.integrations import instrument, observe_client
from pyobserver.integrations.client import background
from tests.model_server import sse
from tests.streams import test_interactions as gemini
from tests.streams.sdks import Interactions, Responses
from tests.streams.wire import counts, text_reply

BEFORE, AFTER = text_reply("openai-responses", ["Hi"])
DONE = AFTER[0]["response"]
QUEUED = {"id": "r", "object": "response", "status": "queued", "output": []}
OPEN = ["run.start", "turn.start"]
REPLY = ["stream.success", "response", "usage"]
ENDS = ["turn.end", "run.end"]


@pytest.fixture(params=["responses", "interactions"])
def job(request, server, host):
    """The SDK's methods, and the bodies of a job that is queued and of one that is done."""
    if request.param == "responses":
        sdk = Responses(server.url)
        api = observe_client(sdk.client, host).responses
        sdk.get, sdk.cancel, sdk.queued, sdk.done = api.retrieve, api.cancel, QUEUED, DONE
        sdk.head, sdk.rest = [BEFORE[0] | {"response": QUEUED}, *BEFORE[1:]], AFTER
    else:
        sdk = Interactions(server.url)
        api = observe_client(sdk.client, host).interactions
        sdk.get, sdk.cancel = api.get, api.cancel
        sdk.queued, sdk.done = gemini.interaction("queued"), gemini.WHOLE
        sdk.head, sdk.rest = gemini.HEAD, [gemini.completed()]
    sdk.id = sdk.queued["id"]
    return sdk


def test_a_job_is_one_turn_however_often_it_is_fetched(job, server, log):
    for body in (job.queued, job.queued, job.done, job.done):
        server.queue(body)
    job.create(background=True)
    job.get(job.id)
    assert log.kinds == OPEN
    job.get(job.id)
    job.get(job.id)
    assert (log.kinds, counts(log)[:2]) == (OPEN + REPLY + ENDS, (5, 7))


def test_a_cancelled_job_is_a_failure(job, server, log):
    server.queue(job.queued)
    server.queue(job.queued | {"status": "cancelled"})
    job.create(background=True)
    job.cancel(job.id)
    assert log.kinds == [*OPEN, "stream.failure", "response", *ENDS]


def test_a_job_that_outlives_its_run_gets_a_new_turn(job, server, host, log):
    server.queue(job.queued)
    server.queue(job.done)
    with host.run():
        job.create(background=True)
    job.get(job.id)
    assert log.kinds == OPEN + ENDS + OPEN + REPLY + ENDS


def test_a_job_may_be_fetched_as_a_stream(job, server, log):
    server.queue(job.queued)
    server.queue(sse(*job.head, *job.rest))
    job.create(background=True)
    list(job.get(job.id, stream=True))
    assert log.kinds == [*OPEN, "text.delta", *REPLY, *ENDS]


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_streamed_job_is_billed_once_even_if_its_stream_drops(is_dropped, job, server, log):
    server.queue(sse(*job.head, *([] if is_dropped else job.rest)))
    server.queue(job.done)
    list(job.create(background=True, stream=True))
    job.get(job.id)
    assert (log.kinds.count("stream.success"), counts(log)[:2]) == (1, (5, 7))


def test_the_oldest_job_is_given_up_past_the_limit(job, server, log, monkeypatch):
    monkeypatch.setattr(background, "_jobs", {})
    monkeypatch.setattr(background, "MAX_JOBS", 1)
    for job_id in "ab":
        server.queue(job.queued | {"id": job_id})
        job.create(background=True)
    assert [end.stop_reason for end in log.of(TurnEndContext)] == ["queued"]


def test_instrument_follows_a_job_of_an_async_client_with_raw_responses(server, host, log):
    async def main():
        api = Responses(server.url, is_async=True).client.responses.with_raw_response
        await api.create(model="m", input="Hello", background=True)
        await api.retrieve("r")

    server.queue(QUEUED)
    server.queue(DONE)
    handle = instrument(host)
    try:
        asyncio.run(main())
    finally:
        handle.remove()
    assert log.kinds == OPEN + REPLY + ENDS
