"""Finds out, once, which methods of an observer want which events."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from pyobserver import _core
from pyobserver._log import Throttle
from pyobserver.events.filters import kind_filter
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.table import KINDS, UNKNOWN
from pyobserver.host.observers import EventObserver, LoopObserver, forward_to_on_event

Method = Callable[..., Any]

_METHODS = (
    *(row.callback for row in KINDS.values()),
    *("on_event", "on_missed", "on_producer_end", "reset", "close"),
)
# What someone would guess from the name of a kind, such as on_tool_result.
_GUESSES = {f"on_{kind.replace('.', '_')}": row.callback for kind, row in KINDS.items() if kind}
_INHERITED = {
    forward_to_on_event,
    EventObserver.on_event,
    *(getattr(LoopObserver, name) for name in _METHODS if name != "on_event"),
}


class Recipient:
    """The bound methods of one observer, without the defaults that it inherits from ours."""

    def __init__(self, observer: object) -> None:
        if isinstance(observer, type):
            raise TypeError(f"expected an observer, not its class: use {observer.__name__}()")
        if observer is None:
            raise TypeError("expected an observer, not None")
        self.observer = observer
        self.name = type(observer).__qualname__
        self.methods = {name: method for name in _METHODS if (method := self._own(name))}
        self.on_event = self.methods.get("on_event")
        self.on_missed = self.methods.get("on_missed")
        self.on_producer_end = self.methods.get("on_producer_end")
        self.reset = self.methods.get("reset")
        self.close = self.methods.get("close")
        self._kinds = kind_filter(
            observer.only_kinds if isinstance(observer, EventObserver) else None
        )
        self._callbacks = {
            row.context: self.methods[row.callback]
            for row in KINDS.values()
            if row.callback in self.methods
        }
        if not self._warn_of_near_misses() and not self.methods:
            self._object_to_having_no_callback()

    def _object_to_having_no_callback(self) -> None:
        advice = (
            "an observer is an object with methods such as on_text_delta, or an EventObserver "
            "with on_event"
        )
        if callable(self.observer):
            raise TypeError(f"expected an observer, not the function {self.observer!r}: {advice}")
        # A LoopObserver has every callback, even if none of them does anything yet.
        if not isinstance(self.observer, LoopObserver):
            message = f"this {self.name} has no callback, so it is told of nothing: {advice}"
            warnings.warn(message, stacklevel=4)

    def _own(self, name: str) -> Method | None:
        method = getattr(self.observer, name, None)
        if method is not None and not callable(method) and name.startswith("on_"):
            raise TypeError(f"{self.name}.{name} must be a method, not {type(method).__name__}")
        function = getattr(method, "__func__", None)
        inherited = inspect.isfunction(function) and function in _INHERITED
        return method if callable(method) and not inherited else None

    def _warn_of_near_misses(self) -> bool:
        found = False
        for name in dir(self.observer):
            if name in _METHODS or not name.lower().startswith("on"):
                continue
            meant = [_GUESSES[name]] if name in _GUESSES else _similar_methods(name)
            member = inspect.getattr_static(self.observer, name, None)
            if meant and meant[0] not in self.methods and callable(member):
                found = True
                message = f"{self.name}.{name} is never called: did you mean {meant[0]}?"
                warnings.warn(message, stacklevel=4)
        return found

    def refuse_async(self) -> None:
        for name, method in self.methods.items():
            if name != "close" and is_async(method):
                raise TypeError(
                    f"{self.name}.{name} is async, and nothing here could await it: "
                    "wrap the observer in BackgroundObserver(observer)"
                )

    def inline_callbacks(self) -> dict[type[Any], Method]:
        """By context type, what a host calls with the bare context."""
        if self.on_event is None:
            return self._callbacks
        if isinstance(self.observer, EventObserver):
            inline = self.observer._inline()
        else:
            inline = _core.Numbering().before(self.on_event)
        wanted = KINDS.keys() if self._kinds is None else self._kinds
        routes = {KINDS[kind].context: inline for kind in wanted if kind in KINDS}
        if wanted - KINDS.keys():
            # All unknown kinds share one route, so the filter has to look at each event.
            routes[KINDS[UNKNOWN].context] = lambda ctx: ctx.kind in wanted and inline(ctx)
        return routes | self._callbacks

    def calls(self, seen: ObservedEvent) -> Iterator[tuple[Method, Any]]:
        """The calls that hand over an event that already has its envelope, in order."""
        if seen.missed and self.on_missed is not None:
            yield self.on_missed, seen.missed
        if (callback := self._callbacks.get(type(seen.event))) is not None:
            yield callback, seen.event
        elif self.on_event is not None and (self._kinds is None or seen.kind in self._kinds):
            yield self.on_event, seen


def _similar_methods(name: str) -> list[str]:
    return difflib.get_close_matches(name.lower(), _METHODS, n=1, cutoff=0.85)


def is_async(method: Method) -> bool:
    candidates = method, type(method).__call__
    return any(inspect.iscoroutinefunction(c) or inspect.isasyncgenfunction(c) for c in candidates)


def report_failure(throttle: Throttle, observer_name: str, what: str, error: BaseException) -> None:
    """Log that an observer raised. An observer's error has no other effect."""
    key = observer_name, what, type(error).__name__
    throttle.error(key, "observer %s raised in %s", observer_name, what, exc_info=error)
