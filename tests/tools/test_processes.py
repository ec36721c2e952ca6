"""Both kinds of queue, through a fork and through the end of a process."""

import textwrap

import pytest

from tests.support import run_python

PRELUDE = """
import asyncio, multiprocessing, os, sys, time
from pyobserver import BackgroundObserver, ObserverHost
from pyobserver.tools import PatternPolicy, ToolCall, ToolContext, ToolGate, add_action_observer

def say(text):
    os.write(1, f"{text}\\n".encode())

class Slow:
    def __init__(self, name, seconds):
        self.name, self.seconds = name, seconds
    def on_decision(self, decision, token):
        time.sleep(self.seconds)
        say(f"{self.name}:{decision.call_id}")
    async def on_gate_decision(self, decision):
        await asyncio.sleep(self.seconds)
        say(f"{self.name}:{decision.call_id}")
    def close(self):
        say(f"{self.name}:closed")

host = ObserverHost()

def watch(seconds):
    host.register(BackgroundObserver(Slow("background", seconds)))
    add_action_observer(Slow("action", seconds))

def decide(call_id):
    ToolGate(PatternPolicy()).run(print, ToolCall(call_id, "t", {}), ToolContext("s", host=host))
"""


def lines_of(code):
    done = run_python(PRELUDE + textwrap.dedent(code))
    assert "Traceback" not in done.stderr
    return sorted(done.stdout.split())


def both(*words):
    return sorted(f"{name}:{word}" for name in ("action", "background") for word in words)


def test_exit_drains_and_closes():
    assert lines_of("watch(0.05); decide('a'); decide('b')") == both("a", "b", "closed")


def test_hung_observers_share_one_deadline_at_exit_and_cost_the_others_nothing():
    # Twenty, so that two seconds each would outlast the alarm.
    lines = lines_of("""
        import signal
        watch(0.01)
        for _ in range(10):
            watch(3600)
        decide("a")
        signal.alarm(15)
    """)
    assert [line for line in lines if line.endswith(":a")] == both("a")


def test_exit_drains_a_queue_that_feeds_another():
    lines = lines_of("""
        host.register(BackgroundObserver(BackgroundObserver(Slow("inner", 0.05))))
        decide("a")
    """)
    assert lines == ["inner:a", "inner:closed"]


@pytest.mark.parametrize(
    "fork",
    [
        "if not os.fork(): decide('child'); sys.exit()\nos.wait()",
        "p = multiprocessing.get_context('fork').Process(target=decide, args=['child'])\n"
        "p.start(); p.join()",
    ],
)
def test_a_child_delivers_its_own_events_and_none_of_its_parent(fork):
    lines = lines_of(f"watch(0.05); decide('a'); decide('b')\n{fork}\ndecide('c')")
    assert lines == both("a", "b", "c", "child", "closed", "closed")


def test_a_child_that_emits_nothing_leaves_the_observers_alone():
    assert lines_of("watch(0)\nif not os.fork(): sys.exit()\nos.wait()") == both("closed")


def test_work_handed_to_a_thread_drains_at_exit_and_cannot_hold_it_up():
    code = """
    class Uploader:
        def __init__(self, *work):
            self.work = work
        async def on_decision(self, decision, token):
            await asyncio.sleep(self.work[0])
            await asyncio.to_thread(*self.work[1:])

    hung = add_action_observer(Uploader(0, time.sleep, 1000), timeout=0.2)
    ToolGate(PatternPolicy()).run(print, ToolCall("c1", "t", {}), ToolContext("s"))
    hung.flush()
    add_action_observer(Uploader(0.2, say, "uploaded"))
    ToolGate(PatternPolicy()).run(print, ToolCall("c2", "t", {}), ToolContext("s"))
    """
    assert run_python(PRELUDE + textwrap.dedent(code), timeout=30).stdout == "uploaded\n"


def test_an_async_observer_is_called_though_its_loop_can_have_no_thread():
    lines = lines_of("""
        import threading
        start = threading.Thread.start

        def refuse_a_loop(thread):
            if thread.name.endswith(" loop"):
                raise RuntimeError("can't create new thread at interpreter shutdown")
            start(thread)

        threading.Thread.start = refuse_a_loop
        watch(0.01); decide("a"); decide("b")
    """)
    assert lines == both("a", "b", "closed")


def test_a_loss_that_no_event_follows_is_told_at_exit():
    code = """
    class Counting:
        on_missed = staticmethod(say)

    background = BackgroundObserver(Counting())
    background.on_missed(7)
    """
    assert run_python(PRELUDE + textwrap.dedent(code)).stdout == "7\n"


def test_ctrl_c_during_a_callback_on_the_applications_loop_is_not_swallowed():
    code = """
        import asyncio, signal
        from pyobserver import BackgroundObserver, CustomContext

        class Busy:
            async def on_custom(self, ctx):
                loop.call_later(1, loop.stop)
                signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop = asyncio.new_event_loop()
        background = BackgroundObserver(Busy(), loop=loop)
        background.on_custom(CustomContext("x", 1))
        try:
            loop.run_forever()
        except KeyboardInterrupt:
            print("interrupted")
        loop.close()
    """
    assert run_python(code).stdout == "interrupted\n"
