"""The payload of a record, for what the C fast paths leave to Python."""

from __future__ import annotations

from typing import Any

from pyobserver._core import outweighs
from pyobserver.events import jsontext
from pyobserver.events.contexts import LoopEvent, TextDeltaContext, ThinkingDeltaContext, Unknown
from pyobserver.events.observed import ObservedEvent, to_row
from pyobserver.events.payload import event_from, is_known, payload_of
from pyobserver.events.truncation import cut_fields, cut_text


def encode(event: LoopEvent, max_bytes: int) -> bytes:
    """The event's fields as a JSON object.

    Empty if that is too large. An `Unknown` becomes an array that holds its envelope.
    """
    data = [event.envelope] if type(event) is Unknown else payload_of(event)
    return b"" if outweighs(data, max_bytes) else jsontext.dumps(data)


def encode_cut(event: LoopEvent, max_bytes: int) -> bytes:
    if isinstance(event, TextDeltaContext | ThinkingDeltaContext):
        return cut_text(event.delta, max_bytes)
    if type(event) is Unknown:
        return jsontext.dumps([cut_fields(event.envelope, max_bytes - 2)])
    return jsontext.dumps(cut_fields(payload_of(event), max_bytes))


def decode(
    kind: str, turn: int | None, run_id: str, payload: bytes, producer: str, seq: int, time_ns: int
) -> LoopEvent:
    """Raises ValueError if the payload is damaged."""
    data: Any = jsontext.loads(payload)
    if isinstance(data, list) and len(data) == 1:
        return Unknown(kind, data[0], turn=turn, run_id=run_id)
    if not isinstance(data, dict):
        raise ValueError("the payload of a record must be an object")
    if is_known(kind):
        return event_from(kind, turn, run_id, data)
    # This kind comes from a newer producer. Its envelope is the row that a ledger in that process
    # would have written.
    bare = Unknown(kind, {"data": data}, turn=turn, run_id=run_id)
    row = to_row(ObservedEvent(bare, producer, seq, time_ns))
    return Unknown(kind, dict(row), turn=turn, run_id=run_id)
