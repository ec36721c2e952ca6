"""Exceptions and signal handlers that arrive between any two bytecodes."""

import contextlib
import ctypes
import errno
import fcntl
import gc
import os
import threading
import types

import pytest

import pyobserver as po
from pyobserver.ledger.reading import stretches
from pyobserver.ledger.writing import event_sink
from tests.interrupting import Interrupt, every_point, timeouts
from tests.ledger.helpers import full_disk, host_of, note, notes, rows, stamped
from tests.support import run_python


def points(*args, **options):
    return enumerate(every_point(*args, **options))


def in_writer(frame):
    return "/pyobserver/ledger/" in frame.f_code.co_filename


def counted_host(ledger):
    """A host, and the events that it has passed on. `list.append` cannot be interrupted."""
    told = []
    counter = types.SimpleNamespace(on_custom=told.append, on_text_delta=told.append)
    return host_of(counter, ledger), told


def assert_accounts_for(told, folder):
    events = list(po.read_ledger(folder, strict=True))
    written = [seen for seen in events if getattr(seen.event, "name", "") != "pyobserver.missed"]
    assert len(written) + sum(seen.missed for seen in events) == len(told)
    assert [seen.seq for seen in written] == sorted({seen.seq for seen in written})
    return written


def assert_unlocked(folder):
    fd = os.open(folder, os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(fd)


@pytest.mark.parametrize(
    ("options", "step"),
    [({}, 7), ({"max_bytes": 200}, 17), ({"redact": dict}, 17), ({"fsync": 60}, 31)],
)
def test_an_interrupted_row_is_written_once_or_counted(options, step, tmp_path):
    for number, interruption in points(step=step):
        with po.EventLedgerObserver(folder := tmp_path / str(number), **options) as ledger:
            host, told = counted_host(ledger)
            with interruption:
                host.emit(po.TextDeltaContext(0, "a\n"))
                host.emit(note({"no JSON"}))
            ledger._sink.write_all()
            assert_unlocked(folder)
            host.emit(note("after"))
        assert len(assert_accounts_for(told, folder)) == len(told) - ledger.dropped, interruption
        assert "redact" in options or not ledger.dropped, interruption


def test_interrupted_rotation_still_counts_a_deleted_part(tmp_path):
    for number, interruption in points(within=in_writer, step=2):
        with po.EventLedgerObserver(folder := tmp_path / str(number), max_bytes=10) as ledger:
            host = host_of(ledger)
            host.emit(note(1))
            with interruption:
                host.emit(note(2))
            host.emit(note(3))
        _, second, _ = sorted(folder.glob("events*"))
        second.unlink()
        assert [seen.missed for seen in po.read_ledger(folder)] == [0, 1], interruption


def test_an_interrupt_on_a_full_disk_spoils_no_count(tmp_path, monkeypatch):
    monkeypatch.setattr(event_sink, "MAX_WAITING_BYTES", 10)
    for number, interruption in points(within=in_writer, step=3):
        with po.EventLedgerObserver(folder := tmp_path / str(number)) as ledger:
            host, told = counted_host(ledger)
            with full_disk(40):
                for _ in range(3):
                    host.emit(note(0))
                with interruption:
                    host.emit(note(1))
        assert len(assert_accounts_for(told, folder)) == 4 - ledger.dropped == 2, interruption
    # Raising within the bytecodes that end an `except` leaves Python handling that error for good.
    ctypes.pythonapi.PyErr_SetExcInfo(None, None, None)


def test_an_interrupted_close_records_each_loss_once(tmp_path):
    for number, interruption in points(within=in_writer):
        with po.EventLedgerObserver(folder := tmp_path / str(number)) as ledger:
            ledger.on_event(stamped(po.TextDeltaContext(0, "a"), 1))
            ledger.on_missed(3)
            with interruption:
                ledger.close()
        assert [row.get("missed") for row in rows(folder)] == [None, 3], interruption


@pytest.mark.parametrize("is_first_interrupted", [True, False])
def test_a_loss_at_close_passes_to_the_next_writer_once(is_first_interrupted, tmp_path):
    for number, interruption in points(within=in_writer):
        first = po.EventLedgerObserver(folder := tmp_path / str(number))
        with full_disk(0):
            first.on_custom(note(1))
            with interruption if is_first_interrupted else contextlib.nullcontext():
                first.close()
            first.close()
        second = po.EventLedgerObserver(folder)
        with contextlib.nullcontext() if is_first_interrupted else interruption:
            second.close()
        second.close()
        reader = po.read_ledger(folder)
        assert ([seen.missed for seen in reader], reader.orphaned) == ([1], 0), interruption


def test_plain_rows_of_every_nesting_run_no_bytecode(tmp_path):
    events = [
        po.ResponseContext(0, "é", tool_calls=[po.ToolCall("c", "t", {"q": [1.5]})]),
        po.UserEventContext(po.SubAgent("a", po.Progress("p"))),
        po.GateDecisionContext(0, "c", "t", po.Verdict.ALLOWED),
        po.UsageContext(0, 1, 2),
    ]
    with po.EventLedgerObserver(tmp_path) as ledger:
        (host := host_of(ledger)).emit(note(0))
        with next(every_point()) as interruption:
            for event in events:
                host.emit(event)
        assert interruption.where is None
        assert [seen.event for seen in po.read_ledger(tmp_path)][1:] == events


@pytest.mark.parametrize("leave", ["flush", "close"])
def test_a_handler_may_emit_and_flush_or_close_at_any_point(leave, tmp_path):
    def handler():
        host.emit(note("last words"))
        try:
            getattr(ledger, leave)()
        except OSError as error:
            refusals.append(error.errno)
        else:
            assert leave == "close" or "last words" in ledger.path.read_text()
        raise Interrupt

    refusals = []
    for number, interruption in points(handler, step=2):
        with po.EventLedgerObserver(folder := tmp_path / str(number)) as ledger:
            host = host_of(ledger)
            with interruption:
                host.emit(note("first"))
        if interruption.where:
            assert notes(po.read_ledger(folder)) == ["first", "last words"], interruption
    assert set(refusals) == ({errno.EDEADLK} if leave == "flush" else set())


def test_flush_and_close_within_another_observer_wait_for_its_events(tmp_path):
    class Interrupted:
        def on_text_delta(self, ctx):
            host.emit(note("last words"))
            with pytest.raises(OSError, match="wait their turn"):
                ledger.flush()
            ledger.close()

    ledger = po.EventLedgerObserver(tmp_path)
    (host := host_of(Interrupted(), ledger)).emit(po.TextDeltaContext(0, "a"))
    host.emit(note("late"))
    assert [row["kind"] for row in rows(tmp_path)] == ["text.delta", "custom"]
    assert ledger.dropped == 1


def test_a_handlers_own_error_reaches_the_run_from_any_point(tmp_path):
    with timeouts() as handler:
        for number, interruption in points(handler, within=in_writer):
            host, has_raised = po.ObserverHost(), False
            with po.EventLedgerObserver(folder := tmp_path / str(number)) as ledger:
                host.register(ledger)
                try:
                    with interruption:
                        host.emit(note(1))
                except TimeoutError:
                    has_raised = True
            assert has_raised == bool(interruption.where), interruption
            assert (notes(po.read_ledger(folder)), host.errors) == ([1], 0)


@pytest.mark.parametrize("first", [0, 2])
def test_an_interrupted_record_is_written_or_counted(first, tmp_path):
    events = [
        po.RunStartContext(run_id="r"),
        po.UsageContext(0, 3, 4, run_id="r"),
        po.RunEndContext(True, run_id="r"),
    ]
    for number, interruption in points(step=2):
        with po.TrajectoryObserver(folder := tmp_path / str(number)) as trajectory:
            host = host_of(trajectory)
            for event in events[first:]:
                with interruption:
                    host.emit(event)
        records = rows(folder, "trajectory.jsonl")
        assert len(records) + trajectory.dropped == 1, interruption
        for record in records if not first else ():
            is_whole = record["started_at"] and record["usage"]["output_tokens"] == 4
            assert is_whole or record["missed"] or trajectory.unrecorded, interruption


def test_a_full_disk_inside_a_large_row_is_not_tried_for_each_token(tmp_path):
    with po.EventLedgerObserver(tmp_path) as ledger:
        host, told = counted_host(ledger)
        with full_disk(9 << 20):
            host.emit(note("x" * (10 << 20)))
            appender, writers = ledger._sink._file, set()
            write = appender.write
            appender.write = lambda: (writers.add(threading.get_ident()), write())
            for _ in range(50):
                host.emit(po.TextDeltaContext(0, "a"))
            assert threading.get_ident() not in writers
    assert len(assert_accounts_for(told, tmp_path)) == 2


def test_a_token_does_not_wait_for_a_failing_disk_that_hangs(tmp_path, release):
    def hang():
        is_hanging.set()
        assert release.wait(20)
        write()

    is_hanging = threading.Event()
    with po.EventLedgerObserver(tmp_path) as ledger:
        host, told = counted_host(ledger)
        with full_disk(0):
            host.emit(note(0))
            write, ledger._sink._file.write = ledger._sink._file.write, hang
            assert is_hanging.wait(20)
        for number in range(3000):
            host.emit(po.TextDeltaContext(number, "a"))
        assert not ledger.path.read_bytes()
        release.set()
    assert [seen.turn for seen in assert_accounts_for(told, tmp_path)[1:]] == list(range(3000))


@pytest.mark.parametrize("ending", ["background.close(timeout=0.05); ledger.close()", ""])
def test_what_a_queue_drops_at_its_close_is_in_the_ledger(ending, tmp_path):
    code = f"""
        import sys, time
        import pyobserver as po
        ledger = po.EventLedgerObserver(sys.argv[1], redact=lambda row: time.sleep(0.01) or row)
        host = po.ObserverHost()
        host.register(background := po.BackgroundObserver(ledger))
        for number in range(2000):
            host.emit(po.CustomContext("n", number))
        {ending}
    """
    run_python(code, tmp_path)
    assert len(assert_accounts_for(range(2000), tmp_path)) < 2000


def test_a_loss_that_is_told_after_close_gets_its_row(tmp_path):
    with po.EventLedgerObserver(tmp_path) as ledger:
        ledger.on_custom(note(1))
    ledger.on_missed(7)
    assert [row.get("missed") for row in rows(tmp_path)] == [None, 7]


def test_the_collector_frees_a_ledger_while_its_folder_is_locked(tmp_path):
    host_of(po.EventLedgerObserver(tmp_path)).emit(note(1))
    (producer,) = {row["producer"] for row in rows(tmp_path)}
    holder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    gc.collect()
    os.close(holder)
    with po.read_ledger(tmp_path) as reader:
        assert (notes(reader), list(reader.take_ended())) == ([1], [producer])


def test_a_handler_that_ends_a_busy_run_and_flushes_does_exit(tmp_path):
    code = """
        import gc, os, signal, sys
        import pyobserver as po
        def leave(*_):
            signals.append(run.end(stop_reason="terminated"))
            ledger.flush()
            sys.exit()
        gc.disable()
        signal.signal(signal.SIGALRM, leave)
        for number in range(40):
            host, signals = po.ObserverHost(), []
            with po.EventLedgerObserver(f"{sys.argv[1]}/{number}", redact=dict) as ledger:
                host.register(ledger)
                turn = (run := host.run()).turn()
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001 + number / 50_000)
                    while not signals:
                        turn.text("a")
                except (OSError, SystemExit):
                    continue
                os._exit(3)
    """
    run_python(code, tmp_path)
    for folder in tmp_path.iterdir():
        (end,) = po.read_ledger(folder, kinds="run.end")
        assert end.event.stop_reason == "terminated"


def test_a_handlers_own_error_passes_through_the_search_for_ended_producers(tmp_path, monkeypatch):
    with po.EventLedgerObserver(tmp_path) as ledger, timeouts() as handler:
        host_of(ledger).emit(note(1))
        with monkeypatch.context() as patch:
            patch.setattr(fcntl, "flock", lambda *_: handler())
            with pytest.raises(TimeoutError):
                po.read_ledger(tmp_path)


def test_a_reader_goes_on_after_a_handlers_own_error(tmp_path, monkeypatch):
    with po.EventLedgerObserver(tmp_path) as ledger:
        host_of(ledger).emit(note(1))
    with timeouts() as handler, po.read_ledger(tmp_path) as reader:
        with monkeypatch.context() as patch:
            patch.setattr(stretches, "parse_rows", lambda _: handler())
            with pytest.raises(TimeoutError):
                reader.recv()
        assert notes(reader) == [1]
