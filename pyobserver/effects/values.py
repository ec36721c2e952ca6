"""The plain values of a dispatch: what is asked, what a layer says, and how it ends."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pyobserver.events.values import describe_error


@dataclass(frozen=True, slots=True)
class Effect:
    """One model call, tool call or other outside action. `request` is a JSON value."""

    family: str
    request: Any

    def __post_init__(self) -> None:
        if not isinstance(self.family, str):
            raise TypeError(f"an effect's family is a string, such as 'model', not {self.family!r}")


class Origin(NamedTuple):
    """The provider and model that answered."""

    provider: str
    model: str


class Subject(NamedTuple):
    """The run, turn and call that an effect belongs to."""

    run_id: str = ""
    turn: int | None = None
    call_id: str = ""


@dataclass(frozen=True, slots=True)
class Patch:
    """Returned by a layer to have this effect served instead. It must be of the same family."""

    effect: Effect


@dataclass(frozen=True, slots=True)
class Decide:
    """Returned by a layer to give the answer itself, so that no handler runs.

    If `answer` is an exception, it is raised.
    """

    answer: Any


class Layer(Protocol):
    """Sees each effect before the handler does."""

    @property
    def name(self) -> str: ...

    def before(self, effect: Effect, /) -> Patch | Decide | None: ...


@dataclass(frozen=True, slots=True, eq=False)
class Failure:
    """An error as an outcome or an item. `partial` is what a stream sent before it, joined."""

    error: BaseException
    partial: Any = None

    def __eq__(self, other: object) -> bool:
        # Exceptions compare by identity, and a record must equal its copy from the file.
        if not isinstance(other, Failure):
            return NotImplemented
        return (str(self), self.partial) == (str(other), other.partial)

    def __str__(self) -> str:
        return describe_error(self.error)


@dataclass(frozen=True, slots=True)
class CutShort:
    """The outcome when the caller cancelled or stopped reading.

    `partial` is what a stream had sent by then, joined.
    """

    partial: Any = None


def merge(items: Iterable[Any]) -> list[Any]:
    """The items, with neighbouring strings joined and neighbouring bytes joined."""
    blocks: list[Any] = []
    for kind, run in itertools.groupby(items, type):
        if kind is str or kind is bytes:
            blocks.append(kind().join(run))
        else:
            blocks.extend(run)
    return blocks


def fold(items: Iterable[Any]) -> Any:
    """A stream as one answer: its text, its bytes, or else the list of its merged items."""
    blocks = merge(Failure(item) if isinstance(item, BaseException) else item for item in items)
    return blocks[0] if len(blocks) == 1 and type(blocks[0]) in (str, bytes) else blocks
