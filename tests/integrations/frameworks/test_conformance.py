"""Every integration tells the same story as a loop written by hand, but for what the docs list."""

import asyncio
import json
import re
from collections import defaultdict

import pytest

from pyobserver import (
    EventLedgerObserver,
    ObserverHost,
    ResponseContext,
    RunStartContext,
    StreamFailureContext,
    ToolCallReceivedContext,
    UsageContext,
    current_run,
    read_ledger,
)
from tests.integrations.frameworks.checks import (
    assert_nothing_kept,
    assert_well_formed,
    outcomes,
    results,
    turn_outcomes,
    until,
)
from tests.integrations.frameworks.drivers import (
    FRAMEWORKS,
    INTEGRATIONS,
    WIRES,
    Agents,
    ByHand,
    Client,
    LangChain,
    PydanticAI,
)
from tests.integrations.frameworks.scripted import Refuse, Say
from tests.support import ROOT

COLUMNS = [Client, LangChain, Agents, PydanticAI]
each_integration = pytest.mark.parametrize("driver", INTEGRATIONS)
each_framework = pytest.mark.parametrize("driver", FRAMEWORKS)
each_manner = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def supplies(driver, feature):
    """What the table in the docs says."""
    page = (ROOT / "docs" / "integrations.md").read_text(encoding="utf-8")
    row = re.search(rf"^\| {re.escape(feature)}[^|]*\|(.*)\|$", page, re.MULTILINE)[1]
    return {"yes": True, "no": False}[row.split("|")[COLUMNS.index(driver)].strip()]


def two_turns(model, prompt="Compare a and b", slow_ms=50):
    calls = [
        ("call_a", "fetch", {"url": "a", "ms": slow_ms}),
        ("call_b", "fetch", {"url": "b", "ms": 5}),
    ]
    first = Say(("Let me ", "look."), calls, thinking=("Two ", "pages."))
    return model.script(prompt, first, Say((prompt, ": 日本", "🙂")))


def ledger_of(driver, wire, stream, model, host, folder):
    """The rows without times and ids. Calls that run at once may start and end in any order."""
    with EventLedgerObserver(folder) as ledger:
        host.register(ledger)
        driver(host, wire).run(two_turns(model), stream)
        host.unregister(ledger)
    rows = []
    for seen in read_ledger(folder, strict=True):
        data = json.loads(seen.to_json())["data"]
        for name in ("duration_ms", "first_token_ms", "since_sent_ms", "metadata", "session_id"):
            data.pop(name, None)
        rows.append((seen.kind, seen.turn, data))
    places = [n for n, row in enumerate(rows) if row[0] in ("tool.call", "tool.result")]
    ordered = sorted((rows[n] for n in places), key=lambda row: (row[0], row[2]["call_id"]))
    for place, row in zip(places, ordered, strict=True):
        rows[place] = row
    return rows


@each_manner
@pytest.mark.parametrize(("driver", "wire"), WIRES)
def test_one_conversation_gives_one_ledger(driver, wire, stream, model, host, log, tmp_path):
    expected = ledger_of(ByHand, wire, stream, model, ObserverHost(), tmp_path / "by hand")
    if not supplies(driver, "`tool.call` and `tool.result`"):
        expected = [row for row in expected if row[0] not in ("tool.call", "tool.result")]
    observed = ledger_of(driver, wire, stream, model, host, tmp_path / "observed")
    # What the table does not promise may be there all the same, depending on the model's class.
    for kind, _, data in (*expected, *observed):
        if kind == "response" and not supplies(driver, "the provider's `stop_reason`"):
            data["stop_reason"] = None
        if kind == "usage" and not supplies(driver, "a token count of 0"):
            data |= {name: None for name, count in data.items() if count == 0}
        is_named = supplies(driver, "the model that answered")
        if "model" in data and not is_named:
            data["model"] = "test-model"

    assert observed == expected
    assert_well_formed(log)


@each_manner
@each_integration
def test_observing_changes_no_request(driver, stream, model, host):
    for observing in (None, host):
        driver(observing).run(two_turns(model), stream)
    sent = [(request.path, request.headers, request.json) for request in model.requests]
    assert len(sent) == 4
    assert sent[2:] == sent[:2]


@each_integration
def test_100_runs_at_once_keep_their_events_apart_and_nothing_is_kept(driver, model, host, log):
    agent = driver(host, "chat")
    prompts = [two_turns(model, f"question {n}") for n in range(100)]

    async def all_at_once():
        await asyncio.gather(*map(agent, prompts))

    agent.finish(all_at_once())

    assert_well_formed(log)
    asked, told = {}, defaultdict(str)
    for seen in log.events:
        if seen.kind == "turn.start" and seen.turn == 0:
            asked[seen.run_id] = seen.event.query
        elif seen.kind == "text.delta":
            told[seen.run_id, seen.turn] += seen.event.delta
    assert sorted(asked.values()) == sorted(prompts)
    for run_id, prompt in asked.items():
        assert (told[run_id, 0], told[run_id, 1]) == ("Let me look.", f"{prompt}: 日本🙂")
    assert outcomes(log) == ["ok"] * 100
    assert not any(start.parent_run_id for start in log.of(RunStartContext))
    assert_nothing_kept(host)


@each_integration
def test_a_cancelled_stream_says_so_once_at_each_level(driver, model, host, log):
    agent = driver(host, "chat")

    async def cancel_after_three_deltas():
        task = asyncio.create_task(agent(model.script("Count", Say(("1", "2", "3"), stall=True))))
        await until(lambda: log.text == "123")
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await until(lambda: "run.end" in log.kinds)

    agent.finish(cancel_after_three_deltas())

    assert [(r.text, r.stop_reason) for r in log.of(ResponseContext)] == [("123", "cancelled")]
    assert (turn_outcomes(log), outcomes(log)) == (["cancelled"], ["cancelled"])
    assert not log.of(UsageContext)
    assert_well_formed(log)
    assert_nothing_kept(host)


@each_manner
@each_integration
def test_a_refused_request_fails_the_turn_and_the_run(driver, stream, model, host, log):
    with pytest.raises(Exception, match="not now") as raised:
        driver(host).run(model.script("Hello", Refuse(400)), stream)
    assert log.kinds[2:] == ["stream.failure", "response", "turn.end", "run.end"]
    assert "not now" in log.of(StreamFailureContext)[0].error
    assert turn_outcomes(log) == outcomes(log) == [raised.type.__name__]


@each_integration
def test_a_broken_stream_keeps_the_text_so_far(driver, model, host, log):
    with pytest.raises(Exception, match=r"(?i)connection"):
        driver(host, "chat").run(model.script("Count", Say(("1", "2"), drop=True)))
    assert [(r.text, r.stop_reason) for r in log.of(ResponseContext)] == [("12", "error")]
    assert outcomes(log)[0] not in ("ok", "cancelled")
    assert_well_formed(log)
    assert_nothing_kept(host)


@each_integration
def test_retries_inside_the_http_client_show_as_the_docs_say(driver, model, host, log):
    driver(host, retries=1).run(model.script("Hello", Refuse(500), Say(("Hi",))))
    assert len(model.requests) == 2
    assert ("attempt.reset" in log.kinds) == supplies(driver, "retries inside the HTTP client")
    assert turn_outcomes(log) == ["ok"]


@each_manner
@each_framework
def test_every_announced_call_gets_one_result(driver, stream, model, host, log):
    calls = [("call_1", "mul", {"x": "7"}), ("call_2", "mul", {"x": 2**70, "y": 1})]
    driver(host).run(model.script("Multiply", Say(calls=calls), Say(("Sorry",))), stream)
    by_id = results(log)
    assert sorted(by_id) == [call.call_id for call in log.of(ToolCallReceivedContext)]
    assert by_id["call_1"].is_error
    assert re.search(r"ValidationError|Invalid JSON input", by_id["call_1"].output)
    assert (str(by_id["call_2"].output), by_id["call_2"].is_error) == (str(2**70), False)
    assert outcomes(log) == ["ok"]
    assert_well_formed(log)


@each_framework
def test_a_call_to_a_missing_tool_gets_an_error_result(driver, model, host, log):
    prompt = model.script("Fly", Say(calls=[("call_1", "fly", {})]), Say(("Sorry",)))
    try:
        driver(host).run(prompt, stream=False)
    except Exception:
        assert driver is Agents  # which gives up
    assert results(log)["call_1"].is_error
    assert_well_formed(log)


@each_manner
@each_framework
def test_an_exception_hidden_from_the_model_is_still_an_error(driver, stream, model, host, log):
    calls = [("call_1", "lookup", {"key": "k"})]
    driver(host).run(model.script("Look", Say(calls=calls), Say(("Sorry",))), stream)
    result = results(log)["call_1"]
    assert (result.is_error, result.output, result.turn) == (True, "KeyError: 'k'", 0)
    assert b"KeyError" not in model.requests[1].body
    assert outcomes(log) == ["ok"]


@each_framework
def test_calls_that_overlap_each_have_their_own_duration(driver, model, host, log):
    async def fetch(url: str, ms: int) -> str:
        """Fetch a page."""
        if url == "a":
            await until(lambda: "tool.result" in log.kinds)
        await asyncio.sleep(ms / 1000)
        return url

    driver(host, tools=[fetch]).run(two_turns(model))
    by_id = results(log)
    assert [(id, result.output) for id, result in by_id.items()] == [
        ("call_b", "b"),
        ("call_a", "a"),
    ]
    assert by_id["call_a"].duration_ms >= 50
    assert 5 <= by_id["call_b"].duration_ms < by_id["call_a"].duration_ms


@each_framework
def test_cancelling_during_a_tool_ends_the_call(driver, model, host, log):
    agent = driver(host)

    async def cancel_the_slow_call():
        task = asyncio.create_task(agent(two_turns(model, slow_ms=60_000), stream=False))
        await until(lambda: "tool.result" in log.kinds)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    agent.finish(cancel_the_slow_call())
    assert {id: r.is_error for id, r in results(log).items()} == {"call_a": True, "call_b": False}
    assert (turn_outcomes(log), outcomes(log)) == (["cancelled"], ["cancelled"])
    assert_well_formed(log)
    assert_nothing_kept(host)


@each_framework
def test_a_sub_agent_is_a_child_run_with_its_own_deltas(driver, model, host, log):
    inner, current = driver(host), []

    async def delegate(task: str) -> str:
        """Ask a sub-agent."""
        current.append(current_run())
        await inner(task)
        return "done"

    model.script("Research", Say(("in", "ner")))
    calls = [("call_1", "delegate", {"task": "Research"})]
    prompt = model.script("Lead", Say(calls=calls), Say(("outer",)))
    driver(host, tools=[delegate]).run(prompt)

    parent, child = log.of(RunStartContext)
    assert (parent.parent_run_id, child.parent_run_id) == (None, parent.run_id)
    deltas = [(seen.run_id, seen.event.delta) for seen in log.events if seen.kind == "text.delta"]
    assert deltas == [(child.run_id, "in"), (child.run_id, "ner"), (parent.run_id, "outer")]
    assert log.kinds.index("run.end") < log.kinds.index("tool.result")
    is_current = current[0] is not None and current[0].id == parent.run_id
    assert is_current == supplies(driver, "`current_run()` inside a tool")
    assert_well_formed(log)


@each_framework
def test_a_run_inside_the_callers_run_is_its_child_and_leaves_it_current(driver, model, host, log):
    agent = driver(host)

    async def inside():
        with host.run(session_id="s1") as outer:
            await agent(model.script("Hello", Say(("Hi",))))
            assert current_run() is outer

    agent.finish(inside())
    outer, inner = log.of(RunStartContext)
    assert (inner.parent_run_id, inner.session_id) == (outer.run_id, "s1")
    assert_well_formed(log)
