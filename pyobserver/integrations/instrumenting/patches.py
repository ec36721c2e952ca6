"""Changing another package's functions, and changing them back."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from pyobserver import ObserverHost
from pyobserver._signals import let_handlers_pass
from pyobserver.integrations._common import logger
from pyobserver.integrations.client.function_call import Listener
from pyobserver.integrations.client.steps import Function, Scope

__all__ = ["Function", "Listener", "Patches", "like", "within"]


class Patches:
    """The changes to one package. They stand or fall together, or calls would count twice."""

    def __init__(self, package: str, listeners: Callable[[], tuple[Listener, ...]]) -> None:
        self._package = package
        self._listeners = listeners
        self._has_given_up = False
        self._made: list[tuple[object, str, object, object]] = []

    @property
    def listeners(self) -> tuple[Listener, ...]:
        """Oldest first. A patch asks at each call, as someone may hold on to it after `undo`."""
        return () if self._has_given_up else self._listeners()

    def hosts(self) -> list[ObserverHost]:
        return [listener.host for listener in self.listeners]

    def wrap(self, owner: object, name: str, call: Function) -> None:
        """Send the calls of a function, method or class method to `call(original, ...)`."""
        found = inspect.getattr_static(owner, name, None)
        original = found.__func__ if isinstance(found, classmethod) else found
        if not callable(original):
            raise AttributeError(f"{getattr(owner, '__name__', owner)} has no function {name}")
        wrapper = like(original, functools.partial(call, original))
        self.replace(owner, name, wrapper if found is original else classmethod(wrapper))

    def replace(self, owner: object, name: str, value: object) -> None:
        if not self._has_given_up:
            self._made.append((owner, name, inspect.getattr_static(owner, name), value))
            setattr(owner, name, value)

    def undo(self) -> None:
        while self._made:
            owner, name, original, ours = self._made.pop()
            # If another tool has wrapped ours since, it stays, and only passes calls on.
            if vars(owner).get(name) is ours:
                setattr(owner, name, original)

    @contextlib.contextmanager
    def or_give_up(self) -> Iterator[None]:
        """An `Exception` means a version that we do not know: log it, and leave the package be."""
        try:
            yield
        except Exception as error:
            let_handlers_pass(error)
            if not self._has_given_up:
                self._has_given_up = True
                message = "this version of %s cannot be instrumented, and runs unobserved: %r"
                logger.warning(message, self._package, error)
            self.undo()


class _LikeGenerator(functools.partial[Any]):
    """`inspect` looks through a partial, so it sees a generator function though `call` is none."""

    call: Function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)


def like(original: Function, call: Function) -> Function:
    """`call`, made to look like `original`, since callers check what kind of function it is."""
    if inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original):
        face = _LikeGenerator(original)
        functools.update_wrapper(face, original)
        face.call = call
        return face

    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    def calling(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return functools.wraps(original)(awaiting if inspect.iscoroutinefunction(original) else calling)


def within(scope: Scope, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, sync or async, so that all of its code runs in `with scope()`."""

    async def awaiting() -> Any:
        with scope():
            return await function(*args, **kwargs)

    if inspect.iscoroutinefunction(function):
        return awaiting()
    with scope():
        return function(*args, **kwargs)
