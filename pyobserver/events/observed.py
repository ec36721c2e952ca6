"""An event in its envelope, and the row that stands for it in a ledger."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict, cast

from pyobserver import _core
from pyobserver.events import jsontext
from pyobserver.events.contexts import LoopEvent, Unknown
from pyobserver.events.payload import event_from, is_known, payload_of
from pyobserver.events.table import Frozen, adopt, described
from pyobserver.events.timestamps import format_time, parse_time

ROW_VERSION = 1


class _Row(TypedDict):
    v: int
    seq: int
    ts: str
    producer: str
    run_id: str
    turn: int | None
    kind: str
    data: dict[str, Any]


class TrajectoryEvent(_Row, total=False):
    """One row of a ledger. `missed`, `truncated` and `after` appear only where they apply."""

    missed: int
    truncated: bool
    after: str


@described
class ObservedEvent(Frozen):
    """An event as a hub, a ledger or NATS gives it.

    `producer` names the hub or ledger that first numbered the event, and `seq` counts from 1 for
    each producer. `missed` is how many events of that producer were lost just before this one. A
    hole in `seq` is no sign of loss, since filters leave holes too. `truncated` says that the
    event's largest values were cut.
    """

    event: LoopEvent
    producer: str
    seq: int
    time_ns: int
    missed: int = 0
    truncated: bool = False

    if TYPE_CHECKING:

        @property
        def kind(self) -> str: ...
        @property
        def run_id(self) -> str: ...
        @property
        def turn(self) -> int | None: ...

    def to_json(self) -> str:
        """Its ledger row, on one line and without the line's end."""
        return jsontext.dumps(to_row(self)).decode()

    @staticmethod
    def from_json(row: str | bytes) -> ObservedEvent:
        """Read one ledger row. Raises ValueError, with the cause, if it is not a valid row."""
        return from_row(jsontext.loads(row))

    def _compared(self) -> tuple[Any, ...]:
        # Times are compared in microseconds, as a row keeps them, so that an event equals its copy
        # from a ledger.
        stamp = self.producer, self.seq, self.time_ns // 1000, self.missed, self.truncated
        return self.event, self.run_id, *stamp


if not TYPE_CHECKING:
    ObservedEvent = adopt(_core.envelope_type(Frozen), ObservedEvent)


def to_row(seen: ObservedEvent) -> TrajectoryEvent:
    """The row of an event. Its `data` still holds the emitter's own objects."""
    event = seen.event
    row: dict[str, Any] = {
        "v": ROW_VERSION,
        "seq": seen.seq,
        "ts": format_time(seen.time_ns),
        "producer": seen.producer,
        "run_id": event.run_id,
        "turn": seen.turn,
        "kind": str(event.kind),
    }
    if type(event) is Unknown:
        row = _unknown_row(event, row)
    else:
        row["data"] = payload_of(event)
    if seen.missed:
        row["missed"] = seen.missed
    if seen.truncated:
        row["truncated"] = True
    return cast(TrajectoryEvent, row)


def _unknown_row(event: Unknown, header: dict[str, Any]) -> dict[str, Any]:
    envelope = event.envelope if isinstance(event.envelope, dict) else {"data": event.envelope}
    if all(envelope.get(key) == header[key] for key in ("seq", "producer", "kind")):
        return dict(envelope)
    # The event has been numbered again. Its old `missed` belongs to the old numbering, and must not
    # be counted twice.
    return header | {key: envelope[key] for key in envelope if key not in {*header, "missed"}}


def from_row(row: Any) -> ObservedEvent:
    """The reverse of `to_row`. Raises ValueError if `row` is not a valid row."""
    if not isinstance(row, dict):
        raise ValueError(f"a row must be a JSON object, not {type(row).__name__}")
    try:
        return _parsed(row)
    except ValueError as error:
        if (version := row.get("v", ROW_VERSION)) == ROW_VERSION:
            raise
        raise ValueError(
            f"the row has format version {version!r:.20}, and does not read as version "
            f"{ROW_VERSION} ({error}): upgrade pyobserver"
        ) from None


def _parsed(row: dict[str, Any]) -> ObservedEvent:
    try:
        kind, turn, run_id = row["kind"], row.get("turn"), row.get("run_id") or ""
        if not isinstance(kind, str):
            raise ValueError(f"kind must be a string, not {type(kind).__name__}")
        if not is_known(kind):
            event: LoopEvent = Unknown(kind, row, turn=turn, run_id=run_id)
        elif isinstance(data := row.get("data"), dict):
            event = event_from(kind, turn, run_id, data)
        else:
            raise ValueError(f"the data of a {kind} row must be an object")
        stamp = row["producer"], row["seq"], parse_time(row["ts"]), row.get("missed") or 0
        return ObservedEvent(event, *stamp, bool(row.get("truncated")))
    except KeyError as error:
        raise ValueError(f"the row has no {error}") from None
    except (TypeError, OverflowError) as error:
        raise ValueError(f"the row has a value of the wrong type or size: {error}") from None
