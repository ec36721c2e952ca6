"""A run's token, and what a cancelled run reports."""

import asyncio
import contextlib
import copy
import gc
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import pyobserver
from pyobserver import (
    CancellationToken,
    Cancelled,
    ObserverHost,
    Run,
    RunEndContext,
    ToolCancelled,
    ToolPostContext,
    TurnEndContext,
)
from pyobserver.runs import RunTracker
from tests.host.helpers import cancel_run
from tests.host.test_interrupts import witnessed
from tests.interrupting import every_point


def test_the_released_names_are_the_same_objects():
    from pyobserver.tools import cancellation

    assert cancellation.CancellationToken is pyobserver.tools.CancellationToken is CancellationToken
    assert cancellation.ToolCancelled is pyobserver.tools.Cancelled is Cancelled is ToolCancelled


def test_the_first_who_and_why_reach_children_and_the_exception():
    token = CancellationToken()
    grandchild = token.child().child()
    assert (grandchild.by, grandchild.reason) == ("", "")
    token.cancel(by="ada", reason="the user left")
    token.cancel(by="bob")
    grandchild.cancel(by="eve")
    assert (grandchild.by, grandchild.reason) == ("ada", "the user left")
    with pytest.raises(Cancelled, match="cancelled by ada: the user left") as caught:
        grandchild.raise_if_cancelled()
    again = pickle.loads(pickle.dumps(caught.value))
    assert (again.by, again.reason, str(again)) == ("ada", "the user left", str(caught.value))


def test_who_and_why_must_be_text():
    token = CancellationToken()
    with pytest.raises(TypeError, match="by must be a str, not int"):
        token.cancel(by=7)
    assert not token.cancelled


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_a_token_has_its_state_and_lineage(clone):
    parent = CancellationToken()
    new_parent, new_child = clone((parent, parent.child()))
    new_parent.cancel(by="ada")
    assert (new_child.by, clone(new_child).by, parent.cancelled) == ("ada", "ada", False)


@pytest.mark.parametrize("name", [lambda run: run, lambda run: run.id], ids=["handle", "id"])
def test_cancelling_goes_down_to_child_runs_and_not_up(host, name):
    parent = host.run()
    child, sibling = host.run(parent=name(parent)), host.run(parent=name(parent))
    grandchild = host.run(parent=name(child))
    child.end()
    assert cancel_run(host, sibling.id, "bob", "")
    assert not parent.cancel_token.cancelled
    assert cancel_run(host, parent.id, "ada", "")
    assert (grandchild.cancel_token.by, sibling.cancel_token.by) == ("ada", "bob")
    assert not cancel_run(host, grandchild.id, "eve", "")


def test_a_parent_that_is_elsewhere_or_a_mock_cancels_nothing(host):
    for parent in ("in another process", mock.Mock(spec=Run, id="r")):
        assert not host.run(parent=parent).cancel_token.cancelled


def test_only_an_open_run_of_that_host_is_cancelled_and_no_observer_runs(host, log):
    runs = [host.run() for _ in range(3000)]
    for run in runs[::2]:
        run.end()
    count = len(log.events)
    assert not cancel_run(ObserverHost(), runs[1].id, "", "")
    assert not cancel_run(host, "unknown", "", "")
    assert [cancel_run(host, run.id, "", "") for run in runs] == [False, True] * 1500
    assert [run.cancel_token.cancelled for run in runs] == [False, True] * 1500
    assert len(log.events) == count


def test_one_of_many_threads_cancels_and_wakes_a_waiter(host):
    run, barrier = host.run(), threading.Barrier(4)

    def cancel(by):
        barrier.wait()
        return cancel_run(host, run.id, by, "")

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(cancel, "abcd")
        assert run.cancel_token.wait(30)
    assert [by for by, won in zip("abcd", results, strict=True) if won] == [run.cancel_token.by]


def test_neither_host_nor_parent_keeps_a_dropped_run(host):
    parent = host.run()
    child = host.run(parent=parent, run_id="child")
    child.turn()
    references = weakref.ref(child), weakref.ref(child.cancel_token)
    del child
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert not cancel_run(host, "child", "", "")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cancels_only_its_own_runs(host):
    inherited = host.run()
    if not (pid := os.fork()):
        own = host.run()
        os._exit(2 * cancel_run(host, inherited.id, "", "") + cancel_run(host, own.id, "", ""))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1


def test_an_observer_is_told_of_each_registration(host):
    told = []

    class Hooked:
        def close(self): ...

        def _registered_on(self, host):
            told.append(("on", host))

        def _unregistered_from(self, host):
            told.append(("from", host))

    observer = Hooked()
    for change in [host.register] * 2 + [host.unregister] * 3:
        change(observer)
    assert told == [("on", host)] * 2 + [("from", host)] * 2


WHO_AND_WHY = "Cancelled: the run was cancelled by ada: the user left"


def cancel(run):
    run.cancel_token.cancel(by="ada", reason="the user left")


def ends(log):
    told = log.of(TurnEndContext) + log.of(RunEndContext)
    return [(end.success, end.error, end.stop_reason) for end in told]


@pytest.mark.parametrize(
    ("error", "note"),
    [
        (None, ""),
        (Cancelled("stop"), ""),
        (asyncio.CancelledError(), ""),
        (SystemExit(), ""),
        (ValueError("while closing"), " (ValueError: while closing)"),
        (KeyboardInterrupt(), " (KeyboardInterrupt: )"),
    ],
)
def test_however_it_is_left_a_cancelled_run_ends_as_cancelled(error, note, host, log):
    with contextlib.suppress(BaseException), host.run() as run, run.turn():
        cancel(run)
        if error:
            raise error
    assert ends(log) == [(False, WHO_AND_WHY + note, "cancelled")] * 2
    folded = []
    pyobserver.deliver(log.events, RunTracker(folded.append))
    (state,) = folded
    assert (state.outcome, state.error) == ("cancelled", WHO_AND_WHY + note)


def test_what_finished_keeps_its_end_and_what_was_open_is_unfinished(host, log):
    with host.run() as run:
        run.turn().end()
        turn = run.turn()
        finishes, gives_way, _left_open = (turn.tool(name, {}) for name in "abc")
        cancel(run)
        finishes.result(4)
        with pytest.raises(Cancelled), gives_way:
            run.cancel_token.raise_if_cancelled()
    results = [(one.is_error, one.stop_reason) for one in log.of(ToolPostContext)]
    assert results == [(False, None), (True, "unfinished"), (True, "unfinished")]
    assert ends(log) == [(True, None, None)] + [(False, WHO_AND_WHY, "cancelled")] * 2


def test_a_child_ends_as_cancelled_with_its_parents_words(host, log):
    with host.run() as parent, host.run(parent=parent):
        cancel(parent)
    assert ends(log) == [(False, WHO_AND_WHY, "cancelled")] * 2


def test_the_cancellation_of_another_token_is_an_error_of_the_run(host, log):
    with pytest.raises(Cancelled), host.run():
        raise Cancelled("the call was cancelled")
    assert ends(log) == [(False, "ToolCancelled: the call was cancelled", None)]


def test_a_cancellation_at_any_moment_takes_effect_exactly_if_it_says_so(host, log):
    took = []
    for interruption in every_point(lambda: took.append(cancel_run(host, "r", "ada", ""))):
        took.clear()
        log.reset()
        with interruption, contextlib.suppress(ValueError), host.run(run_id="r") as run, run.turn():
            raise ValueError
        (end,) = log.of(RunEndContext)
        assert (end.stop_reason == "cancelled") == any(took), interruption


def test_an_interrupted_cancelled_run_still_ends_once():
    for interruption in every_point():
        host, told = witnessed()
        run = host.run()
        run.turn().tool("t", {})
        cancel(run)
        with contextlib.suppress(Cancelled), interruption, run:
            run.cancel_token.raise_if_cancelled()
        run.end()
        assert [ctx.kind for ctx in told][3:] == ["tool.result", "turn.end", "run.end"]
        assert told[-1].error.startswith(WHO_AND_WHY), interruption
