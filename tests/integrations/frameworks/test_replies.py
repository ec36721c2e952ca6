"""Replies that failed, are queued or are billed oddly, as each framework passes them on."""

import contextlib

import pytest

from pyobserver import (
    FallbackContext,
    ResponseContext,
    ToolCallReceivedContext,
    ToolPostContext,
    ToolPreContext,
    UsageContext,
)
from pyobserver.tools import PatternPolicy, ToolGate
from tests.integrations.frameworks.checks import (
    assert_nothing_kept,
    assert_well_formed,
    outcomes,
    turn_outcomes,
)
from tests.integrations.frameworks.drivers import FRAMEWORKS, Agents, LangChain, PydanticAI
from tests.integrations.frameworks.gated import audit
from tests.integrations.frameworks.scripted import Say, anthropic, chat, responses
from tests.model_server import sse
from tests.support import require

each_framework = pytest.mark.parametrize("driver", FRAMEWORKS)
each_manner = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
HELLO = Say(("Hel", "lo"))
MUL = ("call_1", "mul", {"x": 2, "y": 3})
BILL = (20, 7)


def chat_ending(reason, stream, say=HELLO):
    whole, events = chat(say)
    whole["choices"][0]["finish_reason"] = events[-2]["choices"][0]["finish_reason"] = reason
    return sse(*events, done=True) if stream else whole


def responses_ending(status, stream, say=HELLO, **fields):
    whole, events = responses(say)
    whole |= {"status": status, **fields}
    events[-1]["type"] = f"response.{status}"
    return sse(*events) if stream else whole


def chat_counting(counts):
    """A stream whose chunks have these input and output tokens, and which has no other usage."""
    _, events = chat(Say(("a",) * (len(counts) - 2)))
    for event, (read, written) in zip(events[:-1], counts, strict=True):
        event["usage"] = {"prompt_tokens": read, "completion_tokens": written}
        event["usage"]["total_tokens"] = read + written
    return sse(*events[:-1], done=True)


def ends(log):
    return [kind.removeprefix("stream.") for kind in log.kinds if kind.startswith("stream.")]


def bills(log):
    return [(usage.input_tokens, usage.output_tokens) for usage in log.of(UsageContext)]


@each_framework
@each_manner
@pytest.mark.parametrize("reason", ["error", "insufficient_system_resource"])
def test_a_finish_reason_of_failure_fails_the_turn(driver, stream, reason, model, host, log):
    model.queue(chat_ending(reason, stream))
    driver(host, "chat").run("Hi", stream)
    assert (ends(log), turn_outcomes(log), bills(log)) == (["failure"], ["StreamError"], [BILL])
    assert [(one.text, one.stop_reason) for one in log.of(ResponseContext)] == [("Hello", "error")]
    assert_well_formed(log)


@each_framework
def test_the_calls_of_a_failed_reply_are_not_announced(driver, model, host, log):
    model.queue(chat_ending("error", True, Say(calls=[MUL])))
    driver(host, "chat").run(model.script("Hi", HELLO))
    assert (ends(log), log.of(ToolCallReceivedContext)) == (["failure", "success"], [])
    assert_well_formed(log)


@each_framework
@each_manner
@pytest.mark.parametrize("error", [None, {"code": "invalid_prompt", "message": "no"}])
def test_a_failed_response_keeps_its_usage(driver, stream, error, model, host, log):
    model.queue(responses_ending("failed", stream, error=error))
    with contextlib.suppress(Exception):  # some frameworks raise, and some go on
        driver(host).run("Hi", stream)
    assert (ends(log), bills(log)) == (["failure"], [BILL])
    assert turn_outcomes(log) != ["ok"]
    assert_well_formed(log)


@each_framework
def test_a_response_that_the_provider_cancelled_is_no_success(driver, model, host, log):
    model.queue(responses_ending("cancelled", False))
    with contextlib.suppress(Exception):
        driver(host).run("Hi", stream=False)
    assert (ends(log), bills(log)) == (["failure"], [BILL])


@each_framework
@each_manner
@pytest.mark.parametrize("reason", ["max_output_tokens", "content_filter"])
def test_a_stop_at_a_limit_or_a_filter_is_no_failure(driver, stream, reason, model, host, log):
    model.queue(responses_ending("incomplete", stream, incomplete_details={"reason": reason}))
    with contextlib.suppress(Exception):
        driver(host).run("Hi", stream)
    assert (ends(log), bills(log)) == (["success"], [BILL])
    assert [one.stop_reason for one in log.of(ResponseContext)] == [reason]
    assert_well_formed(log)


@pytest.mark.parametrize("driver", [LangChain, PydanticAI])
def test_anthropics_word_for_a_failure_is_known_too(driver, model, host, log):
    model.queue(anthropic(HELLO)[0] | {"stop_reason": "schema_enforcement_failed"})
    driver(host, "anthropic").run(model.script("Hi", HELLO), stream=False)
    assert (ends(log)[0], bills(log)[0]) == ("failure", BILL)


@each_framework
@pytest.mark.parametrize(
    "counts",
    [[(30, 0), (30, 1), (30, 3), (30, 4)], [(0, 0), (0, 0), (30, 4), (30, 4)]],
    ids=["running", "repeated"],
)
def test_totals_in_several_chunks_count_once(driver, counts, model, host, log):
    model.queue(chat_counting(counts))
    driver(host, "chat").run("Hi")
    assert bills(log) == [(30, 4)]
    assert_nothing_kept(host)


@pytest.mark.parametrize("driver", [LangChain, PydanticAI])
def test_increments_add_up(driver, model, host, log):
    model.queue(chat_counting([(30, 1), (0, 1), (0, 1), (0, 1)]))
    driver(host, "chat").run("Hi")
    assert bills(log) == [(30, 4)]


@pytest.mark.parametrize("driver", [LangChain, Agents])
@each_manner
def test_reasoning_that_is_only_in_the_total_is_output(driver, stream, model, host, log):
    model.queue(chat_ending("stop", stream, Say(("Hi",), billing={"total_tokens": 30})))
    driver(host, "chat").run("Hi", stream)
    assert bills(log) == [(20, 10)]


@pytest.mark.parametrize("driver", [LangChain, PydanticAI])
def test_an_advisor_has_a_bill_of_its_own(driver, model, host, log):
    whole, _ = anthropic(HELLO)
    advice = {"type": "advisor_message", "model": "wise", "input_tokens": 400, "output_tokens": 70}
    advice |= {"cache_read_input_tokens": 5, "cache_creation_input_tokens": 0}
    whole["usage"]["iterations"] = [whole["usage"] | {"type": "message"}, advice]
    model.queue(whole)
    driver(host, "anthropic").run("Hi", stream=False)
    assert bills(log) == [BILL, (405, 70)]


@each_framework
def test_a_stream_with_no_finish_reason_but_done_is_a_success(driver, model, host, log):
    model.queue(chat_ending(None, True))
    driver(host, "chat").run("Hi")
    assert (ends(log), bills(log)) == (["success"], [BILL])


@each_framework
def test_a_stream_that_drops_keeps_the_totals_so_far(driver, model, host, log):
    model.queue(chat_counting([(30, 0), (30, 1), (30, 2), (30, 3), (30, 4)]), drop_after=3)
    with pytest.raises(Exception, match=r"(?i)peer closed|connection"):
        driver(host, "chat").run("Hi")
    assert (ends(log), bills(log)) == (["failure"], [(30, 2)])


def call_in_a_namespace(driver, stream, model, host, **options):
    whole, events = responses(Say(calls=[MUL]))
    for item in (*whole["output"], *(event["item"] for event in events if "item" in event)):
        item["namespace"] = "sums"
    model.queue(sse(*events) if stream else whole)
    agent = driver(host, options=options)
    if driver is Agents:
        group = require("agents").tool_namespace
        agent.agent.tools = group(name="sums", description="Sums.", tools=agent.agent.tools)
        agent.agent.tools.append(require("agents").ToolSearchTool())
    agent.run(model.script("Hi", HELLO), stream)


@pytest.mark.parametrize("driver", [Agents, PydanticAI])
def test_a_policy_knows_a_tool_in_a_namespace_by_its_own_name(driver, model, host, log):
    call_in_a_namespace(driver, False, model, host, gate=ToolGate(PatternPolicy(deny="mul")))
    [call] = audit(log)
    assert (call.outcome, [one.tool for one in call.decisions]) == ("refused", ["mul"])


@each_framework
@each_manner
def test_a_call_has_its_namespace_in_every_event(driver, stream, model, host, log):
    call_in_a_namespace(driver, stream, model, host)
    for kind in (ToolCallReceivedContext, ToolPreContext, ToolPostContext):
        assert [(one.call_id, one.tool) for one in log.of(kind)] == [("call_1", "sums.mul")]
    assert not log.of(ToolPostContext)[0].is_error


@each_framework
def test_a_tool_that_the_server_ran_is_not_announced(driver, model, host, log):
    whole, _ = responses(HELLO)
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    whole["output"].insert(0, search | {"action": {"type": "search", "query": "tides"}})
    model.queue(whole)
    driver(host).run("Hi", stream=False)
    assert (log.of(ToolCallReceivedContext), turn_outcomes(log)) == ([], ["ok"])


@pytest.mark.parametrize("version", ["responses/v1", "v1"])
def test_langchain_announces_what_the_client_must_run_whatever_it_lists(version, model, host, log):
    whole, _ = responses(Say(calls=[MUL]))
    whole["output"][0]["namespace"] = "sums"
    whole["output"] += [
        {"type": "custom_tool_call", "id": "c", "call_id": "xs_call_1", "name": "x_keyword_search"}
        | {"input": "fog", "status": "completed"},
        {"type": "computer_call", "id": "d", "call_id": "call_2", "action": {"type": "screenshot"}}
        | {"pending_safety_checks": [], "status": "completed"},
    ]
    model.queue(whole)
    driver = LangChain(host)
    driver.model(output_version=version).invoke("Hi", driver.config)
    assert [one.tool for one in log.of(ToolCallReceivedContext)] == ["sums.mul", "computer"]


def queued():
    return responses_ending("queued", False, Say(), background=True, usage=None)


def test_a_reply_that_langchain_leaves_queued_is_neither_success_nor_failure(model, host, log):
    model.queue(queued())
    driver = LangChain(host)
    driver.model().invoke("Hi", driver.config, background=True)
    assert log.kinds == ["run.start", "turn.start", "turn.end", "run.end"]
    assert turn_outcomes(log) == outcomes(log) == ["queued"]


def test_pydantic_ais_polls_for_a_queued_reply_are_one_call(model, host, log):
    for reply in (queued(), queued() | {"status": "in_progress"}, responses(HELLO)[0]):
        model.queue(reply)
    driver = PydanticAI(host)
    driver.agent.model.continuation_delay = lambda response: 0.001
    driver.finish(driver.agent.run("Hi", model_settings={"openai_background": True}))
    assert [request.method for request in model.requests] == ["POST", "GET", "GET"]
    assert (ends(log), turn_outcomes(log), bills(log)) == (["success"], ["ok"], [BILL])


def test_a_run_that_returns_a_pending_reply_has_paused(model, host, log):
    model.queue(queued())
    driver, kinds = PydanticAI(host), [str, require("pydantic_ai.output").PendingModelResponse]
    settings = {"openai_background": True}
    driver.finish(driver.agent.run("Hi", output_type=kinds, model_settings=settings))
    assert (ends(log), turn_outcomes(log), outcomes(log)) == ([], ["queued"], ["interrupted"])


def test_a_queued_reply_is_no_success_of_the_agents_sdk(model, host, log):
    model.queue(queued())
    Agents(host).run(model.script("Hi", HELLO), stream=False)
    assert log.kinds[1:3] == ["turn.start", "turn.end"]
    assert turn_outcomes(log)[0] == "queued"


def test_a_bare_langchain_call_that_fails_fails_its_run_though_it_says_so_twice(model, host, log):
    _, events = chat(HELLO)
    events[-2]["choices"][0]["finish_reason"] = "error"
    model.queue(sse(*events[:-1], *events[-2:], done=True))
    driver = LangChain(host, "chat")
    list(driver.model().stream("Hi", driver.config))
    assert (turn_outcomes(log), outcomes(log)) == (["StreamError"], ["StreamError"])


def test_langchains_structured_output_that_is_cut_at_the_limit_is_billed(model, host, log):
    class Port(require("pydantic").BaseModel):
        name: str

    model.queue(chat_ending("length", False, Say(('{"na',))))
    driver = LangChain(host, "chat")
    with pytest.raises(require("openai").LengthFinishReasonError):
        driver.model().with_structured_output(Port).invoke("Hi", driver.config)
    assert [one.stop_reason for one in log.of(ResponseContext)] == ["length"]
    assert (bills(log), turn_outcomes(log)) == ([BILL], ["LengthFinishReasonError"])


def test_totals_count_once_under_langchains_newest_event_stream(model, host, log):
    model.queue(chat_counting([(30, 0), (30, 1), (30, 3), (30, 4)]))
    driver = LangChain(host, "chat")
    list(driver.model().stream_events("Hi", driver.config, version="v3"))
    assert bills(log) == [(30, 4)]


def test_each_attempt_that_the_agents_sdk_retries_is_billed_once(model, host, log):
    agents, driver = require("agents"), Agents(host)
    decision = agents.RetryDecision(retry=True, delay=0, approve_unsafe_replay=True)
    driver.agent.model_settings = agents.ModelSettings(
        retry=agents.ModelRetrySettings(max_retries=1, policy=lambda context: decision)
    )
    model.queue(responses_ending("failed", False))
    driver.run(model.script("Hi", HELLO), stream=False)
    assert (ends(log), bills(log)) == (["failure", "success"], [BILL, BILL])
    assert (log.kinds.count("attempt.reset"), turn_outcomes(log)) == (1, ["ok"])


def test_a_guardrails_own_request_is_no_attempt_of_the_agents_call(model, host, log):
    agents, driver = require("agents"), Agents(host, "chat")

    @agents.input_guardrail
    async def check(context, agent, input):
        settings, tracing = agents.ModelSettings(), agents.ModelTracing.DISABLED
        await agent.model.get_response(None, "Safe?", settings, [], None, [], tracing)
        return agents.GuardrailFunctionOutput(None, False)

    driver.agent.input_guardrails = [check]
    model.script("Safe?", HELLO)
    driver.run(model.script("Hi", HELLO), stream=False)
    assert (len(model.requests), ends(log)) == (2, ["success"])


@pytest.mark.parametrize("last", ["rejected", "raises"])
def test_replies_that_a_fallback_rejected_are_billed_though_none_is_taken(last, model, host, log):
    ai = require("pydantic_ai")
    function_model = require("pydantic_ai.models.function").FunctionModel

    def answering(name, *counts):
        def answer(*_):
            if name == "raises":
                raise KeyError(name)
            usage = ai.RequestUsage(input_tokens=counts[0], output_tokens=counts[1])
            return ai.ModelResponse([ai.TextPart("No idea.")], usage=usage)

        return function_model(answer, model_name=name)

    def reject(response):
        return True

    reject.__annotations__["response"] = ai.ModelResponse
    both = require("pydantic_ai.models.fallback").FallbackModel(
        answering("small", 11, 2), answering(last, 13, 3), fallback_on=reject
    )
    driver = PydanticAI(host)
    with pytest.raises((ai.exceptions.FallbackExceptionGroup, KeyError)):
        driver.finish(driver.agent.run("Hi", model=both))
    billed = [("small", 11, 2), ("rejected", 13, 3)][: 2 if last == "rejected" else 1]
    assert [(u.model, u.input_tokens, u.output_tokens) for u in log.of(UsageContext)] == billed
    assert [(one.from_model, one.to_model) for one in log.of(FallbackContext)] == [("small", last)]
    assert (ends(log), len(turn_outcomes(log))) == (["failure", "failure"], 1)


def test_totals_count_once_behind_a_fallback_model(model, host, log):
    model.queue(chat_counting([(30, 0), (30, 1), (30, 3), (30, 4)]))
    driver = PydanticAI(host, "chat")
    fallback = require("pydantic_ai.models.fallback").FallbackModel
    driver.agent.model = fallback(driver.model(), driver.model("spare"))
    driver.run("Hi")
    assert bills(log) == [(30, 4)]


def test_a_stream_that_ends_early_is_a_failure_and_no_cancellation(model, host, log):
    model.queue(sse(*responses(HELLO)[1][:-1]))
    with contextlib.suppress(Exception):
        PydanticAI(host).run("Hi")
    assert log.of(ResponseContext)[0].stop_reason == "error"
