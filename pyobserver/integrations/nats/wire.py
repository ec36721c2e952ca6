"""What is stored on the server: the names, headers and bodies that docs/nats.md describes."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import orjson

from pyobserver import (
    ObservedEvent,
    ProducerLostContext,
    TextDeltaContext,
    ThinkingDeltaContext,
)

VERSION = 1
HEADER = "Pyobserver"
# The server counts headers against its payload limit, and nats-py does not.
HEADER_ROOM = 256
MAX_BODY_BYTES = 256 << 20
_BATCH_CHARS = 1 << 20
_CHARS_PER_TOKEN = 32
_DELTAS = (TextDeltaContext, ThinkingDeltaContext)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_PLAIN_TOKEN = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LABEL = re.compile(
    r"v=1 after=(\d{1,19}) last=(\d{1,19}) lost=([01])(?: part=(\w{1,32})\.(\d{1,9})/(\d{1,9}))?",
    re.ASCII,
)


def name_token(name: str, what: str = "a hub") -> str:
    """A name as one token of a subject. No name has "=", so no two share a token."""
    if not isinstance(name, str):
        raise TypeError(f"the name of {what} must be a str, not {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r:.120} cannot name {what}: use 1 to 100 of the letters A-Z and a-z, digits, "
            "'_', '.' and '-', and start with neither of the last two"
        )
    return name.replace(".", "=")


def stream_of(name: str) -> str:
    return f"pyobserver_{name_token(name)}"


def subject_of(name: str, token: str) -> str:
    return f"pyobserver.{name_token(name)}.{token}"


def producer_token(producer: str) -> str:
    """A relayed producer may be any string, wildcards and line ends included."""
    if _PLAIN_TOKEN.fullmatch(producer):
        return producer
    return "=" + hashlib.sha256(producer.encode("utf-8", "surrogatepass")).hexdigest()[:32]


def is_notice(seen: ObservedEvent) -> bool:
    """Whether this is the `producer.lost` that a subscription makes, which has no number."""
    return seen.seq == 0 and type(seen.event) is ProducerLostContext


def with_missed(seen: ObservedEvent, missed: int) -> ObservedEvent:
    return ObservedEvent(seen.event, seen.producer, seen.seq, seen.time_ns, missed, seen.truncated)


class Mark(NamedTuple):
    """How far one producer has come, and whether it is known to be gone."""

    seq: int = 0
    lost: bool = False


class Label(NamedTuple):
    """A message's header. Its batch accounts for the numbers above `after`, up to `last`."""

    after: int
    last: int
    lost: bool = False
    whole: str = ""
    part: int = 1
    parts: int = 1

    @property
    def mark(self) -> Mark:
        """What is stored of the producer if this is its last message."""
        return Mark(self.last, self.lost) if self.part == self.parts else Mark(self.after)

    def headers(self) -> dict[str, str]:
        text = f"v={VERSION} after={self.after} last={self.last} lost={self.lost:d}"
        if self.parts > 1:
            text += f" part={self.whole}.{self.part}/{self.parts}"
        return {HEADER: text}

    @staticmethod
    def parse(headers: Mapping[str, str] | None) -> Label:
        text = (headers or {}).get(HEADER, "")
        if match := _LABEL.fullmatch(text):
            after, last, lost, whole, part, parts = match.groups("1")
            return Label(int(after), int(last), lost == "1", whole, int(part), int(parts))
        if text.startswith("v=") and not text.startswith(f"v={VERSION} "):
            raise ValueError(f"it has a format other than version {VERSION}: upgrade pyobserver")
        raise ValueError("no bridge wrote it")


class Batch(NamedTuple):
    """Events of one producer. With an empty body, it tells of losses that no event carries."""

    token: str
    label: Label
    body: bytes

    def messages(self, max_bytes: int) -> Iterator[tuple[dict[str, str], bytes]]:
        """Its headers and payloads, each pair within `max_bytes`."""
        size = max(max_bytes - HEADER_ROOM, 1)
        starts = range(0, len(self.body) or 1, size)
        label = self.label._replace(whole=os.urandom(6).hex(), parts=len(starts))
        for part, start in enumerate(starts, 1):
            yield label._replace(part=part).headers(), self.body[start : start + size]


def encode(producer: str, events: Iterable[ObservedEvent]) -> Iterator[tuple[bytes, int]]:
    """Bodies of about a megabyte of text at most, each with the seq of its last event."""
    remaining = iter(events)
    while True:
        runs: dict[str, int] = {}
        rows: list[tuple[Any, ...]] = []
        tokens: list[tuple[Any, ...]] = []
        seq = time_ns = chars = 0
        for seen in remaining:
            event: Any = seen.event
            # Differences are short, and those of seq compress to nothing.
            step, elapsed = seen.seq - seq, seen.time_ns - time_ns
            seq, time_ns = seen.seq, seen.time_ns
            if _has_short_form(seen):
                run = runs.setdefault(event.run_id, len(runs))
                is_thinking = 0 if type(event) is TextDeltaContext else 1
                if not is_thinking and (count := len(event.token_ids or event.logprobs)):
                    tokens.append((len(rows), event.token_ids, event.logprobs))
                    chars += count * _CHARS_PER_TOKEN
                rows.append((step, elapsed, run, event.turn, is_thinking, text := event.delta))
            else:
                rows.append((step, elapsed, text := seen.to_json()))
            if (chars := chars + len(text)) >= _BATCH_CHARS:
                break
        if not rows:
            return
        document = {"producer": producer, "runs": list(runs), "events": rows}
        # Tokens stand apart, so that a reader from before they existed still gets the text.
        yield pack(document | {"tokens": tokens} if tokens else document), seq


def _has_short_form(seen: ObservedEvent) -> bool:
    """Only a ledger's row can tell of a loss, or hold a number that JSON has no spelling for."""
    if type(event := seen.event) not in _DELTAS or seen.missed or seen.truncated:
        return False
    return math.isfinite(sum(getattr(event, "logprobs", ())))


def encode_end(producer: str) -> bytes:
    """The body of the message which says that a producer has closed."""
    return pack({"producer": producer, "runs": [], "events": []})


def decode(body: bytes) -> list[ObservedEvent]:
    """Raises ValueError if `body` is damaged."""
    document = unpack(body)
    events = []
    delta: TextDeltaContext | ThinkingDeltaContext
    seq = time_ns = 0
    try:
        producer, runs = document["producer"], document["runs"]
        tokens = {
            index: {"token_ids": ids, "logprobs": logprobs}
            for index, ids, logprobs in document.get("tokens", ())
        }
        for index, row in enumerate(document["events"]):
            seq += row[0]
            time_ns += row[1]
            if len(row) == 6:
                if index in tokens:
                    delta = TextDeltaContext(row[3], row[5], run_id=runs[row[2]], **tokens[index])
                else:
                    delta = _DELTAS[row[4]](row[3], row[5], run_id=runs[row[2]])
                events.append(ObservedEvent(delta, producer, seq, time_ns))
            else:
                # A row keeps only microseconds.
                seen = ObservedEvent.from_json(row[2])
                stamp = producer, seq, time_ns, seen.missed, seen.truncated
                events.append(ObservedEvent(seen.event, *stamp))
    except (LookupError, TypeError, OverflowError) as error:
        raise ValueError(f"its events are malformed ({error!r})") from None
    return events


def producer_of(body: bytes) -> str:
    """That of a body which `decode` has accepted."""
    return str(unpack(body)["producer"])


def pack(document: object) -> bytes:
    try:
        text = orjson.dumps(document)
    except TypeError:  # a lone surrogate
        exact = json.dumps(document, ensure_ascii=False, separators=(",", ":"))
        text = exact.encode("utf-8", "surrogatepass")
    return zlib.compress(text, 1)


def unpack(body: bytes) -> Any:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(body, MAX_BODY_BYTES)
    except zlib.error as error:
        raise ValueError(f"it is damaged ({error})") from None
    if not inflater.eof:
        raise ValueError(f"it is cut short, or holds more than {MAX_BODY_BYTES >> 20} MiB")
    try:
        return orjson.loads(text)
    except ValueError:
        try:
            return json.loads(text.decode("utf-8", "surrogatepass"))
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
