import asyncio

import pytest

from pyobserver import (
    CustomContext,
    FallbackContext,
    ResponseContext,
    RunStartContext,
    UsageContext,
)
from tests.integrations.frameworks.checks import (
    assert_nothing_kept,
    assert_well_formed,
    outcomes,
    results,
    turn_outcomes,
)
from tests.integrations.frameworks.drivers import LangChain, lookup, mul
from tests.integrations.frameworks.scripted import Refuse, Say
from tests.integrations.frameworks.scripted import chat as chat_reply
from tests.support import require

create_agent = require("langchain.agents").create_agent
middleware = require("langchain.agents.middleware")
graphs = require("langgraph.graph")
types = require("langgraph.types")
runnables = require("langchain_core.runnables")
InMemorySaver = require("langgraph.checkpoint.memory").InMemorySaver

HELLO = Say(("Hel", "lo"))
ONE_CALL = Say(calls=[("call_1", "act", {})])


@pytest.fixture
def driver(model, host):
    return LangChain(host, "chat")


def ask(prompt):
    return {"messages": [prompt]}


def test_a_bare_model_call_is_a_run_or_a_turn_of_the_current_one(driver, model, host, log):
    prompt = model.script("Hi", HELLO, HELLO, HELLO)
    chat = driver.model(callbacks=[driver.handler])
    chat.invoke(prompt)
    with host.run():
        chat.invoke(prompt)
        list(chat.stream(prompt))
    assert [seen.turn for seen in log.events if seen.kind == "response"] == [0, 0, 1]
    assert (outcomes(log), log.text) == (["ok", "ok"], "Hello")
    assert_well_formed(log)


def test_a_completion_model_is_observed(driver, log):
    fake = require("langchain_core.language_models").FakeListLLM(responses=["four"])
    fake.invoke("2+2?", driver.config)
    assert log.of(ResponseContext)[0].text == "four"
    assert outcomes(log) == ["ok"]


def test_parallel_branches_have_a_turn_each(driver, model, log):
    model.script("a", Say(("A", "A")))
    model.script("b", Say(("B", "B")))
    chat = driver.model()
    both = runnables.RunnableParallel(a=(lambda _: "a") | chat, b=(lambda _: "b") | chat)
    list(both.stream("", driver.config))
    queries = {seen.turn: seen.event.query for seen in log.events if seen.kind == "turn.start"}
    deltas = [(queries[s.turn], s.event.delta) for s in log.events if s.kind == "text.delta"]
    assert sorted(deltas) == [("a", "A"), ("a", "A"), ("b", "B"), ("b", "B")]
    assert outcomes(log) == ["ok"]
    assert_well_formed(log)


def test_a_retry_voids_the_deltas_of_the_failed_attempt(driver, model, log):
    chat = driver.model(streaming=True).with_retry(wait_exponential_jitter=False)
    chat.invoke(model.script("Hi", Say(("junk",), drop=True), HELLO), driver.config)
    assert (log.text, turn_outcomes(log)) == ("Hello", ["ok"])
    assert log.kinds[3:6] == ["stream.failure", "response", "attempt.reset"]


def test_a_fallback_names_both_models(driver, model, log):
    chat = driver.model("big").with_fallbacks([driver.model("small")])
    chat.invoke(model.script("Hi", Refuse(500), HELLO), driver.config)
    assert [(f.from_model, f.to_model) for f in log.of(FallbackContext)] == [("big", "small")]
    assert turn_outcomes(log) == outcomes(log) == ["ok"]


def test_a_tool_that_is_tried_again_has_one_result(driver, model, log):
    answers = iter([None, None, "at last"])

    def act() -> str:
        """Act."""
        return next(answers).upper()

    retry = middleware.ToolRetryMiddleware(max_retries=2, initial_delay=0)
    agent = create_agent(driver.model(), [act], middleware=[retry])
    agent.invoke(ask(model.script("Go", ONE_CALL, HELLO)), driver.config)
    assert [(r.output, r.is_error) for r in results(log).values()] == [("AT LAST", False)]
    assert_well_formed(log)


def test_a_tool_that_raises_out_of_the_graph_fails_the_run(driver, model, log):
    def act() -> str:
        """Act."""
        raise KeyError("k")

    with pytest.raises(KeyError):
        create_agent(driver.model(), [act]).invoke(ask(model.script("Go", ONE_CALL)), driver.config)
    assert results(log)["call_1"].output == "KeyError: 'k'"
    assert outcomes(log) == ["KeyError"]
    assert_well_formed(log)


def test_an_interrupt_is_no_failure_and_the_resumed_run_finishes_the_call(driver, model, host, log):
    def act() -> str:
        """Act."""
        return types.interrupt("May I?")

    agent = create_agent(driver.model(), [act], checkpointer=InMemorySaver())
    config = driver.config | {"configurable": {"thread_id": "t1"}}
    agent.invoke(ask(model.script("Go", ONE_CALL, HELLO)), config)
    assert turn_outcomes(log) == outcomes(log) == ["interrupted"]
    assert log.events[-1].event.success
    assert_well_formed(log)

    log.reset()
    agent.invoke(types.Command(resume="yes"), config)
    assert [(r.turn, r.output) for r in results(log).values()] == [(None, "yes")]
    assert (outcomes(log), log.of(RunStartContext)[0].session_id) == (["ok"], "t1")
    assert_nothing_kept(host)


def test_a_breakpoint_interrupts_the_run(driver, model, log):
    agent = create_agent(
        driver.model(), [mul], checkpointer=InMemorySaver(), interrupt_before=["tools"]
    )
    prompt = model.script("Go", Say(calls=[("call_1", "mul", {"x": 1, "y": 2})]))
    agent.invoke(ask(prompt), driver.config | {"configurable": {"thread_id": "t1"}})
    assert outcomes(log) == ["interrupted"]


def test_inner_graphs_are_child_runs_and_a_jump_between_them_is_no_error(driver, model, log):
    def act():
        """Hand over."""
        return types.Command(goto="second", graph=types.Command.PARENT)

    graph = graphs.StateGraph(graphs.MessagesState)
    graph.add_node("first", create_agent(driver.model(), [act], name="first"))
    graph.add_node("second", create_agent(driver.model(), [], name="second"))
    graph.add_edge(graphs.START, "first")
    graph.compile(name="team").invoke(ask(model.script("Go", ONE_CALL, HELLO)), driver.config)
    team, *members = log.of(RunStartContext)
    assert [(run.metadata["agent"], run.parent_run_id) for run in members] == [
        ("first", team.run_id),
        ("second", team.run_id),
    ]
    assert outcomes(log) == ["ok"] * 3
    assert not results(log)["call_1"].is_error
    assert_well_formed(log)


def test_a_custom_event_has_the_turn_of_its_tool(driver, model, log):
    def act() -> str:
        """Act."""
        require("langchain_core.callbacks").dispatch_custom_event("step", {"n": 1})
        return "done"

    agent = create_agent(driver.model(), [act])
    agent.invoke(ask(model.script("Go", ONE_CALL, HELLO)), driver.config)
    assert log.of(CustomContext) == [CustomContext("step", {"n": 1}, turn=0)]


def test_a_tool_given_only_the_arguments_still_has_the_providers_id(driver, model, log):
    @require("langchain_core.tools").tool
    def add(x: int) -> int:
        """Add one."""
        return x + 1

    chain = driver.model() | (lambda message: message.tool_calls[0]["args"]) | add
    chain.invoke(model.script("Go", Say(calls=[("call_1", "add", {"x": 1})])), driver.config)
    assert results(log)["call_1"].output == 2


def test_an_id_used_again_in_a_later_turn_gets_its_own_result(driver, model, log):
    turns = [Say(calls=[("call_0", "mul", {"x": x, "y": 2})]) for x in (1, 2)]
    driver.run(model.script("Go", *turns, HELLO))
    found = [(s.turn, s.event.output) for s in log.events if s.kind == "tool.result"]
    assert found == [(0, "2"), (1, "4")]


def test_leaving_a_chains_stream_cancels_its_run(driver, model, host, log):
    chain = driver.model() | require("langchain_core.output_parsers").StrOutputParser()

    async def read_a_little():
        stream = chain.astream(model.script("Hi", Say(("Hel",), stall=True)), driver.config)
        while not await anext(stream):
            pass
        await asyncio.create_task(stream.aclose())

    driver.finish(read_a_little())
    assert turn_outcomes(log) == outcomes(log) == ["cancelled"]
    assert_well_formed(log)
    assert_nothing_kept(host)


@pytest.mark.filterwarnings("ignore:.*(beta|experimental|v3)")
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_deltas_come_once_under_each_version_of_the_event_stream(version, model, host, log):
    driver = LangChain(host, "anthropic")
    prompt = model.script("Hi", Say(("Hel", "lo"), thinking=("Hm",)))

    async def read():
        events = driver.agent.astream_events(ask(prompt), driver.config, version=version)
        async for _ in events if version == "v2" else await events:
            pass

    driver.finish(read())
    assert (log.text, log.kinds.count("thinking.delta")) == ("Hello", 1)
    assert [(r.text, r.thinking) for r in log.of(ResponseContext)] == [("Hello", "Hm")]


def test_a_cached_reply_uses_no_tokens(driver, model, log):
    chat = driver.model(cache=require("langchain_core.caches").InMemoryCache())
    model.script("Hi", HELLO)
    for _ in range(2):
        chat.invoke("Hi", driver.config)
    assert (len(log.of(ResponseContext)), len(log.of(UsageContext))) == (2, 1)


def test_a_turn_waits_for_its_tools_while_another_conversation_calls_a_model(driver, model, log):
    @middleware.after_model
    def judge(state, runtime):
        driver.model().invoke(model.script("Is it safe?", HELLO))

    def act() -> str:
        """Act."""
        return "done"

    agent = create_agent(driver.model(), [act], middleware=[judge])
    agent.invoke(ask(model.script("Go", ONE_CALL, HELLO)), driver.config)
    assert (results(log)["call_1"].turn, results(log)["call_1"].output) == (0, "done")
    assert_well_formed(log)


def test_structured_output_is_no_call_that_a_later_failure_leaves_unfinished(driver, model, log):
    schema = {"title": "act", "type": "object", "properties": {}}
    router = driver.model().with_structured_output(schema, method="function_calling")
    chain = router | (lambda _: model.script("Next", Refuse(400))) | driver.model()
    with pytest.raises(Exception, match="not now") as failure:
        chain.invoke(model.script("Go", ONE_CALL), driver.config)
    assert (turn_outcomes(log), results(log)) == (["ok", failure.typename], {})
    assert_well_formed(log)


@pytest.mark.parametrize(
    "others", [[], [("call_2", "mul", {"x": 2, "y": 3})]], ids=["alone", "two"]
)
def test_a_call_whose_arguments_are_no_json_gets_an_error(others, driver, model, log):
    reply, _ = chat_reply(Say(calls=[("call_1", "mul", {}), *others]))
    reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"x":'
    model.queue(reply)
    driver.run(model.script("Go", HELLO), stream=False)
    assert [result.is_error for _, result in sorted(results(log).items())] == [True] + [
        False for _ in others
    ]
    assert_well_formed(log)


def test_a_tool_that_fails_the_run_fails_its_turn(driver, model, log):
    prompt = model.script("Go", Say(calls=[("call_1", "lookup", {"key": "k"})]))
    with pytest.raises(KeyError):
        driver.finish(create_agent(driver.model(), [lookup]).ainvoke(ask(prompt), driver.config))
    assert results(log)["call_1"].output == "KeyError: 'k'"
    assert turn_outcomes(log) == outcomes(log) == ["KeyError"]
