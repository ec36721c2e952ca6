"""Makes the line for a row: redacted, and no longer than a reader accepts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from pyobserver._signals import let_handlers_pass
from pyobserver.events import jsontext
from pyobserver.events.contexts import LoopEvent, Unknown
from pyobserver.events.kinds import Verdict
from pyobserver.events.observed import ObservedEvent, from_row, to_row
from pyobserver.events.table import KIND_OF_TYPE
from pyobserver.events.truncation import cut_fields
from pyobserver.ledger.names import MAX_ROW_BYTES
from pyobserver.redaction.cleaning import WITHHELD

Row = dict[str, Any]
Redact = Callable[[Any], Any]

_ENVELOPE = ("v", "seq", "ts", "producer", "run_id", "turn", "kind", "missed")


def check_redact(redact: Redact | None) -> Redact | None:
    if redact is not None and not callable(redact):
        raise TypeError(f"redact must be a function of a row, like redact_secrets, not {redact!r}")
    return redact


def redacted(
    row: Row, redact: Redact, warn: Callable[[str], None], other_keys: Collection[str] = ()
) -> Row | None:
    """What `redact` makes of `row`, or None if it fails.

    It is given a copy in JSON values, so it sees exactly what would be written.

    A KeyError for one of `other_keys` shows that `redact` was written for another shape of row.
    Then `row` itself is returned.
    """
    try:
        result = redact(jsontext.loads(jsontext.dumps(row)))
    except Exception as error:
        let_handlers_pass(error)
        if isinstance(error, KeyError) and any(error.args == (key,) for key in other_keys):
            return row
        # The error's message may quote the secret, so only its type is logged.
        warn(f"redact raised {type(error).__name__}, so the data of a row is withheld")
        return None
    if isinstance(result, dict) and result:
        return result
    warn(f"redact returned no row ({type(result).__name__}), so the data of a row is withheld")
    return None


def readable(seen: ObservedEvent, row: Row, result: Row | None) -> tuple[Row, LoopEvent]:
    """The redacted row `result`, with any fields that a reader needs put back, and its event."""
    if result is not None:
        if "missed" in row:
            result = result | {"missed": row["missed"]}
        with contextlib.suppress(ValueError):
            return result, from_row(result).event
    withheld = _withheld(seen, row)
    if result is not None:
        data = result.get("data")
        data = withheld["data"] | (data if isinstance(data, dict) else {})
        for filled in (data, withheld["data"]):
            mended = withheld | result | {"data": filled, "truncated": True}
            with contextlib.suppress(ValueError):
                return mended, from_row(mended).event
    return withheld, from_row(withheld).event


def encode_event(
    seen: ObservedEvent, missed: int, redact: Redact | None, warn: Callable[[str], None]
) -> bytes:
    row: Any = to_row(seen)
    if missed:
        row["missed"] = missed
    elif seen.missed:
        del row["missed"]
    if redact is not None:
        row, _ = readable(seen, row, redacted(row, redact, warn))
    line = jsontext.dumps(row)
    if len(line) >= MAX_ROW_BYTES:
        warn(f"a {seen.kind} row is over {MAX_ROW_BYTES >> 20} MiB, so its largest values are cut")
        line = jsontext.dumps(_shortened(jsontext.loads(line)))
        if len(line) >= MAX_ROW_BYTES:
            line = jsontext.dumps(_withheld(seen, row))
    return line + b"\n"


def _withheld(seen: ObservedEvent, row: Row) -> Row:
    """A row that still reads as its kind. Of its data, only counts, flags and a verdict stay."""
    data = {}
    if type(seen.event) is not Unknown:
        for field in KIND_OF_TYPE[type(seen.event)].data_fields:
            data[field.name] = _stand_in(str(field.type), getattr(seen.event, field.name))
    return {key: row[key] for key in _ENVELOPE if key in row} | {"data": data, "truncated": True}


def _stand_in(annotation: str, value: object) -> Any:
    if value is None or type(value) is Verdict:
        return value
    if annotation.startswith(("int", "float", "bool")):
        return value if isinstance(value, int | float) else None
    if annotation.startswith("Sequence"):
        return []
    return {"type": "progress", "text": WITHHELD} if annotation == "UserEvent" else WITHHELD


def _shortened(row: Row) -> Row:
    data = row.get("data")
    cut = cut_fields(data, MAX_ROW_BYTES // 2) if isinstance(data, dict) else {}
    return row | {"data": cut, "truncated": True}
