"""The reply of a background job is reported once, by the request that finds it finished."""

import asyncio

import pytest

from pyobserver import RunEndContext, TurnEndContext, UsageContext
from pyobserver.integrations import instrument, observe_client
from pyobserver.integrations.client import background
from pyobserver.streams import BackgroundJob, read_reply, tap
from tests.model_server import sse
from tests.streams import test_interactions as gemini
from tests.streams.sdks import Interactions, Responses
from tests.streams.wire import counts, text_reply
from tests.support import require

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


def test_a_cancelled_job_ends_its_turn_as_cancelled(job, server, log):
    server.queue(job.queued)
    server.queue(job.queued | {"status": "cancelled"})
    job.create(background=True)
    job.cancel(job.id)
    assert log.kinds == [*OPEN, "stream.failure", "response", *ENDS]
    ends = log.of(TurnEndContext) + log.of(RunEndContext)
    assert [(end.error, end.stop_reason) for end in ends] == [(None, "cancelled")] * 2


def test_a_job_that_outlives_its_run_gets_a_new_turn(job, server, host, log):
    server.queue(job.queued)
    server.queue(job.done)
    with host.run():
        job.create(background=True)
    job.get(job.id)
    assert log.kinds == OPEN + ENDS + OPEN + REPLY + ENDS
    assert [end.stop_reason for end in log.of(TurnEndContext)] == ["queued", None]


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


def spent(log):
    usages = log.of(UsageContext)
    return sum(u.input_tokens for u in usages), sum(u.output_tokens for u in usages)


def so_far(output_tokens):
    usage = {"total_input_tokens": 5, "total_output_tokens": output_tokens}
    return gemini.event("step.stop", index=0, usage=usage)


def test_the_usage_that_dropped_streams_showed_is_not_counted_again(server, host, log):
    sdk = Interactions(server.url)
    observe_client(sdk.client, host)
    for body in (sse(*gemini.HEAD, so_far(1)), sse(so_far(3)), gemini.WHOLE, gemini.WHOLE):
        server.queue(body)
    first = sdk.create(background=True, stream=True)
    list(first)
    list(sdk.api.get("i", stream=True))
    assert spent(log) == (5, 3)
    sdk.api.get("i")
    first.close()
    sdk.api.get("i")
    assert (spent(log), log.kinds.count("stream.success")) == ((5, 7), 1)


def test_a_loop_of_ones_own_follows_a_job(turn, log):
    job = BackgroundJob()
    list(tap([*gemini.HEAD, so_far(1)], turn, job=job))
    told = list(log.kinds)
    read_reply(gemini.interaction("in_progress"), turn, job=job)
    assert (job.id, job.is_finished, log.kinds) == ("i", False, told)
    read_reply(gemini.WHOLE, turn, job=job)
    assert (job.is_finished, spent(log)) == (True, (5, 7))


@pytest.mark.parametrize("is_dropped", [False, True])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_job_whose_stream_is_read_as_bytes_is_billed_once(
    is_resumed, is_dropped, server, host, log
):
    api = observe_client(Responses(server.url).client, host).responses
    if is_resumed:
        server.queue(QUEUED)
        api.create(model="m", input="Hello", background=True)
        request = api.with_streaming_response.retrieve("r", stream=True)
    else:
        request = api.with_streaming_response.create(model="m", background=True, stream=True)
    server.queue(sse(*BEFORE, *([] if is_dropped else AFTER)))
    server.queue(DONE)
    with request as response:
        list(response.iter_lines())
    api.retrieve("r")
    assert (log.kinds.count("stream.success"), counts(log)[:2]) == (1, (5, 7))


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_job_is_found_by_a_poll_whose_body_is_read_later(is_async, server, host, log):
    api = observe_client(Responses(server.url, is_async=is_async).client, host).responses

    async def main():
        await api.create(model="m", background=True)
        for _ in range(3):
            async with api.with_streaming_response.retrieve("r") as response:
                await response.parse()

    for body in (QUEUED, QUEUED, DONE, DONE):
        server.queue(body)
    if is_async:
        asyncio.run(main())
    else:
        api.create(model="m", background=True)
        for _ in range(3):
            with api.with_streaming_response.retrieve("r") as response:
                response.parse()
    assert (log.kinds, counts(log)[:2]) == (OPEN + REPLY + ENDS, (5, 7))


def test_a_request_that_fails_does_not_fail_the_job(server, host, log):
    api = observe_client(Responses(server.url).client, host).responses
    server.queue(QUEUED)
    server.queue({"error": {"message": "Busy"}}, status=503)
    server.queue(DONE)
    api.create(model="m", background=True)
    with pytest.raises(require("openai").APIError):
        api.retrieve("r", stream=True)
    api.retrieve("r")
    assert log.kinds == OPEN + REPLY + ENDS


@pytest.mark.parametrize(("job_id", "ended"), [("r", 1), (None, 2)])
def test_a_job_that_no_request_can_name_ends_as_queued(
    job_id, ended, server, host, log, monkeypatch
):
    monkeypatch.setattr(background, "_jobs", {})
    api = observe_client(Responses(server.url).client, host).responses
    for _ in range(2):
        server.queue(QUEUED | {"id": job_id})
        api.create(model="m", background=True)
    assert [end.stop_reason for end in log.of(RunEndContext)] == ["queued"] * ended
