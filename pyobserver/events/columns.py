"""A batch of events as numpy arrays."""

from __future__ import annotations

import itertools
import math
import re
import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pyobserver.events import records
from pyobserver.events.contexts import LoopEvent, TextDeltaContext, ThinkingDeltaContext
from pyobserver.events.errors import HubError
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.table import KINDS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_NO_OFFSET = bytes(4)
_EMPTY: tuple[Any, ...] = ((b"",) * 8 + (_NO_OFFSET,) * 3, (), (), (), *(b"",) * 4)
_SURROGATE = re.compile("[\ud800-\udfff]")


def columns_of(events: list[ObservedEvent]) -> tuple[Any, ...]:
    """What py_columns.c makes of the same events."""
    deltas, data, token_ids, logprobs, token_offsets = [], [], array("i"), array("f"), [0]
    for seen in events:
        if isinstance(event := seen.event, TextDeltaContext | ThinkingDeltaContext):
            deltas.append(_SURROGATE.sub("\ufffd", event.delta).encode())
            data.append(b"")
        else:
            deltas.append(b"")
            data.append(records.encode(event, sys.maxsize))
        if isinstance(event, TextDeltaContext):
            token_ids.extend(event.token_ids or [-1] * len(event.logprobs))
            logprobs.extend(event.logprobs or [math.nan] * len(event.token_ids))
        token_offsets.append(len(token_ids))
    kind, kinds = _coded(str(seen.kind) for seen in events)
    run, runs = _coded(seen.run_id for seen in events)
    producer, producers = _coded(seen.producer for seen in events)
    arrays = (
        array("q", [seen.seq for seen in events]),
        array("q", [seen.time_ns for seen in events]),
        array("q", [seen.missed for seen in events]),
        array("i", [-1 if seen.turn is None else seen.turn for seen in events]),
        *(kind, run, producer),
        array("b", [seen.truncated for seen in events]),
        *(array("i", itertools.accumulate(map(len, texts), initial=0)) for texts in (deltas, data)),
        array("i", token_offsets),
    )
    buffers = b"".join(deltas), b"".join(data), bytes(token_ids), bytes(logprobs)
    return tuple(map(bytes, arrays)), kinds, runs, producers, *buffers


def _coded(names: Iterable[str]) -> tuple[array[int], dict[str, int]]:
    table: dict[str, int] = {}
    return array("i", [table.setdefault(name, len(table)) for name in names]), table


class Columns:
    """What `EventReader.recv_columns` returns: one read-only array for each field.

    `kind`, `run` and `producer` are codes into `kinds`, `runs` and `producers`, which belong to
    this batch. `turn` is -1 for none. The delta of row `i` is `deltas[offsets[i]:offsets[i + 1]]`,
    empty for other kinds: the two buffers of an Arrow string array. Its tokens are those from
    `token_offsets[i]` to `token_offsets[i + 1]` in `token_ids` (-1 for none) and `logprobs` (NaN).
    """

    def __init__(self, taken: tuple[Any, ...] | None) -> None:
        import numpy as np

        arrays, kinds, runs, producers, deltas, data, token_ids, logprobs = taken or _EMPTY
        seq, time_ns, missed, turn, kind, run, producer, truncated, *all_offsets = arrays
        offsets, data_offsets, token_offsets = all_offsets
        self.seq: NDArray[np.int64] = np.frombuffer(seq, np.int64)
        self.time_ns: NDArray[np.int64] = np.frombuffer(time_ns, np.int64)
        self.missed: NDArray[np.int64] = np.frombuffer(missed, np.int64)
        self.turn: NDArray[np.int32] = np.frombuffer(turn, np.int32)
        self.kind: NDArray[np.int32] = np.frombuffer(kind, np.int32)
        self.run: NDArray[np.int32] = np.frombuffer(run, np.int32)
        self.producer: NDArray[np.int32] = np.frombuffer(producer, np.int32)
        self.truncated: NDArray[np.bool_] = np.frombuffer(truncated, np.bool_)
        self.offsets: NDArray[np.int32] = np.frombuffer(offsets, np.int32)
        self.token_offsets: NDArray[np.int32] = np.frombuffer(token_offsets, np.int32)
        self.token_ids: NDArray[np.int32] = np.frombuffer(token_ids, np.int32)
        self.logprobs: NDArray[np.float32] = np.frombuffer(logprobs, np.float32)
        self.deltas: bytes = deltas
        self.kinds: tuple[str, ...] = tuple(KINDS[k].kind if k in KINDS else k for k in kinds)
        self.runs: tuple[str, ...] = tuple(runs)
        self.producers: tuple[str, ...] = tuple(producers)
        self._data: bytes = data
        self._data_offsets = np.frombuffer(data_offsets, np.int32)

    def __len__(self) -> int:
        return len(self.seq)

    def event(self, row: int) -> ObservedEvent:
        """Decode one row, for the few whose fields are wanted."""
        return self.events([range(len(self))[row]])[0]

    def events(self, rows: Sequence[int] | NDArray[np.intp]) -> list[ObservedEvent]:
        """Decode several rows, which costs less than each alone."""
        arrays: list[Any] = [self.kind, self.run, self.producer, self.turn, self.seq, self.time_ns]
        arrays += [self.missed, self.truncated, self._data_offsets[:-1], self._data_offsets[1:]]
        arrays += [
            self.offsets[:-1],
            self.offsets[1:],
            self.token_offsets[:-1],
            self.token_offsets[1:],
        ]
        kinds, events = [str(kind) for kind in self.kinds], []
        event: LoopEvent
        for kind, run, producer, turn, seq, time_ns, missed, is_cut, start, end, *bounds in zip(
            *(column[rows].tolist() for column in arrays), strict=True
        ):
            kind, run, producer = kinds[kind], self.runs[run], self.producers[producer]
            turn = None if turn < 0 else turn
            try:
                if end > start:
                    data = self._data[start:end]
                    event = records.decode(kind, turn, run, data, producer, seq, time_ns)
                else:
                    event = self._delta(kind, turn, run, *bounds)
            except (ValueError, TypeError, KeyError) as error:
                raise HubError(f"a record of the producer {producer} is damaged: {error}") from None
            events.append(ObservedEvent(event, producer, seq, time_ns, missed, is_cut))
        return events

    def _delta(self, kind: str, turn: Any, run: str, *bounds: int) -> Any:
        text, tokens = slice(*bounds[:2]), slice(*bounds[2:])
        delta = self.deltas[text].decode()
        if tokens.start == tokens.stop:
            return KINDS[kind].context(turn, delta, run_id=run)
        ids: Any = self.token_ids[tokens]
        logprobs: Any = self.logprobs[tokens]
        ids = () if ids[0] < 0 else ids
        return TextDeltaContext(turn, delta, token_ids=ids, logprobs=logprobs, run_id=run)

    def __repr__(self) -> str:
        return f"<Columns of {len(self)} events>"
