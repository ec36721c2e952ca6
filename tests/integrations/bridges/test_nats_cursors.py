# ruff: noqa: E402
"""What the suite of all readers leaves out: cursors over a fleet, and the ends of producers."""

import pytest

from pyobserver import CustomContext, EventLedgerObserver
from tests.integrations.bridges.helpers import deltas, lost, noise, numbers, run_cli, take
from tests.support import require

require("nats")

from pyobserver.integrations.nats import Forwarder, subscribe


def stored(server, start="oldest", **options):
    return subscribe(server.url, "chat", start, follow=False, **options)


def test_a_cursor_stays_small_and_still_finds_the_gap_of_an_old_producer(server):
    with Forwarder(server.url, "chat") as forwarder:
        for number in range(200):
            forwarder.send(deltas(1, 2, f"p{number}"))
        forwarder.flush()
        assert len(list(reader := stored(server))) == 400
        forwarder.send([deltas(5, 5, "p0")[0].__replace__(missed=2), *deltas(3, 3, "p1")])
    assert len(reader.cursor) < 1000
    assert sorted(numbers(stored(server, reader.cursor))) == [(3, 0), (5, 2)]


def test_a_cursor_that_retention_has_overtaken_counts_the_loss(server):
    with Forwarder(server.url, "chat", max_bytes=65_536) as forwarder:
        forwarder.send(deltas(1, 2))
        forwarder.flush()
        with stored(server) as reader:
            take(reader, 1)
        for seq in range(3, 101):
            forwarder.send(deltas(seq, seq, text=noise(4000)))
    first, *_ = resumed = list(stored(server, reader.cursor))
    assert first.missed == first.seq - 2 > 0
    assert numbers(resumed[1:]) == [(seq, 0) for seq in range(first.seq + 1, 101)]


def test_a_cursor_of_another_name_or_a_cut_one_is_refused(server):
    with subscribe(server.url, "chat") as reader:
        cursor = reader.cursor
    with pytest.raises(ValueError, match="that cursor is from 'chat' on NATS, not from 'other'"):
        subscribe(server.url, "other", cursor)
    with pytest.raises(ValueError, match="damaged or cut short"):
        subscribe(server.url, "chat", cursor[:-5])


def test_a_dead_producer_is_told_once_and_after_its_notice(server):
    with Forwarder(server.url, "chat") as forwarder:
        forwarder.send([*deltas(1, 2), lost()], ended=["p"])
    with stored(server) as reader:
        assert (take(reader, 2), reader.take_ended()) == (deltas(1, 2), [])
        assert (list(reader), reader.take_ended()) == ([lost()], ["p"])


def test_a_bridge_passes_on_the_end_of_a_ledgers_writer_once(server, tmp_path):
    with EventLedgerObserver(tmp_path / "ledger") as ledger:
        ledger.on_custom(CustomContext("note", 1))
    for _ in range(2):
        done = run_cli("bridge", tmp_path / "ledger", "--nats", server.url, "--name", "chat")
        assert done.returncode == 0, done.stderr
    (seen,) = reader = stored(server)
    assert (reader.take_ended(), reader.missed) == ([seen.producer], 0)
