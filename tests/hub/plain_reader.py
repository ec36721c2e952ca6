"""A reader written from docs/ring.md alone, for a ring whose writer is at rest."""

import io
import struct
from typing import NamedTuple

TEXT, THINKING, JSON, GAP = range(4)
TRUNCATED, RELAYED, TOKENS, TOKEN_IDS = 1, 2, 4, 8


class Record(NamedTuple):
    producer: str
    seq: int
    time_ns: int
    run_id: str
    turn: int | None
    kind: str | None
    payload: str
    tokens: list
    missed: int
    truncated: bool


def word(source):
    return int.from_bytes(source.read(8), "little")


def padded(source, length):
    return source.read(-(-length // 8) * 8)[:length].decode("utf-8", "surrogatepass")


def tokens(source, flags):
    has_next = flags & TOKENS
    while has_next:
        low, logprob = struct.unpack("<If", source.read(8))
        has_next, token_id = divmod(low, 2**31)
        yield token_id if flags & TOKEN_IDS else None, logprob


def records(path):
    data, own = path.read_bytes(), path.name.split(".")[-2]
    magic, version, capacity, arena_bytes, _, link_bytes = struct.unpack_from("<8s5Q", data)
    head, tail = struct.unpack_from("<2Q", data, 128)
    slot_count = max(16, 1 << (capacity - 1).bit_length())
    start = 256 + 8 * slot_count
    assert (magic, version, len(data)) == (b"pyoring\0", 2, start + arena_bytes + link_bytes)
    arena = data[start : start + arena_bytes] * 2
    for index in range(tail, head):
        position, length = struct.unpack_from("<II", data, 256 + 8 * (index % slot_count))
        source = io.BytesIO(arena[position * 8 % arena_bytes :][:length])
        time_ns, turn, id_length, form, flags = struct.unpack("<qiHBB", source.read(16))
        run_id = padded(source, id_length)
        missed = word(source) if form == GAP or flags & RELAYED else 0
        seq = word(source) if flags & RELAYED else index + 1
        producer = padded(source, word(source)) if flags & RELAYED else own
        kind = {TEXT: "text.delta", THINKING: "thinking.delta"}.get(form)
        kind = padded(source, word(source)) if form == JSON else kind
        found = list(tokens(source, flags))
        payload = source.read().decode("utf-8", "surrogatepass")
        stamp = producer, seq, time_ns, run_id, None if turn < 0 else turn
        yield Record(*stamp, kind, payload, found, missed, bool(flags & TRUNCATED))
