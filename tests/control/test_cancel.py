import asyncio
import gc
import math
import pickle
import signal
import sys
import threading
from pathlib import Path

import pytest

from pyobserver import BackgroundObserver, EventHub, HubError, ObserverHost, RunEndContext
from pyobserver.control import Control, RemoteConfirm
from tests.support import wait_until


def control_threads():
    return [one for one in threading.enumerate() if one.name == "pyobserver control"]


def test_only_the_first_cancel_of_an_open_run_takes_effect(hub, host, log, control):
    with host.run() as run, host.run(parent=run) as child, host.run() as other:
        assert control.cancel("unknown") is False
        assert control.cancel(run.id, by="ada", reason="the user left") is True
        assert control.cancel(run.id, by="bob") is False
        assert child.cancel_token.cancelled
        assert not other.cancel_token.cancelled
    assert control.cancel(other.id) is False
    end = log.of(RunEndContext)[-1]
    assert end.stop_reason == "cancelled"
    assert "ada: the user left" in end.error


def test_a_hub_reaches_only_the_hosts_that_it_is_registered_on_directly(hub, host, control):
    second, queued = ObserverHost(), ObserverHost()
    second.register(hub)
    second.register(hub)
    queued.register(queue := BackgroundObserver(hub))
    first, later, behind_queue = second.run(), second.run(), queued.run()
    second.unregister(hub)
    assert control.cancel(first.id)
    second.unregister(hub)
    assert not control.cancel(later.id)
    assert not control.cancel(behind_queue.id)
    queue.close()


def test_a_slow_callback_holds_up_no_reply(hub, host, control, release):
    slow, also_slow, quick = host.run(), host.run(), host.run()
    with slow.cancel_token.on_cancel(release.wait), also_slow.cancel_token.on_cancel(release.wait):
        assert [control.cancel(run.id) for run in (slow, also_slow, quick)] == [True] * 3
        release.set()
    wait_until(lambda: len(control_threads()) <= 3)


def test_a_callback_may_close_the_hub(hub, host, control, hub_folder):
    with (run := host.run()).cancel_token.on_cancel(hub.close):
        assert control.cancel(run.id)
        wait_until(lambda: not control_threads())
    assert list(hub_folder.iterdir()) == []


def test_of_many_cancels_from_one_loop_each_run_takes_one(hub, host, control):
    runs = [host.run() for _ in range(100)]

    async def cancel_twice():
        return await asyncio.gather(*(control.acancel(run.id) for run in runs * 2))

    results = asyncio.run(cancel_twice())
    assert [a + b for a, b in zip(results[:100], results[100:], strict=True)] == [1] * 100


def test_threads_start_at_the_first_event_block_signals_and_end_with_the_hub(host, control):
    turn = host.run().turn()
    with EventHub(name="chat", control=True) as hub, hub.subscribe() as sub:
        host.register(hub)
        assert control.pending() == []
        assert not control_threads()
        turn.text("first")
        turn.text("second")
        assert control.cancel(turn.run.id)
        assert [seen.event.delta for seen in sub.recv_batch()] == ["first", "second"]
        for thread in control_threads() if Path("/proc/self/task").exists() else ():
            status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
            assert int(status.split("SigBlk:")[1].split()[0], 16) >> (signal.SIGINT - 1) & 1
    wait_until(lambda: not control_threads())


def test_after_its_first_event_a_token_runs_no_python():
    host, calls = ObserverHost(), []
    with EventHub(control=True) as hub:
        host.register(hub)
        turn = host.run().turn()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
        turn.text("token")
        sys.setprofile(None)
    assert calls == []


def test_a_hub_that_is_dropped_takes_its_socket_and_threads_along(hub_folder):
    host = ObserverHost()
    host.register(EventHub(control=True))
    host.run().end()
    del host
    gc.collect()
    wait_until(lambda: not control_threads() and not list(hub_folder.iterdir()))


@pytest.mark.parametrize("has_proc", [True, False])
@pytest.mark.parametrize("folder", ["short", "深" * 70])
def test_any_name_and_folder_will_do(host, tmp_path, monkeypatch, folder, has_proc):
    monkeypatch.setenv("PYOBSERVER_DIR", str(tmp_path / folder))
    if not has_proc:
        monkeypatch.setattr("pyobserver.hub.controlled.paths._DESCRIPTORS", "/absent")
    with EventHub(name="n" * 100, control=True) as hub:
        host.register(hub)
        [path] = (tmp_path / folder).glob("*.sock")
        assert path.stat().st_mode & 0o777 == 0o600
        run = host.run(run_id="line\nbreak \ud800")
        assert Control(hub.name, timeout=30).cancel(run.id)
    assert list((tmp_path / folder).iterdir()) == []


def test_a_pickled_hub_keeps_control(hub, control):
    host = ObserverHost()
    with pickle.loads(pickle.dumps(hub)) as copy:
        host.register(copy)
        run = host.run()
        assert pickle.loads(pickle.dumps(control)).cancel(run.id)


def test_a_hub_without_control_names_the_argument(host, control):
    with EventHub(name="chat") as plain:
        host.register(plain)
        run = host.run()
        for use in (
            control.pending,
            lambda: control.cancel("any"),
            lambda: control.approve("any", by="ada"),
            lambda: RemoteConfirm(plain),
        ):
            with pytest.raises(HubError, match="control=True"):
                use()
        with EventHub(name="chat", control=True):
            assert control.cancel("any") is False
            with pytest.raises(HubError, match="control=True"):
                control.cancel(run.id)


def test_with_no_hub_nothing_takes_effect_and_a_warning_says_why(control, caplog):
    assert control.pending() == []
    assert control.cancel("r") is False
    assert "no hub named 'chat'" in caplog.text


@pytest.mark.parametrize(
    ("mistake", "error", "cause"),
    [
        (lambda: Control("a/b"), ValueError, "cannot name a hub"),
        (lambda: Control("chat", timeout=0), ValueError, "timeout"),
        (lambda: Control("chat", timeout=math.nan), ValueError, "timeout"),
        (lambda: Control("chat", timeout="2"), TypeError, "timeout"),
        (lambda: Control("chat").cancel(7), TypeError, "run_id"),
        (lambda: Control("chat").approve("q", by=None), TypeError, "by"),
        (lambda: Control("chat").cancel("r", reason="x" * 70_000), ValueError, "65,536"),
        (lambda: RemoteConfirm("chat"), TypeError, "EventHub"),
        (lambda: EventHub(control="no"), TypeError, "control"),
    ],
)
def test_a_mistake_is_named(mistake, error, cause):
    with pytest.raises(error, match=cause):
        mistake()
