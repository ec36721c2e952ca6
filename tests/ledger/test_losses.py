"""A full disk, and the losses that reach a ledger from elsewhere."""

import threading

import pytest

import pyobserver as po
from pyobserver.ledger.writing import event_sink
from tests.ledger.helpers import full_disk, host_of, note, notes, rows, stamped
from tests.support import wait_until


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(event_sink, "MAX_WAITING_BYTES", 4000)
    with po.EventLedgerObserver(tmp_path) as ledger:
        yield ledger


def missed(folder):
    return [row.get("missed", 0) for row in rows(folder)]


@pytest.mark.parametrize("room", [0, 1, 40])
def test_an_append_that_comes_up_short_is_counted_logged_and_finished(
    room, ledger, tmp_path, caplog
):
    host = host_of(ledger)
    host.emit(note(1))
    with full_disk(ledger.path.stat().st_size + room):
        host.emit(note(2))
        with pytest.raises(OSError, match="File too large"):
            ledger.flush()
    host.emit(note(3))
    ledger.flush()
    assert [row["data"]["data"] for row in rows(tmp_path)] == [1, 2, 3]
    assert ledger.write_errors > 0
    assert ledger.dropped == 0
    assert "cannot write to" in caplog.text


@pytest.mark.parametrize("lacking", [1, 30])
def test_a_short_row_that_another_writer_has_closed_is_there_once(lacking, ledger, tmp_path):
    ledger._sink._writer.stop()  # keeps its own thread from finishing the row first
    ledger.on_custom(note(1))
    with full_disk(2 * ledger.path.stat().st_size - lacking):
        ledger.on_custom(note(2))
    with po.EventLedgerObserver(tmp_path) as other:
        other.on_custom(note(3))
    ledger.flush()
    assert sorted(notes(po.read_ledger(tmp_path))) == [1, 2, 3]


def test_rows_that_waited_are_written_without_a_further_event(ledger):
    with full_disk(0):
        ledger.on_custom(note(1))
    wait_until(lambda: ledger.path.read_bytes().endswith(b"\n"))


@pytest.mark.parametrize("goes_on", [True, False])
@pytest.mark.parametrize("event", [note("x"), po.TextDeltaContext(0, "x")])
def test_what_a_full_disk_cost_is_recorded_as_missed(event, goes_on, ledger, tmp_path, caplog):
    host = host_of(ledger)
    with full_disk(500):
        # A few batches of deltas may be taken before the first write fails, and those are not lost.
        for _ in range(4000):
            host.emit(event)
    dropped = ledger.dropped
    if goes_on:
        # A delta does not try the disk itself.
        wait_until(lambda: event.kind == "custom" or not ledger._sink._books.latest)
        host.emit(event)
    ledger.close()
    assert sum(missed(tmp_path)) == ledger.dropped == dropped > 1000
    seq = 0
    for seen in po.read_ledger(tmp_path, strict=True):
        assert seen.seq == (seq := seq + seen.missed + 1)
    assert seq == 4000 + goes_on
    assert "has lost" in caplog.text


def test_a_full_disk_keeps_the_count_of_each_producer_and_earlier_losses(ledger, tmp_path):
    events = [stamped(note(0), 3 * n, producer=p, missed=2) for n in range(1, 101) for p in "ab"]
    with full_disk(0):
        po.deliver(events, ledger, raise_errors=True)
    ledger.close()
    for producer in "ab":
        own = [seen for seen in po.read_ledger(tmp_path) if seen.producer == producer]
        assert len(own) < 100
        assert len(own) + sum(seen.missed for seen in own) == 300


def test_a_full_disk_holds_no_row_for_each_of_very_many_producers(ledger, tmp_path):
    with full_disk(0):
        po.deliver([stamped(note(0), 1, producer=str(n)) for n in range(500)], ledger)
    ledger.close()
    assert 400 < ledger.dropped == sum(missed(tmp_path)) == 500 - (len(rows(tmp_path)) - 1)


def test_closing_on_a_full_disk_counts_what_waited(ledger, caplog):
    with full_disk(0):
        for number in range(100):
            ledger.on_custom(note(number))
        ledger.close()
    assert ledger.dropped == 100
    assert "100 rows were lost in all" in caplog.text


@pytest.mark.parametrize("room", [0, 1, 200, 1000])
@pytest.mark.parametrize("told", [0, 7])
@pytest.mark.parametrize("count", [0, 3, 100])
def test_what_waits_at_close_is_missed_by_readers_and_gets_its_row_later(
    room, told, count, ledger, tmp_path
):
    def accounted():
        reader = po.read_ledger(tmp_path)
        kept = sum(seen.event.name != event_sink.LOSS_NOTICE for seen in reader)
        return kept + reader.missed, reader.orphaned

    with full_disk(room):
        for number in range(count):
            ledger.on_custom(note(number))
        ledger.on_missed(told)
        ledger.close()
        ledger.on_missed(told)
        po.EventLedgerObserver(tmp_path).close()
    assert accounted()[0] == count + 2 * told
    for _ in range(2):
        po.EventLedgerObserver(tmp_path).close()
        assert accounted() == (count + 2 * told, 0)


def test_a_row_that_lacks_only_its_line_end_at_close_is_no_loss(ledger, tmp_path):
    event = stamped(note(1), 1)
    ledger.on_event(event)
    with full_disk(2 * ledger.path.stat().st_size - 1):
        ledger.on_event(event)
        ledger.close()
    reader = po.read_ledger(tmp_path)
    assert (notes(reader), reader.missed, ledger.dropped) == ([1, 1], 0, 0)


def test_flush_tells_a_thread_of_its_dropped_row_though_another_flushed_first(ledger):
    def other_thread():
        ledger.on_custom(note("takes its place"))
        with pytest.raises(OSError, match="File too large"):
            ledger.flush()

    with full_disk(0):
        while not ledger.dropped:
            ledger.on_custom(note("filler"))
        with pytest.raises(OSError, match="File too large"):
            ledger.flush()
        ledger.on_gate_decision(po.GateDecisionContext(0, "c1", "rm", "allowed"))
        with pytest.raises(OSError, match="File too large"):
            ledger.flush()
        (thread := threading.Thread(target=other_thread)).start()
        thread.join()
    with pytest.raises(OSError, match="has lost"):
        ledger.flush()
    assert "gate.decision" not in ledger.path.read_text()
    ledger.flush()


def test_a_delivered_event_keeps_its_envelope(ledger, tmp_path):
    events = [stamped(po.TextDeltaContext(0, "a"), seq, missed=seq % 3) for seq in range(1, 9)]
    events += [stamped(note(1), 20, producer="q", missed=19).__replace__(truncated=True)]
    po.deliver(events, ledger)
    ledger.close()
    assert list(po.read_ledger(tmp_path)) == events


def test_a_ledger_behind_a_small_hub_accounts_for_every_event(ledger, tmp_path):
    with po.EventHub(8) as hub:
        subscription = hub.subscribe()
        host = host_of(hub)
        for number in range(100):
            host.emit(note(number))
    with subscription:
        po.deliver(subscription, ledger)
    ledger.close()
    assert [row["seq"] for row in rows(tmp_path)] == list(range(93, 101))
    assert missed(tmp_path) == [92] + [0] * 7


def test_a_loss_that_no_event_carries_gets_a_row_without_a_flush(ledger, tmp_path):
    ledger.on_missed(5)
    po.deliver([stamped(note(1), 4, missed=3)], ledger)
    wait_until(lambda: ledger.path.read_bytes().count(b"\n") == 2)
    ledger.close()
    by_name = {row["data"]["name"]: row["missed"] for row in rows(tmp_path)}
    assert by_name == {"note": 3, "pyobserver.missed": 5}


def test_a_flush_between_a_loss_and_its_event_does_not_record_it_twice(ledger, tmp_path):
    ledger.on_missed(3)
    ledger.flush()
    ledger.on_event(stamped(note(1), 4, missed=3))
    ledger.close()
    assert missed(tmp_path) == [3, 0]


def test_the_losses_on_deltas_that_are_left_out_stay(tmp_path):
    delta = po.TextDeltaContext(0, "a")
    events = [stamped(delta, 3, missed=2), stamped(note(1), 4), stamped(delta, 9, missed=4)]
    with po.EventLedgerObserver(tmp_path, deltas=False) as ledger:
        po.deliver(events, ledger)
    assert missed(tmp_path) == [2, 4]


def test_a_row_from_a_handler_that_then_exits_is_written(tmp_path):
    def interrupt(row):
        """As a signal handler does in the middle of a write."""
        if row["data"]["data"] == "interrupted":
            ledger.on_event(stamped(note("last words"), 2))
            raise SystemExit
        return row

    with po.EventLedgerObserver(tmp_path, redact=interrupt) as ledger:
        with pytest.raises(SystemExit):
            ledger.on_event(stamped(note("interrupted"), 1))
        assert notes(po.read_ledger(tmp_path)) == ["last words"]
    assert (ledger.dropped, missed(tmp_path)) == (1, [1])
