import asyncio

import pytest

from pyobserver import CustomContext, ResponseContext, RunStartContext, UsageContext
from tests.integrations.frameworks.checks import (
    assert_well_formed,
    outcomes,
    results,
    turn_outcomes,
    until,
)
from tests.integrations.frameworks.drivers import Agents, fetch, lookup, mul
from tests.integrations.frameworks.scripted import Refuse, Say, responses
from tests.model_server import sse
from tests.support import require

agents = require("agents")

HELLO = Say(("Hel", "lo"))
MUL = Say(calls=[("call_1", "mul", {"x": 2, "y": 3})])
each_manner = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def driver(model, host):
    return Agents(host)


def test_run_sync_is_observed_and_the_callers_hooks_still_run(driver, model, log):
    called = []

    class Hooks(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            called.append(result)

    prompt = model.script("Go", MUL, HELLO)
    session = agents.SQLiteSession("s1")
    result = driver.runner.run_sync(driver.agent, prompt, hooks=Hooks(), session=session)
    session.close()
    assert (result.final_output, called, outcomes(log)) == ("Hello", [6], ["ok"])
    assert log.of(RunStartContext)[0].session_id == "s1"


def test_the_plain_runner_stays_unobserved(driver, model, log):
    async def one_then_the_other():
        await driver(model.script("Hi", HELLO, HELLO))
        await agents.Runner.run(driver.agent, "Hi")

    driver.finish(one_then_the_other())
    assert (len(model.requests), outcomes(log)) == (2, ["ok"])


def test_events_flow_though_nobody_reads_the_stream_and_cancel_ends_the_run(driver, model, log):
    async def main():
        prompt = model.script("Hi", Say(("Hel",), stall=True))
        result = driver.runner.run_streamed(driver.agent, prompt)
        await until(lambda: log.text)
        result.cancel()
        await until(lambda: "run.end" in log.kinds)

    driver.finish(main())
    assert turn_outcomes(log) == outcomes(log) == ["cancelled"]


@each_manner
def test_a_handoff_stays_in_the_run(stream, driver, model, log):
    driver.agent.handoffs = [driver.agent.clone(name="expert")]
    driver.run(model.script("Go", Say(calls=[("call_1", "transfer_to_expert", {})]), HELLO), stream)
    assert log.of(CustomContext) == [
        CustomContext("handoff", {"from": "main", "to": "expert"}, turn=0)
    ]
    assert not results(log)["call_1"].is_error
    assert (turn_outcomes(log), outcomes(log)) == (["ok", "ok"], ["ok"])


@each_manner
def test_an_agent_used_as_a_tool_is_a_child_run(stream, driver, model, log):
    driver.agent.tools = [driver.agent.clone(name="expert").as_tool("consult", "Ask.")]
    model.script("Why?", Say(("Because",)))
    calls = [("call_1", "consult", {"input": "Why?"})]
    driver.run(model.script("Go", Say(calls=calls), HELLO), stream)
    parent, child = log.of(RunStartContext)
    assert (child.parent_run_id, child.metadata) == (parent.run_id, {"agent": "expert"})
    assert results(log)["call_1"].output == "Because"
    assert len(log.of(UsageContext)) == 3
    assert_well_formed(log)


def test_a_pause_for_approval_is_an_interruption(driver, model, log):
    driver.agent.tools = [agents.function_tool(mul, needs_approval=True)]

    async def approve():
        paused = await driver(model.script("Go", MUL, HELLO), stream=False)
        state = paused.to_state()
        state.approve(paused.interruptions[0])
        await driver(state)

    driver.finish(approve())
    assert outcomes(log) == ["interrupted", "ok"]
    assert [s.event.output for s in log.events if s.kind == "tool.result"][1:] == [6]
    assert_well_formed(log)


@each_manner
def test_too_many_turns_fail_the_run(stream, driver, model, log):
    async def main():
        prompt = model.script("Go", MUL)
        if not stream:
            await driver.runner.run(driver.agent, prompt, max_turns=1)
        async for _ in driver.runner.run_streamed(
            driver.agent, prompt, max_turns=1
        ).stream_events():
            pass

    with pytest.raises(agents.MaxTurnsExceeded):
        driver.finish(main())
    assert (turn_outcomes(log), outcomes(log)) == (["ok"], ["MaxTurnsExceeded"])


@each_manner
@pytest.mark.parametrize("side", ["input", "output"])
def test_a_tripped_guardrail_fails_the_run(side, stream, driver, model, log):
    @getattr(agents, f"{side}_guardrail")
    def refuse(context, agent, text):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    setattr(driver.agent, f"{side}_guardrails", [refuse])
    with pytest.raises(agents.AgentsException) as raised:
        driver.run(model.script("Hi", HELLO), stream)
    assert outcomes(log) == [raised.type.__name__]
    assert_well_formed(log)


def test_errors_are_seen_behind_the_users_own_handler_and_a_timeout(driver, model, log):
    driver.agent.tools = [
        agents.function_tool(lookup, failure_error_function=lambda context, error: "Oops"),
        agents.function_tool(fetch, timeout=0.01),
    ]
    calls = [("call_1", "lookup", {"key": "k"}), ("call_2", "fetch", {"url": "a", "ms": 60_000})]
    driver.run(model.script("Go", Say(calls=calls), HELLO))
    found = {id: (r.is_error, r.output.partition(":")[0]) for id, r in results(log).items()}
    assert found == {"call_1": (True, "KeyError"), "call_2": (True, "TimeoutError")}


def test_the_sdks_own_retry_is_another_attempt(driver, model, log):
    decision = agents.RetryDecision(retry=True, delay=0)
    driver.agent.model_settings = agents.ModelSettings(
        retry=agents.ModelRetrySettings(max_retries=1, policy=lambda context: decision)
    )
    driver.run(model.script("Hi", Refuse(500), HELLO), stream=False)
    assert (log.kinds.count("attempt.reset"), turn_outcomes(log)) == (1, ["ok"])


def test_a_reply_that_fails_keeps_its_text_and_usage(driver, model, log):
    whole, events = responses(HELLO)
    events[-1] |= {"type": "response.failed", "response": whole | {"status": "failed"}}
    model.queue(sse(*events))
    with pytest.raises(agents.ModelBehaviorError):
        driver.run("Hi")
    assert [(r.text, r.stop_reason) for r in log.of(ResponseContext)] == [("Hello", "error")]
    assert [usage.output_tokens for usage in log.of(UsageContext)] == [7]


def test_the_applications_events_land_in_the_run_of_their_tool(model, host, log):
    async def note(word: str) -> str:
        """Take a note."""
        host.emit(CustomContext("note", word))
        return word

    driver = Agents(host, tools=[note])

    async def both():
        prompts = [model.script(w, Say(calls=[("c", "note", {"word": w})]), HELLO) for w in "ab"]
        await asyncio.gather(*map(driver, prompts))

    driver.finish(both())
    asked = {(s.run_id, s.event.query) for s in log.events if s.kind == "turn.start" and not s.turn}
    assert {(note.run_id, note.data) for note in log.of(CustomContext)} == asked


@each_manner
def test_the_tool_that_fails_the_run_is_told_from_the_one_beside_it(stream, driver, model, log):
    async def act(key: str) -> str:
        return await (lookup(key) if key == "bad" else fetch(key, 60_000))

    driver.agent.tools = [agents.function_tool(act, failure_error_function=None)]
    calls = [("call_1", "act", {"key": "slow"}), ("call_2", "act", {"key": "bad"})]
    with pytest.raises(agents.UserError):
        driver.run(model.script("Go", Say(calls=calls)), stream)
    assert results(log)["call_1"].output.startswith("Unfinished")
    assert results(log)["call_2"].output == "KeyError: 'bad'"
    assert_well_formed(log)
