"""`@recorded`: a tool whose calls are recorded, or replayed without running its body."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, TypeVar, cast, overload

from pyobserver.effects.cassette import Source, dispatcher_for, in_use, unwrap
from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.dispatcher import Dispatcher
from pyobserver.effects.injected import injected_parameters, is_context
from pyobserver.effects.observe import WorldObserver
from pyobserver.effects.replayer import Replayer
from pyobserver.effects.values import Effect, Subject
from pyobserver.events.contexts import UserEventContext
from pyobserver.events.payload import event_from, payload_of
from pyobserver.events.values import PartialResult, UserEvent
from pyobserver.host.host import ObserverHost
from pyobserver.tools.context import ToolContext

Tool = TypeVar("Tool", bound=Callable[..., Any])


@overload
def recorded(
    source: Source | None = None,
    *,
    name: str | None = None,
    ignore: Iterable[str] = (),
    witness: ObserverHost | None = None,
) -> Callable[[Tool], Tool]: ...
@overload
def recorded(source: Tool) -> Tool: ...
def recorded(
    source: Any = None,
    *,
    name: str | None = None,
    ignore: Iterable[str] = (),
    witness: ObserverHost | None = None,
) -> Any:
    """Record a function's calls into a `Recording`, or answer them from a `Replayer`.

    Without a source it uses the `Cassette` whose `with` is open. If there is none, the function
    just runs. The function may be sync, async or a generator, and its user events are replayed too.

    A call is matched by `name` and its arguments. That leaves out `self`, the parameters in
    `ignore`, and what a framework or the gate passes in, such as a `RunContext` or a `ToolContext`.
    """
    if callable(source) and not isinstance(source, Source):
        return recorded(name=name, ignore=ignore, witness=witness)(source)
    if source is not None:
        unwrap(source)
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    return lambda function: _Tool(function, source, name, ignored, witness).wrapper()


class _Tool:
    def __init__(
        self,
        function: Callable[..., Any],
        source: Source | None,
        name: str | None,
        ignored: frozenset[str],
        witness: ObserverHost | None,
    ) -> None:
        self.function = function
        self.source = source
        self.name = name or getattr(function, "__name__", "")
        self.signature = inspect.signature(function)
        self.ignored = ignored | ({"self", "cls"} & set(list(self.signature.parameters)[:1]))
        self.witness = witness
        if not self.name:
            raise TypeError(f"{function!r} has no name of its own: give recorded(name=...)")

    @functools.cached_property
    def left_out(self) -> frozenset[str]:
        """The parameters that are not recorded.

        They are found at the first call, since the names in annotations may be undefined before.
        """
        return self.ignored | injected_parameters(self.function)

    def _is(self, test: Callable[[Any], bool]) -> bool:
        return test(self.function) or test(type(self.function).__call__)

    def wrapper(self) -> Callable[..., Any]:
        """A wrapper that is sync, async or a generator as the tool is, since callers check that."""

        def plain(*args: Any, **kwargs: Any) -> Any:
            return self._invoke(Dispatcher.call, _Invocation.run, args, kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await self._invoke(Dispatcher.acall, _Invocation.arun, args, kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from self._invoke(Dispatcher.stream, _Invocation.iterate, args, kwargs))

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            items = self._invoke(Dispatcher.astream, _Invocation.aiterate, args, kwargs)
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item

        kinds: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isgeneratorfunction, generator),
            (inspect.isasyncgenfunction, async_generator),
        ]
        chosen = next((wrapper for test, wrapper in kinds if self._is(test)), plain)
        return functools.wraps(self.function)(chosen)

    def _invoke(
        self,
        method: Callable[..., Any],
        run: Callable[[_Invocation, Dispatch], Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        source = self.source or next(reversed(in_use), None)
        if source is None:
            return self.function(*args, **kwargs)
        invocation = _Invocation(self.function, args, kwargs)
        given = self._arguments(args, kwargs)
        left_out = self.left_out | {name for name, value in given.items() if is_context(value)}
        effect = Effect("tool", _without(left_out, {"name": self.name, "input": given}))
        observer = WorldObserver()
        observer._remask = functools.partial(_without, left_out)
        dispatcher = dispatcher_for(
            source, lambda _, dispatch: run(invocation, dispatch), (), self.witness
        )
        if isinstance(dispatcher.handler, Replayer):
            dispatcher.handler = functools.partial(invocation.replay, dispatcher.handler)
        ctx = invocation.ctx
        subject = Subject(ctx.run_id, ctx.turn, ctx.call_id) if ctx else None
        return method(dispatcher, effect, turn=subject, observe=observer)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            given = self.signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.name}() {error}") from None
        flat: dict[str, Any] = {}
        for name, value in given.items():
            kind = self.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                value = [item for item in value if not is_context(item)]
            flat.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
        return flat


def _without(names: frozenset[str], request: Any) -> Any:
    """`request` without the inputs in `names`.

    Stored requests need this too, since earlier releases recorded what a framework passes to a
    tool.
    """
    if type(request) is not dict or type(given := request.get("input")) is not dict:
        return request
    return request | {"input": {name: value for name, value in given.items() if name not in names}}


class _Invocation:
    """One call of the tool.

    The user events that it emits are stored as the record's `published`.
    """

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self.ctx = next((a for a in (*args, *kwargs.values()) if isinstance(a, ToolContext)), None)

    @contextlib.contextmanager
    def _listening(self, dispatch: Dispatch) -> Iterator[Callable[[], Any]]:
        shown: list[UserEvent] = []
        tapped = self.ctx.tap(shown.append) if self.ctx else None
        args = [tapped if arg is self.ctx else arg for arg in self._args]
        kwargs = {name: tapped if arg is self.ctx else arg for name, arg in self._kwargs.items()}
        try:
            yield functools.partial(self._function, *args, **kwargs)
        finally:
            if self.ctx and shown:
                events = [payload_of(UserEventContext(event))["event"] for event in shown]
                dispatch.publish({"call_id": self.ctx.call_id, "events": events})

    def run(self, dispatch: Dispatch) -> Any:
        with self._listening(dispatch) as body:
            if inspect.iscoroutine(answer := body()):
                answer.close()
                raise TypeError(
                    "a recorded function that is not async returned a coroutine: "
                    "put @recorded directly on the `async def`, below other decorators"
                )
            return answer

    async def arun(self, dispatch: Dispatch) -> Any:
        with self._listening(dispatch) as body:
            return await body()

    def iterate(self, dispatch: Dispatch) -> Iterator[Any]:
        with self._listening(dispatch) as body:
            yield from body()

    async def aiterate(self, dispatch: Dispatch) -> AsyncIterator[Any]:
        with self._listening(dispatch) as body:
            async with contextlib.aclosing(body()) as items:
                async for item in items:
                    yield item

    def replay(self, replayer: Replayer, effect: Effect, dispatch: Dispatch) -> Any:
        try:
            return replayer(effect, dispatch)
        finally:
            if self.ctx and isinstance(dispatch.published, dict):
                _show_again(dispatch.published, self.ctx)


def _show_again(published: dict[str, Any], ctx: ToolContext) -> None:
    for data in published.get("events", ()):
        event = cast(UserEventContext, event_from("user.event", None, "", {"event": data})).event
        if isinstance(event, PartialResult) and event.tool_call_id == published.get("call_id"):
            event = dataclasses.replace(event, tool_call_id=ctx.call_id)
        ctx.emit_user_event(event)
