"""A signal handler's ordinary exception reaches the loop, wherever in our code it arrives."""

import contextlib
import types

import pytest

import pyobserver as po
from pyobserver.events.convert import to_json_value
from pyobserver.events.values import describe_error
from pyobserver.streams import tap
from pyobserver.tools import CancellationToken
from tests.interrupting import every_point, timeouts

ODD = {"set": {1, "a"}, "object": object(), "error": ValueError("no")}
CHUNK = {"choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}]}


def host_of(observer):
    host = po.ObserverHost()
    host.register(observer)
    return host


def converting(stack):
    return lambda: to_json_value(ODD)


def describing(stack):
    return lambda: describe_error(ValueError("no"))


def publishing(stack):
    host = host_of(stack.enter_context(po.EventHub(4, arena_bytes=4096)))
    return lambda: host.emit(po.CustomContext("odd", ODD))


def closing_a_hub(stack):
    return stack.enter_context(po.EventHub(4, arena_bytes=4096)).close


def queueing(stack):
    listener = types.SimpleNamespace(on_custom=id)
    host = host_of(stack.enter_context(po.BackgroundObserver(listener)))
    return lambda: host.emit(po.CustomContext("odd", {"view": memoryview(b"a")}))


def resetting(stack):
    return host_of(po.LoopObserver()).reset_all


def delivering(stack):
    seen = po.ObservedEvent(po.CustomContext("a", 1), "p", 1, 0, 0)
    return lambda: po.deliver([seen], po.LoopObserver())


def tapping(stack):
    turn = stack.enter_context(po.ObserverHost().run()).turn()
    tapped = tap(iter([CHUNK]), turn)
    return lambda: next(tapped)


def cancelling(stack):
    token = CancellationToken()
    stack.enter_context(token.on_cancel(list))
    return token.cancel


@pytest.mark.parametrize(
    ("prepare", "step"),
    [
        (converting, 3),
        (describing, 1),
        (publishing, 7),
        (closing_a_hub, 7),
        (queueing, 3),
        (resetting, 1),
        (delivering, 7),
        (tapping, 3),
        (cancelling, 1),
    ],
)
def test_it_is_not_taken_for_a_fault_of_ours(prepare, step):
    with timeouts() as handler:
        for interruption in every_point(handler, step=step):
            with contextlib.ExitStack() as stack:
                work, has_raised = prepare(stack), False
                try:
                    with interruption:
                        work()
                except TimeoutError:
                    has_raised = True
            assert has_raised == bool(interruption.where), interruption
