"""How a ledger's reader learns that a producer is gone."""

import shutil
import subprocess

import pytest

import pyobserver as po
from tests.ledger.helpers import lines, note, notes, stamped
from tests.support import python_command, wait_until

WRITER = """
    import os, sys
    from pyobserver import CustomContext, EventLedgerObserver
    ledger = EventLedgerObserver(sys.argv[1])
    ledger.on_custom(CustomContext("note", "parent"))
    if sys.argv[2] == "alone" or not os.fork():
        if sys.argv[2] == "forks":
            ledger.on_custom(CustomContext("note", "child"))
        print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start_writer(tmp_path, start_process):
    def start(mode):
        command = python_command(WRITER, tmp_path / "ledger", mode)
        writer = start_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert writer.stdout.readline() == "ready\n"
        return writer

    return start


def ended_at_the_end(path):
    reader = po.read_ledger(path)
    list(reader)
    return reader.take_ended()


def next_ended(reader):
    ended = []
    wait_until(lambda: reader.recv_batch(timeout=0) or ended.extend(reader.take_ended()) or ended)
    return ended


def test_a_killed_writer_is_told_after_its_rows_and_a_silent_one_is_not(tmp_path, start_writer):
    writer, folder = start_writer("alone"), tmp_path / "ledger"
    assert ended_at_the_end(folder) == []
    with po.read_ledger(folder, follow=True) as follower:
        producer = follower.recv(20).producer
        writer.kill()
        writer.wait()
        assert next_ended(follower) == [producer]
    later = po.read_ledger(folder / "events.jsonl")
    assert (later.take_ended(), notes(later), later.take_ended()) == ([], ["parent"], [producer])
    assert later.open_runs(producer) is None


def test_a_forked_child_neither_keeps_its_parent_alive_nor_ends_with_it(tmp_path, start_writer):
    writer = start_writer("forks")
    with po.read_ledger(tmp_path / "ledger", follow=True) as follower:
        parent, child = follower.recv(20).producer, follower.recv(20).producer
        writer.kill()
        writer.wait()
        assert next_ended(follower) == [parent]
        writer.stdin.close()
        assert next_ended(follower) == [child]


def test_a_copy_of_a_live_ledger_does_not_say_that_its_writer_died(tmp_path, start_writer):
    start_writer("alone")
    assert ended_at_the_end(shutil.copytree(tmp_path / "ledger", tmp_path / "copy")) == []


def test_a_close_adds_no_row_and_ends_only_that_writer(tmp_path):
    with po.EventLedgerObserver(tmp_path) as staying:
        staying.on_custom(note("stays"))
        with po.EventLedgerObserver(tmp_path) as leaving:
            leaving.on_custom(note("leaves"))
        first, second = po.read_ledger(tmp_path)
        assert ended_at_the_end(tmp_path) == [second.producer]
    assert ended_at_the_end(tmp_path) == [second.producer, first.producer]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".events.ended", "events.jsonl"]


def test_closing_a_relay_does_not_end_the_producers_that_it_relayed(tmp_path):
    with po.EventLedgerObserver(tmp_path) as ledger:
        po.deliver([stamped(note(1), 1, producer=name) for name in "pq"], ledger)
        ledger.on_producer_end("q")
    assert ended_at_the_end(tmp_path) == ["q"]


def test_rows_alone_tell_nothing(tmp_path):
    (tmp_path / "events.jsonl").write_bytes(lines(1, 2))
    assert ended_at_the_end(tmp_path) == []


def test_a_rotated_part_tells_nothing_as_it_may_lack_the_last_rows(tmp_path):
    with po.EventLedgerObserver(tmp_path, max_bytes=1) as ledger:
        ledger.on_custom(note(1))
        ledger.on_custom(note(2))
    assert len(ended_at_the_end(tmp_path)) == 1
    assert ended_at_the_end(tmp_path / "events.000001.jsonl") == []
