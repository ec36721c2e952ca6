import asyncio
import contextlib
import functools
import gc
import inspect
import pickle
import threading
import types
import weakref

import pytest

from pyobserver import (
    BackgroundObserver,
    CustomContext,
    EventHub,
    ObserverHost,
    RunEndContext,
    RunStartContext,
    TextDeltaContext,
    ToolPostContext,
    ToolPreContext,
    TurnEndContext,
    TurnStartContext,
    UsageContext,
    current_run,
)
from pyobserver.testing import EventLog
from tests.support import run_python


def run_of_next_event(host, log):
    host.emit(CustomContext("probe", None))
    return log.events[-1].run_id


def test_handles_emit_their_start_and_end(host, log):
    with host.run(session_id="s", metadata={"a": 1}) as run:
        with run.turn("q") as turn:
            turn.thinking("hm")
            turn.text("hi")
            turn.usage(3, 4, model="m")
            with turn.tool("search", {"q": 1}, call_id="c") as call:
                call.result("found")
        assert run.turn().index == 1
    assert " ".join(log.kinds) == (
        "run.start turn.start thinking.delta text.delta usage tool.call tool.result turn.end "
        "turn.start turn.end run.end"
    )
    assert {seen.run_id for seen in log.events} == {run.id}
    assert log.of(UsageContext) == [UsageContext(0, 3, 4, model="m")]
    assert [(end.success, end.total_turns) for end in log.of(RunEndContext)] == [(True, 2)]
    assert [(post.output, post.is_error) for post in log.of(ToolPostContext)] == [("found", False)]


def test_an_error_ends_everything_once_and_passes_on(host, log):
    with pytest.raises(KeyError), host.run() as run, run.turn() as turn, turn.tool("t", {}):
        raise KeyError("k")
    run.end()
    assert turn.outcome == ("KeyError: 'k'", None)
    ends = log.of(TurnEndContext) + log.of(RunEndContext)
    assert [(end.success, end.error) for end in ends] == [(False, "KeyError: 'k'")] * 2
    assert [(p.output, p.is_error) for p in log.of(ToolPostContext)] == [("KeyError: 'k'", True)]


def test_a_call_that_its_turn_outlives_is_no_success(host, log):
    run = host.run()
    run.turn().tool("t", {})
    run.end()
    assert log.kinds[-3:] == ["tool.result", "turn.end", "run.end"]
    assert log.of(ToolPostContext)[0].is_error


def test_cancellation_is_a_stop_reason_and_no_error(host, log):
    async def agent():
        with host.run() as run, run.turn():
            await asyncio.sleep(60)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(agent(), 0.01))
    ends = log.of(TurnEndContext) + log.of(RunEndContext)
    assert [(e.success, e.error, e.stop_reason) for e in ends] == [(False, None, "cancelled")] * 2


def test_a_run_ends_even_if_an_observer_raises_at_the_end_of_its_turn(host, log):
    host.register(types.SimpleNamespace(on_turn_end=lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError), host.run() as run:
        run.turn()
    assert (log.kinds[-1], current_run()) == ("run.end", None)


def test_the_only_open_run_is_filled_in_and_one_of_several_never(host, log):
    assert run_of_next_event(host, log) == ""
    host.emit(RunStartContext(run_id="first"))
    assert run_of_next_event(host, log) == "first"
    second = host.run()
    assert (run_of_next_event(host, log), current_run()) == ("", None)
    host.emit(RunEndContext(True, run_id="first"))
    assert run_of_next_event(host, log) == second.id


def test_the_enclosing_run_is_that_of_this_host(host, log):
    host.run()
    with host.run() as outer, ObserverHost().run() as foreign:
        assert (run_of_next_event(host, log), current_run()) == (outer.id, foreign)
        with host.run(parent=outer) as inner:
            assert run_of_next_event(host, log) == inner.id
        assert run_of_next_event(host, log) == outer.id
    assert log.of(RunStartContext)[-1].parent_run_id == outer.id


def test_another_thread_is_not_inside_our_run(host, log):
    with host.run(), host.run():
        thread = threading.Thread(target=run_of_next_event, args=[host, log])
        thread.start()
        thread.join()
        assert log.events[-1].run_id == ""


def test_500_tasks_each_file_their_events_under_their_own_run(host, log):
    async def agent():
        with host.run() as run:
            for _ in range(3):
                await asyncio.sleep(0)
                host.on_text_delta(TextDeltaContext(0, run.id))

    async def main():
        await asyncio.gather(*(agent() for _ in range(500)))

    asyncio.run(main())
    deltas = log.of(TextDeltaContext)
    assert len(deltas) == 1500
    assert all(ctx.delta == ctx.run_id for ctx in deltas)


def test_a_run_may_be_left_from_another_task(host, log):
    async def stream():
        with host.run() as run, run.turn():
            yield run

    async def main():
        events = stream()
        run = await anext(events)
        await asyncio.create_task(events.aclose())
        assert run.ended
        return current_run(), run_of_next_event(host, log)

    assert asyncio.run(main()) == (None, "")


def test_runs_may_be_left_out_of_order(host, log):
    first, second = host.run().__enter__(), host.run().__enter__()
    first.__exit__(None, None, None)
    assert current_run() is second
    second.__exit__(None, None, None)
    assert (current_run(), run_of_next_event(host, log)) == (None, "")


def test_text_batch_files_each_delta_under_its_turn(host, log):
    turns = [host.run().turn() for _ in range(3)]
    host.text_batch(turns, ("a", "é", ""))
    deltas = [(ctx.run_id, ctx.delta) for ctx in log.of(TextDeltaContext)]
    assert deltas == [(t.run.id, d) for t, d in zip(turns, ("a", "é", ""), strict=True)]


def test_a_bad_batch_emits_nothing(host, log):
    turn, foreign = host.run().turn(), ObserverHost().run().turn()
    for turns, deltas, error, words in [
        ([turn, turn], ["a"], ValueError, "2 turns but 1 deltas"),
        ([turn, 0], ["a", "b"], TypeError, r"turns\[1\] must be a handle"),
        ([turn, foreign], ["a", "b"], ValueError, "another host"),
        ([turn, turn], ["a", None], TypeError, "delta must be a str"),
        ([turn, turn], "ab", TypeError, "not one str"),
    ]:
        with pytest.raises(error, match=words):
            host.text_batch(turns, deltas)
    assert log.text == ""


def test_a_forked_child_that_exits_ends_only_what_it_began():
    done = run_python("""
        import os, sys
        from pyobserver import EventObserver, ObserverHost

        class Printer(EventObserver):
            def on_event(self, seen):
                print(seen.kind, flush=True)

        host = ObserverHost()
        with host.run() as run, run.turn() as turn:
            host.register(Printer())
            if os.fork() == 0:
                turn.tool("t", {})
                sys.exit()
            os.wait()
    """)
    assert done.stdout.split() == ["tool.call", "tool.result", "turn.end", "run.end"]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, "unfinished"),
        ({"error": ValueError("no")}, "unfinished"),
        ({"error": asyncio.CancelledError()}, "unfinished"),
        ({"error": KeyboardInterrupt()}, "unfinished"),
        ({"stop_reason": "interrupted"}, "interrupted"),
    ],
)
def test_a_made_up_result_says_why(ending, expected, host, log):
    turn = host.run().turn()
    turn.tool("done", {}).result(1)
    turn.tool("failed", {}).end(KeyError("k"))
    turn.tool("cancelled", {}).end(asyncio.CancelledError())
    turn.tool("open", {})
    turn.run.end(**ending)
    reasons = [result.stop_reason for result in log.of(ToolPostContext)]
    assert reasons == [None, None, "unfinished", expected]
    assert log.of(ToolPostContext)[-1].is_error is (expected != "interrupted")


def test_every_argument_may_be_given_by_name(host, log):
    run = host.run(session_id="s", run_id="r", parent="p", metadata=[1])
    turn = run.turn(query="q")
    counts = {"cached_input_tokens": 3, "cache_write_tokens": 4, "reasoning_tokens": 5}
    turn.usage(output_tokens=2, input_tokens=1, model="m", cost=0.5, provider="v", **counts)
    turn.tool(input=[2], name="t", call_id="c").result(is_error=True, output="o")
    turn.emit(ctx=CustomContext("x", None))
    run.end(stop_reason="why", error="bad")
    durations = [{"duration_ms": log.events[at].event.duration_ms} for at in (4, 6, 7)]
    assert [seen.event for seen in log.events] == [
        RunStartContext(session_id="s", parent_run_id="p", metadata=[1]),
        TurnStartContext(0, query="q"),
        UsageContext(0, 1, 2, model="m", cost=0.5, provider="v", **counts),
        ToolPreContext(0, "c", "t", input=[2]),
        ToolPostContext(0, "c", "t", output="o", is_error=True, **durations[0]),
        CustomContext("x", None),
        TurnEndContext(0, False, error="bad", stop_reason="why", **durations[1]),
        RunEndContext(False, error="bad", stop_reason="why", total_turns=1, **durations[2]),
    ]


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda turn: turn.run.host.run("s"), "at most 0 positional"),
        (lambda turn: turn.run.host.run(parent=turn), "parent must be a run or its id, not Turn"),
        (lambda turn: turn.run.host.run(run_id=1), "run_id must be a str"),
        (lambda turn: turn.tool("t"), "missing a required positional argument: 'input'"),
        (lambda turn: turn.usage(1, input_tokens=1), "multiple values for argument 'input_tokens'"),
        (lambda turn: turn.usage(tokens=1), "unexpected keyword argument 'tokens'"),
        (lambda turn: turn.emit("text"), "expected a context"),
        (pickle.dumps, "cannot pickle"),
    ],
)
def test_misuse_is_named_and_emits_nothing(misuse, words, host, log):
    turn = host.run().turn()
    with pytest.raises(TypeError, match=words):
        misuse(turn)
    assert log.kinds == ["run.start", "turn.start"]


def test_a_proxy_of_a_run_may_be_a_parent(host, log):
    parent = host.run(run_id="p")
    host.run(parent=weakref.proxy(parent))
    assert log.events[-1].event.parent_run_id == "p"


def test_handles_can_be_looked_into_like_python_objects(host):
    call = host.run(run_id="r").turn().tool("t", {}, call_id="c")
    handles = [call.turn.run, call.turn, call]
    assert list(map(repr, handles)) == ["<Run r>", "<Turn 0 of run r>", "<Call c of t>"]
    for handle in handles:
        assert str(inspect.signature(handle.end)) == "(error=None, stop_reason=None)"
        assert str(inspect.signature(handle.__exit__)) == "(kind, error, traceback)"
        assert inspect.getdoc(handle.end).startswith("End it")
        assert isinstance(handle, contextlib.AbstractContextManager)


def test_an_exit_stack_enters_and_leaves_handles(host, log):
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(host.run())
        stack.push(run.turn())
        assert hasattr(run, "__exit__")
        assert (current_run(), run.ended) == (run, False)
    assert (log.kinds[-2:], current_run()) == (["turn.end", "run.end"], None)


def test_open_handles_are_freed_with_their_host():
    call = ObserverHost().run().turn().tool("t", {})
    references = [weakref.ref(one) for one in (call, call.turn, call.turn.run, call.turn.run.host)]
    del call
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_handles_use_the_emit_of_a_subclass():
    class Noting(ObserverHost):
        def emit(self, ctx):
            kinds.append(ctx.kind)

    kinds = []
    with Noting().run() as run, run.turn() as turn:
        turn.usage(1, 1)
    assert kinds == ["run.start", "turn.start", "usage", "turn.end", "run.end"]


def test_a_forked_child_makes_ids_of_its_own():
    done = run_python("""
        import os
        from pyobserver import ObserverHost

        host = ObserverHost()
        host.run()
        os.fork()
        os.write(1, f"{host.run().id} ".encode())
    """)
    assert len(set(done.stdout.split())) == 2


def refuse(*_):
    raise ValueError("do not touch")


class Untouchable(Exception):
    __class__ = property(refuse)
    __repr__ = __str__ = __bool__ = __iter__ = __deepcopy__ = __reduce_ex__ = __eq__ = refuse


class UntouchableDict(dict):
    items = keys = __iter__ = __getitem__ = __deepcopy__ = __repr__ = refuse


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


@pytest.mark.parametrize("make", [Untouchable, lambda: UntouchableDict(a=1), lambda: nested(5000)])
def test_no_payload_raises_into_the_run(make):
    host, payload = ObserverHost(raise_errors=True), make()
    host.register(
        types.SimpleNamespace(on_turn_start=lambda _: host.emit(CustomContext("x", payload)))
    )
    with BackgroundObserver(log := EventLog()) as background, EventHub() as hub:
        host.register(background)
        host.register(hub)
        with host.run(metadata=payload) as run:
            turn = run.turn()
            turn.request(payload, model=payload, tools=payload, system=payload, other=payload)
            turn.tool("t", payload).result(payload)
            turn.end(Untouchable())
    assert " ".join(log.kinds) == (
        "run.start turn.start custom request tool.call tool.result turn.end run.end"
    )
    assert log.of(TurnEndContext)[0].error.startswith("Untouchable: ")
