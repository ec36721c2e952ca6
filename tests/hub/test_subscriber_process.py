import json
import multiprocessing
import os
import signal

import psutil
import pytest

from pyobserver import HubError, SubscriberProcess
from tests.hub.helpers import PRODUCER, numbers, publish
from tests.hub.observers import Tally, ToQueue, broken
from tests.support import ROOT, run_python, wait_until

WITH_CHILD = (
    PRODUCER
    + """
from tests.hub.observers import Tally
child = SubscriberProcess(hub, Tally, sys.argv[1], float(sys.argv[2])).start()
for number in range(1000):
    turn.text("a")
"""
)


@pytest.fixture
def result(tmp_path):
    return tmp_path / "tally.json"


def test_stop_drains_and_closes_the_observer_and_ctrl_c_does_not(open_hub, result):
    hub, turn = open_hub()
    with SubscriberProcess(hub, Tally, result) as child:
        os.kill(child.pid, signal.SIGINT)
        publish(turn, range(5000))
    child.stop()
    assert (child.exitcode, child.error, child.is_alive()) == (0, None, False)
    assert json.loads(result.read_text()) == {"deltas": 5000, "missed": 0}


def test_it_takes_a_name_filters_and_a_queue_and_ends_with_the_hub(open_hub):
    hub, turn = open_hub()
    queue = multiprocessing.get_context("spawn").Queue()
    with SubscriberProcess("chat", ToQueue, queue, kinds=["text.delta"]) as child:
        turn.usage(1, 2)
        publish(turn, [7])
        hub.close()
        assert numbers([queue.get(timeout=20)]) == [7]
        wait_until(lambda: child.exitcode == 0)


def test_what_is_unread_at_the_timeout_is_reported_as_missed(open_hub, result):
    hub, turn = open_hub()
    child = SubscriberProcess(hub, Tally, result, 0.01).start()
    publish(turn, range(5000))
    child.stop(timeout=0.1)
    tally = json.loads(result.read_text())
    assert tally["missed"] == 5000 - tally["deltas"] > 0


def test_a_hung_observer_is_closed_and_ended(open_hub, result):
    hub, turn = open_hub()
    child = SubscriberProcess(hub, Tally, result, 600).start()
    publish(turn, [1])
    child.stop(timeout=0.2)
    assert child.exitcode != 0
    assert result.exists()


def test_a_failure_to_start_gives_the_reason(open_hub):
    hub, _ = open_hub()
    with pytest.raises(HubError, match="LookupError: no such database"):
        SubscriberProcess(hub, broken).start()
    with pytest.raises(TypeError, match="must be picklable"):
        SubscriberProcess(hub, lambda: None).start()
    with pytest.raises(TypeError, match="builds the observer in the child"):
        SubscriberProcess(hub, Tally("x"))


def test_a_death_is_logged_in_the_parent_and_harms_nothing(open_hub, result, caplog):
    hub, turn = open_hub()
    with SubscriberProcess(hub, Tally, result) as child:
        turn.text("die")
        wait_until(lambda: "Tally on 'chat' failed: it was killed by SIGKILL" in caplog.text)
    assert child.exitcode == -signal.SIGKILL


def test_a_parent_that_forks_and_exits_without_stopping_it_still_drains(result):
    code = WITH_CHILD + "if os.fork(): os.wait()"
    done = run_python(code, result, 0, cwd=ROOT, env=os.environ | {"PYTHONWARNINGS": "ignore"})
    assert (json.loads(result.read_text())["deltas"], done.stderr) == (1000, "")


def test_when_its_parent_dies_it_drains_for_a_while_closes_and_exits(start_process, result):
    code = WITH_CHILD + "print(child.pid, flush=True); time.sleep(99)"
    parent = start_process(code, result, 0.05, cwd=ROOT)
    child = psutil.Process(int(parent.stdout.readline()))
    parent.kill()
    wait_until(result.exists)
    tally = json.loads(result.read_text())
    assert tally["missed"] == 1000 - tally["deltas"] > 0
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_at_exit_it_outlasts_a_queue_that_feeds_the_hub(result):
    code = """
        import sys, time
        from pyobserver import *
        from tests.hub.observers import Tally

        class Slow:
            def on_text_delta(self, ctx):
                time.sleep(0.002)
                hub.on_text_delta(ctx)

        hub, queue = EventHub(), BackgroundObserver(Slow())
        SubscriberProcess(hub, Tally, sys.argv[1]).start()
        for _ in range(50):
            queue.on_text_delta(TextDeltaContext(0, "a"))
    """
    run_python(code, result, cwd=ROOT)
    assert json.loads(result.read_text())["deltas"] == 50
