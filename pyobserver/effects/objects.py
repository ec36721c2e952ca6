"""Exceptions and data classes taken apart and put together again, without pickle.

A file only names a class. The class is looked up among those already imported, and only once its
record is used, so loading imports and builds nothing. No `__init__` of the application's is called.
"""

from __future__ import annotations

import builtins
import dataclasses
import enum
import sys
import types
import weakref
from collections.abc import Mapping
from typing import Any, cast

from pyobserver._signals import suppress_own
from pyobserver.events.values import describe_error

# The classes named so far. One that was defined inside a function can be found in no module.
_seen: weakref.WeakValueDictionary[str, type[Any]] = weakref.WeakValueDictionary()
_MAX_CAUSES = 8
_MAX_DATA_DEPTH = 32
_OS_ERROR_FIELDS = ("errno", "strerror", "filename", "filename2")


def name_of(kind: type[Any]) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _seen[name] = kind
    return name


def find_class(name: str) -> type[Any] | None:
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split("."):
        found = _namespace(found).get(part)
    return cast(type[Any], found) if issubclass(type(found), type) else _seen.get(name)


def _namespace(holder: object) -> Mapping[str, Any]:
    """The attributes of a class or module, read without running any of its code.

    With `getattr` or `isinstance`, a lazy module or a proxy could import or run something.
    """
    for kind in type, types.ModuleType:
        if issubclass(type(holder), kind):
            return cast(Mapping[str, Any], vars(kind)["__dict__"].__get__(holder))
    return {}


def _is_pydantic(kind: type[Any]) -> bool:
    pydantic = sys.modules.get("pydantic")
    return hasattr(kind, "model_construct") and issubclass(kind, getattr(pydantic, "BaseModel", ()))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of an enum member, named tuple, dataclass or pydantic model, else None."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    return dict(iter(value)) if _is_pydantic(kind) else None


def unset_fields(value: Any, fields: dict[str, Any]) -> list[str]:
    """What `model_dump(exclude_unset=True)` leaves out, as SDKs do when they send a model back."""
    if not _is_pydantic(type(value)):
        return []
    return sorted(fields.keys() - value.model_fields_set)


def build_object(name: str, fields: dict[str, Any], unset: list[str]) -> Any:
    """The inverse of `fields_of`. Raises LookupError if the class is not at hand."""
    kind = find_class(name)
    if kind is None:
        raise LookupError("it is not imported")
    if issubclass(kind, enum.Enum):
        return kind(fields["value"])
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, [fields[field] for field in kind._fields])
    if _is_pydantic(kind):
        # Use BaseModel's own method, since SDKs override it with one that coerces the values again.
        construct = sys.modules["pydantic"].BaseModel.model_construct.__func__
        return construct(kind, fields.keys() - set(unset), **fields)
    if not dataclasses.is_dataclass(kind):
        raise LookupError("it is no data class")
    built = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in fields:
            object.__setattr__(built, field.name, fields[field.name])
    return built


def parts_of_error(error: BaseException, causes: int = _MAX_CAUSES) -> dict[str, Any]:
    """The error's classes, message, arguments and cause.

    An attribute that is not plain data is stored as None.
    """
    classes: list[type[Any]] = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    message = describe_error(error).partition(": ")[2]
    attributes = dict(vars(error))
    if isinstance(error, OSError):
        attributes |= {
            name: value for name in _OS_ERROR_FIELDS if (value := getattr(error, name)) is not None
        }
    parts: dict[str, Any] = {
        "classes": [name_of(kind) for kind in classes[:-1] or [type(error)]],
        "message": message,
    }
    is_group = isinstance(error, getattr(builtins, "ExceptionGroup", ()))  # from Python 3.11
    if is_group or (all(map(_is_data, error.args)) and error.args != (message,)):
        parts["args"] = list(error.args)
    if attributes:
        parts["attributes"] = {k: v if _is_data(v) else None for k, v in attributes.items()}
    if causes and isinstance(error.__cause__, Exception):
        parts["cause"] = parts_of_error(error.__cause__, causes - 1)
    return parts


def _is_data(value: Any, depth: int = 0) -> bool:
    """Whether it is plain data.

    Anything else may be a request with credentials, or a connection.
    """
    if type(value) in (dict, list, tuple):
        parts = value.items() if type(value) is dict else value
        return depth < _MAX_DATA_DEPTH and all(_is_data(part, depth + 1) for part in parts)
    return value is None or type(value) in (str, bytes, int, float, bool)


def check_error(parts: dict[str, Any]) -> None:
    """Raise unless `build_error` can use `parts`. It touches no class."""
    names = parts["classes"]
    if type(names) is not list or {type(one) for one in [parts["message"], *names]} != {str}:
        raise TypeError("an error's classes and message are strings")
    if not names or type(parts.get("args", [])) is not list:
        raise TypeError("an error has a list of classes and a list of arguments")
    if type(parts.get("attributes", {})) is not dict:
        raise TypeError("an error's attributes are an object")
    if "cause" in parts:
        check_error(parts["cause"])


def build_error(parts: dict[str, Any]) -> Exception:
    """An exception with the recorded name and message, of the nearest class that is imported."""
    names, message = parts["classes"], parts["message"]
    found = (find_class(name) for name in names)
    bases = [kind for kind in found if kind is not None and issubclass(kind, Exception)]
    module, _, qualified = names[0].partition(":")
    short_name = qualified.rpartition(".")[2]
    namespace = {"__module__": module, "__str__": lambda _: message}
    for base in bases:
        with suppress_own(Exception):
            if base.__name__ == short_name and str(error := _fill(base, parts)) == message:
                return error
        with suppress_own(Exception):
            return _fill(type(short_name, (base,), namespace), parts)
    return _fill(type(short_name, (Exception,), namespace), parts)


def _fill(kind: type[Exception], parts: dict[str, Any]) -> Exception:
    args = tuple(parts.get("args", [parts["message"]]))
    error: Exception
    if vars(builtins).get(kind.__name__) is kind:
        error = kind(*args)  # A built-in exception has C fields that only its own constructor sets.
    else:
        makers = (vars(base).get("__new__") for base in kind.__mro__)
        error = next(new for new in makers if isinstance(new, types.BuiltinFunctionType))(kind)
    error.args = args
    for name, value in parts.get("attributes", {}).items():
        if isinstance(error, OSError) and name in _OS_ERROR_FIELDS:
            setattr(error, name, value)
        else:
            vars(error)[name] = value
    if "cause" in parts:
        error.__cause__ = build_error(parts["cause"])
    return error
