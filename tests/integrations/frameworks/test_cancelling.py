"""A cancelled run stops what each integration is doing, and calls the model no more."""

import asyncio
import contextlib
import socket
import threading

import pytest

from pyobserver import (
    Cancelled,
    ResponseContext,
    RunEndContext,
    RunStartContext,
    ToolPostContext,
    TurnEndContext,
)
from pyobserver.integrations import observe_client
from tests.host.helpers import cancel_run
from tests.integrations.frameworks.drivers import (
    FRAMEWORKS,
    INTEGRATIONS,
    WIRES,
    Agents,
    LangChain,
    PydanticAI,
    mul,
    resource,
    sdk_client,
)
from tests.integrations.frameworks.scripted import Refuse, Say
from tests.support import require, wait_until

STALL = Say(["Hel"], stall=True)


@pytest.fixture(autouse=True)
def without_langchains_note(caplog):
    """LangChain logs whatever a callback raises, also what it then lets pass."""
    caplog.handler.addFilter(keeps := lambda record: "ToolCancelled(" not in record.getMessage())
    yield
    caplog.handler.removeFilter(keeps)


def cancel(host, log):
    assert cancel_run(host, log.of(RunStartContext)[0].run_id, "ada", "bye")


@contextlib.contextmanager
def cancelled_when(is_time, host, log):
    thread = threading.Thread(target=lambda: (wait_until(is_time), cancel(host, log)))
    thread.start()
    with pytest.raises(Cancelled, match="by ada: bye"):
        yield
    thread.join()
    assert_ends_as_cancelled(log)


def assert_ends_as_cancelled(log):
    ends = log.of(RunEndContext)
    assert len(ends) == len(log.of(RunStartContext))
    assert {(end.stop_reason, end.error) for end in ends} == {
        ("cancelled", "Cancelled: the run was cancelled by ada: bye")
    }


@contextlib.contextmanager
def cancelled_in_the_silence(model, host, log):
    with cancelled_when(lambda: log.text, host, log):
        yield model.script("Hi", STALL)
    assert [(one.text, one.stop_reason) for one in log.of(ResponseContext)] == [
        ("Hel", "cancelled")
    ]
    assert [end.stop_reason for end in log.of(TurnEndContext)] == ["cancelled"]
    assert len(model.requests) == 1


async def hanging_up(model, work):
    """The connection must be gone while the client, and the loop, are still open."""
    try:
        await work
    finally:
        await asyncio.to_thread(wait_until, lambda: not model._http.connections)


@pytest.fixture
def mute_server(model, monkeypatch):
    """Takes requests and never answers. Its value has their connections."""
    connections = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        listener.setblocking(False)

        def accepted():
            with contextlib.suppress(BlockingIOError):
                connections.append(listener.accept()[0])
            return connections

        yield accepted
    for connection in connections:
        connection.close()


@pytest.mark.parametrize(("driver", "wire"), WIRES)
def test_a_silent_stream_is_closed(driver, wire, model, host, log):
    agent = driver(host, wire, retries=2)
    with cancelled_in_the_silence(model, host, log) as prompt:
        agent.finish(hanging_up(model, agent(prompt)))


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_an_unanswered_request_is_given_up_and_not_retried(driver, stream, mute_server, host, log):
    agent = driver(host, retries=2)
    with cancelled_when(mute_server, host, log):
        agent.run("Hi", stream)
    assert len(mute_server()) == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("driver", FRAMEWORKS)
def test_after_a_cancellation_in_a_tool_the_model_is_not_called(driver, stream, model, host, log):
    async def stop() -> str:
        """Stop."""
        cancel(host, log)
        return "done"

    prompt = model.script("Hi", Say(calls=[("call_1", "stop", {})]), Say(["more"]))
    with pytest.raises(Cancelled):
        driver(host, tools=[stop]).run(prompt, stream)
    assert_ends_as_cancelled(log)
    assert (len(model.requests), len(log.of(ToolPostContext))) == (1, 1)


@pytest.mark.parametrize("driver", [Agents, PydanticAI])
def test_a_waiting_tool_is_stopped(driver, model, host, log):
    prompt = model.script("Hi", Say(calls=[("call_1", "fetch", {"url": "a", "ms": 600_000})]))
    agent = driver(host)
    with cancelled_when(lambda: "tool.call" in log.kinds, host, log):
        agent.run(prompt)
    assert [one.stop_reason for one in log.of(ToolPostContext)] == ["unfinished"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_under_a_cancelled_run_no_call_starts(driver, stream, model, host, log):
    agent = driver(host)
    call = agent if driver in FRAMEWORKS else agent.loop
    with host.run():
        cancel(host, log)
        with pytest.raises(Cancelled):
            agent.finish(call("Hi", stream))
    assert_ends_as_cancelled(log)
    assert model.requests == []
    assert "turn.start" not in log.kinds


@pytest.mark.parametrize("way", ["items", "helper", "bytes"])
@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic"])
def test_a_sync_client_wakes(wire, way, model, host, log):
    with observe_client(sdk_client(wire, sync=True, retries=2), host) as client:
        with cancelled_in_the_silence(model, host, log) as prompt:
            api, arguments = resource(client, wire, prompt)
            if way == "items":
                list(api.create(**arguments, stream=True))
            elif way == "helper":
                with api.stream(**arguments) as stream:
                    list(stream)
            else:
                with api.with_streaming_response.create(**arguments, stream=True) as response:
                    list(response.iter_bytes())
        wait_until(lambda: not model._http.connections)


def test_a_sync_clients_unanswered_request_is_cut_and_not_retried(mute_server, host, log):
    with observe_client(sdk_client("chat", sync=True, retries=2), host) as client:
        api, arguments = resource(client, "chat", "Hi")
        with cancelled_when(mute_server, host, log):
            api.create(**arguments)
    assert len(mute_server()) == 1


def test_a_cancellation_between_attempts_stops_the_retry(model, host, log):
    class Canceller:
        def on_attempt_reset(self, ctx):
            cancel(host, log)

    host.register(Canceller())
    with observe_client(sdk_client("chat", sync=True, retries=2), host) as client:
        api, arguments = resource(client, "chat", model.script("Hi", Refuse(500), Say(["a"])))
        with pytest.raises(Cancelled):
            api.create(**arguments)
    assert len(model.requests) == 1


@pytest.mark.parametrize("way", ["model", "graph", "fallback"])
def test_sync_langchain_wakes(way, model, host, log):
    agent = LangChain(host, "chat", tools=[], retries=2)
    with cancelled_in_the_silence(model, host, log) as prompt:
        if way == "graph":
            list(agent.agent.stream({"messages": [prompt]}, agent.config, stream_mode="messages"))
        elif way == "model":
            list(agent.model().stream(prompt, agent.config))
        else:
            agent.model(streaming=True).with_fallbacks([agent.model()]).invoke(prompt, agent.config)
    wait_until(lambda: not model._http.connections)


@pytest.mark.parametrize("way", ["ainvoke", "astream", "chain"])
def test_an_async_langchain_model_outside_a_graph_wakes(way, model, host, log):
    agent = LangChain(host, "chat", tools=[mul])
    llm = agent.model(streaming=True)
    if way == "chain":
        llm |= require("langchain_core.output_parsers").StrOutputParser()

    async def call(prompt):
        if way == "ainvoke":
            return await llm.ainvoke(prompt, agent.config)
        return [chunk async for chunk in llm.astream(prompt, agent.config)]

    with cancelled_in_the_silence(model, host, log) as prompt:
        agent.finish(hanging_up(model, call(prompt)))


def test_a_graph_starts_no_further_node(host, log):
    module, reached = require("langgraph.graph"), []
    graph = module.StateGraph(dict)
    graph.add_sequence([("first", lambda _: cancel(host, log)), ("second", reached.append)])
    graph.add_edge(module.START, "first")
    handler = require("pyobserver.integrations.langchain").ObserverCallbackHandler(host)
    with pytest.raises(Cancelled):
        graph.compile().invoke({}, {"callbacks": [handler]})
    assert_ends_as_cancelled(log)
    assert reached == []


def test_the_agents_sdks_sync_runner_wakes(mute_server, host, log):
    agent = Agents(host)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        try:
            with cancelled_when(mute_server, host, log):
                agent.runner.run_sync(agent.agent, "Hi")
        finally:
            asyncio.set_event_loop(None)


def test_pydantic_ais_run_stream_wakes(model, host, log):
    agent = PydanticAI(host)

    async def call(prompt):
        async with agent.agent.run_stream(prompt) as result:
            return [text async for text in result.stream_text()]

    with cancelled_in_the_silence(model, host, log) as prompt:
        agent.finish(hanging_up(model, call(prompt)))
