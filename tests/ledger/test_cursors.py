"""A reader's place in a ledger, and what it counts when parts are deleted."""

import gzip
import json
import os
import random
import shutil

import pytest

import pyobserver as po
from tests.ledger.helpers import SAMPLES, lines, note, notes, stamped


def write(folder, numbers, max_bytes=1000):
    with po.EventLedgerObserver(folder, max_bytes=max_bytes) as ledger:
        for number in numbers:
            ledger.on_custom(note(number))


def parts(folder):
    return sorted(folder.glob("events.0*"))


def delete(paths):
    """Returns the notes that they held."""
    held = [number for path in paths for number in notes(po.read_ledger(path))]
    for path in paths:
        path.unlink()
    return held


def compress(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def cursor_after(path, count):
    with po.read_ledger(path) as reader:
        for _ in range(count):
            next(reader)
    return reader.cursor


def test_every_cursor_survives_rotation_gzip_and_copying(tmp_path):
    folder = tmp_path / "ledger"
    write(folder, range(20))
    cursors = [cursor_after(folder, count) for count in range(21)]
    write(folder, range(20, 40))
    for part in parts(folder):
        compress(part)
    copy = shutil.copytree(folder, tmp_path / "copy")
    for count, cursor in enumerate(cursors):
        for path in (copy, copy / "events.jsonl"):
            reader = po.read_ledger(path, start=cursor)
            assert (notes(reader), reader.missed) == (list(range(count, 40)), 0)


@pytest.mark.parametrize("is_copied", [False, True], ids=["rename", "copytruncate"])
def test_logrotate_keeps_a_cursor_and_a_part_that_it_drops_is_missed(tmp_path, is_copied):
    with po.EventLedgerObserver(tmp_path) as ledger:
        for number in range(12):
            ledger.on_custom(note(number))
            if number == 1:
                cursor = cursor_after(tmp_path, 1)
            if number in (2, 5, 8):
                part = tmp_path / f"events.jsonl-2026120{number}"
                (shutil.copy if is_copied else os.rename)(ledger.path, part)
                if is_copied:
                    os.truncate(ledger.path, 0)
                compress(part)
    assert notes(po.read_ledger(tmp_path, start=cursor)) == list(range(1, 12))
    (tmp_path / "events.jsonl-20261205.gz").unlink()
    reader = po.read_ledger(tmp_path, start=cursor)
    assert (notes(reader), reader.missed) == ([1, 2, *range(6, 12)], 3)


def test_parts_deleted_under_a_follower_or_before_a_later_reader_are_missed(tmp_path):
    write(tmp_path, [0])
    follower = po.read_ledger(tmp_path, follow=True)
    first = next(follower)
    write(tmp_path, range(1, 100))
    gone = delete(parts(tmp_path)[2:-2])
    follower.stop()
    later = po.read_ledger(tmp_path)
    for reader, events in (follower, [first, *follower]), (later, list(later)):
        assert notes(events) == [number for number in range(100) if number not in gone]
        losses = {seen.event.data: seen.missed for seen in events if seen.missed}
        assert losses == {gone[-1] + 1: len(gone)}
        assert (reader.missed, reader.orphaned) == (len(gone), 0)


def test_the_oldest_parts_are_missed_only_by_a_reader_that_began_before_they_went(tmp_path):
    write(tmp_path, range(50))
    early, cursor = po.read_ledger(tmp_path), cursor_after(tmp_path, 2)
    gone = delete(parts(tmp_path)[:3])
    readers = early, po.read_ledger(tmp_path, start=cursor), po.read_ledger(tmp_path)
    assert [notes(reader) for reader in readers] == [list(range(len(gone), 50))] * 3
    assert [reader.missed for reader in readers] == [len(gone), len(gone) - 2, 0]


def test_a_deleted_part_counts_the_losses_that_it_told_of_and_no_holes_in_seq(tmp_path):
    with po.EventLedgerObserver(tmp_path, max_bytes=1) as ledger:
        po.deliver([stamped(note(n), n * 10, missed=n) for n in (1, 2, 3)], ledger)
    delete(parts(tmp_path)[1:])
    assert [seen.missed for seen in po.read_ledger(tmp_path)] == [1, 1 + 2 + 3]


def test_a_filter_hides_no_deleted_part(tmp_path):
    write(tmp_path, range(50))
    gone = delete(parts(tmp_path)[1:3])
    reader = po.read_ledger(tmp_path, kinds="usage")
    assert (list(reader), reader.missed, reader.orphaned) == ([], len(gone), len(gone))


@pytest.mark.parametrize("seed", range(10))
def test_a_restarting_reader_accounts_for_every_event_of_several_writers(tmp_path, seed):
    rng, written, received = random.Random(seed), 0, []
    ledgers = [po.EventLedgerObserver(tmp_path, max_bytes=700) for _ in range(3)]
    with po.read_ledger(tmp_path, follow=True) as reader:
        cursor = reader.cursor
    for _ in range(40):
        for _ in range(rng.randint(1, 12)):
            rng.choice(ledgers).on_custom(note(written))
            written += 1
        for part in parts(tmp_path):
            if (chance := rng.random()) < 0.1:
                part.unlink()
            elif chance < 0.3 and part.suffix != ".gz":
                compress(part)
        with po.read_ledger(tmp_path, start=cursor, follow=True) as reader:
            received += reader.recv_batch(rng.randint(1, 8), timeout=0)
        cursor = reader.cursor
    for ledger in ledgers:
        ledger.close()
    expected = 0
    for seen in [*received, *po.read_ledger(tmp_path, start=cursor)]:
        assert seen.event.data == expected + seen.missed
        expected = seen.event.data + 1
    assert expected == written


def test_a_released_ledger_has_cursors_and_can_be_continued(tmp_path):
    shutil.copy(SAMPLES / "format-1/events.jsonl", tmp_path)
    old, cursor = list(po.read_ledger(tmp_path, strict=True)), cursor_after(tmp_path, 3)
    write(tmp_path, range(20))
    resumed = list(po.read_ledger(tmp_path, start=cursor, strict=True))
    assert (resumed[:-20], notes(resumed[-20:])) == (old[3:], list(range(20)))
    parts(tmp_path)[0].unlink()
    reader = po.read_ledger(tmp_path, start=cursor)
    lost = sum(1 + seen.missed for seen in old[3:])
    assert (notes(reader), reader.missed) == (list(range(20)), lost)


def test_parts_that_do_not_say_what_came_before_them_are_read_whole(tmp_path):
    for number, name in enumerate(["events.000001.jsonl", "events.000003.jsonl", "events.jsonl"]):
        (tmp_path / name).write_bytes(lines(number * 2 + 1, number * 2 + 2))
    for count in range(7):
        reader = po.read_ledger(tmp_path, start=cursor_after(tmp_path, count))
        assert (notes(reader), reader.missed) == (list(range(count + 1, 7)), 0)


def test_a_cursor_is_refused_by_another_ledger_and_by_its_own_saved_anew(tmp_path):
    write(tmp_path / "one", range(3))
    write(tmp_path / "other", range(3))
    cursor, path = cursor_after(tmp_path / "one", 2), tmp_path / "one/events.jsonl"
    path.write_text(
        "".join(f"{json.dumps(json.loads(row))}\n" for row in path.read_bytes().splitlines())
    )
    for name in ("one", "other"):
        with pytest.raises(ValueError, match="that cursor has no place in"):
            po.read_ledger(tmp_path / name, start=cursor)


def test_a_cursor_stays_before_a_row_that_is_half_written(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_bytes(lines(1, 2)[:-20])
    reader = po.read_ledger(path, on_damage=lambda _: None)
    assert notes(reader) == [1]
    now = po.read_ledger(path, start="now").cursor
    path.write_bytes(lines(1, 2, 3))
    assert [notes(po.read_ledger(path, start=at)) for at in (reader.cursor, now)] == [[2, 3]] * 2


def test_a_pipe_times_out_and_is_read_as_it_fills(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with po.read_ledger(path) as reader:
        assert reader.try_recv() is None
        with path.open("wb", buffering=0) as pipe:
            assert reader.recv_batch(timeout=0.01) == []
            pipe.write(lines(1, 2)[:-20])
            assert notes([reader.recv(20)]) == [1]
            with pytest.raises(TimeoutError):
                reader.recv(0.01)
            pipe.write(lines(2)[-20:])
        assert notes(reader) == [2]
    with pytest.raises(ValueError, match="is a pipe, which cannot be read from a cursor"):
        po.read_ledger(path, start=reader.cursor)
