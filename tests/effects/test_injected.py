"""What a framework hands to a tool stays out of the cassette, and so another run replays."""

import asyncio
import dataclasses
from typing import Annotated, Any

import pytest

from pyobserver.effects import Cassette, Dispatcher, Effect, recorded
from pyobserver.tools import ToolContext
from tests.support import require


@dataclasses.dataclass
class Login:
    password: str


def in_pydantic_ai(body, password):
    pydantic_ai, models = require("pydantic_ai"), require("pydantic_ai.models.test")
    agent = pydantic_ai.Agent(models.TestModel(), deps_type=Login)

    @agent.tool
    @recorded
    def berths(run: pydantic_ai.RunContext[Login], port: str) -> str:
        return body(run.deps.password)

    return asyncio.run(agent.run("Any berths?", deps=Login(password))).output


def in_agents_sdk(body, password):
    agents, testing = require("agents"), require("agents.testing")

    @agents.function_tool
    @recorded
    async def berths(run: agents.RunContextWrapper[Login], port: str) -> str:
        return body(run.context.password)

    call = testing.function_call("berths", {"port": "a"}, call_id=password)
    model = testing.ScriptedModel([[call], [testing.assistant_message("Done.")]])
    running = agents.Runner.run(
        agents.Agent("harbour", model=model, tools=[berths]),
        "Any berths?",
        context=Login(password),
        run_config=agents.RunConfig(tracing_disabled=True),
    )
    return asyncio.run(running).new_items[1].output


def in_langgraph(body, password):
    graphs, prebuilt = require("langgraph.graph"), require("langgraph.prebuilt")
    tools, runnables = require("langchain_core.tools"), require("langchain_core.runnables")

    @tools.tool
    @recorded
    def berths(
        port: str,
        runtime: prebuilt.ToolRuntime[Login],
        config: runnables.RunnableConfig,
        state: Annotated[dict, prebuilt.InjectedState],
        messages: Annotated[list, prebuilt.InjectedState("messages")],
        store: Annotated[Any, prebuilt.InjectedStore()],
        call_id: Annotated[str, tools.InjectedToolCallId],
        callbacks=None,
    ) -> str:
        """Count the free berths."""
        return body(runtime.context.password)

    graph = graphs.StateGraph(graphs.MessagesState, context_schema=Login)
    graph.add_node("tools", prebuilt.ToolNode([berths])).set_entry_point("tools")
    call = {"name": "berths", "args": {"port": "a"}, "id": password}
    state = graph.compile(store=require("langgraph.store.memory").InMemoryStore()).invoke(
        {"messages": [require("langchain_core.messages").AIMessage(password, tool_calls=[call])]},
        {"configurable": {"password": password}},
        context=Login(password),
    )
    return state["messages"][-1].content


def in_a_langgraph_node(body, password):
    @recorded
    def berths(port, config, runtime, writer, store):
        return body(config["configurable"]["password"])

    graph = require("langgraph.graph").StateGraph(str, context_schema=Login)
    graph.add_node(berths).set_entry_point("berths")
    compiled = graph.compile(store=require("langgraph.store.memory").InMemoryStore())
    return compiled.invoke("a", {"configurable": {"password": password}}, context=Login(password))


def in_an_mcp_server(body, password):
    mcp, servers = require("mcp"), require("mcp.server.mcpserver")
    server = servers.MCPServer("harbour")

    @server.tool()
    @recorded
    def berths(port: str, ctx: servers.Context) -> str:
        return body(ctx.request_context.meta["password"])

    async def call():
        async with mcp.Client(server) as client:
            return await client.call_tool("berths", {"port": "a"}, meta={"password": password})

    return asyncio.run(call()).content[0].text


@pytest.mark.parametrize(
    "run", [in_pydantic_ai, in_agents_sdk, in_langgraph, in_a_langgraph_node, in_an_mcp_server]
)
def test_the_tool_gets_its_context_and_the_cassette_does_not(tmp_path, run):
    path, given = tmp_path / "berths.jsonl", []

    def body(password):
        given.append(password)
        return "three"

    with Cassette(path, record=True) as cassette:
        live = run(body, "kelp-4471")
    [record] = cassette.recording.records
    assert record.effect.request == {"name": "berths", "input": {"port": "a"}}
    assert "kelp" not in path.read_text()
    with Cassette(path):
        assert run(body, "another") == live
    assert "three" in live
    assert given == ["kelp-4471"]


def test_a_subclass_is_left_out_wherever_it_stands(recording):
    @dataclasses.dataclass(eq=False)
    class Ours(require("agents").RunContextWrapper):
        pass

    ctx = Ours(Login("kelp"))
    tool = recorded(recording, name="tool")(lambda first, *rest, **named: None)
    tool(ctx, 1, ctx, ToolContext.for_test(), named=ctx, inside={"ctx": ctx, "n": 2})
    [record] = recording.records
    assert record.effect.request["input"] == {"rest": [1], "inside": {"ctx": None, "n": 2}}


def test_annotations_count_as_strings_too_even_if_their_names_are_not_defined(recording):
    source = """
from __future__ import annotations
State = Annotated[dict, prebuilt.InjectedState]
def tool(port: Unknown, state: State, config: RunnableConfig | None, id: Annotated[X, lc.InjectedToolCallId]): ...
"""  # noqa: E501
    namespace = {"Annotated": Annotated, "prebuilt": require("langgraph.prebuilt")}
    exec(source, namespace)
    recorded(recording)(namespace["tool"])("a", {"password": "kelp"}, {"tags": []}, "c1")
    assert recording.records[0].effect.request["input"] == {"port": "a"}


def test_data_that_only_looks_like_a_context_is_kept(recording):
    @dataclasses.dataclass
    class RunContext:
        depth: int

    @recorded(recording)
    def tool(ctx: RunContext, config: dict, state: Annotated[str, "a US state"]): ...

    tool(RunContext(1), {"configurable": True}, "Ohio")
    posted = {"config": {"configurable": {"thread_id": "t1"}}}
    Dispatcher(lambda *_: None, recording=recording).call(Effect("post", posted))
    assert [
        record.effect.request.get("input", record.effect.request) for record in recording.records
    ] == [
        {"ctx": {"depth": 1}, "config": {"configurable": True}, "state": "Ohio"},
        posted,
    ]
