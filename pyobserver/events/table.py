"""Turns the description of a kind into its C type, and keeps the table of kinds."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

from pyobserver import _core
from pyobserver.events.kinds import EventKind

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


Described = TypeVar("Described")


@dataclass(frozen=True, slots=True)
class Kind:
    """A row of the table. `fields` are the constructor's, in order."""

    kind: str
    callback: str
    context: type[Any]
    fields: tuple[dataclasses.Field[Any], ...]
    sparse: tuple[dataclasses.Field[Any], ...]

    @property
    def data_fields(self) -> list[dataclasses.Field[Any]]:
        """The fields that a row keeps under `data`. The others are in its envelope."""
        return [one for one in self.fields if one.name not in ("turn", "run_id")]

    @property
    def has_turn(self) -> bool:
        return any(one.name == "turn" for one in self.fields)

    def omit_unset(self, values: dict[str, Any]) -> dict[str, Any]:
        """Delete from `values` each SPARSE field that has its default."""
        for one in self.sparse:
            if type(value := values[one.name]) is type(one.default) and value == one.default:
                del values[one.name]
        return values


SPARSE = {"sparse": True}
"""Marks a field that was added to a released kind. Rows and pickles hold it only when it is set,
so an event that does not use it is stored as it always was."""

UNKNOWN = ""
KINDS: dict[str, Kind] = {}
"""The table, by the kind's name. `Unknown` is under the key UNKNOWN."""

KIND_OF_TYPE: dict[type[Any], Kind] = {}


class _Signature:
    def __get__(self, instance: object, owner: type[Any]) -> inspect.Signature | None:
        if not dataclasses.is_dataclass(owner):
            return None
        fields = sorted(dataclasses.fields(owner), key=lambda one: one.kw_only is True)
        return inspect.Signature([self._parameter(one) for one in fields])

    @staticmethod
    def _parameter(one: dataclasses.Field[Any]) -> inspect.Parameter:
        parameter = inspect.Parameter
        style = parameter.KEYWORD_ONLY if one.kw_only is True else parameter.POSITIONAL_OR_KEYWORD
        default = one.default if one.default_factory is MISSING else ...
        default = parameter.empty if default is MISSING else default
        return parameter(one.name, style, default=default, annotation=one.type)


def _rebuild(native: type[Any], values: dict[str, Any]) -> Any:
    return native(**values)


class Frozen:
    """What a frozen dataclass would give, for a type whose fields live in C."""

    __slots__ = ()
    __signature__ = _Signature()

    def _values(self) -> dict[str, Any]:
        fields = sorted(dataclasses.fields(cast(Any, self)), key=lambda one: one.name == "run_id")
        return {one.name: getattr(self, one.name) for one in fields}

    def _compared(self) -> tuple[Any, ...]:
        fields = dataclasses.fields(cast(Any, self))
        return tuple(getattr(self, one.name) for one in fields if one.compare)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def __repr__(self) -> str:
        fields = cast(Any, self).__dataclass_fields__
        shown = [(name, one) for name, one in self._values().items() if fields[name].repr or one]
        values = ", ".join(f"{name}={value!r}" for name, value in shown)
        return f"{type(self).__name__}({values})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self._values())

    def __replace__(self: Described, /, **changes: Any) -> Described:
        return cast(Described, dataclasses.replace(cast(Any, self), **changes))

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

        def __delattr__(self, name):
            raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def described(cls: type[Described]) -> type[Described]:
    """Collect the fields of a class without writing any method for it."""
    return dataclass(init=False, repr=False, eq=False)(cls)


def adopt(native: type[Any], description: type[Described]) -> type[Described]:
    """Give a C type the methods, documentation and field list of its description."""
    for name, value in vars(description).items():
        is_own = isinstance(value, types.GetSetDescriptorType) or name == "__module__"
        if not is_own and name not in vars(native).keys() - {"__doc__"}:
            setattr(native, name, value)
    return cast(type[Described], native)


class Context(Frozen):
    """What all contexts share."""

    __slots__ = ()
    kind: ClassVar[EventKind]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), KIND_OF_TYPE[type(self)].omit_unset(self._values()))


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def context(kind: str, callback: str) -> Callable[[type[Described]], type[Described]]:
    """Define a kind. The class describes its fields, and is replaced by a C type that has them."""

    def define(cls: type[Described]) -> type[Described]:
        fields = dataclasses.fields(cast(Any, described(cls)))
        fields = tuple(sorted(fields, key=lambda one: (one.kw_only, one.name == "run_id")))
        native = _core.context_type(
            f"pyobserver.{cls.__name__}",
            Context,
            str(kind),
            callback,
            tuple(
                (
                    one.name,
                    () if one.default is MISSING else (one.default,),
                    None if one.default_factory is MISSING else one.default_factory,
                    one.default == (),
                )
                for one in fields
            ),
            sum(not one.kw_only for one in fields),
        )
        if kind != UNKNOWN:
            native.kind = kind
        sparse = tuple(one for one in fields if one.metadata == SPARSE)
        KINDS[str(kind)] = KIND_OF_TYPE[native] = Kind(kind, callback, native, fields, sparse)
        return adopt(native, cls)

    return define
