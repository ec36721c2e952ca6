"""`instrument` reports what the adapters would, to programs that use none, and each call once."""

import asyncio
import logging
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyobserver import (
    AttemptResetContext,
    Cancelled,
    ObserverHost,
    RequestContext,
    TurnStartContext,
    UsageContext,
)
from pyobserver.integrations import instrument, observe_client
from pyobserver.integrations.instrumenting.patches import Patches
from pyobserver.testing import EventLog
from tests.integrations.frameworks.checks import (
    assert_well_formed,
    outcomes,
    results,
    turn_outcomes,
    until,
)
from tests.integrations.frameworks.drivers import (
    FRAMEWORKS,
    INTEGRATIONS,
    NAME,
    WIRES,
    Client,
    LangChain,
    mul,
    resource,
    sdk_client,
)
from tests.integrations.frameworks.scripted import Refuse, Say
from tests.model_server import ModelServer
from tests.streams.sdks import MESSAGES, SDKS
from tests.streams.wire import gemini, text_body
from tests.support import require, run_python

each_manner = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def start():
    """`instrument`, removed after the test."""
    handles = []

    def start(host, **options):
        handles.append(instrument(host, **options))
        return handles[-1]

    yield start
    for handle in handles:
        handle.remove()


def other_host():
    host, log = ObserverHost(), EventLog()
    host.register(log)
    return host, log


def with_a_tool(model, tool="mul", **input):
    call = ("call_1", tool, input or {"x": 2, "y": 3})
    return model.script("Multiply", Say(("Wait.",), [call]), Say(("It is ", "6.")))


def ask(client, prompt, wire="chat"):
    api, arguments = resource(client, wire, prompt)
    return api.create(**arguments)


@each_manner
@pytest.mark.parametrize(("driver", "wire"), WIRES)
def test_the_events_are_those_of_the_adapter(driver, wire, stream, model, host, log, start):
    own, expected = other_host()
    driver(own, wire).run(with_a_tool(model), stream)
    sent = [request.json for request in model.requests]
    made_before = driver(None, wire)
    start(host)
    if driver is Client:
        with host.run():
            made_before.run(with_a_tool(model), stream)
    else:
        made_before.run(with_a_tool(model), stream)
    assert (log.kinds, log.text) == (expected.kinds, expected.text)
    assert len(log.of(UsageContext)) == 2
    assert [request.json for request in model.requests[2:]] == sent
    assert_well_formed(log)


@each_manner
@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_an_adapter_added_by_hand_counts_once(driver, stream, model, host, log, start):
    start(host)
    start(host)
    by_hand = driver(host)
    observe_client(by_hand.client, host)
    by_hand.run(with_a_tool(model), stream)
    assert (outcomes(log), len(log.of(UsageContext))) == (["ok"], 2)
    assert_well_formed(log)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_a_program_with_a_host_of_its_own_sees_no_change(driver, model, host, log, start):
    def story():
        own, seen = other_host()
        prompt = with_a_tool(model)
        model.scripts[prompt].insert(0, Refuse(500))
        driver(own, retries=1).run(prompt)
        return seen.kinds

    before = story()
    start(host)
    assert story() == before
    assert len(log.of(UsageContext)) == 2
    assert len(log.of(AttemptResetContext)) == (driver is not LangChain)
    assert_well_formed(log)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_two_hosts_each_count_every_call(driver, model, host, log, start):
    second, seen = other_host()
    start(host)
    start(second)
    driver(None).run(with_a_tool(model))
    assert (len(log.of(UsageContext)), len(seen.of(UsageContext))) == (2, 2)


@each_manner
@pytest.mark.parametrize("driver", FRAMEWORKS)
def test_a_clients_call_inside_a_tool_counts(driver, stream, model, host, log, start):
    async def consult(question: str) -> str:
        """Ask another model."""
        async with sdk_client("chat") as client:
            return (await ask(client, question)).choices[0].message.content

    start(host)
    model.script("Inner", Say(("Six",)))
    prompt = with_a_tool(model, "consult", question="Inner")
    driver(None, tools=[consult]).run(prompt, stream)
    assert results(log)["call_1"].output == "Six"
    assert [turn.query for turn in log.of(TurnStartContext)] == ["Multiply", "Inner", ""]
    assert len(log.of(UsageContext)) == 3
    assert_well_formed(log)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_requests_are_reported_on_demand(driver, model, host, log, start):
    start(host, requests=True)
    driver(None).run(model.script("Hi", Say(("Hello",))))
    [request] = log.of(RequestContext)
    assert (request.model, "Hi" in str(request.messages)) == (NAME, True)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_after_remove_nothing_is_reported(driver, model, host, log, start):
    handle = start(host)
    made_meanwhile = driver(None)
    handle.remove()
    handle.remove()
    made_meanwhile.run(with_a_tool(model))
    assert (log.events, len(model.requests)) == ([], 2)


@pytest.mark.parametrize("driver", INTEGRATIONS)
def test_a_cancelled_run_stops_its_stream(driver, model, start):
    host, log = other_host()  # LangChain logs the cancellation, which would fail the fixture

    async def cancel_half_way():
        with host.run() as run:
            work = asyncio.ensure_future(plain(model.script("Slow", Say(("Hm",), stall=True))))
            await until(lambda: log.text)
            run.cancel_token.cancel()
            await work

    start(host)
    plain = driver(None)
    with pytest.raises(Cancelled):
        plain.finish(cancel_half_way())
    assert set(outcomes(log)) == {"cancelled"}
    assert_well_formed(log)


def test_the_last_remove_puts_everything_back(host, start):
    kind, finders = require("openai._base_client").SyncAPIClient, list(sys.meta_path)
    original = kind.request
    first, second = start(host), start(host)
    first.remove()
    assert kind.request is not original
    second.remove()
    assert (kind.request, sys.meta_path) == (original, finders)


def test_threads_are_observed(model, host, log, start):
    prompts = [model.script(f"Number {n}", Say((str(n),))) for n in range(8)]
    with sdk_client("chat", sync=True) as client, ThreadPoolExecutor(4) as pool:
        start(host)
        list(pool.map(lambda prompt: ask(client, prompt), prompts))
    assert sorted(turn.query for turn in log.of(TurnStartContext)) == prompts
    assert_well_formed(log)


def test_a_clients_call_between_the_chunks_of_a_langchain_stream_counts(model, host, log, start):
    chat = require("langchain_openai").ChatOpenAI(model=NAME)
    start(host)
    with sdk_client("chat", sync=True) as client:
        for chunk in chat.stream(model.script("Outer", Say(("a", "b")))):
            if chunk.content == "a":
                ask(client, model.script("Inner", Say(("c",))))
    assert [turn.query for turn in log.of(TurnStartContext)] == ["Outer", "Inner"]


def test_a_langchain_model_that_asks_in_another_thread_counts_once(model, host, log, start):
    class Own(require("langchain_core.language_models").SimpleChatModel):
        _llm_type = "own"

        def _call(self, messages, *args, **kwargs):
            with sdk_client("chat", sync=True) as client:
                return ask(client, messages[-1].content).choices[0].message.content

    start(host)
    assert asyncio.run(Own().ainvoke(model.script("Hi", Say(("Hello",))))).content == "Hello"
    assert turn_outcomes(log) == ["ok"]


def test_a_graph_that_stops_before_a_node_is_interrupted(model, host, log, start):
    agent = require("langchain.agents").create_agent(
        require("langchain_openai").ChatOpenAI(model=NAME),
        [mul],
        checkpointer=require("langgraph.checkpoint.memory").InMemorySaver(),
        interrupt_before=["tools"],
    )
    start(host)
    agent.invoke({"messages": [with_a_tool(model)]}, {"configurable": {"thread_id": "t"}})
    assert outcomes(log) == ["interrupted"]


def test_it_imports_nothing_and_patches_what_is_imported_later(model):
    code = """
        from pyobserver import ObserverHost
        from pyobserver.integrations import instrument
        from pyobserver.testing import EventLog
        import importlib.util, sys

        host, log = ObserverHost(), EventLog()
        host.register(log)
        before = set(sys.modules)
        instrument(host)
        assert importlib.util.find_spec("openai").origin
        assert {name for name in set(sys.modules) - before if "pyobserver" not in name} == set()

        import agents, pydantic_ai
        agents.Runner.run_sync(agents.Agent(name="a", model="m"), "Hi")
        tutor = pydantic_ai.Agent("openai:m")
        tutor.run_sync("Hi")
        print(tutor.name, type(sys.modules["agents.run"].__loader__).__name__, *log.kinds)
    """
    require("agents"), require("pydantic_ai")
    model.script("Hi", Say(("a",)), Say(("b",)))
    name, loader, *kinds = run_python(code, timeout=110).stdout.split()
    assert (name, loader) == ("tutor", "SourceFileLoader")
    assert [Counter(kinds)[kind] for kind in ("run.end", "usage")] == [2, 2]


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(
    ("sdk", "format", "options"),
    [
        ("gemini", "gemini", {}),
        ("litellm", "litellm", {}),
        ("litellm", "anthropic", {"model": "anthropic/m"}),
    ],
)
def test_litellm_and_genai_streams_count_once(
    sdk, format, options, is_async, server, host, log, start
):
    async def read(api):
        return [item async for item in await api.stream()]

    start(host, requests=True)
    api = SDKS[sdk](server.url, is_async=is_async, **options)
    server.queue(text_body(format, ["a", "b"]))
    assert asyncio.run(read(api)) if is_async else list(api.stream())
    assert (log.text, outcomes(log), len(log.of(UsageContext))) == ("ab", ["ok"], 1)
    assert [turn.query for turn in log.of(TurnStartContext)] == ["Hello"]
    [request] = log.of(RequestContext)
    assert "Hello" in str(request.messages)
    assert "test" not in str(request.params)
    assert_well_formed(log)


@pytest.mark.parametrize("sdk", ["gemini", "litellm"])
def test_a_stream_that_is_dropped_or_refused_ends_its_run(sdk, server, host, log, start):
    start(host)
    api = SDKS[sdk](server.url)
    server.queue(text_body(sdk, ["a", "b"]))
    for _ in api.stream():
        break
    with pytest.raises(Exception, match="queued no reply") as refusal:
        api.create()
    assert outcomes(log) == ["cancelled", refusal.type.__name__]
    assert_well_formed(log)


@pytest.mark.parametrize("sdk", ["gemini", "litellm"])
def test_a_cancelled_run_stops_waiting_for_a_whole_reply(sdk, server, host, log, start):
    async def cancel_half_way():
        with host.run() as run:
            work = asyncio.ensure_future(SDKS[sdk](server.url, is_async=True).create())
            await until(reply.paused.is_set)
            run.cancel_token.cancel()
            await work

    start(host)
    reply = server.queue("{}", pause_after=0)
    with pytest.raises(Cancelled):
        asyncio.run(cancel_half_way())
    assert turn_outcomes(log) == ["cancelled"]


def test_a_whole_reply_of_genai_is_read(server, host, log, start):
    api = SDKS["gemini"](server.url)
    start(host)
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 7}
    server.queue(gemini({"text": "Hi"}, finish="STOP", usageMetadata=usage))
    assert api.create().text == "Hi"
    assert [usage.output_tokens for usage in log.of(UsageContext)] == [7]


@each_manner
def test_litellms_functions_that_were_imported_before_count(
    stream, model, host, log, start, monkeypatch
):
    SDKS["litellm"](model.url)  # keeps it offline
    program = type(sys)("program")
    monkeypatch.setitem(sys.modules, "program", program)
    exec("from litellm import completion as ask, responses", vars(program))
    original = program.ask
    handle = start(host)
    model.script("Hello", Say(("a",)), Say(("b",)))
    options = {"api_base": model.url, "api_key": "test", "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    list(program.ask("anthropic/m", MESSAGES, **options, **usage))
    list(program.responses(model="openai/gpt-5", input="Hello", **options))
    assert (outcomes(log), len(log.of(UsageContext))) == (["ok", "ok"], 2)
    handle.remove()
    assert program.ask is original


def test_a_version_that_cannot_be_patched_is_logged_and_its_client_counts(
    model, log, start, monkeypatch, caplog
):
    host = ObserverHost()
    host.register(log)
    chat = require("langchain_openai").ChatOpenAI(model=NAME)
    monkeypatch.delattr(require("langchain_core.language_models.llms").BaseLLM, "_generate_helper")
    with caplog.at_level(logging.WARNING, "pyobserver"):
        start(host)
    assert chat.invoke(model.script("Hi", Say(("Hello",)))).content == "Hello"
    [message] = caplog.messages
    assert "langchain_core cannot be instrumented" in message
    assert "_generate_helper" in message
    assert len(log.of(UsageContext)) == 1


def test_a_programs_own_package_called_agents_is_left_alone(tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents" / "run.py").write_text("print('mine')")
    (tmp_path / "agents" / "__init__.py").touch()
    code = "import pyobserver as p; p.integrations.instrument(p.ObserverHost()); import agents.run"
    done = run_python(code, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("mine\n", "")


def test_what_is_no_host_is_refused():
    with pytest.raises(TypeError, match="host must be an ObserverHost, not EventLog"):
        instrument(EventLog())


def test_a_patched_stream_is_still_a_generator_function_to_those_who_look(host):
    fakes = require("langchain_core.language_models.fake_chat_models")
    runnable = require("langchain_core.runnables").RunnableLambda
    handle = instrument(host)
    try:
        model = fakes.FakeListChatModel(responses=["hi"])
        assert runnable(model.stream).invoke("x").content == "hi"
        assert asyncio.run(runnable(model.astream).ainvoke("x")).content == "hi"
    finally:
        handle.remove()


def test_a_signal_handlers_exception_is_not_taken_for_an_unknown_version():
    def time_out(*_):
        raise TimeoutError

    patches = Patches("sdk", lambda: ("listener",))
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError), patches.or_give_up():
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert patches.listeners == ("listener",)
