import asyncio
import inspect

import pytest

from pyobserver import PartialResult, Progress, ToolCall
from pyobserver.effects import Cassette, Replayer, ReplayMismatch, recorded
from pyobserver.tools import Allow, ToolContext, ToolGate


def search(ctx, query):
    ctx.emit_progress("searching")
    ctx.emit_partial_result(ctx.call_id, "half", True)
    ctx.session_store.append("ran")
    return {"a": [b"\xff"]}[query]


async def async_search(ctx, query):
    return search(ctx, query)


def through_gate(tool, call_id, input):
    """The result, what the user was shown, and whether the body ran."""
    shown, ran = [], []
    gate, call = ToolGate(lambda call: Allow()), ToolCall(call_id, "search", input)
    ctx = ToolContext("s", user_event_tx=shown.append, session_store=ran)
    if inspect.iscoroutinefunction(tool):
        result = asyncio.run(gate.arun(tool, call, ctx))
    else:
        result = gate.run(tool, call, ctx)
    return (result.output, result.is_error), shown, bool(ran)


@pytest.mark.parametrize("query", ["a", "missing"])
@pytest.mark.parametrize("tool", [search, async_search])
def test_under_the_gate_a_replayed_tool_does_not_run(recording, reloaded, tool, query):
    live, _, ran = through_gate(recorded(recording)(tool), "c1", {"query": query})
    assert (live[1], ran) == (query == "missing", True)
    replaying = recorded(Replayer(reloaded(recording)))(tool)
    shown = [Progress("searching"), PartialResult("c2", "half", True)]
    assert through_gate(replaying, "c2", {"query": query}) == (live, shown, False)


def test_one_tool_called_with_two_huge_integers_has_a_record_for_each(recording, reloaded):
    live = recorded(recording, name="parity")(lambda n: n % 2)
    assert [live(2**70), live(2**70 + 1)] == [0, 1]
    replaying = recorded(Replayer(reloaded(recording)), name="parity")(lambda n: None)
    assert [replaying(n=2**70 + 1), replaying(n=2**70)] == [1, 0]


def test_self_and_ignored_parameters_are_no_part_of_the_request(recording):
    class Store:
        @recorded(recording, ignore=["token"])
        def get(self, key, token, **options):
            return key

    Store().get("k", "secret", limit=1)
    assert recording.records[0].effect.request == {"name": "get", "input": {"key": "k", "limit": 1}}
    assert list(inspect.signature(Store().get).parameters) == ["key", "token", "options"]


def test_generators_are_recorded_as_streams(tmp_path):
    source = ["a", "b"]

    @recorded
    def lines():
        yield from source

    @recorded()
    async def async_lines():
        for line in source:
            yield line

    async def both():
        return list(lines()) + [line async for line in async_lines()]

    with Cassette(tmp_path / "c.jsonl", record=True):
        asyncio.run(both())
    source.pop()
    with Cassette(tmp_path / "c.jsonl"):
        assert asyncio.run(both()) == ["a", "b", "a", "b"]
    assert asyncio.run(both()) == ["a", "a"]


def test_leaving_a_cassette_raises_a_mismatch_that_the_gate_swallowed(tmp_path):
    with pytest.raises(ReplayMismatch), Cassette(tmp_path / "none.jsonl"):
        (_, is_error), _, ran = through_gate(recorded(search), "c1", {"query": "a"})
    assert (is_error, ran) == (True, False)


def test_a_wrong_source_is_refused_at_once():
    with pytest.raises(TypeError, match="expected a Recording, a Replayer or a Cassette"):
        recorded("run.jsonl")


def test_an_async_tool_behind_a_sync_wrapper_is_told_where_the_decorator_goes(recording):
    tool = recorded(recording, name="search")(lambda query: async_search(None, query))
    with pytest.raises(TypeError, match="directly on the `async def`"):
        tool("a")
