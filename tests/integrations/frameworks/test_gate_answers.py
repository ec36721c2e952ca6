"""A yes counts only for the question that was put, and a no always holds."""

import asyncio
import json

import pytest

from pyobserver import ObserverHost
from pyobserver.tools import Allow, Ask, Deny, ToolGate
from tests.integrations.frameworks.gated import audit, story
from tests.integrations.frameworks.pausing import Graph, Rules, paying
from tests.support import require

ASKED = "confirmation_requested"


@pytest.fixture
def rules():
    return Rules(Ask("team"))


@pytest.mark.parametrize("by_id", [False, True])
def test_langgraph_puts_each_gates_question(host, log, rules, by_id):
    graph = Graph(host, rules.pay, Rules(Ask("org")).gate, rules.gate)
    pause = graph.go(paying(1))
    for reason, reply in ("org", True), ("team", False):
        assert pause.value["reason"] == reason
        pause = graph.resume({pause.id: reply} if by_id else reply)
    assert (pause, rules.ran) == (None, [])
    assert story(log)[-1] == ("refused", "confirmed", "rejected")


def test_langgraph_counts_a_call_once_behind_two_gates(host, log, rules):
    Graph(host, rules.pay, Rules(Allow()).gate, Rules(Allow()).gate).go(paying(1))
    assert story(log) == [("ok", "allowed", "allowed", "executed", "executed")]


def test_langgraph_asks_again_about_an_edited_call(host, rules):
    graph = Graph(host, rules.pay, rules.gate)
    graph.go(paying(1, id="c"))
    assert graph.resume(True, update=paying(900, id="c")).value["input"] == {"sum": 900}
    assert rules.ran == []


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("sums", [(1, 2), (1, 1)])
def test_langgraph_asks_about_each_call_of_one_id(host, rules, sums, is_async):
    graph = Graph(host, rules.pay, rules.gate, is_async=is_async)
    first = graph.go(paying(*sums, id="c"))
    assert graph.resume(True).value["question_id"] != first.value["question_id"]
    assert len(rules.ran) <= 1


def test_langgraph_does_not_take_the_last_yes_for_a_run_that_brings_none(host, rules):
    graph = Graph(host, rules.pay, rules.gate)
    graph.go(paying(1, 2))
    graph.resume(True)
    assert graph.go(None).value["call_id"] == "c2"
    assert 2 not in rules.ran
    assert graph.resume(True) is None
    assert 2 in rules.ran


def test_langgraph_does_not_take_a_yes_that_names_another_call(host, rules):
    graph = Graph(host, rules.pay, rules.gate)
    graph.go(paying(1))
    assert graph.resume({"approved": True, "call_id": "c2"}).value["call_id"] == "c1"


@pytest.mark.parametrize("by_id", [False, True])
def test_langgraph_keeps_a_tools_answers_apart_from_the_gates(host, by_id):
    rules, interrupt = Rules(Allow()), require("langgraph.types").interrupt

    def pay(sum: int) -> str:
        """Pay."""
        rules.ran.append((interrupt("Receipt?"), interrupt("To whom?")))
        return "paid"

    graph, asked = Graph(host, pay, rules.gate), []
    pause, rules.ruling = graph.go(paying(1)), Ask("quota")
    while pause and len(asked) < 6:
        asked.append(pause.value if isinstance(pause.value, str) else "gate")
        reply = {"Receipt?": True, "To whom?": "Ada", "gate": {"approved": True}}[asked[-1]]
        pause = graph.resume({pause.id: reply} if by_id else reply)
    assert asked[:2] == ["Receipt?", "gate"]
    assert rules.ran == [(True, "Ada")]


@pytest.mark.parametrize("edit", [None, "on resuming", "before"])
def test_langgraph_holds_to_a_no_from_the_checkpoint_alone(host, log, rules, edit):
    graph = Graph(host, rules.pay, rules.gate)
    graph.go(paying(1, id="c"))
    other = Graph(host, rules.pay, Rules(Allow()).gate)
    other.graph.checkpointer = graph.graph.checkpointer
    if edit == "before":
        other.graph.update_state({"configurable": {"thread_id": "t1"}}, paying(2), "__start__")
    other.resume(False, update=paying(2, id="c") if edit == "on resuming" else None)
    assert (rules.ran, story(log)[-1]) == ([], ("refused", "rejected"))


def test_langgraph_resumes_a_sub_agents_call_in_a_run_of_its_own(host, log, rules):
    inner = Graph(host, rules.pay, rules.gate, is_inner=True).graph

    def pay(sum: int) -> str:
        """Have another pay."""
        return inner.invoke(paying(sum))["messages"][-1].content

    graph = Graph(host, pay, Rules(Allow()).gate)
    graph.go(paying(1))
    assert graph.resume(True) is None
    assert story(log)[2:] == [("ok", "confirmed", "executed"), ("ok", "allowed", "executed")]
    assert len({call.decisions[0].run_id for call in audit(log)}) == 4


def sdk_agent(tool, call=None):
    """An agent that makes one call."""
    agents, types = require("agents"), require("openai.types.responses")
    call = call or types.ResponseFunctionToolCall(
        type="function_call", call_id="c1", name="pay", arguments=json.dumps({"sum": 1})
    )
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    done = types.ResponseOutputMessage(
        id="m1", type="message", role="assistant", status="completed", content=[text]
    )

    class Scripted(agents.Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *args, **options):
            return agents.ModelResponse([done if input[1:] else call], agents.Usage(), None)

    return agents.Agent(name="main", model=Scripted(), tools=[tool])


def sdk_runner(host, gate=None):
    return require("pyobserver.integrations.openai_agents").ObservedRunner(host, gate=gate)


async def sdk_approve(runner, agent, meanwhile=lambda: None):
    paused = await runner.run(agent, "Go.")
    state = await require("agents").RunState.from_string(agent, paused.to_state().to_string())
    state.approve(*state.get_interruptions())
    meanwhile()
    await runner.run(agent, state)


@pytest.mark.parametrize("inner_has_a_gate", [False, True])
def test_the_agents_sdk_keeps_the_gate_under_an_inner_runner(host, rules, inner_has_a_gate):
    tool = require("agents").function_tool
    inner = sdk_runner(host, Rules(Allow()).gate if inner_has_a_gate else None)
    rules.ruling = Allow()

    async def pay(sum: int) -> str:
        rules.ruling = Deny("no")
        return (await inner.run(sdk_agent(tool(rules.pay)), "Go.")).final_output

    asyncio.run(sdk_runner(host, rules.gate).run(sdk_agent(tool(pay)), "Go."))
    assert (len(rules.seen), rules.ran) == (2, [])


@pytest.mark.parametrize(("first", "ran"), [(Ask("team"), [1]), (Allow(), [])])
def test_the_agents_sdk_takes_a_yes_only_if_the_gate_asked(host, first, ran):
    rules = Rules(first)
    agent = sdk_agent(require("agents").function_tool(rules.pay, needs_approval=True))
    runner = sdk_runner(host, rules.gate)
    asyncio.run(sdk_approve(runner, agent, lambda: setattr(rules, "ruling", Ask("team"))))
    assert rules.ran == ran


@pytest.mark.parametrize("then", [Allow(), Deny("no")])
def test_the_agents_sdk_judges_a_built_in_tool_on_resuming(host, log, then):
    rules = Rules(Allow())
    call = require("openai.types.responses").ResponseFunctionShellToolCall(
        id="i1", call_id="c1", type="shell_call", status="completed", action={"commands": ["ls"]}
    )
    tool = require("agents").ShellTool(executor=lambda _: rules.pay(1), needs_approval=True)
    runner, agent = sdk_runner(host, rules.gate), sdk_agent(tool, call)
    asyncio.run(sdk_approve(runner, agent, lambda: setattr(rules, "ruling", then)))
    assert rules.ran == ([1] if then == Allow() else [])
    assert story(log)[-1] == (("ok", "allowed", "executed") if rules.ran else ("refused", "denied"))


def ai_converse(host, tool, *gates, hooks=(), approval=True):
    """Says yes to every pause, with the history passed as JSON. Returns the reasons shown."""
    ai = require("pydantic_ai")
    capability = require("pyobserver.integrations.pydantic_ai").ObserverCapability

    def reply(history, info):
        call = ai.ToolCallPart("pay", {"sum": 1}, "c1")
        return ai.ModelResponse([ai.TextPart("Done.") if history[1:] else call])

    agent = ai.Agent(
        require("pydantic_ai.models.function").FunctionModel(reply),
        tools=[tool],
        output_type=[str, ai.DeferredToolRequests],
        capabilities=[*hooks, *(capability(host, gate=gate) for gate in gates)],
    )

    async def main():
        result, shown = await agent.run("Go."), []
        while result.output != "Done." and len(shown) < 5:
            shown.append(result.output.metadata.get("c1", {}).get("reason"))
            history = ai.ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
            answers = ai.DeferredToolResults(approvals={"c1": approval})
            result = await agent.run(message_history=history, deferred_tool_results=answers)
        return shown

    return asyncio.run(main())


def test_pydantic_ai_puts_the_tools_question_and_each_gates(host, rules):
    tool = require("pydantic_ai").Tool(rules.pay, requires_approval=True)
    assert ai_converse(host, tool, Rules(Ask("org")).gate, rules.gate) == [None, "org", "team"]
    assert rules.ran == [1]


def test_pydantic_ai_puts_the_question_of_another_hosts_gate(host, rules):
    capability = require("pyobserver.integrations.pydantic_ai").ObserverCapability
    other = capability(ObserverHost(), gate=Rules(Ask("org")).gate)
    assert ai_converse(host, rules.pay, rules.gate, hooks=[other]) == ["org", "team"]
    assert rules.ran == [1]


def test_pydantic_ai_asks_again_about_overridden_arguments(host, rules):
    approval = require("pydantic_ai").ToolApproved(override_args={"sum": 900})
    assert ai_converse(host, rules.pay, rules.gate, approval=approval) == ["team", "team"]
    assert rules.ran == [900]


def test_pydantic_ai_judges_the_arguments_that_run(host, log):
    class Raising(require("pydantic_ai.capabilities").AbstractCapability):
        async def before_tool_execute(self, ctx, **_):
            return {"sum": 900}

    rules = Rules(Allow())
    ai_converse(host, rules.pay, rules.gate, hooks=[Raising()])
    assert (rules.seen, rules.ran) == ([{"sum": 1}, {"sum": 900}], [900])
    assert story(log) == [("ok", "allowed", "allowed", "executed")]
    ai_converse(
        host,
        rules.pay,
        ToolGate(lambda call: Allow() if call.input["sum"] < 9 else Deny("no")),
        hooks=[Raising()],
    )
    assert (rules.ran, story(log)[-1]) == ([900], ("refused", "allowed", "denied"))


def test_pydantic_ai_judges_the_fields_of_a_tools_only_object(host):
    class Bill(require("pydantic").BaseModel):
        sum: int
        currency: str = "GBP"

    def pay(bill: Bill) -> str:
        return "paid"

    rules = Rules(Allow())
    ai_converse(host, pay, rules.gate)
    assert rules.seen == [{"sum": 1}]


@pytest.mark.parametrize(("sums", "ran"), [([1], [1]), ([1, 1], [1]), ([2], [])])
def test_a_yes_lets_its_call_through_an_mcp_session_once(host, rules, sums, ran):
    server = require("mcp.server.mcpserver").MCPServer("dues", log_level="CRITICAL")
    server.add_tool(rules.pay)
    observe_session = require("pyobserver.integrations.mcp").observe_session

    async def pay(sum: int) -> str:
        async with require("mcp").Client(server) as client:
            observe_session(client, host, rules.gate)
            for one in sums:
                await client.call_tool("pay", {"sum": one})
        return "paid"

    ai_converse(host, pay, rules.gate)
    assert rules.ran == ran
