"""Bedrock's Converse: its bytes, and a real boto3 client."""

import json
import random
import sys
import threading

import pytest

from pyobserver import (
    Cancelled,
    RequestContext,
    StreamFailureContext,
    TurnStartContext,
    UsageContext,
)
from pyobserver.integrations import instrument, observe_client
from pyobserver.streams import StreamError, read_sse, tap
from tests.model_server import aws_frames
from tests.streams.paths import Paths, announced, billed, of
from tests.streams.recorded import recordings
from tests.streams.sdks import Bedrock
from tests.streams.test_recorded import check_all, cut_at_random, turns
from tests.streams.wire import outcome
from tests.support import require

START = {"messageStart": {"role": "assistant"}}
TEXT = {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Hi"}}}
USE = {"toolUse": {"toolUseId": "a", "name": "f"}}
CALL = {"contentBlockStart": {"contentBlockIndex": 1, "start": USE}}
USAGE = {"usage": {"inputTokens": 5, "outputTokens": 7, "totalTokens": 12}}
WHOLE = {"output": {"message": {"content": [{"text": "Hi"}]}}, "stopReason": "end_turn", **USAGE}


def stop(reason="end_turn"):
    return {"messageStop": {"stopReason": reason}}, {"metadata": USAGE}


BODY = aws_frames(START, TEXT, *stop())


@pytest.fixture(autouse=True)
def botocore():
    require("botocore")


def test_recorded_frames_may_be_cut_anywhere(host, log):
    rows, chance = [r for r in recordings("more-streams") if ".bin" in r.file], random.Random(13)
    for row, turn in turns(host, rows):
        read_sse(cut_at_random(row.body, chance), turn, "bedrock-converse")
    check_all(log.events, rows)


@pytest.mark.parametrize(
    ("ending", "says", "is_billed"),
    [
        ([{"throttlingException": {"message": "Slow down"}}], "Slow down", False),
        ([*stop(), {"modelStreamErrorException": {"message": "Lost"}}], "Lost", True),
        (stop("malformed_tool_use"), "malformed_tool_use", True),
        (stop("malformed_model_output"), "malformed_model_output", True),
        ([], "broke off", False),
    ],
)
def test_a_failure_is_one_by_every_path(ending, says, is_billed, server):
    events = Paths("bedrock-converse", server).agreed(aws_frames(START, TEXT, CALL, *ending))
    assert says in of(events, "stream.failure")[0].error
    assert (announced(events), billed(events)) == ([], [(Bedrock.MODEL, 5, 7)] * is_billed)


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (BODY[:40] + b"x" + BODY[41:], "damaged: Checksum"),
        (aws_frames(START) + b"x" * 20, "damaged at its start"),
        (aws_frames(START, TEXT)[:-3], "broke off"),
        (aws_frames({"chunk": {"bytes": ""}}), "no known format.*'chunk'"),
    ],
    ids=["checksum", "start", "cut", "another operation"],
)
def test_bad_frames_are_refused_with_the_cause(body, says, turn):
    with pytest.raises(StreamError, match=says):
        read_sse(body, turn)


def test_without_botocore_the_error_names_the_extra(turn, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(StreamError, match=r"pip install '\.\[bedrock\]"):
        read_sse(BODY, turn)


def test_a_tap_finds_the_model_in_the_address(turn, log, server):
    server.queue(BODY)
    assert list(tap(Bedrock(server.url).stream(), turn)) == [START, TEXT, *stop()]
    assert [(u.model, u.provider) for u in log.of(UsageContext)] == [(Bedrock.MODEL, "aws")]


def test_cited_text_is_text(server):
    content = [{"text": "a"}, {"citationsContent": {"content": [{"text": "b"}]}}]
    body = json.dumps(WHOLE | {"output": {"message": {"content": content}}}).encode()
    assert of(Paths("bedrock-converse", server).agreed(body), "response")[0].text == "ab"


def test_the_request_is_reported_and_unchanged(host, log, server):
    tools = [{"toolSpec": {"name": "f", "inputSchema": {"json": {}}}}]
    options = {"system": [{"text": "Be brief"}], "toolConfig": {"tools": tools}}
    plain, observed = Bedrock(server.url), Bedrock(server.url)
    observe_client(observed.client, host, requests=True)
    for sdk in (plain, observed):
        server.queue(WHOLE)
        assert sdk.create(**options)["output"] == WHOLE["output"]
    assert server.requests[0].body == server.requests[1].body
    (request,) = log.of(RequestContext)
    assert (request.model, request.system) == (Bedrock.MODEL, options["system"])
    assert (request.tools, request.messages) == (tools, server.requests[0].json["messages"])
    assert log.of(TurnStartContext)[0].query == "Hello"


def test_a_retry_is_an_attempt_and_a_refusal_a_failure(host, log, server):
    sdk = Bedrock(server.url, attempts=2)
    observe_client(sdk.client, host)
    for status, name in ((503, "ServiceUnavailableException"), (400, "ValidationException")):
        server.queue({"message": "No"}, status=status, headers={"x-amzn-errortype": name})
    with pytest.raises(sdk.client.exceptions.ValidationException):
        sdk.create()
    assert log.kinds[2:-2] == ["stream.failure", "attempt.reset", "stream.failure", "response"]
    names = [failure.error.partition(":")[0] for failure in log.of(StreamFailureContext)]
    assert names == ["ServiceUnavailableException", "ValidationException"]


@pytest.mark.parametrize("way", ["tap", "observed stream", "observed whole"])
def test_a_cancellation_wakes_a_blocked_read(way, host, log, server):
    sdk, is_whole = Bedrock(server.url, attempts=3), way.endswith("whole")
    reply = server.queue(WHOLE, pause_after=0) if is_whole else server.queue(BODY, pause_after=2)

    def read(run):
        if way == "tap":
            return list(tap(sdk.stream(), run.turn()))
        observe_client(sdk.client, host)
        return sdk.create() if is_whole else list(sdk.stream())

    with host.run() as run:
        canceller = threading.Thread(
            target=lambda: reply.paused.wait(20) and run.cancel_token.cancel()
        )
        canceller.start()
        with pytest.raises(Cancelled):
            read(run)
        canceller.join()
    assert reply.hung_up.wait(20)
    assert (outcome(log)[1], len(server.requests)) == ("cancelled", 1)


def test_closing_an_observed_stream_ends_its_turn(host, log, server):
    server.queue(BODY)
    sdk = Bedrock(server.url)
    observe_client(sdk.client, host)
    stream = sdk.stream()
    assert isinstance(stream, require("botocore.eventstream").EventStream)
    assert next(iter(stream)) == START
    stream.close()
    assert (outcome(log), log.kinds[-1]) == (("", "cancelled"), "run.end")


@pytest.mark.parametrize("is_also_observed", [False, True])
def test_instrument_counts_each_call_once(is_also_observed, host, log, server):
    sdk, handle = Bedrock(server.url), instrument(host)
    try:
        if is_also_observed:
            observe_client(sdk.client, host)
        for body in (WHOLE, BODY, {"inputTokens": 1}):
            server.queue(body)
        sdk.create()
        list(sdk.stream())
        sdk.client.count_tokens(modelId="m", input={"converse": {}})
    finally:
        handle.remove()
    assert (log.kinds.count("turn.start"), log.kinds.count("usage"), log.text) == (2, 2, "Hi")
