import collections
import os
import signal
import threading

import psutil
import pytest

from pyobserver import ProducerLostContext, attach, list_hubs
from pyobserver.hub import sweep, tombstones
from tests.hub.helpers import PRODUCER, drain, numbers, publish
from tests.support import ROOT, run_python, wait_until


def by_producer(events):
    groups = collections.defaultdict(list)
    for seen in events:
        groups[seen.producer].append(seen)
    return list(groups.values())


def test_64_producers_that_start_at_once_are_all_read_in_order(start_process, hub_folder):
    parent = start_process("""
        import os, sys
        from pyobserver import EventHub, ObserverHost
        go, tell = os.pipe()
        for _ in range(64):
            if os.fork() == 0:
                os.read(go, 1)
                host = ObserverHost()
                turn = host.run().turn()
                with EventHub(512, name="chat", arena_bytes=1 << 15) as hub:
                    host.register(hub)
                    hub.wait_for_subscribers()
                    for number in range(200):
                        turn.text(str(number))
                os._exit(0)
        os.write(tell, bytes(64))
        for _ in range(64):
            os.wait()
    """)
    wait_until(lambda: [len(hub.producers) for hub in list_hubs()] == [64])
    with attach("chat", start="oldest") as sub:
        assert [numbers(group) for group in by_producer(sub)] == [[*range(200)]] * 64
    assert parent.wait() == 0
    assert list(hub_folder.iterdir()) == []


def test_a_ring_that_opens_and_closes_while_the_reader_is_away_is_read_whole(open_hub, hub_folder):
    with attach("chat", follow=True) as sub:
        for start in range(0, 600, 2):
            hub, turn = open_hub(arena_bytes=1024, capacity=4)
            publish(turn, [start, start + 1])
            hub.close()
        assert (sorted(numbers(drain(sub))), sub.missed) == ([*range(600)], 0)
        assert sorted(path.suffix for path in hub_folder.iterdir()) == [".hub", ".reader"]


def test_past_the_bound_closed_rings_count_as_missed(open_hub, hub_folder):
    sub = attach("chat", follow=True)
    for _ in range(20):
        hub, turn = open_hub()
        for _ in range(3):
            turn.text("x" * 1_000_000)
        hub.close()
    assert (
        sum(path.stat().st_blocks * 512 for path in hub_folder.glob("*.ring")) <= sweep.KEPT_BYTES
    )
    received = len(drain(sub))
    assert 0 < received < 60
    assert sub.missed == sub.orphaned == 60 - received


def test_a_reader_that_outsleeps_the_tombstones_is_still_told(open_hub, monkeypatch, caplog):
    monkeypatch.setattr(tombstones, "KEPT", 4)
    monkeypatch.setattr(sweep, "KEPT_RINGS", 0)
    sub = attach("chat", follow=True)
    for _ in range(10):
        hub, turn = open_hub()
        turn.text("a")
        hub.close()
    assert (drain(sub), sub.missed) == ([], 10)
    assert "6 of them are forgotten" in caplog.text


def test_a_busy_producer_starves_no_other(open_hub):
    (hub, busy), (_, quiet) = open_hub(), open_hub()
    sub = hub.subscribe()
    publish(busy, [0] * 60_000)
    sub.recv()
    publish(quiet, [1])
    assert 1 in numbers(sub.recv_batch(3000))


def test_a_sleeping_reader_is_woken_by_a_producer_that_it_has_never_seen(open_hub, monkeypatch):
    monkeypatch.setattr("pyobserver.events.reader.LONGEST_PAUSE_S", 600)
    sub = attach("chat", follow=True)
    for number in range(3):
        threading.Timer(0.05, lambda number=number: publish(open_hub()[1], [number])).start()
        assert numbers([sub.recv()]) == [number]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_child_has_a_ring_of_its_own_and_closes_it(method):
    code = """
        import multiprocessing, sys
        from pyobserver import *
        from tests.hub.observers import emit_in_child
        with EventHub(name="chat") as hub:
            sub = hub.subscribe()
            context = multiprocessing.get_context(sys.argv[1])
            child = context.Process(target=emit_in_child, args=[hub])
            child.start()
            child.join()
            hub.on_custom(CustomContext("parent", None))
        print(sorted((seen.event.name, seen.seq) for seen in sub))
    """
    done = run_python(code, method, cwd=ROOT)
    assert (done.stdout, done.stderr) == ("[('child', 1), ('parent', 1)]\n", "")


def test_a_forked_child_that_exits_leaves_its_parents_ring_alone(hub_folder):
    sub = attach("chat", follow=True)
    run_python(
        PRODUCER
        + """
turn.text("1")
for emits in True, False:
    if os.fork() == 0:
        if emits:
            turn.text("2")
        sys.exit()
    os.wait()
turn.text("3")
"""
    )
    events = drain(sub)
    assert sorted(numbers(group) for group in by_producer(events)) == [[1, 3], [2]]
    assert len(events) == 3


def test_a_forked_child_may_go_on_reading_a_subscription():
    done = run_python(
        PRODUCER
        + """
sub = hub.subscribe()
turn.text("1"); turn.text("2")
sub.recv()
if os.fork() == 0:
    print("child", *(seen.event.delta for seen in sub))
    sys.exit()
hub.wait_for_subscribers(2)
turn.text("3")
hub.close()
os.wait()
print("parent", *(seen.event.delta for seen in sub))
"""
    )
    assert (done.stdout, done.stderr) == ("child 2 3\nparent 2 3\n", "")


def test_a_killed_producer_is_drained_and_then_reported_under_any_filter(start_process, hub_folder):
    producer = start_process(
        PRODUCER
        + """
hub.wait_for_subscribers(2)
turn.text("1")
if os.fork() == 0:  # A child that outlives it must not make it look alive.
    sys.stdin.read()
    os._exit(0)
os.kill(os.getpid(), 9)
"""
    )
    sub, filtered = attach("chat", timeout=60), attach("chat", kinds=["usage"], run_id="other")
    delta, lost = sub
    assert lost.event == ProducerLostContext(producer.pid)
    assert (lost.producer, lost.seq, sub.missed) == (delta.producer, 0, 0)
    assert lost.time_ns - delta.time_ns < 5e9
    assert [seen.kind for seen in filtered] == ["producer.lost"]
    assert list(hub_folder.iterdir()) == []


def test_a_death_is_noticed_while_another_producer_keeps_the_reader_busy(open_hub, start_process):
    hub, turn = open_hub()
    sub = hub.subscribe()
    start_process(PRODUCER + "os.kill(os.getpid(), 9)")

    def lost():
        publish(turn, range(3))
        return "producer.lost" in [seen.kind for seen in sub.recv_batch(2)]

    assert wait_until(lost)


def test_a_stopped_producer_is_not_dead(start_process):
    producer = start_process(PRODUCER + "print(flush=True); sys.stdin.read()")
    producer.stdout.readline()
    producer.send_signal(signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        attach("chat").recv(0.6)


def test_stale_segments_go_whatever_pid_they_bear_and_live_ones_stay(
    open_hub, start_process, hub_folder
):
    producer = start_process(PRODUCER + "sub = hub.subscribe(); print(flush=True); time.sleep(99)")
    producer.stdout.readline()
    producer.kill()
    producer.wait()
    [ring] = hub_folder.glob("*.ring")
    ring.rename(str(ring).replace(f".{producer.pid}-", f".{os.getpid()}-"))
    open_hub(name="other")
    assert [hub.name for hub in list_hubs()] == ["other"]
    assert sorted(path.name[:5] for path in hub_folder.iterdir()) == ["other"] * 3


def test_a_stopped_reader_learns_exactly_what_it_lost(open_hub, start_process):
    hub, turn = open_hub(100)
    reader = start_process("""
        import pyobserver
        sub = pyobserver.attach("chat")
        print(flush=True)
        print(len(list(sub)), sub.missed)
    """)
    reader.stdout.readline()
    reader.send_signal(signal.SIGSTOP)
    os.waitpid(reader.pid, os.WUNTRACED)
    publish(turn, range(1000))
    hub.close()
    reader.send_signal(signal.SIGCONT)
    assert reader.communicate(timeout=20)[0] == "100 900\n"


def test_a_reader_killed_in_its_sleep_costs_one_wake_up(open_hub, start_process, hub_folder):
    hub, turn = open_hub()
    reader = start_process("import pyobserver; pyobserver.attach('chat').recv()")
    [control] = hub_folder.glob("*.hub")

    def wake_word():
        return control.read_bytes()[128]

    armed = wait_until(lambda: wake_word() & 1 and wake_word())
    reader.kill()
    reader.wait()
    publish(turn, range(100))
    assert wake_word() == armed + 1
    assert not hub.wait_for_subscribers(timeout=0)


def test_a_reader_in_another_process_keeps_count_through_a_burst(open_hub, start_process):
    hub, turn = open_hub(256)
    reader = start_process("""
        import pyobserver
        sub, last, received = pyobserver.attach("chat"), 0, 0
        for seen in sub:
            assert int(seen.event.delta) == seen.seq == last + seen.missed + 1
            last, received = seen.seq, received + 1
        print(received + sub.missed)
    """)
    hub.wait_for_subscribers()
    publish(turn, range(1, 1_000_001))
    hub.close()
    assert reader.communicate(timeout=60)[0] == "1000000\n"


def test_a_cursor_drains_a_producer_that_was_killed_meanwhile(start_process):
    code = "input(); turn.text('1'); os.kill(os.getpid(), 9)"
    producer = start_process(PRODUCER + code)
    with attach("chat", timeout=60) as sub:
        cursor = sub.cursor
    producer.communicate("\n")
    assert [seen.kind for seen in attach("chat", start=cursor)] == ["text.delta", "producer.lost"]


def test_a_slow_reader_holds_a_bounded_backlog_of_ended_rings(open_hub, monkeypatch, hub_folder):
    monkeypatch.setattr("pyobserver.hub.roster._MAX_BACKLOG_BYTES", 1 << 20)
    sub, received = attach("chat", follow=True), 0
    for _ in range(30):
        hub, turn = open_hub()
        publish(turn, range(5000))
        hub.close()
        received += len(sub.recv_batch(1024))
    mapped = [one for one in psutil.Process().memory_maps() if str(hub_folder) in one.path]
    assert len(mapped) < 10
    assert received + len(drain(sub)) + sub.missed == 30 * 5000


def test_a_loss_that_no_event_carried_is_announced_at_exit():
    sub = attach("chat", follow=True)
    run_python(PRODUCER + "hub.on_missed(7)")
    assert (drain(sub), sub.missed) == ([], 7)
