from dataclasses import dataclass

import pytest

from pyobserver import CustomContext, FallbackContext, ResponseContext, RunStartContext
from tests.integrations.frameworks.checks import (
    assert_nothing_kept,
    assert_well_formed,
    outcomes,
    results,
    turn_outcomes,
)
from tests.integrations.frameworks.drivers import PydanticAI, mul
from tests.integrations.frameworks.scripted import Refuse, Say
from tests.support import require, shared

pydantic_ai = require("pydantic_ai")
ObserverCapability = require("pyobserver.integrations.pydantic_ai").ObserverCapability

HELLO = Say(("Hel", "lo"))
ONE_CALL = Say(calls=[("call_1", "act", {})])
each_manner = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@dataclass(kw_only=True)
class StepEvent(pydantic_ai.CustomEvent):
    n: int


@pytest.fixture
def driver(model, host):
    return PydanticAI(host, "chat")


def rebuild(driver, model=None, capabilities=(), **options):
    capabilities = [*driver.observing, *capabilities]
    driver.agent = pydantic_ai.Agent(model or driver.model(), capabilities=capabilities, **options)


@each_manner
def test_streaming_is_opt_in(stream, driver, model, host, log):
    driver.observing = [ObserverCapability(host, stream=stream, session_id="s1")]
    rebuild(driver)
    driver.finish(driver.agent.run(model.script("Hi", HELLO)))
    assert bool(model.requests[0].json.get("stream")) == stream
    assert log.text == ("Hello" if stream else "")
    assert log.of(RunStartContext)[0].session_id == "s1"


@pytest.mark.parametrize("method", ["stream_text", "stream_output", "get_output"])
def test_run_stream_has_deltas_however_it_is_read(method, driver, model, log):
    async def read():
        async with driver.agent.run_stream(model.script("Hi", Say(("a", "b", "c")))) as result:
            if method == "get_output":
                return await result.get_output()
            return [item async for item in getattr(result, method)()][-1]

    assert driver.finish(read()) == log.text == "abc"
    assert turn_outcomes(log) == outcomes(log) == ["ok"]
    assert_well_formed(log)


def test_leaving_run_stream_early_cancels_the_run(driver, model, host, log):
    async def read_a_little():
        async with driver.agent.run_stream(model.script("Hi", Say(("Hel",), stall=True))) as result:
            async for _ in result.stream_text(debounce_by=None):
                break

    driver.finish(read_a_little())
    assert [(r.text, r.stop_reason) for r in log.of(ResponseContext)] == [("Hel", "cancelled")]
    assert turn_outcomes(log) == outcomes(log) == ["cancelled"]
    assert_nothing_kept(host)


@each_manner
def test_a_custom_event_has_the_turn_of_its_tool(stream, driver, model, log):
    async def act(ctx: pydantic_ai.RunContext) -> str:
        await ctx.emit(StepEvent(n=1))
        return "done"

    rebuild(driver, tools=[act])
    driver.run(model.script("Go", ONE_CALL, HELLO), stream)
    assert [(e.name, e.data, e.turn) for e in log.of(CustomContext)] == [("step", {"n": 1}, 0)]
    assert_well_formed(log)


def test_model_retry_from_a_tool_is_an_error_result(driver, model, log):
    def act() -> str:
        raise pydantic_ai.ModelRetry("Try another city")

    rebuild(driver, tools=[act])
    driver.run(model.script("Go", ONE_CALL, HELLO))
    assert results(log)["call_1"].output == "ModelRetry: Try another city"
    assert outcomes(log) == ["ok"]


@each_manner
def test_the_output_tool_gets_a_result(stream, driver, model, log):
    rebuild(driver, output_type=pydantic_ai.ToolOutput(int))
    driver.run(model.script("Go", Say(calls=[("call_1", "final_result", {"response": 4})])), stream)
    assert not results(log)["call_1"].is_error
    assert turn_outcomes(log) == outcomes(log) == ["ok"]


def test_a_pause_for_approval_is_an_interruption(driver, model, log):
    tools = [pydantic_ai.Tool(mul, requires_approval=True)]
    rebuild(driver, tools=tools, output_type=[str, pydantic_ai.DeferredToolRequests])

    async def approve():
        calls = [("call_1", "mul", {"x": 2, "y": 3})]
        paused = await driver.agent.run(model.script("Go", Say(calls=calls), HELLO))
        await driver.agent.run(
            message_history=paused.all_messages(),
            deferred_tool_results=pydantic_ai.DeferredToolResults(approvals={"call_1": True}),
        )

    driver.finish(approve())
    assert outcomes(log) == ["interrupted", "ok"]
    assert [s.event.output for s in log.events if s.kind == "tool.result"][1:] == [6]
    assert len({start.session_id for start in log.of(RunStartContext)}) == 1
    assert_well_formed(log)


@each_manner
@pytest.mark.parametrize("by", ["model", "capability"])
def test_a_fallback_is_another_attempt_of_the_turn(by, stream, driver, model, log):
    big, small = driver.model("big"), driver.model("small")
    if by == "model":
        rebuild(driver, require("pydantic_ai.models.fallback").FallbackModel(big, small))
    else:
        rebuild(driver, big, [require("pydantic_ai.capabilities").ModelFallback(small)])
    driver.run(model.script("Hi", Refuse(500), HELLO), stream)
    (fallback,) = log.of(FallbackContext)
    assert (fallback.from_model, "not now" in fallback.reason) == ("big", True)
    assert (turn_outcomes(log), log.text) == (["ok"], "Hello" if stream else "")


def test_the_capability_given_twice_reports_once(driver, model, host, log):
    driver.finish(
        driver.agent.run(model.script("Hi", HELLO), capabilities=[ObserverCapability(host)])
    )
    assert turn_outcomes(log) == outcomes(log) == ["ok"]


def test_a_limit_that_stops_a_stream_is_the_turns_error(driver, model, host, log):
    rebuild(driver, capabilities=[ObserverCapability(host, stream=True)])
    limits = pydantic_ai.UsageLimits(total_tokens_limit=5)
    with pytest.raises(pydantic_ai.UsageLimitExceeded):
        driver.finish(driver.agent.run(model.script("Hi", HELLO), usage_limits=limits))
    assert turn_outcomes(log) == outcomes(log) == ["UsageLimitExceeded"]


def test_the_output_call_of_run_stream_has_its_result(driver, model, log):
    async def main():
        prompt = model.script("Go", Say(calls=[("call_1", "final_result", {"response": 6})]))
        async with driver.agent.run_stream(prompt, output_type=int) as result:
            return await result.get_output()

    assert driver.finish(main()) == 6
    assert not results(log)["call_1"].is_error
    assert_well_formed(log)


def test_a_refusal_is_the_text_of_the_response(driver, model, log):
    model.queue(
        shared("streams", "openrouter", "refusal_matrix-streaming_azure_routed_refusal-0.sse")
    )
    with pytest.raises(pydantic_ai.exceptions.ContentFilterError):
        driver.run("Hi")
    assert (
        log.of(ResponseContext)[0].text == "I'm very sorry, but I can't assist with this request."
    )


def test_null_arguments_are_an_empty_input_as_in_a_stream(driver, model, log):
    def act() -> str:
        return "done"

    prompt = model.script("Go", Say(calls=[("call_1", "act", None)]), Say(("Done",)))
    capability = require("pyobserver.integrations.pydantic_ai").ObserverCapability(driver.host)
    agent = require("pydantic_ai").Agent("openai:test-model", tools=[act])
    agent.run_sync(prompt, capabilities=[capability])
    assert [seen.event.input for seen in log.events if seen.kind == "tool.received"] == [{}]
