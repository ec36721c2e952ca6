"""What is particular to the gate in each framework."""

import asyncio
import re

import pytest

from pyobserver import Cancelled, GateDecisionContext
from pyobserver.tools import Ask, PatternPolicy, ToolGate
from tests.integrations.frameworks.checks import assert_well_formed, outcomes
from tests.integrations.frameworks.gated import (
    FRAMEWORKS,
    GatedAgents,
    GatedPydanticAI,
    policy,
    story,
)
from tests.integrations.frameworks.scripted import Say
from tests.support import doc_examples, require

ASKED = "confirmation_requested"


@pytest.mark.parametrize("kind", FRAMEWORKS)
def test_a_run_cancelled_during_the_question_runs_nothing(kind, host, log, model, tmp_path, caplog):
    class Cancelling:
        async def ask(self, question):
            question.run.cancel_token.cancel()
            await asyncio.Event().wait()

    agent = kind(host, ToolGate(policy, confirm=Cancelling()), model, tmp_path)
    with pytest.raises(Cancelled):
        agent.run([("pay", "Oban")])
    # LangChain logs whatever a callback raises, also what it then lets pass.
    assert all("ToolCancelled(" in one.getMessage() for one in caplog.records)
    caplog.clear()
    assert agent.ran == []
    assert [one[1:] for one in story(log)] == [(ASKED, "stopped")]
    assert outcomes(log) == ["cancelled"]
    assert_well_formed(log)


def sync_agent(host, gate, tool, *, before=(), name="pay"):
    """A LangChain agent without asyncio, and its config."""
    module = require("pyobserver.integrations.langchain")

    class Scripted(require("langchain_core.language_models").GenericFakeChatModel):
        def bind_tools(self, tools, **_):
            return self

    call = {"id": "c1", "name": name, "args": {}}
    replies = [require("langchain_core.messages").AIMessage("", tool_calls=[call]), "Done."]
    agent = require("langchain.agents").create_agent(
        Scripted(messages=iter(replies)),
        [tool],
        middleware=[*before, module.GateMiddleware(gate)],
        checkpointer=require("langgraph.checkpoint.memory").InMemorySaver(),
    )
    callbacks = [module.ObserverCallbackHandler(host)] if host else []
    return agent, {"callbacks": callbacks, "configurable": {"thread_id": "t1"}}


def pay():
    """Pay the dues."""
    return "paid"


@pytest.mark.parametrize(
    ("reply", "verdict", "by"),
    [
        (True, "confirmed", ""),
        (False, "rejected", ""),
        ({"approved": True, "by": "ada"}, "confirmed", "ada"),
        ({"decisions": [{"type": "approve"}]}, "confirmed", ""),
        ({"approved": "no"}, "rejected", ""),
        ("no", "rejected", ""),
    ],
)
def test_langgraph_resumes_only_on_a_real_yes(host, log, reply, verdict, by):
    agent, config = sync_agent(host, ToolGate(policy), pay)
    (pause,) = agent.invoke({"messages": ["Pay."]}, config)["__interrupt__"]
    shown = {"call_id": "c1", "tool": "pay", "input": {}, "reason": "it costs money", "gate": 0}
    assert pause.value.items() >= shown.items()
    state = agent.invoke(require("langgraph.types").Command(resume=reply), config)
    assert (state["messages"][-2].content == "paid") == (verdict == "confirmed")
    decisions = [(one.verdict, one.decided_by) for one in log.of(GateDecisionContext)]
    assert decisions[:2] == [(ASKED, ""), (verdict, by)]


def test_langchain_gates_without_a_handler(host, log):
    agent, config = sync_agent(None, ToolGate(PatternPolicy(allow="pay")), pay)
    with host.run():
        agent.invoke({"messages": ["Pay."]}, config)
    assert story(log) == [("ok", "allowed", "executed")]


def test_langchain_judges_each_attempt_of_one_call(host, log):
    divisors = iter([0, 1])

    def look():
        """Look at the weather."""
        return 1 / next(divisors)

    retry = require("langchain.agents.middleware").ToolRetryMiddleware(initial_delay=0)
    agent, config = sync_agent(host, ToolGate(policy), look, before=[retry], name="look")
    agent.invoke({"messages": ["Look."]}, config)
    assert story(log) == [("ok", "allowed", "failed", "allowed", "executed")]
    assert_well_formed(log)


def test_langchain_ends_a_call_to_a_tool_that_is_not_there(host, log):
    agent, config = sync_agent(host, ToolGate(policy), pay, name="absent")
    agent.invoke({"messages": ["Look."]}, config)
    assert story(log) == [("error", "allowed", "failed")]


def test_the_agents_sdk_denies_before_a_tools_own_approval(host, log, model, tmp_path):
    class Wary(GatedAgents):
        def set_up(self):
            super().set_up()
            for tool in self.driver.agent.tools:
                tool.needs_approval = True

    agent = Wary(host, ToolGate(policy), model, tmp_path)
    agent.answers["Oban"] = True
    agent.run([("sink", "Wick"), ("look", "Oban")])
    assert agent.ran == ["look:Oban"]
    assert story(log) == [
        ("refused", "denied"),
        ("waiting", "allowed"),
        ("ok", "allowed", "executed"),
    ]


def test_the_agents_sdk_gates_sub_agents_and_no_other_run(host, log, model, tmp_path):
    agents, gated = require("agents"), GatedAgents(host, ToolGate(policy), model, tmp_path)
    gated.set_up()
    inner = gated.driver.agent
    outer = inner.clone(tools=[inner.as_tool("helper", "Helps.")])
    model.script("Delegate", Say(calls=[("c1", "helper", {"input": "Inner"})]), Say(("Done.",)))
    for prompt in ("Inner", "Plain"):
        model.script(prompt, Say(calls=[("c2", "sink", {"port": prompt})]), Say(("Done.",)))

    async def main():
        await gated.driver.runner.run(outer, "Delegate")
        await agents.Runner.run(inner, "Plain")

    gated.driver.finish(main())
    assert gated.ran == ["sink:Plain"]
    assert story(log) == [("refused", "denied"), ("ok", "allowed", "executed")]


@pytest.mark.parametrize("is_allowed", [True, False])
@pytest.mark.parametrize("name", ["shell", "note"])
def test_the_agents_sdk_gates_built_in_tools(host, log, name, is_allowed):
    agents, types, ran = require("agents"), require("openai.types.responses"), []
    ids = {"id": "item_1", "call_id": "c1"}
    item = types.ResponseCustomToolCall(**ids, type="custom_tool_call", name="note", input="hi")
    if name == "shell":
        item = types.ResponseFunctionShellToolCall.model_construct(
            **ids, type="shell_call", status="completed", action={"commands": ["ls"]}
        )
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    done = types.ResponseOutputMessage(
        id="m1", type="message", role="assistant", status="completed", content=[text]
    )
    replies, inputs = [item, done], []

    class Scripted(agents.Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *args, **options):
            inputs.append(input)
            return agents.ModelResponse([replies.pop(0)], agents.Usage(), None)

    def work(*_):
        ran.append(name)
        return "worked"

    tools = [agents.ShellTool(executor=work), agents.CustomTool("note", "Notes.", work)]
    gate = ToolGate(PatternPolicy(allow=name if is_allowed else ()))
    runner = require("pyobserver.integrations.openai_agents").ObservedRunner(host, gate=gate)
    asyncio.run(runner.run(agents.Agent(name="main", model=Scripted(), tools=tools), "Go."))
    assert ran == [name] * is_allowed
    assert ("no rule allows this tool" in str(inputs[-1])) != is_allowed
    assert story(log) == [("ok", "allowed", "executed") if is_allowed else ("refused", "denied")]


@pytest.mark.parametrize("is_yes", [True, False])
def test_pydantic_ai_answers_within_the_run_and_says_who(host, log, model, tmp_path, is_yes):
    ai, gated = require("pydantic_ai"), GatedPydanticAI(host, ToolGate(policy), model, tmp_path)
    gated.set_up()

    def answer(ctx, requests):
        return ai.DeferredToolResults(approvals={"c1": is_yes}, answered_by={"c1": "ada"})

    handler = require("pydantic_ai.capabilities").HandleDeferredToolCalls(answer)
    model.script("Pay", Say(calls=[("c1", "pay", {"port": "Oban"})]), Say(("Done.",)))
    gated.driver.finish(gated.driver.agent.run("Pay", capabilities=[handler]))
    expected = ("ok", ASKED, "confirmed", "executed") if is_yes else ("refused", ASKED, "rejected")
    assert story(log) == [expected]
    assert log.of(GateDecisionContext)[1].decided_by == "ada"
    assert_well_formed(log)


@pytest.mark.parametrize("agent_has_it", [False, True])
def test_pydantic_ai_keeps_the_gate_of_a_second_capability(
    host, log, model, tmp_path, agent_has_it
):
    gate = ToolGate(lambda call: Ask("sure?"), confirm=lambda call, reason: call.name == "look")
    gated = GatedPydanticAI(host, gate if agent_has_it else None, model, tmp_path)
    gated.set_up()
    second = require("pyobserver.integrations.pydantic_ai").ObserverCapability(host, gate=gate)
    calls = [(name, name, {"port": "Oban"}) for name in ("look", "sink")]
    model.script("Go", Say(calls=calls), Say(("Done.",)))
    gated.driver.finish(gated.driver.agent.run("Go", capabilities=[second]))
    assert gated.ran == ["look:Oban"]
    assert story(log) == [("ok", ASKED, "confirmed", "executed"), ("refused", ASKED, "rejected")]


def test_a_policy_in_place_of_a_gate_is_named(host):
    makers = [
        require("pyobserver.integrations.langchain").GateMiddleware,
        lambda gate: require("pyobserver.integrations.openai_agents").ObservedRunner(
            host, gate=gate
        ),
        lambda gate: require("pyobserver.integrations.pydantic_ai").ObserverCapability(
            host, gate=gate
        ),
    ]
    for make in makers:
        with pytest.raises(TypeError, match=re.escape("gate must be a ToolGate(policy), not func")):
            make(policy)


SET_UP, *EXAMPLES = doc_examples("docs/gating.md")
PACKAGES = ["langchain_openai", "agents", "pydantic_ai", "mcp", "pyobserver"]


@pytest.mark.parametrize(("package", "code"), [*zip(PACKAGES, EXAMPLES, strict=True)], ids=PACKAGES)
def test_the_manuals_examples_run(package, code, model, capsys):
    require(package)
    model.script("Clean up.", Say(calls=[("c1", "delete_file", {"path": "a"})]), Say(("I can't.",)))
    exec(SET_UP + code, {})
    assert capsys.readouterr().out == "delete_file denied\n"
