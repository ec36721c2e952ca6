"""The one rule by which any Python value becomes a JSON value. docs/events.md states it."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import enum
import math
import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Set, ValuesView
from typing import Any, NamedTuple

from pyobserver._core import MAX_JSON_DEPTH, MAX_JSON_VALUES, is_plain_json
from pyobserver.events.values import describe_error, forgive_value

# Python itself refuses to read or write more than 4,300 digits.
_MAX_INT_BITS = 13_288
_WORTH_REMEMBERING = 32
_CYCLE = "<cycle>"
_PRINTED_TYPES = {("decimal", "Decimal"), ("fractions", "Fraction"), ("uuid", "UUID")}


def to_json_value(value: object) -> Any:
    """A copy of `value` made of dicts, lists, strings, numbers, bools and None.

    No value makes it raise, but a signal handler's exception passes.
    """
    return Conversion().convert(value)


class _Done(NamedTuple):
    """A container that was converted already and may come again.

    Without this memory, a graph with shared parts would be walked along every path, which can take
    for ever.
    """

    original: object  # This reference keeps another object from reusing the id.
    result: Any
    values: int
    depth: int


class Conversion:
    def __init__(self) -> None:
        self._path: set[int] = set()
        self._done: dict[int, _Done] = {}
        self._cycles = 0
        self._budget = MAX_JSON_VALUES

    def convert(self, value: Any) -> Any:
        self._budget -= 1
        if value is None or type(value) is str or type(value) is bool:
            return value
        if type(value) is int:
            return value if value.bit_length() <= _MAX_INT_BITS else hex(value)
        if type(value) is float:
            return value if math.isfinite(value) else _non_finite(value)
        depth, done = len(self._path), self._done.get(id(value))
        if id(value) in self._path or (done and done.result is _CYCLE):
            self._cycles += 1
            return _CYCLE
        if done and depth <= done.depth:
            self._budget -= done.values
            return done.result if self._budget >= 0 else "<too large>"
        if depth >= MAX_JSON_DEPTH:
            return "<too deep>"
        budget, cycles = self._budget, self._cycles
        result = self._expand(value)
        if self._cycles != cycles:
            self._done[id(value)] = _Done(value, _CYCLE, 0, depth)
        elif budget - self._budget > _WORTH_REMEMBERING:
            self._done[id(value)] = _Done(value, result, budget - self._budget, depth)
        return result

    def _expand(self, value: Any) -> Any:
        self._path.add(id(value))
        try:
            simpler = _simplify(value)
            if _is_numpy(value) and value.dtype.kind in "biuf" and is_plain_json(simpler):
                # The lists are fresh copies, and an image has too many items to visit one by one.
                return simpler
            if isinstance(simpler, dict):
                return self._object(simpler)
            return self._array(simpler) if isinstance(simpler, list) else self.convert(simpler)
        except RecursionError:
            return "<too deep>"
        except BaseException as error:
            forgive_value(error)
            return _printed(value)
        finally:
            self._path.discard(id(value))

    def _array(self, items: list[Any]) -> list[Any]:
        converted = []
        for item in items:
            if self._budget <= 0:
                converted.append("<too large>")
                break
            converted.append(self.convert(item))
        return converted

    def _object(self, items: dict[Any, Any]) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, item in items.items():
            # The outer two levels are a row and its `data`. Their remaining fields must stay, even
            # past the budget.
            if self._budget <= 0 and len(self._path) > 2:
                converted["<too large>"] = None
                break
            name = key if type(key) is str else self._key(key)
            # Keys such as 1 and "1" get the same name. The real string keeps it and the other key
            # gets a suffix, so both items stay.
            if type(key) is not str and (name in converted or (name in items and key != name)):
                name = f"{name} <{type(key).__name__} {len(converted)}>"
            converted[name] = self.convert(item)
        return converted

    def _key(self, key: object) -> str:
        name = self.convert(key)
        if isinstance(name, str):
            return name
        import json

        return json.dumps(name, ensure_ascii=False, separators=(",", ":"))


def _non_finite(value: float) -> str:
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _simplify(value: Any) -> Any:
    """One step towards JSON. Containers are copied, as another thread may be changing them."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple | deque | ValuesView):
        return list(value)
    if isinstance(value, Set):
        return _in_stable_order(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return "base64:" + base64.b64encode(bytes(value)).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, BaseException):
        return describe_error(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if (type(value).__module__, type(value).__name__) in _PRINTED_TYPES:
        return str(value)
    return _simplify_record(value)


def _simplify_record(value: Any) -> Any:
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        return _attributes(value, (field.name for field in dataclasses.fields(kind)))
    if getattr(kind, "__pydantic_root_model__", False):
        return value.root
    if hasattr(kind, "__pydantic_fields_set__") or hasattr(kind, "__fields_set__"):
        # We avoid `model_dump()`, which warns or fails on values that our rule can convert.
        fields = getattr(kind, "model_fields", {})
        return {name: item for name, item in value if not getattr(fields.get(name), "exclude", 0)}
    if hasattr(kind, "__attrs_attrs__"):
        return _attributes(value, (field.name for field in kind.__attrs_attrs__))
    if hasattr(kind, "__struct_fields__"):
        return _attributes(value, kind.__struct_fields__)
    if _is_numpy(value):
        if value.dtype.kind == "M":
            value = value.astype(str)
        if type(listed := value.tolist()) is not kind:
            return listed
    return _printed(value)


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)


def _attributes(value: object, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name, None) for name in names}


def _in_stable_order(items: Set[Any]) -> list[Any]:
    try:
        return sorted(items)
    except BaseException as error:
        forgive_value(error)
        return sorted(items, key=_printed)


def _printed(value: object) -> str:
    try:
        return str.__str__(repr(value))
    except BaseException as error:
        forgive_value(error)
        return f"<{type(value).__name__}>"
