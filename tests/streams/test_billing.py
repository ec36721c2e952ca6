"""The cost and the provider that reach `usage`."""

import re

import pytest

from pyobserver import UsageContext
from pyobserver.streams import provider_id, read_reply, read_sse, tap
from pyobserver.streams.billing import _ALIASES, _DOMAINS
from tests.model_server import sse
from tests.streams.recorded import recordings
from tests.streams.sdks import Chat, LiteLLM, http_library
from tests.streams.wire import chat, read, text_body
from tests.support import require

COUNTS = {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}


def billed(log):
    (usage,) = log.of(UsageContext)
    return usage.cost, usage.provider


def whole(**billing):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "a"}}
    return {"id": "c", "object": "chat.completion", "choices": [choice], "usage": COUNTS | billing}


@pytest.mark.parametrize(
    ("billing", "expected"),
    [
        ({}, (None, None)),
        ({"cost": 0.25, "is_byok": False}, (0.25, "openrouter")),
        ({"cost": 0, "is_byok": False}, (0.0, "openrouter")),
        (
            {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}},
            (1.25, "openrouter"),
        ),
        ({"cost": 0.25, "is_byok": True}, (None, "openrouter")),
        ({"cost_in_usd_ticks": 2_500_000_000}, (0.25, "x-ai")),
        ({"cost": {"total_cost": 0.25}, "search_context_size": "low"}, (0.25, "perplexity")),
        ({"estimated_cost": 0.25}, (0.25, None)),
        *(({"cost": odd}, (None, None)) for odd in (-1, True, "free", [], 10**400)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_each_way_of_reporting_a_cost(billing, expected, server, turn, log):
    read(turn, chat("stop", COUNTS | billing, content="a"))
    assert billed(log) == expected
    log.reset()
    read_reply(whole(**billing), turn)
    assert billed(log) == expected
    log.reset()
    server.queue(sse(chat("stop", COUNTS | billing, content="a"), done=True))
    list(tap(Chat(server.url).stream(), turn))
    assert billed(log) == expected


@pytest.mark.parametrize(
    ("folder", "provider", "field", "unit"),
    [
        ("openrouter", "openrouter", rb'"cost": ?([\d.e-]+)', 1),
        ("xai", "x-ai", rb'"cost_in_usd_ticks": ?(\d+)', 1e-10),
        ("perplexity", "perplexity", rb'"total_cost": ?([\d.e-]+)', 1),
    ],
)
def test_recorded_costs(folder, provider, field, unit, turn, log):
    bodies = [one.body for one in recordings() if one.file.startswith(f"{folder}/")]
    costs = {body: found[-1] for body in bodies if (found := re.findall(field, body))}
    assert costs
    for body, cost in costs.items():
        log.reset()
        read_sse(body, turn)
        assert billed(log) == (pytest.approx(float(cost) * unit), provider)


@pytest.mark.parametrize(("given", "expected"), [(None, "deepseek"), ("azure", "azure")])
def test_a_streams_address_shows_the_provider_unless_one_is_given(given, expected, turn, log):
    http = http_library("openai")
    body = text_body("openai-chat", ["a"])
    # This transport answers from memory, so the address is never contacted.
    client = http.Client(transport=http.MockTransport(lambda _: http.Response(200, content=body)))
    stream = Chat("https://api.deepseek.com/v1", http_client=client).stream()
    list(tap(stream, turn, provider=given))
    assert billed(log) == (None, expected)


@pytest.mark.parametrize(("model", "cost"), [("gpt-4o", 5 * 2.5e-6 + 7 * 1e-5), ("m", None)])
def test_litellm_gives_its_own_price_streamed_or_not_and_never_zero(model, cost, server, turn, log):
    sdk = LiteLLM(server.url, model=f"openai/{model}")
    server.queue(text_body("litellm", ["a"]))
    server.queue(whole() | {"model": model})
    list(tap(sdk.stream(), turn))
    read_reply(sdk.create(), turn)
    assert [usage.cost for usage in log.of(UsageContext)] == [pytest.approx(cost)] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://API.openai.com:443/v1/", "openai"),
        ("https://team.openai.azure.com/openai", "azure"),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com", "aws"),
        ("https://api.openai.com.example.com/v1", None),
        ("http://127.0.0.1:8000/api.openai.com", None),
        ("vertex_ai", "google"),
        ("ollama", "ollama"),
        (None, None),
    ],
)
def test_provider_ids(text, expected):
    assert provider_id(text) == expected


def test_our_ids_are_those_of_genai_prices():
    providers = require("genai_prices.data_snapshot").get_snapshot().providers
    assert {*_DOMAINS, *_ALIASES} <= {provider.id for provider in providers}


def test_a_provider_that_is_no_string_is_refused(turn):
    with pytest.raises(TypeError, match="provider must be"):
        read_reply(whole(), turn, provider=1)
