"""Cuts the largest values of an event until it fits a record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pyobserver._core import outweighs
from pyobserver.events.convert import to_json_value
from pyobserver.events.jsontext import dumps

# These fields join an event to others, so they are never cut. That holds only for our own fields,
# and not for such keys in the user's data.
_IDS = frozenset(
    {"call_id", "tool_call_id", "effect_id", "agent_id", "session_id", "parent_run_id"}
    | {"tool", "name", "model", "type", "verdict", "args_digest"}
    | {"v", "seq", "ts", "producer", "run_id", "kind"}
)
# These hold our own structures, whose keys must all stay. Every other value is the user's.
_OURS = frozenset({"event", "tool_calls"})
# If each item of a container would get fewer bytes than this, keep the first items and drop the
# rest.
_LEAST_ITEM_BYTES = 64
_MOST_ITEMS_CUT = 256


def cut_text(text: str, max_bytes: int) -> bytes:
    """The UTF-8 of the longest start of `text` that fits."""
    encoded = text[: max(max_bytes, 0) + 1].encode("utf-8", "surrogatepass")
    end = max(max_bytes, 0)
    while 0 < end < len(encoded) and encoded[end] & 0xC0 == 0x80:
        end -= 1
    return encoded[:end]


def cut_fields(fields: dict[str, Any], max_bytes: int) -> dict[str, Any]:
    """Cut the largest values, and keep every field. Only long ids can leave it too large."""
    names = [name for name in fields if name not in _IDS or not isinstance(fields[name], str | int)]
    sizes = [_size(fields[name], max_bytes) for name in names]
    frame = len(dumps(fields | dict.fromkeys(names, 0))) - len(names)
    share = _fair_share(sizes, max_bytes - frame)
    cut = {
        name: _cut_ours(fields[name], share) if name in _OURS else _cut(fields[name], share)
        for name, size in zip(names, sizes, strict=True)
        if size > share
    }
    return fields | cut


def _size(value: Any, max_bytes: int) -> int:
    """The size of the JSON, or `max_bytes + 1` for a value that is clearly larger.

    Stopping there makes the work depend on how much is kept, and not on how much was given.
    """
    return max(max_bytes, 0) + 1 if outweighs(value, max_bytes) else len(dumps(value))


def _fair_share(sizes: list[int], budget: int) -> int:
    """The largest size at which to cap them all, so that their sum is within the budget."""
    for index, size in enumerate(sorted(sizes)):
        share = budget // (len(sizes) - index)
        if size > share:
            return max(share, 0)
        budget -= size
    return max(sizes, default=0)


def _cut_ours(value: Any, max_bytes: int) -> Any:
    if isinstance(value, dict):
        return cut_fields(value, max_bytes)
    if not isinstance(value, list):
        return _cut(value, max_bytes)
    share = _fair_share([_size(item, max_bytes) for item in value], max_bytes - len(value) - 1)
    return [_cut_ours(item, share) for item in value]


def _cut(value: Any, max_bytes: int) -> Any:
    if not isinstance(value, str | list | tuple | dict) or _has_other_keys(value):
        value = to_json_value(value)
    if isinstance(value, str):
        return _cut_string(value, max_bytes)
    if isinstance(value, list | tuple):
        return [item for _, item in _cut_items(((None, item) for item in value), max_bytes)]
    if isinstance(value, dict):
        return dict(_cut_items(list(value.items()), max_bytes))
    return value if len(dumps(value)) <= max(max_bytes, 24) else None


def _has_other_keys(value: Any) -> bool:
    return isinstance(value, dict) and not all(type(key) is str for key in value)


def _cut_string(text: str, max_bytes: int) -> str:
    text = text[: max(max_bytes - 2, 0)]
    while text and (size := len(dumps(text))) > max_bytes:
        text = text[: min(len(text) - 1, len(text) * max_bytes // size)]
    return text


def _cut_items(items: Iterable[tuple[Any, Any]], max_bytes: int) -> list[tuple[Any, Any]]:
    least_each = max(_LEAST_ITEM_BYTES, max_bytes // _MOST_ITEMS_CUT)
    room, least, kept = max_bytes - 1, 0, []
    for key, item in items:
        punctuation = 1 if key is None else len(dumps(key)) + 2
        size = _size(item, max_bytes)
        least += min(size, least_each)
        if least > room - punctuation:
            break
        room -= punctuation
        kept.append((key, item, size))
    share = _fair_share([size for _, _, size in kept], room)
    return [(key, item if size <= share else _cut(item, share)) for key, item, size in kept]
