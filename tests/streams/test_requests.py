"""`tap(..., requests=True)`, on each real SDK."""

import asyncio

import pytest

from pyobserver import RequestContext
from pyobserver.streams import tap
from tests.streams.sdks import MESSAGES, SDKS, Gemini
from tests.streams.wire import text_body
from tests.support import require

HEADERS = {"X-Team": "opensesame"}
WITH_HELPERS = ["openai-chat", "openai-responses", "anthropic"]


def the_request(log):
    (request,) = log.of(RequestContext)
    assert log.kinds[0] == "request"
    assert (request.model, request.messages) == ("m", MESSAGES)
    assert "opensesame" not in repr(request)
    return request


@pytest.mark.parametrize("name", [*WITH_HELPERS, "litellm"])
def test_a_stream_tells_its_request_only_if_asked_and_then_only_what_is_new(
    name, server, turn, log
):
    def read(**options):
        log.reset()
        server.queue(text_body(name, ["Hi"]))
        stream = SDKS[name](server.url).create(stream=True, extra_headers=HEADERS)
        list(tap(stream, turn, **options))
        assert log.text == "Hi"
        return log.of(RequestContext)

    assert read() == []
    read(requests=True)
    assert the_request(log).params["stream"] is True
    (again,) = read(requests=True)
    assert (again.kept, again.messages, again.system, again.tools) == (1, [], None, None)


@pytest.mark.parametrize("name", WITH_HELPERS)
def test_an_async_helper_tells_it_once_it_is_entered(name, server, turn, log):
    async def read():
        helper = SDKS[name](server.url, is_async=True).helper(extra_headers=HEADERS)
        async with tap(helper, turn, requests=True) as stream:
            async for _ in stream:
                pass

    server.queue(text_body(name, ["Hi"]))
    asyncio.run(read())
    the_request(log)
    assert log.text == "Hi"


@pytest.mark.parametrize("name", WITH_HELPERS)
def test_a_helper_that_is_refused_still_tells_what_was_asked(name, server, turn, log):
    server.queue({"error": {"message": "too long"}}, status=400)
    helper = tap(SDKS[name](server.url).helper(), turn, requests=True)
    with pytest.raises(Exception, match="too long"), helper:
        pass
    the_request(log)
    assert log.kinds[1] == "stream.failure"


def test_a_stream_that_knows_no_request_says_so_and_the_turn_takes_it(server, turn, log, caplog):
    types = require("google.genai.types")
    config = types.GenerateContentConfig(
        system_instruction="Be brief.",
        temperature=0.5,
        tools=[types.Tool(function_declarations=[types.FunctionDeclaration(name="f")])],
        http_options=types.HttpOptions(headers=HEADERS),
    )
    server.queue(text_body("gemini", ["Hi"]))
    sdk = Gemini(server.url)
    turn.request(model="m", contents="Hello", config=config)
    list(tap(sdk.stream(config=config), turn, requests=True))
    request = the_request(log)
    assert (request.system, request.params["temperature"]) == ("Be brief.", 0.5)
    assert request.tools[0]["function_declarations"][0]["name"] == "f"
    assert log.text == "Hi"
    assert "report it with turn.request()" in caplog.text
