"""One policy, and the same gated agent for each integration.

Awaiting `go(prompt, calls)` has the calls made and gives what the model is told of each, by tool.
If the run pauses, it is resumed with `answers`, which are by port.
"""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

from pyobserver.runs import RunTracker
from pyobserver.tools import Allow, Ask, Deny, ToolCall, ToolContext
from tests.integrations.frameworks.drivers import Agents, LangChain, PydanticAI
from tests.integrations.frameworks.scripted import Say
from tests.support import require


def policy(call):
    if call.name == "odd":
        raise LookupError("no rule")
    if call.name == "sink":
        return Deny("boats must float", "float")
    return Ask("it costs money", "money") if call.name == "pay" else Allow("free")


def audit(log):
    """The calls of all runs, as `pyobserver audit` has them."""
    runs = []
    tracker = RunTracker(runs.append)
    for seen in log.events:
        tracker.on_event(seen)
    return [call for run in runs for call in run.calls]


def story(log):
    return [(one.outcome, *(str(step.verdict) for step in one.decisions)) for one in audit(log)]


def make_tools(ran):
    # The model leaves `days` out, which makes the Agents SDK skip a `needs_approval` function.
    async def look(port: str, days: int = 1) -> str:
        """Look at the weather."""
        ran.append(f"look:{port}")
        return f"calm at {port}"

    async def pay(port: str, days: int = 1) -> str:
        """Pay the dues."""
        ran.append(f"pay:{port}")
        return f"paid at {port}"

    async def sink(port: str) -> str:
        """Sink a boat."""
        ran.append(f"sink:{port}")
        return "sunk"

    async def odd(port: str) -> str:
        """Do what no rule covers."""
        ran.append(f"odd:{port}")
        return "odd"

    async def leak(port: str) -> str:
        """Fail."""
        ran.append(f"leak:{port}")
        raise KeyError("water is coming in")

    return [look, pay, sink, odd, leak]


class Gated:
    def __init__(self, host, gate, model, folder, tools=None):
        self.host, self.gate, self.model, self.folder = host, gate, model, folder
        self.ran, self.answers = [], {}
        self.tools = tools or make_tools(self.ran)

    def run(self, *conversations):
        """Each is a list of (tool, port), and they all run at once."""

        async def main():
            async with self.open():
                numbered = enumerate(conversations)
                return await asyncio.gather(*(self.go(f"task{n}", one) for n, one in numbered))

        return asyncio.run(main())

    def open(self):
        return contextlib.nullcontext()


class GatedByHand(Gated):
    async def go(self, prompt, calls):
        tools = {tool.__name__: tool for tool in self.tools}

        async def one(turn, name, port):
            call = ToolCall(f"{name}_{port}", name, {"port": port})
            ctx = ToolContext("")
            result = await self.gate.arun(lambda _, port: tools[name](port), call, ctx, turn=turn)
            return result.output

        with self.host.run() as run, run.turn() as turn:
            return await asyncio.gather(*(one(turn, *call) for call in calls))


@contextlib.asynccontextmanager
async def mcp_session(notes):
    mcp = require("mcp")
    arguments = [str(Path(__file__).with_name("mcp_server.py")), str(notes)]
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments)
    async with (
        mcp.stdio_client(server, errlog=sys.__stderr__) as streams,
        mcp.ClientSession(*streams) as session,
    ):
        await session.initialize()
        yield session


class GatedMcp(Gated):
    @contextlib.asynccontextmanager
    async def open(self):
        observe_session = require("pyobserver.integrations.mcp").observe_session
        notes = self.folder / "ran"
        notes.touch()
        async with mcp_session(notes) as session:
            self.session = observe_session(session, self.host, self.gate)
            yield
        self.ran += notes.read_text(encoding="utf-8").split()

    async def go(self, prompt, calls):
        with self.host.run() as run, run.turn():
            sent = (self.session.call_tool(name, {"port": port}) for name, port in calls)
            return [result.content[0].text for result in await asyncio.gather(*sent)]


class GatedFramework(Gated):
    def open(self):
        self.set_up()
        return self.driver.client

    async def go(self, prompt, calls):
        asked = [(f"{name}_{port}", name, {"port": port}) for name, port in calls]
        self.model.script(prompt, Say(calls=asked), Say(("Done.",)))
        await self.converse(prompt)
        histories = (request.json["messages"] for request in self.model.requests)
        *_, last = (history for history in histories if prompt in json.dumps(history))
        told = {one["tool_call_id"]: one["content"] for one in last if one["role"] == "tool"}
        return [told[call_id] for call_id, *_ in asked]


class GatedLangChain(GatedFramework):
    def set_up(self):
        self.driver = LangChain(self.host, "chat", self.tools)
        middleware = require("pyobserver.integrations.langchain").GateMiddleware
        self.middleware = [middleware(self.gate)] if self.gate else []
        self.saver = require("langgraph.checkpoint.memory").InMemorySaver()
        self.agent = self.build()

    def build(self):
        retry = require("langchain.agents.middleware").ToolRetryMiddleware
        return require("langchain.agents").create_agent(
            self.driver.model(),
            self.tools,
            middleware=[retry(max_retries=0), *self.middleware],
            checkpointer=self.saver,
        )

    async def converse(self, prompt):
        command = require("langgraph.types").Command
        config = {**self.driver.config, "configurable": {"thread_id": prompt}}
        state = await self.agent.ainvoke({"messages": [prompt]}, config)
        while pauses := state.get("__interrupt__"):
            answers = {one.id: self.answers[one.value["input"]["port"]] for one in pauses}
            state = await self.agent.ainvoke(command(resume=answers), config)


class GatedToolNode(GatedLangChain):
    def build(self):
        graphs, prebuilt = require("langgraph.graph"), require("langgraph.prebuilt")
        model, (middleware,) = self.driver.model().bind_tools(self.tools), self.middleware

        async def think(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        node = prebuilt.ToolNode(
            self.tools, handle_tool_errors=True, awrap_tool_call=middleware.awrap_tool_call
        )
        graph = graphs.StateGraph(graphs.MessagesState).add_node(think).add_node("tools", node)
        graph.add_edge(graphs.START, "think").add_edge("tools", "think")
        graph.add_conditional_edges("think", prebuilt.tools_condition)
        return graph.compile(checkpointer=self.saver)


class GatedAgents(GatedFramework):
    def set_up(self):
        self.driver = Agents(self.host, "chat", self.tools, options={"gate": self.gate})

    async def ask(self, input):
        return await self.driver.runner.run(self.driver.agent, input)

    async def converse(self, prompt):
        result = await self.ask(prompt)
        while result.interruptions:
            state = result.to_state()
            for item in result.interruptions:
                is_yes = self.answers[json.loads(item.arguments)["port"]]
                (state.approve if is_yes else state.reject)(item)
            result = await self.ask(state)


class GatedAgentsStreamed(GatedAgents):
    async def ask(self, input):
        result = self.driver.runner.run_streamed(self.driver.agent, input)
        async for _ in result.stream_events():
            pass
        return result


class GatedPydanticAI(GatedFramework):
    def set_up(self):
        self.driver = PydanticAI(self.host, "chat", self.tools, options={"gate": self.gate})

    async def converse(self, prompt):
        ai, agent = require("pydantic_ai"), self.driver.agent
        kinds = [str, ai.DeferredToolRequests]
        result = await agent.run(prompt, output_type=kinds)
        while not isinstance(result.output, str):
            asked = result.output.approvals
            answers = {one.tool_call_id: self.answers[one.args_as_dict()["port"]] for one in asked}
            result = await agent.run(
                message_history=result.all_messages(),
                deferred_tool_results=ai.DeferredToolResults(approvals=answers),
                output_type=kinds,
            )


FRAMEWORKS = [GatedLangChain, GatedToolNode, GatedAgents, GatedAgentsStreamed, GatedPydanticAI]
EVERYWHERE = [GatedByHand, *FRAMEWORKS, GatedMcp]
