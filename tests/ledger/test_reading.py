import codecs
import gzip
import json
import os
import pickle
import random
import shutil
import subprocess
import tracemalloc

import pytest

import pyobserver as po
from pyobserver.events import jsontext
from pyobserver.events.observed import from_row
from pyobserver.events.rows import parse_rows
from pyobserver.ledger.reading import documents
from pyobserver.ledger.reading import lines as lines_module
from pyobserver.testing import EventLog
from tests.ledger.helpers import NOON_NS, SAMPLES, lines, note, notes, one_of_each_kind, stamped
from tests.support import require, unavailable

SAMPLE = SAMPLES / "format-1" / "events.jsonl"
TEXT = SAMPLE.read_text("utf-8")
ROWS = [json.loads(line) for line in TEXT.splitlines()]
EVENTS = list(po.read_ledger(SAMPLE, strict=True))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "events.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def rewritten(change):
    return "".join(json.dumps(change(row)) + "\n" for row in ROWS)


def read_with_damage(path):
    damage = []
    reader = po.read_ledger(path, on_damage=damage.append)
    events = list(reader)
    assert reader.damaged == len(damage)
    return events, damage


def test_format_1_is_still_read():
    cut = po.ObservedEvent(po.TextDeltaContext(0, "cut", run_id="r2"), "q", 9, NOON_NS, 8, True)
    assert [*one_of_each_kind()[:31], cut] == EVENTS


AS_SAVED = {
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "files with boms joined": "\ufeff" + TEXT.replace("\n{", "\n\ufeff{"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "blank lines": "\n \n" + TEXT.replace("\n", "\n\t\n"),
    "no last line end": TEXT.rstrip(),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip in two members": gzip.compress(TEXT.encode()[:999]) + gzip.compress(TEXT.encode()[999:]),
    "other key order": rewritten(lambda row: dict(sorted(row.items()))),
    "newer fields": rewritten(lambda row: row | {"x": 1, "data": row["data"] | {"kind": 1}}),
    "offset": TEXT.replace("T12:", " 13:").replace('Z","producer', '+01:00","producer'),
    "nanoseconds": TEXT.replace('Z","producer', '000Z","producer'),
    "unix seconds": rewritten(lambda row: row | {"ts": 1798200000 + int(row["ts"][-7:-1]) / 1e6}),
    "numbers with a point": rewritten(lambda row: row | {"seq": float(row["seq"]), "v": 1.0}),
    "numbers as text": TEXT.replace('"turn":0', '"turn":"0"').replace(":120,", ':"120",'),
    "array": json.dumps(ROWS),
    "indented array in utf-16": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "indented rows": "\n".join(json.dumps(row, indent="\t") for row in ROWS),
}


@pytest.mark.parametrize("chunk_bytes", [37, 1 << 17])
@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, chunk_bytes, saved, monkeypatch):
    if form != "cr":  # which shows only at the end of the first line
        monkeypatch.setattr(lines_module, "_CHUNK_BYTES", chunk_bytes)
    assert list(po.read_ledger(saved(AS_SAVED[form]), strict=True)) == EVENTS


@pytest.mark.parametrize("options", ["-s", "-sc", "-S", "-c"])
def test_what_jq_writes_is_read(options, saved):
    if not shutil.which("jq"):
        unavailable("needs the program jq")
    events = [stamped(note('}{"\\ ]['), 1), stamped(po.TextDeltaContext(0, "é\\"), 2)]
    text = "".join(seen.to_json() + "\n" for seen in events).encode()
    written = subprocess.run(["jq", options, "."], input=text, capture_output=True, check=True)
    assert list(po.read_ledger(saved(written.stdout), strict=True)) == events


def test_what_pandas_writes_back_is_read(saved):
    path = saved(lines(1000, 2000) + TEXT.encode().splitlines()[-1])
    frame = require("pandas").read_json(path, lines=True)
    events = list(po.read_ledger(saved(frame.to_json(orient="records", lines=True)), strict=True))
    assert [(seen.turn, seen.missed) for seen in events] == [(None, 0), (None, 0), (0, 8)]


@pytest.mark.parametrize("content", ["", "\n", "[]", "[ ]\n"])
def test_an_empty_ledger_has_no_events(content, saved):
    assert list(po.read_ledger(saved(content), strict=True)) == []


def test_raw_unicode_line_breaks_do_not_end_a_line(saved):
    text = lines(1).replace(b'"data":1', '"data":"a\u2028\u2029\x85b"'.encode())
    assert notes(po.read_ledger(saved(text), strict=True)) == ["a\u2028\u2029\x85b"]


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, lines(1, 2))
    os.close(writing)
    assert notes(po.read_ledger(f"/dev/fd/{reading}")) == [1, 2]
    os.close(reading)


GOOD = lines(7).rstrip()


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (GOOD[:50], "not JSON, or cut short"),
        (b"\0" * 100, "not JSON"),
        (GOOD.replace(b"note", b"n\xe9"), "not UTF-8"),
        (b"[1, 2]", "must be a JSON object"),
        (b"{}", "has no 'kind'"),
        (GOOD.replace(b'"v":1', b'"v":2').replace(b'"seq"', b'"n"'), "format version 2"),
        (GOOD.replace(b"-12-", b"-13-"), "month"),
        (GOOD.replace(b"2026", b"9999"), "wrong type or size"),
        (GOOD.replace(b'"name"', b'"x"'), "has no 'name'"),
        (GOOD.replace(b'"turn":null', b'"turn":-1'), "turn must be"),
        (GOOD.replace(b'"data":7', b'"data":' + b"9" * 5000), "digits"),
        (GOOD.replace(b'"data":7', b'"data":' + b"[" * 10**5 + b"]" * 10**5), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("before", [0, 2])
def test_a_damaged_line_is_reported_with_its_place_and_skipped(before, line, reason, saved):
    path = saved(lines(*range(before)) + line + b"\n" + lines(9))
    events, (error,) = read_with_damage(path)
    assert notes(events) == [*range(before), 9]
    assert str(error).startswith(f"{path}:{before + 1}: ")
    assert reason in error.reason


def test_strict_raises_after_the_rows_before_the_damage(saved):
    reader = po.read_ledger(saved(lines(1) + b"\noops\n" + lines(2)), strict=True)
    assert next(reader).event.data == 1
    with pytest.raises(po.LedgerError, match=r"events\.jsonl:3: not JSON") as raised:
        next(reader)
    assert pickle.loads(pickle.dumps(raised.value)).line == 3


def test_damage_goes_to_the_log_but_does_not_flood_it(saved, caplog):
    assert notes(po.read_ledger(saved(lines(*range(3000)) + b"oops\n" * 500))) == list(range(3000))
    assert "events.jsonl:3001: not JSON" in caplog.messages[0]
    assert "has 500 damaged lines" in caplog.messages[-1]
    assert len(caplog.messages) == 101


def test_a_cut_gzip_gives_what_it_has_and_says_so(saved):
    events, (error,) = read_with_damage(saved(gzip.compress(lines(*range(3000)))[:-2000]))
    assert notes(events) == list(range(error.line - 1)) != []
    assert "cut or damaged" in error.reason


def test_damage_in_an_array_is_reported_by_line(saved):
    text = b"[\n" + GOOD + b",\n42,\n" + GOOD.replace(b"kind", b"x") + b",\n" + GOOD + b',\n{"v":'
    events, damage = read_with_damage(saved(text))
    assert (notes(events), [error.line for error in damage]) == ([7, 7], [3, 4, 6])


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("opening", [b"", b"["])
def test_a_line_over_the_limit_is_skipped_without_being_held(opening, saved, monkeypatch):
    for module in (lines_module, documents):
        monkeypatch.setattr(module, "MAX_ROW_BYTES", 1 << 20)
    path = saved(opening + lines(1) + b'{"a":"')
    with path.open("ab") as file:
        file.truncate(12 << 20)
        file.write(b'"}\n' + lines(2))
    (events, (error,)), peak = peak_bytes(lambda: read_with_damage(path))
    assert (notes(events), error.line) == ([1, 2], 2)
    assert "limit of 64 MiB" in error.reason
    assert peak < 3 << 20


@pytest.mark.parametrize("form", [bytes, gzip.compress, lambda text: b"[" + text])
def test_memory_does_not_grow_with_the_file(form, saved):
    path = saved(form((stamped(note("x" * 5000), 1).to_json() + "\n").encode() * 1500))
    count, peak = peak_bytes(lambda: sum(1 for _ in po.read_ledger(path)))
    assert count == 1500
    assert peak < 2 << 20


def test_a_missing_ledger_is_an_error_at_the_call(tmp_path):
    for path in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(FileNotFoundError, match="there is no ledger"):
            po.read_ledger(path)


def test_filters_choose_by_kind_and_run():
    deltas = po.read_ledger(SAMPLE, kinds=[po.EventKind.TEXT_DELTA, "usage"], run_id="r1")
    assert [seen.seq for seen in deltas] == [4, 9, 13]
    assert [seen.seq for seen in po.read_ledger(SAMPLE, kinds="run.end")] == [30]


def test_a_filter_hides_no_loss(saved):
    delta = po.TextDeltaContext(0, "a")
    events = [stamped(delta, 3, missed=2), stamped(note(1), 4), stamped(delta, 9, missed=4)]
    log = EventLog()
    path = saved("".join(seen.to_json() + "\n" for seen in events))
    po.deliver(po.read_ledger(path, kinds="custom"), log)
    assert ([seen.missed for seen in log.events], log.missed) == ([2], 6)


def test_an_unknown_kind_is_written_again_with_its_envelope_intact(saved, tmp_path):
    row = ROWS[0] | {"kind": "from.the.future", "data": [2**70], "trace": {"a": 1}, "missed": 2}
    (seen,) = po.read_ledger(saved(json.dumps(row)), strict=True)
    assert seen.event == po.Unknown("from.the.future", row)
    with po.EventLedgerObserver(tmp_path / "copy") as ledger:
        po.deliver([seen], ledger)
    assert json.loads(ledger.path.read_text()) == row


def test_closing_ends_the_iteration_at_once():
    with po.read_ledger(SAMPLE) as reader:
        next(reader)
    assert list(reader) == []


PIECES = [
    b"",
    b'"',
    b"\\",
    b"}",
    b"{",
    b",",
    b"0",
    b"9" * 19,
    b"-",
    b"\xff",
    b"\xed\xb0\x80",
    b"\r",
]
PIECES += [b"null", b"\0", b'"turn":5,', b',"kind":"x"', b',"missed":1', b"1e999", b"\n", b" "]


def mutated(text, chance):
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(text) + 1)
        piece = chance.choice([*PIECES, bytes([chance.randrange(256)])])
        text = text[:at] + piece + text[at + chance.choice([0, 0, 1, 1, 4, 30]) :]
    return text


def test_the_fast_parser_agrees_with_the_general_one_on_mutated_rows():
    chance, originals = random.Random(1), TEXT.encode().splitlines()
    originals += [line for line in originals if b".delta" in line] * 8
    block = b"\n".join(mutated(chance.choice(originals), chance) for _ in range(40_000)) + b"\n"
    items, unread = parse_rows(block)
    assert 500 < len(items) - unread < len(items)
    for line, item in zip(block.split(b"\n")[:-1], items, strict=True):
        if not isinstance(item, bytes):
            assert item == from_row(jsontext.loads(line)), line


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_mutated_file_gives_events_and_reports_but_no_other_error(form, saved):
    chance, content = random.Random(form), AS_SAVED[form]
    content = content.encode() if isinstance(content, str) else content
    for _ in range(25):
        path = saved(mutated(content, chance))
        os.utime(path, (0, 0))
        events, damage = read_with_damage(path)
        assert events or damage
        assert all(seen.to_json() for seen in events)


def test_rows_of_a_newer_version_are_read_where_they_parse(tmp_path):
    known = json.loads(GOOD) | {"v": 2, "extra": 1}
    known["data"]["new"] = 1
    unknown = known | {"kind": "newer"}
    (tmp_path / "events.jsonl").write_text(f"{json.dumps(known)}\n{json.dumps(unknown)}\n")
    first, second = po.read_ledger(tmp_path, strict=True)
    assert first == po.ObservedEvent.from_json(GOOD)
    assert json.loads(second.to_json()) == unknown


@pytest.mark.parametrize(
    ("save", "is_set_aside"),
    [
        (lambda rows: b"".join(rows).decode().encode("utf-16"), True),
        (lambda rows: b"".join(rows).decode().encode("utf-32-be"), True),
        (lambda rows: b"\xef\xbb\xbf[" + b",".join(rows) + b"]", True),
        (lambda rows: "".join(json.dumps(json.loads(r), indent=2) for r in rows).encode(), True),
        (lambda rows: b"".join(rows).replace(b"\n", b"\r"), True),
        (lambda rows: gzip.compress(b"".join(rows)), True),
        (lambda rows: b"\xef\xbb\xbf" + b"".join(rows).replace(b"\n", b"\r\n"), False),
        (lambda rows: b"".join(rows).strip() + b" " * 10_000, False),
    ],
)
def test_rows_added_to_a_file_that_another_tool_saved_are_read(
    save, is_set_aside, tmp_path, caplog
):
    saved = save([lines(1), lines(2)])
    (tmp_path / "events.jsonl").write_bytes(saved)
    with po.EventLedgerObserver(tmp_path) as ledger:
        ledger.on_custom(po.CustomContext("note", 3))
    assert notes(po.read_ledger(tmp_path, strict=True)) == [1, 2, 3]
    assert [part.read_bytes() for part in tmp_path.glob("events.0*")] == [saved] * is_set_aside
    assert not caplog.text
