import logging
import multiprocessing
import os
import pickle
import stat
import threading

import pytest

import pyobserver as po
from pyobserver import EventHub, HubError, Journal, ObserverHost
from tests.hub.helpers import drain, numbers, publish
from tests.journal.helpers import PRODUCER, read_all, size_of, write
from tests.samples import EVERY_KIND
from tests.support import run_python, wait_until


def test_every_kind_is_the_same_live_and_from_the_file(folder):
    host = ObserverHost(raise_errors=True)
    with EventHub(name="chat", journal=folder) as hub, hub.subscribe() as live:
        host.register(hub)
        for event in EVERY_KIND:
            host.emit(event)
        seen_live = drain(live)
    stored, reader = read_all(folder)
    assert len(stored) == len(EVERY_KIND)
    assert stored == seen_live
    assert [seen.run_id for seen in stored] == [seen.run_id for seen in seen_live]
    assert reader.missed == 0


@pytest.mark.parametrize("capacity", [1, 7, 4096])
@pytest.mark.parametrize("padding", [0, 170, 200, 3000])
def test_a_producer_that_outruns_the_disk_loses_nothing(open_journal, folder, capacity, padding):
    hub, turn = open_journal(capacity, arena_bytes=1 << 13)
    count = 20_000 if capacity > 7 and padding < 3000 else 1500
    for number in range(count):
        turn.text(f"{number}{' ' * (number * 7 % (padding + 1))}")
    hub.close()
    events, reader = read_all(folder)
    assert numbers(events) == list(range(count))
    assert reader.missed == 0


@pytest.mark.parametrize("hubs", [1, 2])
def test_batches_wait_for_each_journal_too(tmp_path, hubs):
    host = ObserverHost(raise_errors=True)
    turns = [host.run().turn() for _ in range(100)]
    folders = [tmp_path / str(index) for index in range(hubs)]
    opened = [EventHub(64 << i, arena_bytes=4096, journal=path) for i, path in enumerate(folders)]
    for hub in opened:
        host.register(hub)
    for first in range(0, 10_000, 100):
        host.text_batch(turns, [f"{n}{' ' * (n % 250)}" for n in range(first, first + 100)])
    for hub, path in zip(opened, folders, strict=True):
        hub.close()
        assert numbers(read_all(path)[0]) == list(range(10_000))


def test_threads_that_wait_keep_their_order_and_their_times(folder):
    host = ObserverHost(raise_errors=True)
    turns = [host.run().turn() for _ in range(4)]
    with EventHub(16, journal=folder) as hub:
        host.register(hub)
        threads = [threading.Thread(target=publish, args=(turn, range(2000))) for turn in turns]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    events, _ = read_all(folder)
    assert [seen.seq for seen in events] == list(range(1, 8001))
    for run_id in {seen.run_id for seen in events}:
        assert numbers(seen for seen in events if seen.run_id == run_id) == list(range(2000))


def test_the_files_are_private(open_journal, folder):
    hub, turn = open_journal()
    publish(turn, range(50_000))
    with po.read_events(folder, consumer="billing"):
        assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert hub.journal == Journal(folder)


def test_a_payload_that_is_too_large_is_cut_in_the_journal_too(open_journal, folder):
    hub, turn = open_journal(arena_bytes=4096)
    turn.text("x" * 10_000)
    hub.close()
    [seen], _ = read_all(folder)
    assert seen.truncated
    assert len(seen.event.delta) <= hub.max_event_bytes


def test_the_thread_starts_with_the_first_event_and_ends_with_the_hub(folder):
    script = """
def threads():
    return len(os.listdir("/proc/self/task"))
before = threads()
turn.text("a")
during = threads()
hub.close()
while threads() > 1:
    time.sleep(0.01)
print(before, during)
"""
    assert run_python(PRODUCER + script, folder).stdout.split() == ["1", "2"]


def test_flush_puts_the_events_in_the_file(open_journal, folder, monkeypatch, tmp_path):
    hub, turn = open_journal(journal=Journal(folder, fsync=3600))
    assert hub.flush() is True
    publish(turn, range(100))
    assert hub.flush(timeout=20) is True
    monkeypatch.setenv("PYOBSERVER_DIR", str(tmp_path / "elsewhere"))
    assert numbers(read_all(folder)[0]) == list(range(100))


def test_flush_is_false_without_a_journal_and_after_a_dropped_event(open_hub, open_journal):
    assert open_hub(name="plain")[0].flush() is False
    hub, turn = open_journal()
    turn.text("0")
    hub.close()
    assert hub.flush() is True
    turn.text("1")
    assert hub.flush() is False


def test_a_producer_that_never_waits_counts_what_it_lost(open_journal, folder):
    hub, turn = open_journal(2, journal=Journal(folder, wait_s=0))
    publish(turn, range(100_000))
    assert hub.flush() is False
    turn.text("100000")
    wait_until(hub.flush)
    hub.close()
    events, reader = read_all(folder)
    assert reader.missed > 0
    assert len(events) + reader.missed == 100_001
    assert sum(seen.missed for seen in events) == reader.missed


def child_that_publishes(hub, first):
    host = ObserverHost()
    turn = host.run().turn()
    host.register(hub)
    publish(turn, range(first, first + 1000))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_write_files_of_their_own(open_journal, folder, method, monkeypatch):
    monkeypatch.chdir(folder.parent)
    hub, turn = open_journal(64, journal="runs")
    publish(turn, range(1000))
    monkeypatch.chdir("/")
    context = multiprocessing.get_context(method)
    children = [context.Process(target=child_that_publishes, args=(hub, n)) for n in (1000, 2000)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    events, reader = read_all(folder)
    assert sorted(numbers(events)) == list(range(3000))
    assert len(events) == 3000
    assert len({seen.producer for seen in events}) == 3
    assert reader.missed == 0


def test_a_hub_that_the_first_release_pickled_still_opens():
    with pickle.loads(b"cpyobserver.hub.hub\n_reopen\n(I64\nVchat\nI4096\ntR.") as hub:
        assert (hub.name, hub.journal) == ("chat", None)


@pytest.mark.parametrize("death", ["os._exit(0)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_every_event_of_a_killed_producer_is_read(start_process, folder, hub_folder, death):
    script = f"{PRODUCER}\nfor n in range(5000): turn.text(str(n))\n{death}"
    child = start_process(script, folder)
    child.wait()
    first, _ = read_all(folder)
    assert os.listdir(hub_folder) == []
    again, reader = read_all(folder)
    assert first == again
    assert numbers(again[:-1]) == list(range(5000))
    assert (again[-1].kind, again[-1].event.pid) == ("producer.lost", child.pid)
    assert again[-1].time_ns == again[-2].time_ns
    assert reader.missed == 0


def test_any_sweep_saves_a_dead_ring(start_process, folder, hub_folder):
    start_process(f"{PRODUCER}\nturn.text('0')\nos._exit(0)", folder).wait()
    assert po.list_hubs(unsaved=True) == []
    assert os.listdir(hub_folder) == []
    assert numbers(read_all(folder)[0]) == [0]


def test_a_dead_ring_is_saved_into_a_folder_that_was_renamed(start_process, folder, hub_folder):
    start_process(f"{PRODUCER}\nturn.text('0')\nos._exit(0)", folder).wait()
    moved = folder.rename(folder.with_name("archive"))
    assert numbers(read_all(moved)[0]) == [0]
    assert os.listdir(hub_folder) == []
    assert numbers(read_all(moved)[0]) == [0]


def test_a_living_child_does_not_make_its_dead_parent_look_alive(start_process, folder):
    script = "\nturn.text('0')\nif not os.fork(): print(flush=True); sys.stdin.read()\nos._exit(0)"
    parent = start_process(PRODUCER + script, folder)
    # The child has its parent's locks until it first runs, which may be after the parent's end.
    assert parent.stdout.readline() == "\n"
    parent.wait()
    assert [seen.kind for seen in read_all(folder)[0]] == ["text.delta", "producer.lost"]


def test_producers_of_one_name_must_name_one_folder(open_hub, open_journal, folder, tmp_path):
    hub, _ = open_journal()
    for other in (None, tmp_path / "other"):
        with pytest.raises(HubError, match="must name the same folder"):
            open_hub(journal=other)
    (tmp_path / "link").symlink_to(folder)
    open_journal(journal=tmp_path / "link")[0].close()
    hub.close()
    open_hub()
    with pytest.raises(HubError, match="journal=None"):
        open_journal()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"directory": 7}, TypeError, "must be a path"),
        ({"directory": ""}, ValueError, "must be a path"),
        ({"directory": "x/" * 2000}, ValueError, "must be under"),
        ({"max_bytes": 0}, ValueError, "max_bytes"),
        ({"max_bytes": "1 GB"}, TypeError, "max_bytes"),
        ({"max_age_s": float("nan")}, ValueError, "max_age_s"),
        ({"fsync": True}, TypeError, "interval in seconds"),
        ({"wait_s": -1}, ValueError, "wait_s"),
    ],
)
def test_bad_settings_are_named(options, error, words):
    with pytest.raises(error, match=words):
        Journal(**{"directory": "runs"} | options)


def test_a_bound_that_was_meant_in_megabytes_is_warned_of(caplog):
    Journal("runs", max_bytes=500)
    assert "max_bytes=500 is in bytes" in caplog.text


def test_a_file_cannot_be_a_journal(folder, hub_folder):
    folder.write_text("text")
    with pytest.raises(HubError, match="is a file"):
        EventHub(journal=folder)
    assert os.listdir(hub_folder) == []


def test_max_bytes_bounds_the_folder_and_oldest_has_missed_nothing(folder):
    for first in range(0, 300_000, 100_000):
        write(Journal(folder, max_bytes=200_000), range(first, first + 100_000))
        assert 100_000 < size_of(folder) <= 200_000
    events, reader = read_all(folder)
    assert numbers(events) == list(range(300_000 - len(events), 300_000))
    assert reader.missed == 0


def test_an_overtaken_consumer_gets_the_exact_count(folder):
    journal = Journal(folder, max_bytes=100_000)
    write(journal, range(100))
    with po.read_events(folder, consumer="billing") as reader:
        reader.recv_batch(10)
        reader.commit()
    for first in range(100, 90_100, 30_000):
        write(journal, range(first, first + 30_000))
    events, reader = read_all(folder, consumer="billing")
    assert reader.missed == numbers(events)[0] - 10 > 60_000
    assert reader.missed == reader.orphaned + events[0].missed
    assert numbers(events)[-1] == 90_099


def test_max_age_spares_what_a_consumer_has_not_committed(folder):
    journal = Journal(folder, max_age_s=60)
    write(journal, range(10))
    write(journal, range(10, 20))
    with po.read_events(folder, consumer="billing") as reader:
        reader.recv_batch(15)
        reader.commit()
    for path in folder.glob("*.journal"):
        os.utime(path, (0, 0))
    write(journal, [20])
    assert numbers(read_all(folder)[0]) == list(range(10, 21))
    po.forget_consumer(folder, "billing")
    write(journal, [21])
    assert numbers(read_all(folder)[0]) == [20, 21]


def test_a_removed_folder_is_logged_and_harms_nothing(open_journal, folder, caplog):
    hub, turn = open_journal(16)
    for path in folder.iterdir():
        path.unlink()
    folder.rmdir()
    with caplog.at_level(logging.ERROR, "pyobserver"):
        publish(turn, range(1000))
        assert hub.flush() is False
    assert "cannot be written" in caplog.text


def test_a_signal_handler_may_raise_during_the_wait(folder):
    script = """
        import signal, sys
        from pyobserver import *
        host = ObserverHost()
        turn = host.run().turn()
        hub = EventHub(1, journal=sys.argv[1])
        host.register(hub)
        def time_out(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, time_out)
        returned = raised = 0
        while not hub.dropped:
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            try:
                while True:
                    turn.text("a")
            except TimeoutError:
                raised += 1
        hub.close()
        reader = read_events(sys.argv[1])
        list(reader)
        print(reader.missed, hub.dropped, host.errors)
    """
    assert run_python(script, folder).stdout.split() == ["1", "1", "0"]


def test_a_flush_that_is_tried_again_is_true_only_once_the_events_are_stored(open_journal, folder):
    hub, turn = open_journal(journal=Journal(folder, fsync=3600))
    for number in range(20):
        turn.text(str(number))
        while not hub.flush(0):
            pass
        assert hub._publisher._saving.saver.synced == number + 1


def test_a_tail_is_saved_after_another_container_has_sealed_its_producer(
    start_process, folder, hub_folder, monkeypatch, tmp_path
):
    script = f"{PRODUCER}\nfor n in range(100): turn.text(str(n))\nos._exit(0)"
    start_process(script, folder).wait()
    hidden = hub_folder.rename(hub_folder.with_suffix(".hidden"))
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PYOBSERVER_DIR", str(tmp_path / "hubs"))
        write(Journal(folder, max_bytes=1), [-1])
    hidden.rename(hub_folder)
    assert po.list_hubs(unsaved=True) == []
    assert numbers(read_all(folder)[0]) == list(range(100))
