"""`gate.run` inside a framework's tool: one call, and the framework's control flow untouched."""

import asyncio

import pytest

from pyobserver import GateDecisionContext, ToolCallReceivedContext, ToolPostContext
from pyobserver.tools import Allow, Ask, ToolCall, ToolContext, ToolGate
from tests.integrations.frameworks.checks import assert_nothing_kept, assert_well_formed
from tests.integrations.frameworks.drivers import PydanticAI
from tests.integrations.frameworks.gated import (
    GatedAgents,
    GatedLangChain,
    GatedPydanticAI,
    audit,
    policy,
    story,
)
from tests.integrations.frameworks.scripted import Say
from tests.support import require

each_framework = pytest.mark.parametrize("kind", [GatedLangChain, GatedAgents, GatedPydanticAI])


@each_framework
def test_decisions_join_the_frameworks_call_in_each_run(kind, host, log, model, tmp_path):
    gate, arrived, together = ToolGate(policy), [], asyncio.Event()

    async def gated(name, port):
        arrived.append(name)
        if len(arrived) == 4:
            together.set()
        await together.wait()
        call = ToolCall(f"{name}_{port}", name, {"port": port})
        return (await gate.arun(lambda ctx, port: port, call, ToolContext("s1", host=host))).output

    async def look(port: str) -> str:
        """Look at the weather."""
        return await gated("look", port)

    async def sink(port: str) -> str:
        """Sink a boat."""
        return await gated("sink", port)

    calls = [("look", "Oban"), ("sink", "Oban")]
    kind(host, None, model, tmp_path, [look, sink]).run(calls, calls)
    assert story(log) == [("ok", "allowed", "executed"), ("refused", "denied")] * 2
    assert {one.turn for one in log.of(GateDecisionContext)} == {0}
    assert log.kinds.count("tool.call") == 4
    assert_well_formed(log)
    assert_nothing_kept(host)


@each_framework
def test_a_call_of_the_tools_own_is_in_its_run_and_turn(kind, host, log, model, tmp_path):
    def look(port: str) -> str:
        """Look at the weather."""
        call = ToolCall("own", "radio", {})
        return ToolGate(policy).run(lambda ctx: "calm", call, ToolContext("s1")).output

    kind(host, None, model, tmp_path, [look]).run([("look", "Oban")])
    assert [(one.tool, one.turn, one.outcome) for one in audit(log)] == [
        ("look", 0, "ok"),
        ("radio", 0, "ok"),
    ]
    assert {one.run_id for one in log.of(GateDecisionContext)} == {
        log.of(ToolCallReceivedContext)[0].run_id
    }


@pytest.mark.parametrize("asker", ["tool", "confirm"])
def test_an_interrupt_pauses_the_graph_and_gets_its_answer(asker, host, log, model, tmp_path):
    def ask(*_):
        return require("langgraph.types").interrupt({"input": {"port": "Oban"}})

    def pay(port: str) -> str:
        """Pay the dues."""
        gate = ToolGate(lambda call: Allow() if asker == "tool" else Ask("sure?"), confirm=ask)
        body = ask if asker == "tool" else lambda ctx: True
        return gate.run(body, ToolCall("pay_Oban", "pay", {}), ToolContext("s1", host=host)).output

    agent = GatedLangChain(host, None, model, tmp_path, [pay])
    agent.answers["Oban"] = True
    assert agent.run([("pay", "Oban")]) == [["true"]]
    paused, resumed = story(log)
    assert (paused[0], resumed[0], resumed[-1]) == ("waiting", "ok", "executed")
    assert len(paused) == 2


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "last", "stop_reason"),
    [
        ("langgraph.errors.GraphInterrupt", (), "allowed", "interrupted"),
        ("langgraph.errors.ParentCommand", ("go",), "executed", None),
        ("pydantic_ai.exceptions.ApprovalRequired", (), "allowed", "interrupted"),
        ("pydantic_ai.exceptions.CallDeferred", (), "allowed", "interrupted"),
        ("pydantic_ai.exceptions.SkipToolExecution", (1,), "executed", None),
        ("pydantic_ai.exceptions.ModelRetry", ("again",), "allowed", None),
        ("pydantic_ai.exceptions.ToolFailed", ("no",), "allowed", None),
    ],
)
def test_control_flow_passes_untouched(name, arguments, last, stop_reason, is_async, host, log):
    module, _, name = name.rpartition(".")
    error = type("Mine", (getattr(require(module), name),), {})(*arguments)

    def tool(ctx):
        raise error

    gate, given = ToolGate(policy), (tool, ToolCall("c1", "look", {}), ToolContext("", host=host))
    with pytest.raises(type(error)) as raised:
        asyncio.run(gate.arun(*given)) if is_async else gate.run(*given)
    assert raised.value is error
    assert log.of(GateDecisionContext)[-1].verdict == last
    assert [one.stop_reason for one in log.of(ToolPostContext)] == [stop_reason]


def test_a_namesake_of_control_flow_is_a_failure():
    def tool(ctx):
        raise type("ModelRetry", (Exception,), {})("again")

    result = ToolGate(policy).run(tool, ToolCall("c1", "look", {}), ToolContext(""))
    assert (result.is_error, result.output) == (True, "ModelRetry: again")


def test_a_gated_tool_that_asks_for_approval_runs_once_it_has_it(host, log, model):
    ai, driver, paid = require("pydantic_ai"), PydanticAI(host, tools=[]), []

    @driver.agent.tool
    async def pay(run: ai.RunContext) -> str:
        def body(ctx):
            if not run.tool_call_approved:
                raise ai.ApprovalRequired
            paid.append(40)

        call, gate = ToolCall(run.tool_call_id, "pay", {}), ToolGate(lambda call: Allow())
        return (await gate.arun(body, call, ToolContext("s1", host=host))).output

    async def converse():
        prompt = model.script("Pay", Say(calls=[("call_1", "pay", {})]), Say(("Paid.",)))
        first = await driver.agent.run(prompt, output_type=[str, ai.DeferredToolRequests])
        yes = ai.DeferredToolResults(approvals={"call_1": True})
        await driver.agent.run(message_history=first.all_messages(), deferred_tool_results=yes)

    driver.finish(converse())
    verdicts = [one.verdict for one in log.of(GateDecisionContext)]
    assert (paid, verdicts) == ([40], ["allowed", "allowed", "executed"])
    assert [one.is_error for one in log.of(ToolPostContext)] == [False, False]
