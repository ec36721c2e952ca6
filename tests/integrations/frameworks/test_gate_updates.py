"""A no holds in LangGraph after `update_state` has dropped the pause that it answers."""

import asyncio

import pytest

from pyobserver.tools import Allow, Ask
from tests.integrations.frameworks.gated import audit
from tests.integrations.frameworks.pausing import Graph, Rules, paying
from tests.support import require

THREAD = {"configurable": {"thread_id": "t1"}}


@pytest.fixture
def rules():
    return Rules(Ask("team"))


@pytest.fixture(params=["sync", "async"])
def nested(host, rules, request):
    """Makes a gated `ToolNode` that is `depth` subgraphs down, behind a node `plan`."""

    def make(depth, plan=lambda state: {}):
        graphs = require("langgraph.graph")
        made = Graph(host, rules.pay, rules.gate, is_async=request.param == "async")
        node, saver = made.node, made.graph.checkpointer
        for level in range(depth, -1, -1):
            graph = graphs.StateGraph(graphs.MessagesState).add_edge(graphs.START, "plan")
            graph.add_sequence([("plan", plan if level == depth else lambda _: {}), ("act", node)])
            node = graph.compile(None if level else saver)
        made.graph = node
        return made

    return make


def update(graph, level=0, values=None, as_node="plan"):
    state = graph.graph.get_state(THREAD, subgraphs=True)
    for _ in range(level):
        state = state.tasks[0].state
    return graph.graph.update_state(state.config, values or {"messages": []}, as_node)


def verdicts(log, call_id):
    *_, last = (call for call in audit(log) if call.call_id == call_id)
    return [str(decision.verdict) for decision in last.decisions]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(("depth", "level"), [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)])
def test_a_no_holds_whichever_graph_was_updated(nested, log, rules, depth, level, by_id):
    graph = nested(depth)
    pause, rules.ruling = graph.go(paying(1, id="c")), Allow()
    update(graph, level, paying(2, id="c"))
    no = {"approved": False, "by": "ada", "reason": "too dear"}
    assert graph.resume({pause.id: no} if by_id else no) is None
    (decision,) = audit(log)[-1].decisions
    assert (decision.verdict, decision.decided_by, rules.ran) == ("rejected", "ada", [])
    assert "too dear" in decision.reason


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("as_nodes", ["plan plan", "__start__", "__input__", "__copy__"])
def test_a_no_holds_after_each_kind_of_update(nested, log, rules, depth, as_nodes):
    graph = nested(depth)
    pause, rules.ruling = graph.go(paying(1)), Allow()
    for as_node in as_nodes.split():
        update(graph, as_node=as_node)
    graph.resume({pause.id: False})
    assert (rules.ran, verdicts(log, "c1")) == ([], ["rejected"])


@pytest.mark.parametrize("level", [0, 1])
def test_a_no_holds_in_a_run_that_names_the_updates_checkpoint(nested, log, rules, level):
    graph = nested(1)
    pause, rules.ruling = graph.go(paying(1)), Allow()
    graph.config |= update(graph, level)
    graph.resume({pause.id: False})
    assert (rules.ran, verdicts(log, "c1")) == ([], ["rejected"])


@pytest.mark.parametrize("no", ["no", {"decisions": [{"type": "reject"}]}])
def test_all_that_is_no_yes_rejects_after_an_update(nested, log, rules, no):
    graph = nested(0)
    graph.go(paying(1))
    rules.ruling = Allow()
    update(graph)
    graph.resume(no)
    assert (rules.ran, verdicts(log, "c1")) == ([], ["rejected"])


def test_a_no_holds_when_a_restarted_subgraph_makes_the_call_under_a_new_id(nested, log, rules):
    replies = [paying(1, id="old"), paying(1, 2)]
    graph = nested(1, plan=lambda _: replies.pop(0))
    pause, rules.ruling = graph.go({"messages": ["Pay."]}), Allow()
    update(graph)
    graph.resume({pause.id: False})
    assert (rules.ran, verdicts(log, "c1")) == ([2], ["rejected"])


@pytest.mark.parametrize(("depth", "level"), [(0, 0), (1, 0), (1, 1), (2, 0)])
def test_a_no_from_before_the_update_holds(nested, log, rules, depth, level):
    graph = nested(depth)
    # Either call of an async node may be the first to ask.
    first = graph.go(paying(1, 2)).value["call_id"]
    other = graph.resume(False).value["input"]["sum"]
    rules.ruling = Allow()
    update(graph, level)
    assert graph.go(None) is None
    assert (rules.ran, verdicts(log, first)) == ([other], ["rejected"])


def test_a_no_by_id_outlasts_the_run_that_brought_it(host, log, rules):
    outer = Rules(Allow())
    graph = Graph(host, rules.pay, outer.gate, rules.gate)
    pause = graph.go(paying(1))
    outer.ruling, rules.ruling = Ask("org"), Allow()
    update(graph, as_node="__start__")
    assert graph.resume({pause.id: False}).value["reason"] == "org"
    assert graph.resume(True) is None
    assert (rules.ran, verdicts(log, "c1")) == ([], ["confirmed", "rejected"])


def test_a_no_holds_when_the_checkpoint_of_its_pause_is_gone(nested, log, rules):
    graph = nested(1)
    pause, rules.ruling = graph.go(paying(1)), Allow()
    paused = graph.graph.get_state(THREAD).config["configurable"]["checkpoint_id"]
    update(graph)
    del graph.graph.checkpointer.storage["t1"][""][paused]
    graph.resume({pause.id: False})
    assert (rules.ran, verdicts(log, "c1")) == ([], ["rejected"])


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("depth", [0, 1])
def test_a_yes_after_an_update_is_asked_for_again(nested, rules, depth, by_id):
    graph = nested(depth)
    pause = graph.go(paying(1))
    update(graph)
    pause = graph.resume({pause.id: True} if by_id else True)
    assert (pause.value["call_id"], rules.ran) == ("c1", [])
    assert graph.resume({pause.id: True} if by_id else True) is None
    assert rules.ran == [1]


def test_a_no_to_a_later_pause_is_not_taken_for_the_dropped_one(nested, rules):
    def plan(state):
        require("langgraph.types").interrupt("With a receipt?")

    graph = nested(1, plan)
    graph.go(paying(1))
    assert graph.resume(True).value["call_id"] == "c1"
    rules.ruling = Allow()
    update(graph)
    assert graph.go(None).value == "With a receipt?"
    assert graph.resume(False) is None
    assert rules.ran == [1]


def test_a_fork_of_a_finished_step_is_asked_about_anew(nested, rules):
    graph = nested(0)
    graph.go(paying(1, id="c"))
    paused = graph.graph.get_state(THREAD).config
    graph.resume(False)
    graph.graph.update_state(paused, paying(2, id="c"), "plan")
    assert graph.go(None).value["input"] == {"sum": 2}
    graph.resume(True)
    assert rules.ran == [2]


def test_an_agents_parallel_calls_each_keep_their_own_answer(host, log, rules):
    fakes = require("langchain_core.language_models.fake_chat_models")

    class Model(fakes.FakeMessagesListChatModel):
        def bind_tools(self, tools, **options):
            return self

    done = require("langchain_core.messages").AIMessage("Done.")
    graph = Graph(host, rules.pay, rules.gate)
    graph.graph = require("langchain.agents").create_agent(
        Model(responses=[*paying(1, 2, 3)["messages"], done]),
        [rules.pay],
        middleware=[require("pyobserver.integrations.langchain").GateMiddleware(rules.gate)],
        checkpointer=graph.graph.checkpointer,
    )
    graph.go({"messages": ["Pay."]})
    ids = {one.value["call_id"]: one.id for one in graph.graph.get_state(THREAD).interrupts}
    graph.resume({ids["c1"]: False})
    rules.ruling = Allow()
    update(graph, as_node="model")
    assert graph.resume({ids["c2"]: False, ids["c3"]: True}) is None
    assert (rules.ran, verdicts(log, "c2")) == ([3], ["rejected"])


def test_a_node_with_a_timeout_takes_its_answer(host, rules):
    graphs, graph = require("langgraph.graph"), Graph(host, rules.pay, rules.gate)
    timed = graphs.StateGraph(graphs.MessagesState).add_node("tools", graph.node, timeout=600)
    timed = timed.add_edge(graphs.START, "tools").compile(graph.graph.checkpointer)
    asyncio.run(timed.ainvoke(paying(1), graph.config))
    asyncio.run(timed.ainvoke(require("langgraph.types").Command(resume=True), graph.config))
    assert rules.ran == [1]


@pytest.mark.parametrize("depth", [0, 1])
def test_a_no_holds_though_another_task_disturbs_the_savers_list(nested, rules, monkeypatch, depth):
    graph = nested(depth)
    pause, rules.ruling = graph.go(paying(1)), Allow()
    update(graph)
    saver, faults = graph.graph.checkpointer, ["dictionary changed size during iteration"] * 2
    listing = saver.list

    def disturbed(*args, **options):
        if faults:
            raise RuntimeError(faults.pop())
        return listing(*args, **options)

    monkeypatch.setattr(saver, "list", disturbed)
    graph.resume({pause.id: False})
    assert (rules.ran, faults) == ([], [])


def test_a_call_whose_no_was_lost_with_a_failed_run_is_asked_about_again(nested, rules):
    faults = []

    def plan(state):
        if faults:
            raise faults.pop()
        return {}

    graph = nested(1, plan)
    pause = graph.go(paying(1))
    update(graph)
    faults.append(OSError("the model is down"))
    with pytest.raises(OSError, match="the model is down"):
        graph.resume({pause.id: False})
    assert (graph.go(None).value["call_id"], rules.ran) == ("c1", [])
