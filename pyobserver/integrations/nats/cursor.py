"""A subscriber's checkpoint as a string."""

from __future__ import annotations

import base64
import re
from typing import Any

from pyobserver.integrations.nats import wire

Checkpoint = dict[str, Any]

# A cursor names only this many producers. A reader that starts from it looks the older ones up.
PRODUCERS = 16
_CURSOR = re.compile(r"nats:([\w.-]+):([\w-]+)", re.ASCII)
_FIELDS = {
    "created": str,
    "seq": int,
    "reached": int,
    "has_gaps": bool,
    "has_forgotten": bool,
    "carried": int,
    "producers": list,
}


def text_of(name: str, checkpoint: Checkpoint) -> str:
    packed = wire.pack([checkpoint[field] for field in _FIELDS])
    return f"nats:{name}:{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def parse_start(start: str, name: str) -> str | Checkpoint:
    if not isinstance(start, str):
        raise TypeError(f'start must be "now", "oldest" or a cursor, not {type(start).__name__}')
    if start in ("now", "oldest"):
        return start
    if not (match := _CURSOR.fullmatch(start.strip())):
        raise ValueError(
            f'start must be "now", "oldest" or the cursor of a NATS subscription, not {start!r:.80}'
        )
    if match[1] != name:
        raise ValueError(f"that cursor is from {match[1]!r:.120} on NATS, not from {name!r}")
    try:
        values = wire.unpack(base64.urlsafe_b64decode(match[2] + "=="))
    except ValueError:
        values = None
    if not _has_types(values, [*_FIELDS.values()]) or not all(
        _has_types(mark, [str, int, bool]) for mark in values[-1]
    ):
        raise ValueError(f"that cursor is damaged or cut short: {start!r:.80}")
    return dict(zip(_FIELDS, values, strict=True))


def _has_types(values: object, types: list[type]) -> bool:
    return isinstance(values, list) and list(map(type, values)) == types
