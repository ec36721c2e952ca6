"""An exception, a signal handler or the collector in the middle of a reply."""

import asyncio
import contextlib
import gc
import json
import sys
import threading

import pytest

from pyobserver import UsageContext
from pyobserver.streams import read_reply, read_sse, tap
from tests.host.test_interrupts import witnessed
from tests.interrupting import every_point
from tests.support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
USAGE = {"prompt_tokens": 3, "completion_tokens": 1}
CHUNK = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}], "usage": USAGE}
WHOLE = {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}], "usage": USAGE}


def by_tap(turn):
    for _ in tap([CHUNK], turn):
        pass


def by_async_tap(turn):
    async def source():
        yield CHUNK

    async def read():
        async for _ in tap(source(), turn):
            pass

    with contextlib.suppress(StopIteration):
        read().send(None)


WAYS = {
    "tap": by_tap,
    "async tap": by_async_tap,
    "sse": lambda turn: read_sse(f"data: {json.dumps(CHUNK)}\n\n", turn),
    "whole": lambda turn: read_reply(WHOLE, turn),
}


def assert_ends_whole(told, interruption):
    kinds = [ctx.kind for ctx in told][2:]
    assert kinds[-2:] == ["turn.end", "run.end"], interruption
    assert kinds[:-2] in (
        [],
        ["stream.failure", "response"],
        ["stream.failure", "response", "usage"],
        ["text.delta", "stream.failure", "response", "usage"],
        ["text.delta", "stream.success", "response", "usage"],
        ["stream.success", "response", "usage"],
    ), interruption


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", WAYS)
def test_an_interrupted_reply_has_its_end_its_response_and_its_usage(way):
    for interruption in every_point(step=3):
        host, told = witnessed()
        with host.run() as run, run.turn() as turn, interruption:
            # A generator keeps an exception that a trace function leaves current from later tests.
            next(WAYS[way](one) for one in [turn])
        assert_ends_whole(told, interruption)


def test_a_handler_may_end_the_run_at_any_moment_of_a_tap():
    for interruption in every_point(lambda: run.end(), step=3):
        host, told = witnessed()
        with host.run() as run, run.turn() as turn, interruption:
            by_tap(turn)
        kinds = [ctx.kind for ctx in told]
        assert kinds.count("response") == 1, interruption
        assert sum(ctx.input_tokens for ctx in told if type(ctx) is UsageContext) == 3, interruption


def test_an_observer_that_ends_the_run_gets_the_rest_of_the_reply_first(host, log):
    class Ender:
        def on_stream_success(self, ctx):
            run.end()

    host.register(Ender())
    with host.run() as run:
        by_tap(run.turn())
    assert log.kinds[-4:] == ["response", "usage", "turn.end", "run.end"]


def test_dropping_a_finished_tap_runs_no_python_that_could_swallow_ctrl_c(turn):
    async def source():
        yield CHUNK

    async def read():
        held.append(aiter(tap(source(), turn)))
        async for _ in held[0]:
            pass
        return asyncio.get_running_loop()

    held, called = [], []
    # The generator refers to its loop, whose own finaliser must not be among the calls.
    _loop = asyncio.run(read())
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    held.clear()
    sys.setprofile(None)
    assert called == []


def test_the_collector_leaves_closing_a_source_to_another_thread(host):
    class Source(list):
        def close(self):
            closers.append(threading.current_thread())

    def agent():
        with host.run() as run, run.turn() as turn:
            stream = tap(Source([{"choices": [{"delta": {"content": "a"}}]}] * 2), turn)
            for _ in stream:
                yield

    closers, cycle = [], [agent()]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    wait_until(lambda: closers)
    assert threading.current_thread() not in closers


def test_what_is_read_after_the_turn_has_ended_adds_only_the_rest_of_the_usage(turn, log):
    stream = tap(
        [
            {"type": "message_start", "message": {"usage": {"input_tokens": 10}}},
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}},
            {"type": "message_delta", "delta": {}, "usage": {"output_tokens": 7}},
            {"type": "message_stop"},
        ],
        turn,
    )
    next(stream)
    turn.end()
    assert len(list(stream)) == 3
    assert log.kinds == ["stream.failure", "response", "usage", "turn.end", "usage"]
    counts = [(one.input_tokens, one.output_tokens) for one in log.of(UsageContext)]
    assert counts == [(10, None), (0, 7)]
