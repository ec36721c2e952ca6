"""A policy that changes during a pause, and a graph that pauses."""

import asyncio

from pyobserver.tools import ToolGate
from tests.support import require


class Rules:
    """A policy that a test changes during a pause, and a tool that notes its calls."""

    def __init__(self, ruling):
        self.ruling, self.seen, self.ran = ruling, [], []
        self.gate = ToolGate(self)

        def pay(sum: int) -> str:
            """Pay."""
            self.ran.append(sum)
            return "paid"

        self.pay = pay

    def __call__(self, call):
        self.seen.append(call.input)
        return self.ruling


class Graph:
    """One `ToolNode` behind `gates`, outermost first."""

    def __init__(self, host, tool, *gates, is_async=False, is_inner=False):
        module, graphs = require("pyobserver.integrations.langchain"), require("langgraph.graph")
        outer, *inner = [module.GateMiddleware(gate) for gate in gates]

        def wrap(request, run):
            rest = (lambda one: inner[0].wrap_tool_call(one, run)) if inner else run
            return outer.wrap_tool_call(request, rest)

        self.node = require("langgraph.prebuilt").ToolNode(
            [tool], wrap_tool_call=wrap, awrap_tool_call=outer.awrap_tool_call
        )
        saver = require("langgraph.checkpoint.memory").InMemorySaver()
        graph = graphs.StateGraph(graphs.MessagesState).add_node("tools", self.node)
        graph.add_edge(graphs.START, "tools")
        self.graph, self.is_async = graph.compile(None if is_inner else saver), is_async
        callbacks = [module.ObserverCallbackHandler(host)]
        self.config = {"callbacks": callbacks, "configurable": {"thread_id": "t1"}}

    def go(self, input):
        """The pause that is shown, or None."""
        if self.is_async:
            state = asyncio.run(self.graph.ainvoke(input, self.config))
        else:
            state = self.graph.invoke(input, self.config)
        return next(iter(state.get("__interrupt__", ())), None)

    def resume(self, reply, **options):
        return self.go(require("langgraph.types").Command(resume=reply, **options))


def paying(*sums, id=None):
    calls = [{"id": id or f"c{sum}", "name": "pay", "args": {"sum": sum}} for sum in sums]
    reply = require("langchain_core.messages").AIMessage("", id="m1", tool_calls=calls)
    return {"messages": [reply]}
