"""Handles are written in C, and may be subclassed, patched and mocked as if they were not."""

import contextlib
import gc
import inspect
import pickle
import weakref
from unittest import mock

import pytest

from pyobserver import (
    Call,
    CustomContext,
    ObserverHost,
    Run,
    RunStartContext,
    TextDeltaContext,
    ToolCall,
    ToolPostContext,
    Turn,
    current_run,
)
from pyobserver.tools import Allow, ToolContext, ToolGate

HANDLES = (Run, Turn, Call)
WHOLE = ["run.start", "turn.start", "tool.call", "usage", "tool.result", "turn.end", "run.end"]


def whole_run(host):
    with host.run() as run, run.turn() as turn, turn.tool("t", {}):
        turn.usage(1, 1)


def spy(cls, name):
    return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


@pytest.fixture
def call(host, log):
    return host.run(run_id="r").turn().tool("t", {}, call_id="c")


def test_a_subclass_of_run_has_its_own_constructor_end_and_emit(host, log):
    class Job(Run):
        def __init__(self, name):
            self.passed = []
            super().__init__(host, RunStartContext(run_id=name, session_id="s"))

        def emit(self, ctx):
            self.passed.append(ctx.kind)
            super().emit(ctx)

        def end(self, error=None):
            super().end(error, "mine")

    with Job("job") as job:
        assert (current_run(), job.session_id) == (job, "s")
        job.turn().usage(1, 1)
    assert (current_run(), job.passed) == (None, ["usage", "turn.end", "run.end"])
    assert {seen.run_id for seen in log.events} == {"job"}
    assert log.events[-1].event.stop_reason == "mine"


def test_turns_and_calls_can_be_constructed(host, log):
    Turn(host, "r", 3).text("a")
    assert log.of(TextDeltaContext) == [TextDeltaContext(3, "a", run_id="r")]
    with host.run().turn() as turn:
        call = type("Mine", (Call,), {})(turn, "t", {}, call_id="c")
    assert (call.ended, log.of(ToolPostContext)[0].call_id) == (True, "c")
    with pytest.raises(TypeError, match="begins only once"):
        call.__init__(turn, "t", {}, "c")


@pytest.mark.parametrize(
    ("cls", "name", "count"),
    [
        *[(cls, name, 1) for cls in HANDLES for name in ("end", "__enter__", "__exit__")],
        (Run, "__init__", 1),
        (Call, "__init__", 1),
        (Run, "emit", 4),
        (Turn, "emit", 3),
        (Turn, "usage", 1),
    ],
)
def test_a_patch_of_a_class_is_called_until_it_is_undone(cls, name, count, host, log):
    whole_run(host)
    original, callers = getattr(cls, name), []

    def noting(self, *args):
        callers.append(type(self))
        return original(self, *args)

    with mock.patch.object(cls, name, noting):
        whole_run(host)
    whole_run(host)
    assert (callers, log.kinds) == ([cls] * count, WHOLE * 3)


def test_a_patch_of_the_hosts_emit_sees_events_that_nobody_observes():
    whole_run(host := ObserverHost())
    with mock.patch.object(ObserverHost, "emit") as emit:
        whole_run(host)
    assert [one.args[0].kind for one in emit.call_args_list] == WHOLE


def test_a_parent_ends_its_children_by_their_patched_end(call, log):
    with spy(Turn, "end") as turn_end, spy(Call, "end") as call_end:
        call.turn.run.end(stop_reason=5)
    turn_end.assert_called_once_with(call.turn, error=None, stop_reason=5)
    call_end.assert_called_once_with(call, "Unfinished: its turn ended first (5)")
    assert log.of(ToolPostContext)[0].stop_reason == "unfinished"


def test_a_patched_end_that_raises_loses_no_end(host, log):
    turn = host.run().turn()
    with mock.patch.object(Turn, "end", side_effect=KeyError), pytest.raises(KeyError), turn:
        pass
    assert log.kinds[-1] == "turn.end"


def test_each_field_can_be_patched_and_comes_back(call, log):
    run = call.turn.run
    fields = {run: ["host", "id", "session_id"], call.turn: ["run"], call: ["turn", "id", "name"]}
    for handle, names in fields.items():
        for name in names:
            before = getattr(handle, name)
            with mock.patch.object(handle, name) as patched:
                assert getattr(handle, name) is patched
            assert getattr(handle, name) is before


def test_events_go_to_what_was_assigned(call, log):
    turn, run, stand_in = call.turn, call.turn.run, mock.Mock(index=7)
    with mock.patch.object(call, "turn", stand_in):
        call.result(1)
    with mock.patch.object(turn, "run", stand_in):
        turn.usage(1, 1)
    with mock.patch.object(run, "host", stand_in):
        turn.emit(CustomContext("x", None))
    got = [(one.args[0].kind, one.args[0].turn) for one in stand_in.emit.call_args_list]
    assert got == [("tool.result", 7), ("usage", 0), ("custom", None)]
    assert log.kinds == WHOLE[:3]


def test_a_missing_or_wrong_field_is_named_when_it_is_used(call, host):
    run = call.turn.run
    with run:
        with mock.patch.object(run, "id", 1):
            host.emit(CustomContext("x", None))
            with pytest.raises(TypeError, match="run_id must be a str"):
                call.turn.usage(1, 1)
        with mock.patch.object(run, "host"), pytest.raises(TypeError, match="be an ObserverHost"):
            run.turn()
        del call.name
        with pytest.raises(AttributeError, match="name"):
            call.result(1)
    with pytest.raises(AttributeError, match="host"):
        Run.__new__(Run).turn()


def test_autospec_checks_signatures():
    turn = mock.create_autospec(Turn, instance=True)
    with pytest.raises(TypeError, match="'name'"):
        turn.tool()
    turn.tool("t", {})
    turn.tool.assert_called_once_with(name="t", input={})


def test_methods_are_bound_like_those_of_python(call):
    for name in ("end", "__exit__"):
        method = getattr(call, name)
        assert weakref.WeakMethod(method)() == method == getattr(call, name)
        assert (method.__self__, method.__name__) == (call, name)
        assert pickle.loads(pickle.dumps(method.__func__)) is getattr(Call, name)
    assert list(inspect.signature(Run).parameters) == ["host", "start"]


def test_an_exit_that_was_only_looked_at_ends_nothing(host):
    with host.run() as run:
        with contextlib.suppress(KeyError):
            dict(inspect.getmembers(run))["nope"]
        with contextlib.suppress(ZeroDivisionError):
            print(run.__exit__, 1 / 0)
        assert (run.ended, current_run()) == (False, run)


def test_a_gated_call_ends_with_a_turn_that_came_as_a_proxy(host, log):
    turn = host.run().turn()
    ToolGate(lambda _: Allow()).run(
        lambda _: turn.end(), ToolCall("c", "t", {}), ToolContext("s"), turn=weakref.proxy(turn)
    )
    assert log.kinds[-2:] == ["tool.result", "turn.end"]


def test_a_cycle_through_a_handles_own_fields_is_collected():
    call = ObserverHost().run().turn().tool("t", {})
    turn, run = call.turn, call.turn.run
    call.name, run.session_id = call, run
    turn.end(stop_reason=(turn,))
    # A weak reference would not do, since it is cleared even if its object is never freed.
    places = {id(call), id(turn), id(run)}
    del call, turn, run
    gc.collect()
    assert not [one for one in gc.get_objects() if id(one) in places and type(one) in HANDLES]


def test_an_autospec_of_the_hosts_run_gets_the_host(host):
    with mock.patch.object(type(host), "run", autospec=True) as run:
        host.run(run_id="r")
    run.assert_called_once_with(host, run_id="r")
