"""A reader that knows only docs/journal-format.md, and none of pyobserver's code."""

import io
import struct
from typing import NamedTuple

LABEL = struct.Struct("<8sII24s24s104s16sQQqQQQQ16x")
HEADER = struct.Struct("<4sIIIIHHQ")
CATALOG_ENTRY = struct.Struct("<QII")
INDEX_ENTRY = struct.Struct("<IIIIQQqQ")
TEXT, THINKING, JSON, GAP = range(4)
RELAYED = 2


def _table_entry(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


_TABLE = [_table_entry(byte) for byte in range(256)]


def crc(data, seed=0):
    value = seed ^ 0xFFFFFFFF
    for byte in data:
        value = _TABLE[(value ^ byte) & 255] ^ value >> 8
    return value ^ 0xFFFFFFFF


def place(path, offset):
    return struct.pack("<QQQ", *map(int, path.stem.split("-")), offset)


class Label(NamedTuple):
    version: int
    journal: str
    producer: str
    hub: str


def label(path):
    data = path.read_bytes()
    magic, checksum, version, *texts = LABEL.unpack_from(data)[:6]
    assert (magic, checksum, data[:256]) == (b"pyojrnl\n", crc(data[12:256]), data[256:512])
    return Label(version, *(text.rstrip(b"\0").decode() for text in texts))


class Block(NamedTuple):
    offset: int
    end: int
    chapter: int
    count: int
    ending: int
    first_position: int
    body: bytes


def blocks(path, *, check_bodies=True):
    data, offset = path.read_bytes(), 512
    while offset < len(data):
        magic, header_crc, body_crc, size, *rest = HEADER.unpack_from(data, offset)
        body = data[offset + 32 : offset + 32 + size]
        assert magic == b"\xffBLK"
        assert header_crc == crc(place(path, offset) + data[offset + 8 : offset + 32])
        assert not check_bodies or body_crc == crc(body)
        yield Block(offset, offset + 32 + size, *rest, body)
        offset += 32 + size


def number(source):
    [byte] = source.read(1)
    return byte if byte < 128 else byte - 128 + (number(source) << 7)


def text(source):
    return source.read(number(source))


class Record(NamedTuple):
    producer: str
    seq: int
    time_ns: int
    run_id: str
    turn: int | None
    kind: str | None
    payload: str
    missed: int


def records(path):
    own, chapter, streams = label(path).producer, None, {}
    for block in blocks(path):
        if block.chapter != chapter:
            chapter, streams = block.chapter, {}
        body, time_ns = io.BytesIO(block.body), 0
        for position in range(block.first_position, block.first_position + block.count):
            stream, is_spelled_out = divmod(number(body), 2)
            if is_spelled_out:
                form, flags, turn, run_id = number(body), number(body), number(body), text(body)
                producer = text(body).decode() if flags & RELAYED else own
                streams[stream] = form, flags, turn - 1 if turn else None, run_id.decode(), producer
            form, flags, turn, run_id, producer = streams[stream]
            step = number(body)
            time_ns += step >> 1 ^ -(step & 1)
            content = io.BytesIO(text(body))
            missed = number(content) if flags & RELAYED or form == GAP else 0
            seq = number(content) if flags & RELAYED else position + 1
            kind = {TEXT: "text.delta", THINKING: "thinking.delta"}.get(form)
            kind = text(content).decode() if form == JSON else kind
            payload = content.read().decode("utf-8", "surrogatepass")
            yield Record(producer, seq, time_ns, run_id, turn, kind, payload, missed)
        assert not body.read()


def catalog(folder):
    """The length and ending of each producer, from serial 1 on."""
    data = (folder / "journal.catalog").read_bytes()[512:]
    for serial, (length, ending, checksum) in enumerate(CATALOG_ENTRY.iter_unpack(data), 1):
        assert checksum == crc(struct.pack("<QQQQI", serial, 0, 0, length, ending))
        yield length, ending


class Chapter(NamedTuple):
    begin: int
    end: int
    first_position: int
    end_position: int
    latest_ns: int
    tells_of_loss: int
    keys: tuple[int, ...]


def index(path):
    data, offset = path.read_bytes(), 0
    while offset < len(data):
        checksum, count, *fields = INDEX_ENTRY.unpack_from(data, offset)
        end = offset + INDEX_ENTRY.size + 4 * count
        assert checksum == crc(place(path, offset) + data[offset + 4 : end])
        yield Chapter(*fields, struct.unpack_from(f"<{count}I", data, offset + INDEX_ENTRY.size))
        offset = end


def keys_of(run_id):
    data = run_id.encode()
    return {crc(data), crc(data[:7], 1), crc(data[-7:], 2)} if len(data) >= 7 else {crc(data)}
