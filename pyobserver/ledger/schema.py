"""The JSON Schema of a row, made from the table of kinds."""

from __future__ import annotations

import copy
import dataclasses
import types
import typing
from collections.abc import Sequence
from typing import Any

from pyobserver.events import contexts, values
from pyobserver.events.observed import ROW_VERSION
from pyobserver.events.payload import USER_EVENT_TYPES
from pyobserver.events.table import KINDS, UNKNOWN, Kind
from pyobserver.events.values import ToolCall, UserEvent
from pyobserver.ledger import origins

Schema = dict[str, Any]

_NON_FINITE = {"enum": ["NaN", "Infinity", "-Infinity"]}
_SIMPLE: dict[Any, Schema] = {
    Any: {},
    str: {"type": "string"},
    int: {"type": "integer"},
    bool: {"type": "boolean"},
    float: {"anyOf": [{"type": "number"}, _NON_FINITE]},
    types.NoneType: {"type": "null"},
    ToolCall: {"$ref": "#/$defs/ToolCall"},
    UserEvent: {"$ref": "#/$defs/UserEvent"},
}
_ENVELOPE: dict[str, Schema] = {
    "v": {"const": ROW_VERSION},
    "seq": {"type": "integer", "minimum": 0},
    "ts": {"type": "string", "format": "date-time"},
    "producer": {"type": "string"},
    "run_id": {"type": "string"},
    "turn": {"type": ["integer", "null"], "minimum": 0},
    "kind": {"type": "string"},
}


def row_schema() -> dict[str, Any]:
    """A JSON Schema (draft 2020-12) of a row of `events.jsonl`.

    Like the reader, it accepts kinds and fields that a newer version may add.
    """
    kinds = [row for kind, row in KINDS.items() if kind != UNKNOWN]
    user_events = [_user_event(tag, cls) for tag, cls in USER_EVENT_TYPES.items()]
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A row of a pyobserver ledger",
        "type": "object",
        "required": list(_ENVELOPE),
        "properties": _ENVELOPE
        | {"missed": {"type": "integer", "minimum": 1}, "truncated": {"const": True}}
        | {origins.KEY: {"type": "string", "pattern": f"^{origins.PATTERN}$"}},
        "allOf": [_rule(str(row.kind)) for row in kinds],
        "$defs": {str(row.kind): _data(row) for row in kinds}
        | {"ToolCall": _value(ToolCall), "UserEvent": {"anyOf": user_events}},
    }
    return copy.deepcopy(schema)


def _rule(kind: str) -> Schema:
    return {
        "if": {"properties": {"kind": {"const": kind}}},
        "then": {"required": ["data"], "properties": {"data": {"$ref": f"#/$defs/{kind}"}}},
    }


def _data(row: Kind) -> Schema:
    return {"description": row.context.__doc__, **_object(row.data_fields, vars(contexts))}


def _value(cls: type[Any]) -> Schema:
    return _object(dataclasses.fields(cls), vars(values))


def _user_event(tag: str, cls: type[Any]) -> Schema:
    schema = _value(cls)
    schema["required"].insert(0, "type")
    schema["properties"]["type"] = {"const": tag}
    return schema


def _object(fields: Sequence[dataclasses.Field[Any]], names: dict[str, Any]) -> Schema:
    annotated = types.SimpleNamespace(__annotations__={one.name: one.type for one in fields})
    hints = typing.get_type_hints(annotated, names)
    return {
        "type": "object",
        "required": [one.name for one in fields if not one.kw_only],
        "properties": {name: _type(hint) for name, hint in hints.items()},
    }


def _type(hint: Any) -> Schema:
    if hint in _SIMPLE:
        return _SIMPLE[hint]
    options = [_type(argument) for argument in typing.get_args(hint)]
    is_array = typing.get_origin(hint) is Sequence
    return {"type": "array", "items": options[0]} if is_array else {"anyOf": options}
