import gzip
import os
import shutil
import subprocess
import threading

import pytest

import pyobserver as po
from tests.ledger.helpers import host_of, lines, note, notes
from tests.support import unavailable, wait_until


class Follower:
    def __init__(self, path):
        self.reader = po.read_ledger(path, follow=True)
        self.got = []
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        for seen in self.reader:
            self.got.append(seen.event.data)

    def finish(self):
        self.reader.stop()
        self.thread.join(20)
        assert not self.thread.is_alive()
        assert self.reader.damaged == 0
        return self.got


def logrotate(folder, options):
    if not (program := shutil.which("logrotate") or shutil.which("/usr/sbin/logrotate")):
        unavailable("needs the program logrotate")
    config = folder.parent / "logrotate.conf"
    config.write_text(
        f"{folder}/events.jsonl {{\nrotate 20\nmissingok\n" + "\n".join(options) + "\n}\n"
    )
    config.chmod(0o600)
    subprocess.run([program, "-f", "-s", folder.parent / "state", config], check=True)


def test_parts_stay_within_max_bytes_and_read_as_one_ledger(tmp_path):
    for start in (0, 1500):
        with po.EventLedgerObserver(tmp_path, max_bytes=10_000) as ledger:
            host = host_of(ledger)
            for number in range(start, start + 1500):
                host.emit(po.TextDeltaContext(number, "token"))
    parts = sorted(tmp_path.glob("events*.jsonl"))
    assert (parts[0].name, parts[-1].name) == ("events.000001.jsonl", "events.jsonl")
    assert all(9_800 < part.stat().st_size <= 10_000 for part in parts[:-1])
    assert {part.stat().st_mode & 0o777 for part in parts} == {0o600}
    assert [seen.turn for seen in po.read_ledger(tmp_path, strict=True)] == list(range(3000))
    assert [seen.turn for part in parts for seen in po.read_ledger(part)] == list(range(3000))


def test_a_row_larger_than_a_part_has_one_to_itself(tmp_path):
    with po.EventLedgerObserver(tmp_path, max_bytes=500) as ledger:
        for data in ("a", "b" * 1000, "c"):
            ledger.on_custom(note(data))
    assert [len(notes(po.read_ledger(part))) for part in tmp_path.glob("events*")] == [1, 1, 1]


def test_a_writer_goes_on_after_its_folder_was_removed(tmp_path):
    with po.EventLedgerObserver(tmp_path / "runs") as ledger:
        ledger.on_custom(note(1))
        shutil.rmtree(tmp_path / "runs")
        ledger.on_custom(note(2))
    assert notes(po.read_ledger(tmp_path / "runs")) == [2]


@pytest.mark.parametrize(
    "names",
    [
        ["events.jsonl.10.gz", "events.jsonl.2.gz", "events.jsonl.1", "events.jsonl"],
        ["events.jsonl-20261223.gz", "events.jsonl-20261224", "events.jsonl"],
        ["events-2026-12-23.jsonl.gz", "events-2026-12-24.jsonl", "events.jsonl"],
        ["events.2.jsonl.gz", "events.1.jsonl", "events.jsonl"],
        ["events.999999.jsonl.gz", "events.1000000.jsonl", "events.jsonl.gz"],
        ["events.000001.jsonl", "events.jsonl.1", "events.000002.jsonl", "events.jsonl"],
    ],
)
def test_parts_are_read_oldest_first(names, tmp_path):
    for number, name in enumerate(names):
        text = lines(2 * number, 2 * number + 1)
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    for stranger in ("trajectory.jsonl", "events.jsonl.bak", "events.old.jsonl"):
        (tmp_path / stranger).write_bytes(lines(99))
    reader = po.read_ledger(tmp_path, strict=True)
    assert reader.total_bytes == sum((tmp_path / name).stat().st_size for name in names)
    assert notes(reader) == list(range(2 * len(names)))
    assert reader.bytes_read == reader.total_bytes


def test_a_file_beside_its_compressed_copy_is_read_once(tmp_path):
    (tmp_path / "events.jsonl.1").write_bytes(lines(1))
    (tmp_path / "events.jsonl.1.gz").write_bytes(gzip.compress(lines(1))[:20])
    (tmp_path / "events.jsonl.gz").write_bytes(gzip.compress(lines(2, 3)))
    (tmp_path / "events.jsonl").write_bytes(lines(2, 3, 4))
    assert notes(po.read_ledger(tmp_path, strict=True)) == [1, 2, 3, 4]


LOGROTATE = [["create"], ["nocreate"], ["compress"], ["copytruncate"], ["copytruncate", "compress"]]


@pytest.mark.parametrize("keeps_up", [True, False])
@pytest.mark.parametrize("options", LOGROTATE, ids=" ".join)
def test_logrotate_loses_nothing_for_writer_or_follower(options, keeps_up, tmp_path):
    folder = tmp_path / "runs"
    with po.EventLedgerObserver(folder) as ledger, po.read_ledger(folder, follow=True) as reader:
        ledger.on_custom(note(0))
        got = [next(reader).event.data]
        for number in range(1, 9, 2):
            ledger.on_custom(note(number))
            ledger.on_custom(note(number + 1))
            logrotate(folder, options)
            if keeps_up:
                got += notes([next(reader), next(reader)])
        reader.stop()
        assert got + notes(reader) == list(range(9))
    assert notes(po.read_ledger(folder, strict=True)) == list(range(9))


@pytest.mark.parametrize("options", LOGROTATE, ids=" ".join)
def test_logrotate_in_the_middle_of_a_read_loses_and_repeats_nothing(options, tmp_path):
    folder = tmp_path / "runs"
    with po.EventLedgerObserver(folder) as ledger:
        for number in range(30):
            ledger.on_custom(po.CustomContext("n", "x" * 50_000, turn=number))
            if number in (9, 19):
                logrotate(folder, options)
    for rotate_at in (1, 21):
        got = []
        for seen in po.read_ledger(folder, strict=True):
            got.append(seen.turn)
            if len(got) == rotate_at:
                logrotate(folder, options)
        assert got == list(range(30))


@pytest.mark.parametrize("name", ["", "events.jsonl"])
def test_a_follower_keeps_up_with_fast_rotation_from_before_the_ledger_exists(name, tmp_path):
    follower = Follower(tmp_path / "runs" / name)
    with po.EventLedgerObserver(tmp_path / "runs", max_bytes=1000) as ledger:
        ledger.on_custom(note(0))
        wait_until(lambda: follower.got)
        for number in range(1, 1500):
            ledger.on_custom(note(number))
    assert follower.finish() == list(range(1500))


def test_a_follower_waits_for_the_rest_of_a_row(tmp_path):
    text = lines(1, 2)
    with (tmp_path / "events.jsonl").open("wb", buffering=0) as file:
        file.write(text[:-30])
        follower = Follower(tmp_path)
        wait_until(lambda: follower.got)
        file.write(text[-30:])
    assert follower.finish() == [1, 2]


def test_closing_from_another_thread_ends_a_follow(tmp_path):
    follower = Follower(tmp_path / "never")
    follower.reader.close()
    follower.thread.join(20)
    assert not follower.thread.is_alive()


def test_a_ledger_that_is_fed_its_own_rows_comes_to_an_end(tmp_path):
    (tmp_path / "events.jsonl").write_bytes(lines(*range(2000)))
    with po.EventLedgerObserver(tmp_path) as ledger:
        po.deliver(po.read_ledger(tmp_path), ledger)
    assert 4000 <= len(list(po.read_ledger(tmp_path))) < 6000


def test_a_part_that_is_compressed_while_the_folder_is_listed_is_read(tmp_path, monkeypatch):
    def list_then_compress(folder):
        monkeypatch.undo()
        names = os.listdir(folder)
        part.with_suffix(".jsonl.gz").write_bytes(gzip.compress(part.read_bytes()))
        part.unlink()
        return names

    part = tmp_path / "events.000001.jsonl"
    part.write_bytes(lines(1))
    (tmp_path / "events.jsonl").write_bytes(lines(2))
    reader = po.read_ledger(tmp_path)
    monkeypatch.setattr(os, "listdir", list_then_compress)
    assert notes(reader) == [1, 2]
