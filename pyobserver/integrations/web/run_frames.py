"""The frames of one run, with ids that any worker can resume from."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncGenerator, Callable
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
        raise ValueError("Last-Event-ID is not an id that this stream sent")
    return {unquote(one[1], errors="surrogatepass"): int(one[2]) for one in places if one}


class RunFrames:
    """Encodes one client's batches. The id is the bare seq while the run has one producer."""

    def __init__(
        self,
        places: dict[str, int],
        kinds: frozenset[str] | None,
        row_of: Callable[[ObservedEvent], bytes],
    ) -> None:
        self._places = dict(places)
        self._kinds, self._row_of = kinds, row_of
        self._owed = 0

    async def chunks(
        self, first: list[ObservedEvent], rest: AsyncGenerator[list[ObservedEvent], None]
    ) -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(rest):
            yield self._encode(first)
            del first
            # The run goes on elsewhere, and the client resumes it there.
            with contextlib.suppress(HubClosed):
                async for batch in rest:
                    yield self._encode(batch)

    def _encode(self, batch: list[ObservedEvent]) -> bytes:
        texts, places, kinds = [], self._places, self._kinds
        for seen in batch:
            places[seen.producer] = seen.seq
            if kinds is None or seen.kind in kinds:
                text = wire.frame(self._id(seen), self._row_of(seen))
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
