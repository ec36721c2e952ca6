"""Files that are cut, changed, missing, foreign or newer."""

import itertools
import logging
import os
import re
import struct

import pytest

from pyobserver import EventHub, HubError, Journal, ObserverHost, read_events
from tests.hub.helpers import numbers, publish
from tests.journal import plain_reader
from tests.journal.helpers import PRODUCER, deaths, read_all, snapshot, write
from tests.support import run_python

PART = "000001-000000.journal"
BLOCKS, EACH = 5, 6
ALL = list(range(BLOCKS * EACH))
IN_BLOCKS = f"""
for block in range({BLOCKS}):
    for number in range(block * {EACH}, (block + 1) * {EACH}):
        turn.text(str(number))
    hub.flush()
"""


def flip(path, offset, mask=0xFF):
    with path.open("r+b") as file:
        [byte] = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte ^ mask]), offset)


def flipping_each(path, offsets):
    for offset in offsets:
        flip(path, offset, mask := 1 << offset % 8)
        yield offset
        flip(path, offset, mask)


def restore(files):
    for path, data in files.items():
        path.write_bytes(data)


def without(*blocks):
    gone = {block.first_position + index for block in blocks for index in range(block.count)}
    return [number for number in ALL if number not in gone]


def reported(caplog):
    found = re.findall(r"(\S+) is damaged at byte (\d+)", caplog.text)
    caplog.clear()
    return [(path, int(offset)) for path, offset in found]


@pytest.fixture
def blocks(folder):
    """Those of a producer that has closed. The last is its seal."""
    run_python(PRODUCER + IN_BLOCKS, folder)
    return list(plain_reader.blocks(folder / PART))


def test_a_closed_file_cut_at_any_byte_counts_what_it_lacks(folder, blocks, caplog):
    *_, last, seal = blocks
    for size in reversed(range(last.offset, seal.end)):
        os.truncate(folder / PART, size)
        events, reader = read_all(folder)
        is_cut = size < last.end
        assert numbers(events) == (without(last) if is_cut else ALL)
        assert (reader.missed, deaths(events)) == (last.count * is_cut, 0)
        assert reported(caplog) == [(str(folder / PART), last.offset)] * is_cut


@pytest.mark.parametrize("has_ring", [True, False])
def test_a_dead_producers_file_cut_at_any_byte(folder, hub_folder, has_ring, caplog):
    run_python(PRODUCER + IN_BLOCKS + "os._exit(0)", folder)
    *_, last = plain_reader.blocks(folder / PART)
    [marker], [ring] = folder.glob("*.open"), hub_folder.glob("*.ring")
    # The ring names its marker by inode, which a second link keeps.
    os.link(marker, kept_marker := folder.parent / "marker")
    files, its_bytes = snapshot(folder), ring.read_bytes()
    ring.unlink()
    for size in range(last.offset, last.end + 1):
        for path in folder.iterdir():
            path.unlink()
        os.link(kept_marker, marker)
        restore(files)
        if has_ring:
            ring.touch(0o600)
            ring.write_bytes(its_bytes)
        os.truncate(folder / PART, size)
        is_whole = has_ring or size == last.end
        for _ in "before it is sealed", "afterwards":
            events, reader = read_all(folder)
            assert numbers(events) == (ALL if is_whole else without(last))
            assert [seen.kind for seen in events[len(numbers(events)) :]] == ["producer.lost"]
            # Without its header, nobody knows how many events the block had.
            assert reader.missed == (0 if is_whole or size < last.offset + 32 else last.count)
        assert not (has_ring and reported(caplog))
        assert not marker.exists()


@pytest.mark.parametrize("which", [0, 1, 2, -2], ids=["first", "second", "middle", "last"])
def test_any_flipped_byte_costs_its_block_alone(folder, blocks, which, caplog):
    block = blocks[which]
    for _ in flipping_each(folder / PART, range(block.offset, block.end)):
        events, reader = read_all(folder)
        assert numbers(events) == without(block)
        assert [seen.seq - 1 for seen in events] == without(block)
        assert reader.missed == block.count == sum(seen.missed for seen in events) + reader.orphaned
        assert reported(caplog) == [(str(folder / PART), block.offset)]


def test_a_flipped_byte_of_the_seal_costs_nothing(folder, blocks):
    for _ in flipping_each(folder / PART, range(blocks[-1].offset, blocks[-1].end)):
        events, reader = read_all(folder)
        assert (numbers(events), reader.missed, deaths(events)) == (ALL, 0, 0)


@pytest.mark.parametrize("name", [PART, "journal.catalog"])
def test_a_flipped_byte_of_a_label_costs_nothing(folder, blocks, name):
    whole, first_reader = read_all(folder)
    for _ in flipping_each(folder / name, range(0, 512, 3)):
        events, reader = read_all(folder)
        assert (events, reader.missed, reader.cursor) == (whole, 0, first_reader.cursor)


def test_a_part_whose_labels_are_both_gone_still_gives_its_events(folder, blocks):
    with (folder / PART).open("r+b") as file:
        file.write(bytes(512))
    events, reader = read_all(folder)
    assert (numbers(events), reader.missed) == (ALL, 0)


def test_a_damaged_or_deleted_catalog_costs_nothing(folder, blocks):
    run_python(PRODUCER + "turn.text('30'); os._exit(0)", folder)
    catalog = folder / "journal.catalog"

    def check():
        events, reader = read_all(folder)
        assert (numbers(events), reader.missed, deaths(events)) == ([*ALL, 30], 0, 1)

    check()
    for _ in flipping_each(catalog, range(512, 544)):
        check()
    for size in 540, 528, 300, 0:
        os.truncate(catalog, size)
        check()
    catalog.unlink()
    check()
    write(folder, [31])
    assert numbers(read_all(folder)[0]) == [*ALL, 30, 31]


def test_blocks_in_each_others_place_are_damage(folder, blocks):
    data, (first, second) = (folder / PART).read_bytes(), blocks[2:4]
    swapped = data[second.offset : second.end] + data[first.offset : first.end]
    (folder / PART).write_bytes(data[: first.offset] + swapped + data[second.end :])
    events, reader = read_all(folder)
    assert (numbers(events), reader.missed) == (without(first, second), first.count + second.count)


def test_events_whose_run_was_named_only_in_damaged_blocks_are_counted(folder, blocks):
    for block in blocks[:2]:
        flip(folder / PART, block.end - 1)
    events, reader = read_all(folder)
    assert (events, reader.missed) == ([], len(ALL))


def test_a_deleted_part_costs_that_part_alone(folder):
    write(Journal(folder, max_bytes=400_000), range(30_000))
    parts = sorted(folder.glob("*.journal"))
    gone = {int(record.payload) for record in plain_reader.records(parts[1])}
    parts[1].unlink()
    events, reader = read_all(folder)
    assert numbers(events) == [number for number in range(30_000) if number not in gone]
    assert reader.missed == len(gone) > 0


RUNS = [f"run-{number:08}" for number in range(4)]


@pytest.fixture
def index(folder):
    """That of a part with a chapter or so for each of RUNS."""
    host = ObserverHost(raise_errors=True)
    turns = [host.run(run_id=run_id).turn() for run_id in RUNS]
    with EventHub(journal=folder) as hub:
        host.register(hub)
        for turn in turns:
            publish(turn, [f"{number:010000}" for number in range(100)])
    return (folder / PART).with_suffix(".index")


def check_finding_runs(folder):
    for run_id in RUNS[::3]:
        events, reader = read_all(folder, run_id=run_id)
        first = RUNS.index(run_id) * 100 + 1
        assert ([seen.seq for seen in events], reader.missed) == ([*range(first, first + 100)], 0)


def test_a_damaged_index_costs_nothing_and_is_rebuilt(folder, index, caplog):
    whole = index.read_bytes()
    assert len(list(plain_reader.index(index))) > 3
    for offset in range(0, len(whole), 4):
        flip(index, offset, 1 << offset % 7)
        check_finding_runs(folder)
        assert index.read_bytes() == whole
    assert not reported(caplog)


@pytest.mark.parametrize("size", [None, 0, 20, 100])
def test_a_deleted_or_cut_index_costs_nothing_and_is_rebuilt(folder, index, size):
    whole = index.read_bytes()
    index.unlink()
    if size is not None:
        index.write_bytes(whole[:size])
    check_finding_runs(folder)
    assert index.read_bytes() == whole


def test_a_whole_index_is_used_and_not_written_again(folder, index, caplog):
    os.utime(index, ns=(0, 0))
    flip(folder / PART, 600)
    assert len(read_all(folder, run_id=RUNS[-1])[0]) == 100
    assert (reported(caplog), index.stat().st_mtime_ns) == ([], 0)


def test_a_rebuilt_index_does_not_hide_damage(folder, index, caplog):
    caplog.set_level(logging.ERROR)
    blocks = list(plain_reader.blocks(folder / PART, check_bodies=False))
    ends_a_chapter = next(a for a, b in itertools.pairwise(blocks) if a.chapter != b.chapter)
    damaged = blocks[0], blocks[5], ends_a_chapter
    for block in damaged:
        flip(folder / PART, block.end - 1)
    index.unlink()
    for _ in "without the index", "with the new one":
        events, reader = read_all(folder, run_id=RUNS[-1])
        assert (len(events), reader.missed) == (100, sum(block.count for block in damaged))
        assert index.exists()


def make_newer(path):
    data = bytearray(path.read_bytes())
    for start in 0, 256:
        struct.pack_into("<I", data, start + 12, 2)
        struct.pack_into("<I", data, start + 8, plain_reader.crc(data[start + 12 : start + 256]))
    path.write_bytes(data)


@pytest.mark.parametrize("use", [read_all, lambda path: EventHub(journal=path)], ids=["r", "w"])
class TestRefusals:
    def refusal(self, use, folder, hub_folder):
        before = snapshot(folder)
        with pytest.raises(HubError) as caught:
            use(folder)
        assert (snapshot(folder), list(hub_folder.iterdir())) == (before, [])
        return str(caught.value)

    def test_a_newer_journal(self, use, folder, blocks, hub_folder):
        for path in folder.iterdir():
            make_newer(path)
        refusal = self.refusal(use, folder, hub_folder)
        assert f"{folder}/journal.catalog has journal format 2" in refusal
        assert "upgrade pyobserver" in refusal

    @pytest.mark.parametrize("name", [PART, "journal.catalog"])
    @pytest.mark.parametrize("lines", [1, 100])
    def test_a_file_that_is_no_journal(self, use, folder, hub_folder, name, lines):
        folder.mkdir()
        (folder / name).write_text("Dear diary,\n" * lines)
        assert f"{folder / name} is not a file of a journal" in self.refusal(
            use, folder, hub_folder
        )


def test_a_newer_part_stops_the_reader_and_is_never_taken_for_damage(folder, blocks):
    write(folder, [30])
    make_newer(folder / "000002-000000.journal")
    with pytest.raises(HubError, match=r"000002-000000\.journal has journal format 2"):
        read_all(folder)


def test_a_file_is_no_place_for_a_journal(folder):
    folder.write_text("notes")
    with pytest.raises(HubError, match="is a file, and a journal needs a folder"):
        EventHub(journal=folder)
    assert folder.read_text() == "notes"


def test_a_damaged_consumer_is_refused_and_not_started_anew(folder, blocks):
    read_events(folder, consumer="billing").close()
    flip(folder / "billing.consumer", 12, 1)
    with pytest.raises(HubError, match=r"billing\.consumer is damaged"):
        read_events(folder, consumer="billing")
