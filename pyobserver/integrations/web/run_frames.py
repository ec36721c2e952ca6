"""The frames of one run, with ids that any worker can resume from."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from typing import NamedTuple
from urllib.parse import unquote

from pyobserver import EventKind, HubClosed, ObservedEvent
from pyobserver.integrations.web import wire

_SEQ = re.compile(r"\d{1,20}", re.ASCII)
_PLACE = re.compile(r"(\S*):(\d{1,20})", re.ASCII)


def parse_id(last_id: str | None) -> int | dict[str, int] | None:
    """A bare seq, or `producer:seq` for each producer of the run. Raises ValueError."""
    if last_id is None:
        return None
    if _SEQ.fullmatch(last_id):
        return int(last_id)
    places = [_PLACE.fullmatch(part) for part in last_id.split(",")]
    if not all(places):
        raise ValueError("Last-Event-ID or `after` is not an id that this stream sent")
    return {unquote(one[1], errors="surrogatepass"): int(one[2]) for one in places if one}


class _Encoded(NamedTuple):
    """A batch's frames, and the client's state after them."""

    first: ObservedEvent
    text: bytes
    places: dict[str, int]
    owed: int


class Encodings:
    """Caches frames for one turn of the loop, in which all clients of a run get the same batch."""

    def __init__(self) -> None:
        self.by_key: dict[object, _Encoded] = {}

    def add(self, key: object, encoded: _Encoded) -> None:
        if not self.by_key:
            asyncio.get_running_loop().call_soon(self.by_key.clear)
        self.by_key[key] = encoded


class RunFrames:
    """Encodes one client's batches. The id is the bare seq while the run has one producer."""

    def __init__(
        self, places: dict[str, int], kinds: frozenset[str] | None, shared: Encodings
    ) -> None:
        self._places, self._kinds, self._shared = places, kinds, shared
        self._owed = 0

    async def chunks(
        self, first: list[ObservedEvent], rest: AsyncGenerator[list[ObservedEvent], None]
    ) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(rest):
            yield self._text_of(first)
            del first
            # The run goes on elsewhere, and the client resumes it there.
            with contextlib.suppress(HubClosed):
                async for batch in rest:
                    yield self._text_of(batch)

    def _text_of(self, batch: list[ObservedEvent]) -> bytes:
        if not batch:
            return b""
        # The key has the first event's id(), which is unique while the entry keeps that alive.
        key = (id(batch[0]), len(batch), self._kinds, self._owed, *self._places.items())
        if encoded := self._shared.by_key.get(key):
            _, text, self._places, self._owed = encoded
            return text
        text = self._encode(batch)
        self._shared.add(key, _Encoded(batch[0], text, self._places, self._owed))
        return text

    def _encode(self, batch: list[ObservedEvent]) -> bytes:
        # Other clients may have the same dict.
        self._places = places = dict(self._places)
        texts, kinds = [], self._kinds
        for seen in batch:
            places[seen.producer] = seen.seq
            if kinds is None or seen.kind in kinds:
                text = wire.frame(self._id(seen), seen.to_json().encode())
                texts.append(wire.add_missed(text, self._owed) if self._owed else text)
                self._owed = 0
                continue
            self._owed += seen.missed
            if seen.kind == EventKind.RUN_END:
                if self._owed:
                    texts.append(wire.loss_notice(self._id(seen), self._owed))
                # An id alone is no message, but a browser that reconnects with it is told to stop.
                texts.append(b"id: %s\n\n" % self._id(seen).encode())
        return b"".join(texts)

    def _id(self, seen: ObservedEvent) -> str:
        if len(self._places) == 1:
            return str(seen.seq)
        return ",".join(f"{wire.word(producer)}:{seq}" for producer, seq in self._places.items())
