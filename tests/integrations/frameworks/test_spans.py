"""What OpenTelemetry shows of each integration: pauses, hand-overs and the wait for a reply."""

import asyncio
import time

import pytest

from pyobserver import StreamContext, ToolPostContext
from pyobserver.streams import read_sse, tap
from tests.integrations.frameworks.checks import outcomes
from tests.integrations.frameworks.drivers import (
    INTEGRATIONS,
    Agents,
    LangChain,
    PydanticAI,
    resource,
    sdk_client,
)
from tests.integrations.frameworks.scripted import Refuse, Say
from tests.support import require

HELLO = Say(("Hel", "lo"))
ACT = Say(calls=[("call_1", "act", {})])
WAIT_S = 0.1


@pytest.fixture
def spans(host):
    """Returns the spans that have ended."""
    sdk = require("opentelemetry.sdk.trace")
    exporter = require("opentelemetry.sdk.trace.export.in_memory_span_exporter")
    exporter = exporter.InMemorySpanExporter()
    tracers = sdk.TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(sdk.export.SimpleSpanProcessor(exporter))
    host.register(require("pyobserver.integrations.otel").OpenTelemetryObserver(tracers))
    return exporter.get_finished_spans


@pytest.fixture
def slow_model(model):
    """It waits before it sends its headers. It answers a slow machine too, only later."""
    respond = model.respond

    def wait(request):
        time.sleep(WAIT_S)
        return respond(request)

    model.respond = wait
    return model


def first_chunk_s(span):
    assert span.attributes["gen_ai.request.stream"] is True
    return span.attributes["gen_ai.response.time_to_first_chunk"]


def assert_no_error(spans, log):
    assert [span.name for span in spans() if not span.status.is_ok] == []
    assert [one.tool for one in log.of(ToolPostContext) if one.is_error] == []


def tool_outcomes(spans):
    tools = (span for span in spans() if span.name.startswith("execute_tool"))
    return [span.attributes["pyobserver.outcome"] for span in tools]


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_the_first_chunk_includes_the_wait_for_headers(driver, slow_model, host, log, spans):
    driver(host, "chat").run(slow_model.script("Hi", HELLO))
    assert first_chunk_s(spans()[0]) >= WAIT_S
    assert log.of(StreamContext)[0].first_token_ms >= WAIT_S * 1000


@pytest.mark.parametrize("way", ["tap", "read_sse"])
def test_so_it_does_if_reading_begins_after_the_headers(way, slow_model, host, spans):
    with sdk_client("chat", sync=True) as client, host.run() as run:
        api, arguments = resource(client, "chat", slow_model.script("Hi", HELLO))
        with run.turn() as turn:
            if way == "tap":
                list(tap(api.create(**arguments, stream=True), turn, requests=True))
            else:
                with api.with_streaming_response.create(**arguments, stream=True) as response:
                    read_sse(response.iter_bytes(), turn)
    chat = spans()[0]
    assert WAIT_S <= first_chunk_s(chat) <= (chat.end_time - chat.start_time) / 1e9


def test_the_first_chunk_leaves_out_the_time_before_sent_at(slow_model, host, log, spans):
    with sdk_client("chat", sync=True) as client, host.run() as run, run.turn() as turn:
        api, arguments = resource(client, "chat", slow_model.script("Hi", HELLO))
        time.sleep(WAIT_S)
        sent_at = time.perf_counter()
        list(tap(api.create(**arguments, stream=True), turn, sent_at=sent_at))
    reported_s = log.of(StreamContext)[0].first_token_ms / 1000
    assert WAIT_S <= first_chunk_s(spans()[0]) == pytest.approx(reported_s, abs=1e-6)


def test_so_it_does_for_the_model_that_a_fallback_turns_to(slow_model, host, log, spans):
    driver = PydanticAI(host, "chat")
    fallback = require("pydantic_ai.models.fallback").FallbackModel
    driver.agent.model = fallback(driver.model(), driver.model("spare"))
    driver.run(slow_model.script("Hi", Refuse(500), HELLO))
    assert first_chunk_s(spans()[1]) >= WAIT_S


def leave_at_the_interrupt(agent, input, config):
    stream = agent.stream(input, config, subgraphs=True)
    next(update for _, update in stream if "__interrupt__" in update)
    stream.close()


async def aleave_at_the_interrupt(agent, input, config):
    stream = agent.astream(input, config, subgraphs=True)
    await anext(update async for _, update in stream if "__interrupt__" in update)
    await stream.aclose()


@pytest.mark.parametrize("reader", ["stays", "leaves", "leaves async"])
@pytest.mark.parametrize("by", ["interrupt", "middleware", "sub-agent", "breakpoint"])
def test_a_pause_of_langgraph_is_no_error(by, reader, model, host, log, spans):
    agents, driver = require("langchain.agents"), LangChain(host, "chat")

    def act() -> str:
        """Act."""
        return require("langgraph.types").interrupt("May I?")

    def delegate() -> str:
        """Delegate."""
        return agents.create_agent(driver.model(), [act]).invoke({"messages": ["Inner"]})

    model.script("Inner", ACT)
    asking = require("langchain.agents.middleware").HumanInTheLoopMiddleware({"act": True})
    agent = agents.create_agent(
        driver.model(),
        [act, delegate],
        middleware=[asking] if by == "middleware" else [],
        interrupt_before=["tools"] if by == "breakpoint" else None,
        checkpointer=require("langgraph.checkpoint.memory").InMemorySaver(),
    )
    first = Say(calls=[("call_0", "delegate", {})]) if by == "sub-agent" else ACT
    config = driver.config | {"configurable": {"thread_id": "t1"}}
    input = {"messages": [model.script("Go", first)]}
    if reader == "stays":
        agent.invoke(input, config)
    elif reader == "leaves":
        leave_at_the_interrupt(agent, input, config)
    else:
        driver.finish(aleave_at_the_interrupt(agent, input, config))
    assert (set(tool_outcomes(spans)), set(outcomes(log))) == ({"waiting"}, {"interrupted"})
    assert_no_error(spans, log)


def test_a_reader_that_leaves_after_a_pause_was_answered_has_cancelled(host, log):
    graphs, types = require("langgraph.graph"), require("langgraph.types")
    graph = graphs.StateGraph(graphs.MessagesState)
    graph.add_node("ask", lambda state: {"messages": [types.interrupt("May I?")]})
    graph.add_edge(graphs.START, "ask")
    asking = graph.compile(require("langgraph.checkpoint.memory").InMemorySaver())

    def converse(_):
        asking.invoke({"messages": []})
        yield asking.invoke(types.Command(resume="Yes"))
        raise asyncio.CancelledError

    handler = require("pyobserver.integrations.langchain").ObserverCallbackHandler(host)
    config = {"callbacks": [handler], "configurable": {"thread_id": "t1"}}
    with pytest.raises(asyncio.CancelledError):
        require("langchain_core.runnables").RunnableLambda(converse).invoke("", config)
    assert outcomes(log) == ["cancelled"]


@pytest.mark.parametrize("how", ["returned", "raised"])
def test_a_hand_over_to_the_parent_graph_is_no_error(how, model, host, log, spans):
    graphs, types = require("langgraph.graph"), require("langgraph.types")
    driver = LangChain(host, "chat")

    def act():
        """Act."""
        command = types.Command(goto="second", graph=types.Command.PARENT)
        if how == "raised":
            raise require("langgraph.errors").ParentCommand(command)
        return command

    graph = graphs.StateGraph(graphs.MessagesState)
    graph.add_node("first", require("langchain.agents").create_agent(driver.model(), [act]))
    graph.add_node("second", lambda state: {"messages": ["Taken over."]})
    graph.add_edge(graphs.START, "first")
    state = graph.compile().invoke({"messages": [model.script("Go", ACT)]}, driver.config)
    assert (state["messages"][-1].content, tool_outcomes(spans)) == ("Taken over.", ["ok"])
    assert_no_error(spans, log)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("by", ["approval", "sub-agent's approval", "handoff"])
def test_a_pause_or_handoff_of_the_agents_sdk_is_no_error(by, stream, model, host, log, spans):
    agents, driver = require("agents"), Agents(host)
    act = agents.function_tool(lambda: "done", name_override="act", needs_approval=True)
    inner = driver.agent.clone(name="inner", tools=[act])
    driver.agent.tools, driver.agent.handoffs = [act, inner.as_tool("delegate", "Asks.")], [inner]
    model.script("Inner", ACT)
    call = {
        "approval": ("act", {}),
        "sub-agent's approval": ("delegate", {"input": "Inner"}),
        "handoff": ("transfer_to_inner", {}),
    }[by]
    driver.run(model.script("Go", Say(calls=[("call_0", *call)]), HELLO), stream)
    assert set(tool_outcomes(spans)) == {"ok" if by == "handoff" else "waiting"}
    assert_no_error(spans, log)


@pytest.mark.parametrize("reader", ["stays", "leaves"])
@pytest.mark.parametrize("by", ["ApprovalRequired", "CallDeferred"])
def test_a_deferred_call_of_pydantic_ai_is_no_error(by, reader, model, host, log, spans):
    ai = require("pydantic_ai")

    async def act() -> str:
        """Act."""
        raise getattr(ai, by)

    driver = PydanticAI(host, tools=[act])
    kinds = [str, ai.DeferredToolRequests]

    async def read():
        async with driver.agent.run_stream_events("Go", output_type=kinds) as events:
            async for event in events:
                if reader == "leaves" and event.event_kind == "deferred_tool_requests":
                    break

    model.script("Go", ACT)
    driver.finish(read())
    assert outcomes(log) == ["interrupted"]
    assert tool_outcomes(spans) == ["waiting"]
    assert_no_error(spans, log)


@pytest.mark.parametrize("by", ["input_required", "task", "url"])
def test_an_mcp_server_that_asks_for_input_or_queues_the_call_is_no_error(by, host, log, spans):
    mcp = require("mcp")

    class Session:
        async def call_tool(self, name, arguments=None, progress_callback=None):
            if by == "url":
                raise mcp.MCPError(require("mcp.types").URL_ELICITATION_REQUIRED, "Log in first.")
            return {"result_type": by}

    session = require("pyobserver.integrations.mcp").observe_session(Session(), host)

    async def main():
        with host.run():
            await asyncio.gather(session.call_tool("act"), return_exceptions=True)

    asyncio.run(main())
    assert tool_outcomes(spans) == ["waiting"]
    assert_no_error(spans, log)
