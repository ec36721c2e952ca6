"""Python values as JSON and back, exactly. What JSON lacks becomes `{"$": tag, "v": ...}`."""

from __future__ import annotations

import base64
import datetime
import decimal
import math
import pathlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass
from pyobserver.effects import objects
from pyobserver.effects.injected import is_live_context
from pyobserver.events.convert import to_json_value
from pyobserver.events.jsontext import dumps
from pyobserver.events.values import forgive_value

TAG = "$"
# `jsontext.dumps` writes 200 levels. This leaves room for the line around a value, and for tags.
_MAX_DEPTH = 190
_MAX_DECIMAL_BITS = 13_000  # Python refuses to print more than 4,300 digits
_throttle = Throttle()

_SCALARS: dict[type[Any], tuple[str, Callable[[Any], Any]]] = {
    int: ("int", hex),
    float: ("float", repr),
    datetime.datetime: ("datetime", datetime.datetime.isoformat),
    datetime.date: ("date", datetime.date.isoformat),
    datetime.time: ("time", datetime.time.isoformat),
    datetime.timedelta: ("timedelta", lambda span: [span.days, span.seconds, span.microseconds]),
    decimal.Decimal: ("decimal", str),
    uuid.UUID: ("uuid", str),
    type(pathlib.Path()): ("path", str),
}


def encode(value: Any) -> Any:
    """A JSON copy of `value`. Never raises: what cannot be kept exactly is logged."""
    return _encode_whole(value, is_request=False)


def encode_request(value: Any) -> Any:
    """As `encode`, but equal requests come out equal: a tuple is a list, and keys have no order."""
    return _encode_whole(value, is_request=True)


def _encode_whole(value: Any, is_request: bool) -> Any:
    try:
        return _encode(value, 0, is_request)
    except BaseException as error:  # a cycle, or a container that another thread is changing
        forgive_value(error)
        _throttle.warning("whole", "a value is recorded only as its JSON text: %s", error)
        return dumps(value).decode()


def _tagged(tag: str, payload: Any) -> dict[str, Any]:
    return {TAG: tag, "v": payload}


def _encode(value: Any, depth: int, is_request: bool) -> Any:
    kind = type(value)
    if kind is str or value is None or kind is bool:
        return value
    if kind is int and value.bit_length() <= _MAX_DECIMAL_BITS:
        return value
    if kind is float and math.isfinite(value):
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"it holds itself, or is nested more than {_MAX_DEPTH} deep")
    if is_request and is_live_context(value):  # Such an object may lie deep inside an argument.
        return None
    if kind is dict and TAG not in value and all(type(key) is str for key in value):
        return {key: _encode(item, depth + 1, is_request) for key, item in value.items()}
    if kind is list or (kind is tuple and is_request):
        return [_encode(item, depth + 1, is_request) for item in value]
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return _tagged("utf8", str(value, "utf-8"))
        except UnicodeDecodeError:
            return _tagged("base64", base64.b64encode(value).decode())
    if kind in _SCALARS:
        tag, write = _SCALARS[kind]
        return _tagged(tag, write(value))
    return _encode_compound(value, depth, is_request)


def _encode_compound(value: Any, depth: int, is_request: bool) -> Any:
    def inner(part: Any) -> Any:
        return _encode(part, depth + 2, is_request)

    kind = type(value)
    if kind is dict:
        pairs = [inner([key, item]) for key, item in value.items()]
        return _tagged("dict", sorted(pairs, key=dumps) if is_request else pairs)
    if kind is tuple:
        return _tagged("tuple", [inner(item) for item in value])
    if kind is set or kind is frozenset:
        return _tagged(kind.__name__, sorted(map(inner, value), key=dumps))
    if isinstance(value, BaseException):
        return _tagged("error", inner(objects.parts_of_error(value)))
    if (fields := objects.fields_of(value)) is not None:
        if is_request:
            return inner(fields)
        parts = {"class": objects.name_of(kind), "fields": inner(fields)}
        unset = objects.unset_fields(value, fields)
        return _tagged("object", parts | {"unset": unset} if unset else parts)
    if isinstance(value, Mapping):
        return inner(dict(value.items()))
    if isinstance(value, list | tuple):
        return inner(list(value))
    if not is_request:
        name = kind.__name__
        _throttle.warning(name, "a %s is recorded, and replays, as its JSON value", name)
    return inner(to_json_value(value))


def _object_from(parts: dict[str, Any]) -> Any:
    name, fields = parts["class"], parts["fields"]
    try:
        return objects.build_object(name, fields, parts.get("unset", []))
    except Exception as error:
        let_handlers_pass(error)
        _throttle.warning(str(name), "a %s replays as a dict of its fields: %s", name, error)
        return fields


_READERS: dict[str, Callable[[Any], Any]] = {
    "utf8": str.encode,
    "base64": lambda text: base64.b64decode(text, validate=True),
    "int": lambda text: int(text, 16),
    "float": float,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "path": pathlib.Path,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "error": objects.build_error,
    "object": _object_from,
}
# These readers only check a file. No class is looked up or built until its record is used.
_CHECKERS = _READERS | {
    "object": lambda parts: (parts["class"] + "", len(parts["fields"])),
    "error": objects.check_error,
}


def decode(stored: Any, readers: Mapping[str, Callable[[Any], Any]] = _READERS) -> Any:
    """A fresh copy of the value that `encode` was given."""
    kind = type(stored)
    if kind is list:
        return [decode(item, readers) for item in stored]
    if kind is not dict:
        return stored
    if TAG in stored:
        payload = stored["v"]
        return readers[stored[TAG]](payload if type(payload) is str else decode(payload, readers))
    return {key: decode(item, readers) for key, item in stored.items()}


def check(stored: Any) -> None:
    """Raise ValueError unless `stored` can be decoded."""
    try:
        decode(stored, _CHECKERS)
    except Exception as error:
        let_handlers_pass(error)
        raise ValueError(f"a tagged value cannot be read ({error!r})") from None


def is_error(stored: Any) -> bool:
    return type(stored) is dict and stored.get(TAG) == "error"


def is_bytes(stored: Any) -> bool:
    return type(stored) is dict and stored.get(TAG) in ("utf8", "base64")
