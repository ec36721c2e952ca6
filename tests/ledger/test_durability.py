import errno
import fcntl
import os
import threading
from collections import Counter

import pytest

import pyobserver as po
from pyobserver.ledger.writing import appender
from tests.ledger.helpers import host_of, note, notes, rows
from tests.support import run_python, wait_until

PRELUDE = """
import os, sys, time
import pyobserver as po
host = po.ObserverHost(raise_errors=True)
ledger = po.EventLedgerObserver(sys.argv[1], max_bytes=int(os.environ.get("MAX", 1 << 40)))
host.register(ledger)
"""


@pytest.mark.parametrize("kill_after", [1, 300, 2000])
def test_after_kill_9_each_row_whose_callback_returned_is_there(
    kill_after, tmp_path, start_process
):
    writer = start_process(
        PRELUDE
        + """
for number in range(10**9):
    host.emit(po.TextDeltaContext(number, "a"))
    host.emit(po.CustomContext("n", "x" * 5000, turn=number))
    os.write(1, b".")
""",
        tmp_path,
    )
    returned = len(writer.stdout.read(kill_after))
    writer.kill()
    returned += len(writer.stdout.read())
    with po.EventLedgerObserver(tmp_path) as ledger:
        ledger.on_custom(note("next"))
    *events, last = po.read_ledger(tmp_path)
    assert [seen.turn for seen in events[: 2 * returned]] == sorted([*range(returned)] * 2)
    assert last.event == note("next")


def test_a_file_cut_at_any_byte_of_its_last_row_loses_only_that_row(tmp_path, caplog):
    with po.EventLedgerObserver(tmp_path) as ledger:
        ledger.on_custom(note("first"))
        ledger.on_custom(note("5 €"))
    whole = ledger.path.read_bytes()
    for size in range(whole.index(b"\n") + 2, len(whole)):
        ledger.path.write_bytes(whole[:size])
        caplog.clear()
        with po.EventLedgerObserver(tmp_path) as ledger:
            ledger.on_custom(note("new"))
        assert ("ended within a row" in caplog.text) == (size < len(whole) - 1)
        damage = []
        got = notes(po.read_ledger(tmp_path, on_damage=damage.append))
        if size == len(whole) - 1:
            assert (got, damage) == (["first", "5 €", "new"], [])
        else:
            assert (got, [error.line for error in damage]) == (["first", "new"], [2])


def test_a_line_that_another_writer_left_torn_does_not_spoil_our_next(tmp_path):
    with po.EventLedgerObserver(tmp_path) as ledger:
        ledger.on_custom(note(1))
        with ledger.path.open("ab") as other:
            other.write(b'{"v":1,"se')
        ledger.on_custom(note(2))
    assert notes(po.read_ledger(tmp_path)) == [1, 2]


@pytest.mark.parametrize(("max_bytes", "patience_s"), [(1 << 40, 0), (1 << 20, 60)])
def test_eight_processes_append_large_rows_without_mixing_them(
    max_bytes, patience_s, tmp_path, start_process
):
    code = PRELUDE + (
        f"sys.modules['pyobserver.ledger.writing.appender']._LOCK_PATIENCE_S = {patience_s}\n"
        "print(flush=True); input()\n"
        "for n in range(50): host.emit(po.CustomContext('n', sys.argv[2] * (256 << 10), turn=n))"
    )
    env = os.environ | {"MAX": str(max_bytes)}
    writers = [start_process(code, tmp_path, letter, env=env) for letter in "abcdefgh"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    assert [writer.wait() for writer in writers] == [0] * 8
    turns = {}
    for seen in po.read_ledger(tmp_path, strict=True):
        assert seen.event.data == seen.event.data[0] * (256 << 10)
        turns.setdefault(seen.event.data[0], []).append(seen.turn)
    assert turns == {letter: list(range(50)) for letter in "abcdefgh"}
    assert sum(part.read_bytes().count(b"\n") for part in tmp_path.glob("events*")) == 400
    assert max(part.stat().st_size for part in tmp_path.iterdir()) <= max_bytes


def test_a_fork_repeats_no_waiting_row_and_the_child_is_a_new_producer(tmp_path):
    run_python(
        PRELUDE
        + """
for _ in range(3):
    host.emit(po.TextDeltaContext(0, "before"))
if not (child := os.fork()):
    for _ in range(2):
        host.emit(po.TextDeltaContext(0, "child"))
    while ledger.path.read_text().count("child") < 2:
        time.sleep(0.01)
    host.emit(po.TextDeltaContext(0, "child"))
    ledger.flush()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
host.emit(po.TextDeltaContext(0, "after"))
""",
        tmp_path,
    )
    producers = {}
    for row in rows(tmp_path):
        producers.setdefault(row["producer"], []).append((row["seq"], row["data"]["delta"]))
    assert sorted(producers.values()) == [
        [(1, "before"), (2, "before"), (3, "before"), (4, "after")],
        [(1, "child"), (2, "child"), (3, "child")],
    ]


def test_children_forked_beside_a_busy_thread_write_their_rows_at_exit(tmp_path):
    run_python(
        PRELUDE
        + """
import multiprocessing, threading
def churn():
    while not done.is_set():
        host.emit(po.CustomContext("busy", 0))
def child():
    host.emit(po.TextDeltaContext(0, "a"))
    host.emit(po.TextDeltaContext(0, "b"))
done = threading.Event()
threading.Thread(target=churn).start()
for _ in range(8):
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
done.set()
""",
        tmp_path,
    )
    events = list(po.read_ledger(tmp_path, strict=True))
    assert Counter(seen.kind for seen in events)["text.delta"] == 16
    assert len({(seen.producer, seen.seq) for seen in events}) == len(events)


def test_a_writer_that_stopped_with_the_lock_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "_LOCK_PATIENCE_S", 0.05)
    holder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    with po.EventLedgerObserver(tmp_path, max_bytes=200) as ledger:
        for number in range(3):
            ledger.on_custom(note(number))
        assert len(rows(tmp_path)) == 3
        os.close(holder)
        ledger.on_custom(note(3))
    assert len(rows(tmp_path)) == 1


@pytest.fixture
def syncs(monkeypatch):
    """The thread, the inode and its size at each fsync."""
    calls, real = [], os.fsync

    def fsync(fd):
        status = os.fstat(fd)
        real(fd)
        calls.append((threading.current_thread(), status.st_ino, status.st_size))

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


def test_fsync_true_syncs_each_row_and_the_name_of_a_new_file(tmp_path, syncs):
    with po.EventLedgerObserver(tmp_path, fsync=True) as ledger:
        for number in range(3):
            ledger.on_custom(note(number))
            status = ledger.path.stat()
            assert syncs[-1] == (threading.current_thread(), status.st_ino, status.st_size)
    assert syncs[0][1] == tmp_path.stat().st_ino


def test_fsync_by_interval_syncs_every_part_off_the_runs_path(tmp_path, syncs):
    with po.EventLedgerObserver(tmp_path, fsync=0.05, max_bytes=400) as ledger:
        for number in range(6):
            host_of(ledger).emit(note(number))
        parts = {(part.stat().st_ino, part.stat().st_size) for part in tmp_path.glob("events*")}
        wait_until(lambda: parts <= {call[1:] for call in syncs})
        assert threading.current_thread() not in [call[0] for call in syncs]


def test_without_fsync_nothing_is_synced(tmp_path, syncs):
    with po.EventLedgerObserver(tmp_path) as ledger:
        ledger.on_custom(note(1))
        ledger.flush()
    assert not syncs


def test_a_failed_sync_spares_the_run_and_makes_flush_raise(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    with po.EventLedgerObserver(tmp_path, fsync=True) as ledger:
        monkeypatch.setattr(os, "fsync", fail)
        host_of(ledger).emit(note(1))
        with pytest.raises(OSError, match="cannot sync"):
            ledger.flush()
