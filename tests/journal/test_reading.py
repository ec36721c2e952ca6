import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyobserver as po
from pyobserver import EventHub, HubError, ObserverHost, attach, read_events
from pyobserver.journal.cursor import parse_cursor
from pyobserver.sources import read_related
from tests.hub.helpers import drain, numbers, publish
from tests.journal.helpers import PRODUCER, read_all, write
from tests.support import wait_until


def test_a_lapped_reader_fills_the_gap_and_returns_to_the_ring(open_journal, folder):
    hub, turn = open_journal(64)
    with attach("chat") as sub, attach("chat", catch_up=False) as skipping:
        publish(turn, range(10_000))
        assert (numbers(drain(sub)), sub.missed) == (list(range(10_000)), 0)
        assert (numbers(drain(skipping)), skipping.missed) == (list(range(9936, 10_000)), 9936)
        assert hub.flush()
        for path in folder.glob("*.journal"):
            path.rename(path.with_suffix(".hidden"))
        publish(turn, range(10))
        assert (numbers(drain(sub)), sub.missed) == (list(range(10)), 0)


@pytest.mark.parametrize("by_name", [True, False])
def test_a_reader_in_another_process_gets_each_event_once(start_process, folder, by_name):
    script = f"{PRODUCER}\nprint(flush=True)\ninput()\nfor n in range(300_000): turn.text(str(n))"
    child = start_process(script, folder)
    child.stdout.readline()
    with read_events("chat" if by_name else folder, follow=not by_name) as reader:
        print(file=child.stdin, flush=True)
        got = []
        while len(got) < 300_000:
            got += numbers(reader.recv_batch(1000, timeout=20))
        assert (got, reader.missed) == (list(range(300_000)), 0)


def test_producers_that_came_and_went_unseen_are_read_from_their_files(folder, monkeypatch):
    monkeypatch.setattr("pyobserver.hub.sweep.KEPT_RINGS", 0)
    write(folder, [-1])
    with attach("chat", follow=True) as sub:
        for first in range(0, 1000, 10):
            write(folder, range(first, first + 10))
            write(folder, [-2], name="other")
        assert (numbers(drain(sub)), sub.missed) == (list(range(1000)), 0)
        assert len(sub.take_ended()) == 100


def test_by_name_oldest_is_the_rings_unless_a_filter_reaches_back(open_journal, folder):
    write(folder, range(5))
    write(folder, [-1], name="other")
    _, turn = open_journal(4)
    publish(turn, range(5, 20))
    with read_events("chat") as reader:
        assert numbers(drain(reader)) == [16, 17, 18, 19]
    with read_events("chat", since=0) as reader:
        assert numbers(drain(reader)) == list(range(20))
    with read_events("chat", start="now") as reader, read_events(folder, start="now") as by_path:
        publish(turn, [20])
        assert (numbers(drain(reader)), list(by_path)) == ([20], [])


def test_by_path_the_reading_ends_with_what_was_published_at_the_call(open_journal, folder):
    _, turn = open_journal(8)
    publish(turn, range(100))
    with read_events(folder) as reader:
        publish(turn, range(100, 200))
        write(folder, [-1])
        assert numbers(reader) == list(range(100))
    assert numbers(read_all(folder, start=reader.cursor)[0]) == [*range(100, 200), -1]


@given(st.lists(st.integers(0, 4), max_size=60), st.integers(0, 60))
def test_producers_are_merged_by_time_from_any_cursor(tmp_path_factory, order, cut):
    folder = tmp_path_factory.mktemp("runs")
    hubs = {}
    for number, index in enumerate(order):
        if index not in hubs:
            hubs[index] = EventHub(4, arena_bytes=1024, journal=folder)
        event = po.TextDeltaContext(0, str(number))
        hubs[index].on_event(po.ObservedEvent(event, "1-0123456789ab", 1, time.time_ns()))
        if index not in order[number + 1 :] and index % 2:
            hubs[index].close()
    with read_events(folder, follow=True) as reader:
        first = [reader.try_recv() for _ in order[:cut]]
        rest = read_all(folder, start=reader.cursor)[0] if order else []
    for hub in hubs.values():
        hub.close()
    assert numbers(first + rest) == list(range(len(order)))


def test_more_producers_at_once_than_are_opened_together_are_merged(folder):
    hosts = [ObserverHost() for _ in range(80)]
    turns = [host.run().turn() for host in hosts]
    hubs = [EventHub(16, arena_bytes=1024, journal=folder) for _ in hosts]
    for host, hub in zip(hosts, hubs, strict=True):
        host.register(hub)
    for number in range(400):
        turns[-number * 7 % 80].text(str(number))
    for hub in hubs:
        hub.close()
    assert numbers(read_all(folder)[0]) == list(range(400))


def test_a_cursor_has_places_only_for_producers_that_were_open(folder):
    for first in range(0, 300, 3):
        write(folder, range(first, first + 3))
    with read_events(folder) as reader:
        for _ in reader:
            assert len(parse_cursor(reader.cursor).places) <= 2


def test_a_cursor_is_good_by_name_by_path_after_a_restart_and_in_a_copy(open_journal, folder):
    hub, turn = open_journal(4)
    with attach("chat") as sub:
        publish(turn, range(50))
        sub.recv_batch(10)
    hub.close()
    hub, turn = open_journal(4)
    publish(turn, range(50, 100))
    _, by_path = read_all(folder, start=sub.cursor)
    with attach("chat", start=sub.cursor) as again:
        assert (numbers(drain(again)), again.missed) == (list(range(10, 100)), 0)
    publish(turn, [100])
    with attach("chat", start=by_path.cursor) as again:
        assert numbers(drain(again)) == [100]
    assert hub.flush()
    copy = shutil.copytree(folder, folder.with_name("copy"))
    assert numbers(read_all(copy, start=sub.cursor)[0]) == list(range(10, 101))


def test_a_cursor_from_elsewhere_or_cut_short_is_refused(open_hub, folder, tmp_path):
    write(folder, range(3))
    write(tmp_path / "other", range(3))
    cursor = read_all(folder)[1].cursor
    with pytest.raises(ValueError, match="not from the journal"):
        read_events(tmp_path / "other", start=cursor)
    with pytest.raises(ValueError, match="cut or changed"):
        read_events(folder, start=cursor[:-10])
    open_hub()
    with pytest.raises(ValueError, match="does not write to"):
        attach("chat", start=cursor)


@pytest.mark.parametrize("newcomers", [0, 1, 2])
def test_a_folder_restored_from_a_backup_refuses_a_later_cursor(folder, tmp_path, newcomers):
    write(folder, range(3))
    early = read_all(folder)[1].cursor
    backup = shutil.copytree(folder, tmp_path / "backup")
    write(folder, range(3, 6))
    _, reader = read_all(folder, consumer="billing")
    reader.commit()
    shutil.copy(folder / "billing.consumer", backup)
    for number in range(newcomers):
        write(backup, [number])
    with pytest.raises(ValueError, match="restored from a backup"):
        read_events(backup, start=reader.cursor)
    with pytest.raises(HubError, match=r"restored from a backup.*--forget billing"):
        read_events(backup, consumer="billing")
    assert numbers(read_all(backup, start=early)[0]) == list(range(newcomers))


def test_a_consumer_is_told_of_a_wrong_folder_and_a_misspelt_kind(folder, caplog):
    folder.mkdir()
    with pytest.raises(HubError, match="there is no journal"):
        read_events(folder, consumer="billing")
    assert list(folder.iterdir()) == []
    read_events(folder, consumer="billing", follow=True, kinds=["text.delta", "txt"]).close()
    assert "there is no journal" in caplog.text
    assert "unknown kinds: ['txt']" in caplog.text


def test_a_death_is_told_once_wherever_the_cursor_was(start_process, folder):
    child = start_process(f"{PRODUCER}\nturn.text('0')\nprint(flush=True)\ninput()", folder)
    child.stdout.readline()
    with read_events(folder, follow=True) as reader:
        reader.recv()
        before = reader.cursor
        child.kill()
        assert reader.recv(20).kind == "producer.lost"
        after = reader.cursor
    assert [seen.kind for seen in read_all(folder, start=before)[0]] == ["producer.lost"]
    assert read_all(folder, start=after)[0] == []


def test_a_consumer_goes_on_from_its_commit_and_close_commits_nothing(folder):
    write(folder, range(100))
    with read_events(folder, consumer="billing") as reader:
        reader.recv_batch(30)
        reader.commit()
        reader.recv_batch(30)
    events, reader = read_all(folder, consumer="billing", start="now")
    assert numbers(events) == list(range(30, 100))
    reader.commit()
    assert read_all(folder, consumer="billing")[0] == []
    assert len(read_all(folder, consumer="other")[0]) == 100


def test_a_consumer_has_one_reader_at_a_time(start_process, folder):
    write(folder, range(10))
    script = """
        import sys, pyobserver
        reader = pyobserver.read_events(sys.argv[1], consumer="billing")
        print(flush=True)
        input()
    """
    child = start_process(script, folder)
    child.stdout.readline()
    with pytest.raises(HubError, match="already has a live reader"):
        read_events(folder, consumer="billing")
    with pytest.raises(HubError, match="already has a live reader"):
        po.forget_consumer(folder, "billing")
    child.kill()
    child.wait()
    with read_events(folder, consumer="billing") as slow:
        slow.recv()
    read_all(folder, consumer="billing")[1].commit()
    with pytest.raises(HubError, match="another reader has moved"):
        slow.commit()


def test_a_consumer_by_name_reaches_back_and_counts_as_a_subscriber(open_journal, folder):
    write(folder, range(5), name="other")
    hub, turn = open_journal(4)
    publish(turn, range(5, 20))
    with read_events("chat", consumer="billing") as reader:
        assert hub.wait_for_subscribers(1, timeout=0)
        assert numbers(reader.recv_batch(12)) == list(range(12))
        reader.commit()
        hub.close()
        assert numbers(reader) == list(range(12, 20))
    assert numbers(read_all(folder, consumer="billing")[0]) == list(range(12, 20))


def test_only_a_journal_keeps_consumers(open_hub, tmp_path, monkeypatch):
    monkeypatch.setattr("pyobserver.hub.discovery._DEFAULT_TIMEOUT_S", 0)
    with pytest.raises(po.HubNotFound, match="give read_events the journal's path"):
        read_events("chat", consumer="billing")
    open_hub()
    (tmp_path / "events.jsonl").touch()
    for source in ("chat", tmp_path, "nats://127.0.0.1:1/chat"):
        with pytest.raises(ValueError, match="only a journal keeps consumers"):
            read_events(source, consumer="billing")
    with pytest.raises(ValueError, match="cannot name a consumer"):
        read_events(tmp_path, consumer="../billing")


def test_a_damaged_consumer_is_named_and_one_that_an_editor_saved_is_read(folder):
    write(folder, range(10))
    read_all(folder, consumer="billing")[1].commit()
    path = folder / "billing.consumer"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_all(folder, consumer="billing")[0] == []
    path.write_bytes(b"\xff")
    with pytest.raises(HubError, match=r"billing\.consumer is damaged"):
        read_events(folder, consumer="billing")
    assert po.list_consumers(folder) == [po.ConsumerInfo("billing", None, None)]
    po.forget_consumer(folder, "billing")
    assert len(read_all(folder, consumer="billing")[0]) == 10


class Appender(po.LoopObserver):
    def __init__(self, path):
        self.file = open(path, "a")  # noqa: SIM115

    def on_text_delta(self, ctx):
        print(ctx.delta, file=self.file)

    def flush(self):
        self.file.flush()


def test_a_subscriber_process_commits_what_it_has_delivered(open_journal, folder, tmp_path):
    hub, turn = open_journal(16)
    path = tmp_path / "numbers"
    with po.SubscriberProcess(hub, Appender, path, consumer="billing") as child:
        publish(turn, range(1000))
        wait_until(lambda: po.list_consumers(folder)[0].events_behind == 0)
        os.kill(child.pid, signal.SIGKILL)
    publish(turn, range(1000, 2000))
    with po.SubscriberProcess(hub, Appender, path, consumer="billing"):
        pass
    assert path.read_text().split() == [str(number) for number in range(2000)]
    assert po.list_consumers(folder)[0].events_behind == 0


class FailsAtFive(Appender):
    def on_text_delta(self, ctx):
        if ctx.delta == "5":
            raise ConnectionError("the database is away")
        super().on_text_delta(ctx)


def test_a_subscriber_process_never_commits_an_event_that_failed(folder, tmp_path):
    write(folder, range(10))
    path, options = tmp_path / "numbers", {"consumer": "billing", "start": "oldest"}
    with po.SubscriberProcess(folder, FailsAtFive, path, **options) as child:
        wait_until(lambda: not child.is_alive())
    assert "the database is away" in child.error
    with po.SubscriberProcess(str(folder), Appender, path, **options) as child:
        wait_until(lambda: not child.is_alive())
    assert path.read_text().split()[-5:] == ["5", "6", "7", "8", "9"]
    assert po.list_consumers(folder)[0].events_behind == 0


@pytest.mark.parametrize("kind", ["journal", "ledger", "consumer"])
def test_a_follower_may_come_before_the_folder(folder, kind):
    with read_events(folder, follow=True, consumer="c" if kind == "consumer" else None) as reader:
        assert reader.try_recv() is None
        if kind == "ledger":
            with po.EventLedgerObserver(folder) as ledger:
                ledger.on_text_delta(po.TextDeltaContext(0, "1"))
        else:
            threading.Thread(target=write, args=(folder, [1])).start()
        assert numbers([reader.recv(20)]) == [1]


def test_a_journal_beside_a_ledger_is_read_with_a_warning(folder, caplog):
    write(folder, [1])
    (folder / "events.jsonl").touch()
    assert numbers(read_all(folder)[0]) == [1]
    assert "holds a journal" in caplog.text
    with pytest.raises(ValueError, match="give its folder"):
        read_events(next(folder.glob("*.journal")))


def test_a_journal_that_is_replaced_under_a_follower_is_an_error(folder):
    write(folder, [1])
    with read_events(folder, follow=True) as reader:
        drain(reader)
        shutil.rmtree(folder)
        write(folder, [2])
        with pytest.raises(HubError, match="was replaced"):
            reader.recv(20)


def bytes_read():
    with open("/proc/thread-self/io") as file:
        return int(file.readline().split()[1])


@pytest.fixture
def many_runs(folder):
    """Forty runs of 50,000 tokens, and a sub-agent of the first at the very end."""
    host, times = ObserverHost(), []
    with EventHub(journal=folder) as hub:
        host.register(hub)
        for index in range(40):
            times.append(time.time())
            with host.run(run_id=f"{index:02}-begin-end-{index:02}") as run, run.turn() as turn:
                host.text_batch([turn] * 50_000, ["token"] * 50_000)
        host.on_run_start(po.RunStartContext(run_id="child", parent_run_id="00-begin-end-00"))
    return times


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="needs Linux's counters")
def test_finding_a_run_or_a_time_reads_a_small_part(many_runs, folder):
    size = sum(path.stat().st_size for path in folder.glob("*.journal"))
    for options, wanted in [
        ({"run_id": "17-begin-end-17"}, ["17-begin-end-17"]),
        ({"since": datetime.fromtimestamp(many_runs[-1])}, ["39-begin-end-39", "child"]),
    ]:
        before = bytes_read()
        events, reader = read_all(folder, kinds=["run.start"], **options)
        assert ([seen.run_id for seen in events], reader.missed) == (wanted, 0)
        assert bytes_read() - before < size / 4
    for name in ("00-begin", "n-end-00"):
        before = bytes_read()
        events = list(read_related(folder, name))
        assert sum(seen.run_id == "00-begin-end-00" for seen in events) >= 50_004
        assert events[-1].run_id == "child"
        assert bytes_read() - before < size / 4


def test_lag_is_shown_for_readers_and_consumers(open_journal, folder):
    _, turn = open_journal(16)
    began = time.time()
    with attach("chat") as sub, read_events(folder, consumer="billing", follow=True) as consumer:
        publish(turn, range(100))
        sub.recv_batch(10)
        first = consumer.recv_batch(30)[0]
        consumer.commit()
        [hub] = po.list_hubs()
        [reader], journal = hub.readers, po.inspect_journal(hub.journal)
        assert (reader.pid, reader.events_behind) == (os.getpid(), 90)
        assert 0 < reader.seconds_behind <= time.time() - began
        [billing] = journal.consumers
        assert (billing.name, billing.events_behind) == ("billing", 70)
        assert 0 < billing.seconds_behind <= time.time() - began
        last = drain(sub)[-1]
        assert (journal.events, journal.open_producers) == (100, 1)
        assert (journal.first_ns, journal.last_ns) == (first.time_ns, last.time_ns)
        [reader] = po.list_hubs()[0].readers
        assert (reader.events_behind, reader.seconds_behind) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_reads_on_from_the_same_place(folder):
    write(folder, range(5000))
    with read_events(folder) as reader:
        reader.recv_batch(10)
        if (pid := os.fork()) == 0:
            time.sleep(0.25)
            os._exit(numbers(reader) != list(range(10, 5000)))
        assert numbers(reader) == list(range(10, 5000))
    assert os.waitpid(pid, 0)[1] == 0


DELTAS = st.one_of(st.text("ab", max_size=20), st.text("aé", max_size=12))


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(DELTAS, max_size=12))), st.integers(1, 50))
def test_columns_from_the_file_are_the_events(tmp_path_factory, bursts, max_events):
    folder, host = tmp_path_factory.mktemp("runs"), ObserverHost()
    run = host.run()
    turns = [run.turn(), run.turn(), host.run().turn()]
    with EventHub(arena_bytes=1 << 16, journal=folder) as hub, hub.subscribe() as live:
        host.register(hub)
        for index, deltas in bursts:
            for delta in deltas:
                turns[index].text(delta)
        wanted = drain(live)
    got = []
    with read_events(folder) as reader, contextlib.suppress(po.HubClosed):
        while columns := reader.recv_columns(max_events):
            assert len(columns) <= max_events
            got += map(columns.event, range(len(columns)))
    assert got == wanted
    assert [seen.run_id for seen in got] == [seen.run_id for seen in wanted]
    assert read_all(folder, start=reader.cursor)[0] == []


def test_a_cursor_from_before_the_first_producer_misses_no_run(open_journal, folder):
    write(folder, [-1])
    with read_events("chat", follow=True) as early:
        pass
    write(folder, [0])
    _, turn = open_journal()
    publish(turn, [1])
    with read_events("chat", start=early.cursor) as reader:
        assert (numbers(drain(reader)), reader.missed) == ([0, 1], 0)
    assert numbers(read_all(folder, start=early.cursor)[0]) == [0, 1]


@pytest.mark.parametrize("other_is_first", [True, False])
def test_a_names_cursor_keeps_the_places_of_other_names(open_journal, folder, other_is_first):
    other = open_journal(name="other")[1] if other_is_first else None
    with attach("chat", follow=True) as sub:
        _, turn = open_journal()
        other = other or open_journal(name="other")[1]
        publish(turn, [0])
        assert numbers(drain(sub)) == [0]
    publish(other, [1])
    assert numbers(read_all(folder, start=sub.cursor)[0]) == [1]


def test_a_follower_of_a_name_goes_on_in_a_journal_that_replaces_the_first(folder, caplog):
    with attach("chat", follow=True) as sub:
        for number in range(3):
            shutil.rmtree(folder, ignore_errors=True)
            write(folder, [number])
            assert numbers([sub.recv(20)]) == [number]
        assert sub.recv_batch(timeout=0.5) == []
    assert "was replaced" in caplog.text


def test_a_consumer_by_name_keeps_up_with_a_producer_that_joined_late(start_process, folder):
    script = """
        import resource, signal, sys
        from pyobserver import *
        from pyobserver.hub.journaled.saving import Saving
        join = Saving.join
        def join_on_a_full_disk(self, **options):
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))
            join(self, **options)
        Saving.join = join_on_a_full_disk
        host = ObserverHost()
        turn = host.run().turn()
        hub = EventHub(name="chat", journal=sys.argv[1])
        host.register(hub)
        turn.text("0")
        print(flush=True)
        input()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        turn.text("1")
        while not hub.flush():
            pass
        print(flush=True)
        input()
        turn.text("2")
    """
    child = start_process(script, folder, stderr=subprocess.DEVNULL)
    child.stdout.readline()
    with read_events("chat", consumer="billing") as reader:
        assert numbers([reader.recv(20)]) == [0]
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        assert numbers(reader.recv_batch(timeout=20) + reader.recv_batch(timeout=0.5)) == [1]
        reader.commit()
    child.communicate("\n")
    assert numbers(read_all(folder, consumer="billing")[0]) == [2]


def test_a_subscriber_commits_what_it_has_relayed_to_a_hub(open_journal, folder):
    hub, turn = open_journal()
    publish(turn, range(3))
    with po.SubscriberProcess(hub, EventHub, consumer="relay", start="oldest"):
        pass
    assert po.list_consumers(folder)[0].events_behind == 0
