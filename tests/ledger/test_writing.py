import dataclasses
import datetime
import gc
import math
import os
import sys
import threading

import pytest

import pyobserver as po
from pyobserver.ledger.writing import encoding
from tests.ledger.helpers import host_of, note, notes, rows, stamped
from tests.support import require, wait_until


@pytest.fixture
def ledger(tmp_path):
    with po.EventLedgerObserver(tmp_path) as ledger:
        yield ledger


def read_back(ledger, *events):
    host = host_of(ledger)
    for event in events:
        host.emit(event)
    ledger.flush()
    return [seen.event for seen in po.read_ledger(ledger.path, strict=True)]


def test_a_row_is_in_the_file_after_the_deltas_before_it_when_its_callback_returns(
    ledger, tmp_path
):
    turn = host_of(ledger).run(run_id="r").turn()
    for token in "abc":
        turn.text(token)
    turn.tool("search", {"q": "x"}, call_id="c1")
    *earlier, last = rows(tmp_path)
    assert [row["data"] for row in earlier[2:]] == [{"delta": token} for token in "abc"]
    assert list(last) == ["v", "seq", "ts", "producer", "run_id", "turn", "kind", "data"]
    assert (last["v"], last["seq"], last["run_id"], last["turn"]) == (1, 6, "r", 0)
    assert last["data"] == {"call_id": "c1", "tool": "search", "input": {"q": "x"}}


def test_deltas_reach_the_file_when_the_stream_stalls_also_after_a_long_silence(ledger, tmp_path):
    host = host_of(ledger)
    for count in (2, 4):
        host.emit(po.TextDeltaContext(0, "a"))
        host.emit(po.TextDeltaContext(0, "b"))
        wait_until(lambda count=count: ledger.path.read_bytes().count(b"\n") == count)
        wait_until(lambda: "pyobserver-ledger" not in [one.name for one in threading.enumerate()])


@pytest.mark.parametrize("observer", [po.EventLedgerObserver, po.TrajectoryObserver])
def test_the_file_is_private_whatever_the_umask(observer, tmp_path):
    before = os.umask(0)
    try:
        with observer(tmp_path / "new") as opened:
            assert opened.path.stat().st_mode & 0o777 == 0o600
            assert opened.path.parent.stat().st_mode & 0o777 == 0o700
    finally:
        os.umask(before)


@pytest.mark.parametrize("text", ["", "\0", "🙂", "x\udc00y", '"\\\n\r\t', "\x7fé", "é" * 70_000])
def test_any_string_reads_back_unchanged_from_valid_utf8(text, ledger):
    delta = po.TextDeltaContext(0, text, run_id=text[:9])
    events = [delta, delta, po.ToolPostContext(0, "c", "t", output={text: text})]
    got = read_back(ledger, *events)
    assert got == events
    assert got[1].run_id == text[:9]
    assert len(ledger.path.read_bytes().decode("utf-8").splitlines()) == 3


def test_c_spells_each_character_as_to_json_does(ledger):
    codes = [*range(0x200), 0x7FF, 0x800, 0x2028, 0x2029, 0xD800, 0xFFFF, 0x10000, 0x10FFFF]
    texts = [f"{'a' * place}{chr(code)}{'b' * 9}" for code in codes for place in (0, 3, 7, 8)]
    events = [stamped(po.TextDeltaContext(0, text, run_id=text), 1) for text in texts]
    events += [stamped(note(text), 1, producer=text) for text in texts[::4]]
    po.deliver(events, ledger)
    assert ledger.path.read_text("utf-8") == "".join(seen.to_json() + "\n" for seen in events)


def test_the_halves_of_a_pair_come_back_as_one_character(ledger):
    assert read_back(ledger, po.TextDeltaContext(0, "\ud83d" + "\ude42"))[0].delta == "🙂"


@pytest.mark.parametrize("char", "\u2028\u2029\x85")
def test_unicode_line_breaks_are_escaped(char, ledger):
    events = [po.TextDeltaContext(0, char), po.TextDeltaContext(0, char), note({char: char})]
    assert read_back(ledger, *events) == events
    assert len(ledger.path.read_text("utf-8").splitlines()) == 3


def test_huge_integers_keep_their_digits(ledger):
    calls = [po.ToolPreContext(0, "c", "t", input=number) for number in (2**70, 2**70 + 1)]
    assert read_back(ledger, *calls) == calls
    assert str(2**70 + 1) in ledger.path.read_text()


def test_what_json_cannot_hold_is_converted_at_any_depth(ledger):
    point = dataclasses.make_dataclass("Point", ["x", "tags"])(math.nan, {2, 1})
    model = require("pydantic").create_model("Model", at=(object, ...))(at=point)
    cycle = [b"\xff", (math.inf, -math.inf), datetime.date(2026, 1, 2), model]
    cycle.append(cycle)
    assert read_back(ledger, note({"deep": cycle}))[0].data["deep"] == [
        "base64:/w==",
        ["Infinity", "-Infinity"],
        "2026-01-02",
        {"at": {"x": "NaN", "tags": [1, 2]}},
        "<cycle>",
    ]


def test_a_row_over_the_limit_is_cut_and_marked(ledger, monkeypatch, caplog):
    monkeypatch.setattr(encoding, "MAX_ROW_BYTES", 1 << 20)
    host_of(ledger).emit(po.ToolPostContext(0, "c1", "read", output="x" * (2 << 20)))
    (seen,) = po.read_ledger(ledger.path)
    assert (seen.truncated, seen.event.call_id, set(seen.event.output)) == (True, "c1", {"x"})
    assert ledger.path.stat().st_size < 1 << 20
    assert "largest values are cut" in caplog.text


def test_without_deltas_the_numbers_have_no_holes(tmp_path):
    with po.EventLedgerObserver(tmp_path, deltas=False) as ledger:
        read_back(ledger, note(1), po.TextDeltaContext(0, "a"), po.ThinkingDeltaContext(0, "b"))
        read_back(ledger, po.Unknown("newer", {"data": {}}))
    assert [(row["seq"], row["kind"]) for row in rows(tmp_path)] == [(1, "custom"), (2, "newer")]


@pytest.mark.parametrize("redact", [None, po.redact_secrets])
def test_seq_is_in_file_order_when_threads_share_a_ledger(redact, tmp_path):
    def emit(name):
        for number in range(1500):
            delta = po.TextDeltaContext(number, "a\n"[number % 2], run_id=name)
            host.emit(delta if number % 7 else po.CustomContext("n", 0, turn=number, run_id=name))

    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with po.EventLedgerObserver(tmp_path, redact=redact) as ledger:
            host = host_of(ledger)
            threads = [threading.Thread(target=emit, args=[name]) for name in "abcd"]
            for step in (threading.Thread.start, threading.Thread.join):
                for thread in threads:
                    step(thread)
    finally:
        sys.setswitchinterval(before)
    written = rows(tmp_path)
    assert [row["seq"] for row in written] == list(range(1, 6001))
    for name in "abcd":
        assert [row["turn"] for row in written if row["run_id"] == name] == list(range(1500))


def test_a_row_added_while_another_is_being_made_follows_it(ledger):
    class Talkative:
        def __repr__(self):
            ledger.on_custom(note("inner"))
            return "outer"

    ledger.on_custom(note(Talkative()))
    assert notes(po.read_ledger(ledger.path)) == ["outer", "inner"]


def test_a_subclass_sees_each_event_in_on_event(tmp_path):
    class OnlyEven(po.EventLedgerObserver):
        def on_event(self, seen):
            if seen.event.data % 2 == 0:
                super().on_event(seen)

    with OnlyEven(tmp_path) as ledger:
        assert read_back(ledger, *map(note, range(4))) == [note(0), note(2)]


def test_rows_after_close_are_counted_and_make_flush_raise(ledger, tmp_path, caplog):
    host = host_of(ledger)
    host.emit(po.TextDeltaContext(0, "kept"))
    ledger.close()
    ledger.close()
    ledger.flush()
    host.emit(po.TextDeltaContext(0, "late"))
    ledger.on_event(stamped(note("late"), 1))
    assert (ledger.dropped, len(rows(tmp_path))) == (2, 1)
    assert "it is closed" in caplog.text
    with pytest.raises(OSError, match="lost 2 rows"):
        ledger.flush()


def test_closing_leaves_no_file_or_thread(tmp_path):
    process = require("psutil").Process()
    threads = set(threading.enumerate())
    with po.EventLedgerObserver(tmp_path, fsync=60, max_bytes=300) as ledger:
        host = host_of(ledger)
        for number in range(80):
            host.emit(note(number))
            host.emit(po.TextDeltaContext(0, "a"))
    assert not [file for file in process.open_files() if file.path.startswith(str(tmp_path))]
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_relative_folder_stays_where_it_was_at_the_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with po.EventLedgerObserver("runs") as ledger:
        monkeypatch.chdir(tmp_path / "runs")
        ledger.on_custom(note(1))
    assert notes(po.read_ledger(tmp_path / "runs")) == [1]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"fsync": "yes"}, TypeError),
        ({"fsync": -1}, ValueError),
        ({"fsync": math.nan}, ValueError),
        ({"max_bytes": "1M"}, TypeError),
        ({"max_bytes": 0}, ValueError),
        ({"redact": True}, TypeError),
    ],
)
def test_a_bad_option_is_named_before_anything_is_made(options, error, tmp_path):
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        po.EventLedgerObserver(tmp_path / "runs", **options)
    assert not (tmp_path / "runs").exists()


def test_a_file_in_place_of_the_folder_is_refused(ledger):
    with pytest.raises(NotADirectoryError, match="give a folder"):
        po.EventLedgerObserver(ledger.path)


def test_writing_and_reading_leak_no_objects(ledger):
    def round_trip():
        ledger.path.write_bytes(b"")
        for number in range(1000, 2000):
            for text in (f"{number}", f"é{number}", f"\n{number}"):
                delta = po.TextDeltaContext(number, text, run_id=text)
                ledger.on_text_delta(delta)
                ledger.on_event(stamped(delta, number, producer=text))
            ledger.on_usage(po.UsageContext(number, number, 1))
        assert sum(1 for _ in po.read_ledger(ledger.path)) == 7000
        gc.collect()
        return sys.getallocatedblocks()

    round_trip()
    before = round_trip()
    assert round_trip() - before < 700
