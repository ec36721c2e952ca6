"""A batch of events as numpy arrays."""

from __future__ import annotations

import importlib
import itertools
import math
import re
import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyobserver.events import records
from pyobserver.events.contexts import LoopEvent, TextDeltaContext, ThinkingDeltaContext
from pyobserver.events.errors import HubError
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.table import KINDS

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Item = TypeVar("Item", bound="np.generic")

_NO_OFFSET = bytes(4)
_EMPTY: tuple[Any, ...] = ((b"",) * 8 + (_NO_OFFSET,) * 3 + (b"",) * 4, (), (), ())
_KIND_NAMES = {name: row.kind for name, row in KINDS.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


def columns_of(events: list[ObservedEvent]) -> tuple[Any, ...]:
    """The buffers for `Columns`, exactly as py_columns.c makes them of the same events."""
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
    arrays: tuple[array[Any], ...] = (
        array("q", [seen.seq for seen in events]),
        array("q", [seen.time_ns for seen in events]),
        array("q", [seen.missed for seen in events]),
        array("i", [-1 if seen.turn is None else seen.turn for seen in events]),
        *(kind, run, producer),
        array("b", [seen.truncated for seen in events]),
        *(array("i", itertools.accumulate(map(len, texts), initial=0)) for texts in (deltas, data)),
        *(array("i", token_offsets), token_ids, logprobs),
    )
    return (*map(bytes, arrays), b"".join(deltas), b"".join(data)), kinds, runs, producers


def _coded(names: Iterable[str]) -> tuple[array[int], tuple[str, ...]]:
    table: dict[str, int] = {}
    return array("i", [table.setdefault(name, len(table)) for name in names]), tuple(table)


class _Array(Generic[Item]):
    """A column that is made when it is first used, since most readers use few."""

    def __init__(self, index: int, dtype: str) -> None:
        self._index, self._dtype = index, dtype

    def __set_name__(self, owner: type[Columns], name: str) -> None:
        self._name = name

    def __get__(self, columns: Columns | None, owner: object = None) -> NDArray[Item]:
        if columns is None:
            return self  # type: ignore[return-value]
        # `recv_columns` has loaded numpy, unless these columns were unpickled.
        numpy = sys.modules.get("numpy") or importlib.import_module("numpy")
        made: NDArray[Item] = numpy.frombuffer(columns._buffers[self._index], self._dtype)
        setattr(columns, self._name, made)
        return made


class Columns:
    """What `EventReader.recv_columns` returns: one read-only array for each field.

    `kind`, `run` and `producer` hold indexes into `kinds`, `runs` and `producers`, which are valid
    only for this batch. `turn` is -1 for an event without a turn.

    The delta of row `i` is `deltas[offsets[i]:offsets[i + 1]]`, and is empty for other kinds. These
    are the two buffers of an Arrow string array. The row's tokens lie from `token_offsets[i]` to
    `token_offsets[i + 1]` in `token_ids` and `logprobs`. An unknown id is -1, and an unknown log
    probability is NaN.
    """

    # In the order of py_columns.c.
    seq: _Array[np.int64] = _Array(0, "int64")
    time_ns: _Array[np.int64] = _Array(1, "int64")
    missed: _Array[np.int64] = _Array(2, "int64")
    turn: _Array[np.int32] = _Array(3, "int32")
    kind: _Array[np.int32] = _Array(4, "int32")
    run: _Array[np.int32] = _Array(5, "int32")
    producer: _Array[np.int32] = _Array(6, "int32")
    truncated: _Array[np.bool_] = _Array(7, "bool")
    offsets: _Array[np.int32] = _Array(8, "int32")
    _data_offsets: _Array[np.int32] = _Array(9, "int32")
    token_offsets: _Array[np.int32] = _Array(10, "int32")
    token_ids: _Array[np.int32] = _Array(11, "int32")
    logprobs: _Array[np.float32] = _Array(12, "float32")

    def __init__(self, taken: tuple[Any, ...] | None) -> None:
        self._buffers: tuple[bytes, ...]
        self.runs: tuple[str, ...]
        self.producers: tuple[str, ...]
        self._buffers, kinds, self.runs, self.producers = taken or _EMPTY
        self.kinds: tuple[str, ...] = tuple(map(_KIND_NAMES.get, kinds, kinds))
        self.deltas, self._data = self._buffers[13:]

    def __len__(self) -> int:
        return len(self._buffers[0]) // 8

    def event(self, row: int) -> ObservedEvent:
        """Decode one row into an event. This is slow, so use it only where arrays will not do."""
        return self.events([range(len(self))[row]])[0]

    def events(self, rows: Sequence[int] | NDArray[np.intp]) -> list[ObservedEvent]:
        """Decode several rows, which costs less than calling `event` for each."""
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
