"""`requests=True` in every integration, and the cost that a provider reports."""

import json

import pytest

from pyobserver import RequestContext, UsageContext
from pyobserver.integrations import observe_client
from tests.integrations.frameworks.checks import assert_nothing_kept, assert_well_formed
from tests.integrations.frameworks.drivers import (
    INTEGRATIONS,
    NAME,
    WIRES,
    Agents,
    Client,
    LangChain,
    PydanticAI,
    resource,
    sdk_client,
)
from tests.integrations.frameworks.scripted import Refuse, Say, chat, responses
from tests.support import require

ON = {"requests": True}
SECRET = "opensesame"  # of no known form, so only its place can give it away
HEADERS = {"X-Team": SECRET}
MCP = {"type": "mcp", "server_label": "docs", "authorization": SECRET, "headers": HEADERS}
MCP["server_url"] = f"https://example.com/{SECRET}/mcp"
each_manner = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def three_turns(model):
    asks = [Say(calls=[(f"call_{x}", "mul", {"x": x, "y": 1111})]) for x in (2, 3)]
    return model.script("Multiply", *asks, Say(("Done.",)))


@each_manner
@pytest.mark.parametrize(("driver", "wire"), WIRES)
def test_each_request_comes_first_and_says_only_what_is_new(driver, wire, stream, model, host, log):
    driver(host, wire, options=ON, system="Be brief.").run(three_turns(model), stream)
    assert_well_formed(log)
    after_start = [log.kinds[at + 1] for at, kind in enumerate(log.kinds) if kind == "turn.start"]
    assert after_start == ["request"] * 3
    first, second, third = requests = log.of(RequestContext)
    assert [(one.turn, one.model) for one in requests] == [(0, NAME), (1, NAME), (2, NAME)]
    assert first.messages == [{"role": "user", "content": "Multiply"}]
    assert [one.kept for one in requests] == [0, 1, 1 + len(second.messages)]
    assert (second.system, second.tools, third.system, third.tools) == (None,) * 4
    if driver is Client:
        sent = model.requests[-1].json
        told = [message for one in requests for message in one.messages]
        assert told == (sent.get("messages") or sent["input"])
        return
    assert first.system == "Be brief."
    assert [tool.get("function", tool)["name"] for tool in first.tools] == [
        "fetch",
        "mul",
        "lookup",
    ]
    assert "Fetch a page." in json.dumps(first.tools)
    for request, news, old in ((second, "2222", "3333"), (third, "3333", "2222")):
        assert len(request.messages) == 2
        assert news in json.dumps(request.messages[1])
        assert old not in repr(request)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_it_is_off_by_default_and_changes_nothing_that_is_sent(driver, model, host, log):
    driver(host).run(three_turns(model))
    assert "request" not in log.kinds
    driver(host, options=ON).run(three_turns(model))
    assert log.kinds.count("request") == 3
    bodies = [request.body for request in model.requests]
    assert bodies[:3] == bodies[3:]
    assert_nothing_kept(host)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_a_request_that_is_refused_is_reported(driver, model, host, log):
    with pytest.raises(Exception, match="not now"):
        driver(host, options=ON).run(model.script("Hi", Refuse(400)))
    (request,) = log.of(RequestContext)
    assert request.messages == [{"role": "user", "content": "Hi"}]


def ask_client(driver):
    api, arguments = resource(driver.client, "responses", "Hi")
    return api.create(**arguments, temperature=0.5, tools=[MCP], **extras())


def ask_langchain(driver):
    model = driver.model(temperature=0.5, api_key=SECRET, default_headers=HEADERS)
    return model.bind_tools([MCP]).ainvoke("Hi", driver.config, **extras())


def ask_agents(driver):
    agents = require("agents")
    settings = agents.ModelSettings(temperature=0.5, **extras())
    agent = driver.agent.clone(model_settings=settings, tools=[agents.HostedMCPTool(MCP)])
    return driver.runner.run(agent, "Hi")


def ask_pydantic_ai(driver):
    tool = require("pydantic_ai.native_tools").MCPServerTool(
        id="docs", url=MCP["server_url"], authorization_token=SECRET, headers=HEADERS
    )
    native = require("pydantic_ai.capabilities").NativeTool(tool)
    settings = {"temperature": 0.5, **extras()}
    return driver.agent.run("Hi", model_settings=settings, capabilities=[native])


def extras():
    return {"extra_headers": HEADERS, "extra_body": {"api_key": SECRET}}


@pytest.mark.parametrize(
    ("driver", "ask"),
    [
        (Client, ask_client),
        (LangChain, ask_langchain),
        (Agents, ask_agents),
        (PydanticAI, ask_pydantic_ai),
    ],
)
def test_credentials_reach_the_provider_and_no_event(driver, ask, model, host, log, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    model.script("Hi", Say(("Hello",)))
    driver = driver(host, options=ON)
    driver.finish(ask(driver))
    (sent,), (request,) = model.requests, log.of(RequestContext)
    assert (sent.headers["authorization"], sent.headers["x-team"]) == (f"Bearer {SECRET}", SECRET)
    (server,) = (tool for tool in sent.json["tools"] if tool["type"] == "mcp")
    assert sent.json["api_key"] == server["headers"]["X-Team"] == SECRET
    assert request.params["temperature"] == 0.5
    assert "https://example.com/[redacted]" in json.dumps(request.tools)
    assert SECRET not in "".join(seen.to_json() for seen in log.events)


def test_a_clients_copies_report_requests_and_iterators_still_arrive(model, host, log):
    model.script("Hi", Say(("Hello",)))
    messages = [{"role": "user", "content": "Hi"}]
    with observe_client(sdk_client("chat", sync=True), host) as client:
        observe_client(client, host, requests=True)
        client.with_options(timeout=9).chat.completions.create(model=NAME, messages=iter(messages))
    assert log.of(RequestContext)[0].messages == model.requests[0].json["messages"] == messages


def test_a_handoff_reports_the_next_agents_instructions_and_tools(model, host, log):
    driver = Agents(host, options=ON, system="Route.", tools=[])
    driver.agent.handoffs = [driver.agent.clone(name="expert", instructions="Answer.", handoffs=[])]
    driver.run(model.script("Hi", Say(calls=[("call_1", "transfer_to_expert", {})]), Say(("a",))))
    first, second = log.of(RequestContext)
    assert (first.system, first.tools[0]["name"]) == ("Route.", "transfer_to_expert")
    assert (second.system, second.tools, second.kept) == ("Answer.", [], 1)


def costs(model, log, driver, stream):
    driver.run(model.script("Hi", Say(("a",), billing={"cost": 0.25})), stream)
    return [usage.cost for usage in log.of(UsageContext)]


@each_manner
@pytest.mark.parametrize("wire", ["chat", "responses"])
def test_a_reported_cost_through_a_client(wire, stream, model, host, log):
    assert costs(model, log, Client(host, wire), stream) == [0.25]


def test_a_reported_cost_through_langchain(model, host, log):
    assert costs(model, log, LangChain(host, "chat"), stream=False) == [0.25]


@each_manner
@pytest.mark.parametrize("wire", ["chat", "responses"])
def test_a_reported_cost_through_the_agents_sdk(wire, stream, model, host, log):
    driver = Agents(host, wire)
    driver.agent.model_settings = require("agents").ModelSettings(preserve_raw_usage=True)
    assert costs(model, log, driver, stream) == [0.25]


@each_manner
def test_a_reported_cost_through_pydantic_ai(stream, model, host, log, monkeypatch):
    # OpenRouter's replies name who served them, and the framework insists on it.
    def chat_of_openrouter(say):
        whole, events = chat(say)
        return whole | {"provider": "OpenAI"}, [one | {"provider": "OpenAI"} for one in events]

    monkeypatch.setattr("tests.integrations.frameworks.scripted.chat", chat_of_openrouter)
    driver = PydanticAI(host, "chat")
    provider = require("pydantic_ai.providers.openrouter").OpenRouterProvider
    driver.agent.model = require("pydantic_ai.models.openrouter").OpenRouterModel(
        "openai/gpt-4o", provider=provider(openai_client=driver.client)
    )
    assert costs(model, log, driver, stream) == [0.25]


@pytest.mark.parametrize(
    ("url", "provider"), [("https://api.x.ai/v1", "x-ai"), ("http://127.0.0.1/v1", None)]
)
@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_the_address_names_the_provider_and_no_estimate_is_a_cost(
    driver, url, provider, host, log, monkeypatch
):
    http = require("httpx2")
    reply = responses(Say(("a",)))[0] | {"model": "grok-3"}
    # This transport answers from memory, so the address is never contacted.
    transport = http.MockTransport(lambda _: http.Response(200, json=reply))
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    driver(host, http_client=http.AsyncClient(transport=transport)).run("Hi", stream=False)
    assert [(usage.cost, usage.provider) for usage in log.of(UsageContext)] == [(None, provider)]
