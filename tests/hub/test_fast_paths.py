"""The short cuts that deltas take through C give the same events as the general way."""

import gc
import itertools

import pytest

import pyobserver as po

# Every length around a word's end, texts that differ only in NULs or in one byte, and other widths.
TEXTS = [
    *("abcdefghijklmnopqrstuvwxyz"[:length] for length in range(27)),
    *("a" + "\0" * count for count in range(18)),
    *("x" * place + "y" + "x" * (15 - place) for place in range(16)),
    *("x" * place + "y" + "x" * (14 - place) for place in range(15)),
    *("é" * count for count in range(1, 10)),
    "一😀",
]


def run_ids(length):
    """Ids of one length, each of which differs from the first in a single word."""
    places = range(0, length, 8)
    return ["r" * length, *("r" * place + "s" + "r" * (length - place - 1) for place in places)]


def by_batch(reader, count):
    events = []
    while len(events) < count:
        events += reader.recv_batch(100)
    return events


def by_columns(reader, count):
    events = []
    while len(events) < count:
        columns = reader.recv_columns(100)
        events += columns.events(range(len(columns)))
    return events


@pytest.mark.parametrize("read", [by_batch, by_columns])
@pytest.mark.parametrize("id_length", [1, 8, 9, 24, 25, 36, 41, 64, 65])
def test_deltas_of_any_length_keep_their_text_run_and_turn(tmp_path, read, id_length):
    host, sent, from_ring = po.ObserverHost(raise_errors=True), [], []
    runs = [host.run(run_id=run_id) for run_id in run_ids(id_length)]
    first, second = runs[0].turn(), runs[0].turn()
    turns = [first, second, *(turn for run in runs[1:] for turn in (first, run.turn()))]
    # The arena is small, so that records wrap around its end and evict others.
    with po.EventHub(arena_bytes=1 << 14, journal=tmp_path) as hub, hub.subscribe() as sub:
        host.register(hub)
        for turn, method in itertools.product(turns, ["text", "thinking"]):
            for text in TEXTS:
                getattr(turn, method)(text)
                sent.append((len(sent) + 1, f"{method}.delta", turn.run.id, turn.index, text))
            from_ring += read(sub, len(TEXTS))
    with po.read_events(tmp_path) as stored:
        from_files = read(stored, len(sent))
    for events in from_ring, from_files:
        assert [(e.seq, e.kind, e.run_id, e.turn, e.event.delta) for e in events] == sent
    assert [e.time_ns for e in from_ring] == [e.time_ns for e in from_files]


def test_a_batch_leaves_the_collector_as_it_was(open_hub):
    hub, turn = open_hub()
    with hub.subscribe() as sub:
        for switch, is_enabled in (gc.disable, False), (gc.enable, True):
            switch()
            turn.text("a"), turn.text("b"), turn.text("c")
            assert (len(sub.recv_batch()), gc.isenabled()) == (3, is_enabled)


def large_batches(hub, turn):
    """Yields columns that are large enough for their memory to be used again, with their text."""
    with hub.subscribe() as sub:
        for letter, count in zip(
            "abcdefgh", [2000, 2000, 2000, 3000, 1500, 10, 2000, 2000], strict=True
        ):
            turn.run.host.text_batch([turn] * count, [letter] * count)
            yield sub.recv_columns(), letter.encode() * count


@pytest.mark.parametrize(
    "part", [lambda c: c, lambda c: c.deltas, lambda c: c.seq, lambda c: c.offsets[5:]]
)
def test_later_columns_never_change_what_is_kept_of_earlier_ones(open_hub, part):
    def content(one):
        return one.deltas + one.seq.tobytes() if isinstance(one, po.Columns) else bytes(one)

    kept = [
        (one := part(columns), bytearray(content(one))) for columns, _ in large_batches(*open_hub())
    ]
    assert [content(one) for one, _ in kept] == [copy for _, copy in kept]


def test_columns_in_reused_memory_show_nothing_of_earlier_ones(open_hub):
    seq = 0
    for columns, text in large_batches(*open_hub()):
        assert (columns.deltas, hash(columns.deltas)) == (text, hash(text))
        assert columns.seq.tolist() == list(range(seq + 1, (seq := seq + len(text)) + 1))
        assert columns.offsets.tolist() == list(range(len(text) + 1))
