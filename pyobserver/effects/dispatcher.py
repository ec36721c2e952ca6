"""Sends each effect through the layers to the handler, while an observer watches."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.observe import Observe, WorldObserver, check_family
from pyobserver.effects.recording import Recording, serving
from pyobserver.effects.streaming import AsyncEffectStream, EffectStream, raising
from pyobserver.effects.values import Decide, Effect, Layer, Patch, Subject
from pyobserver.host.handles import Turn, current_run
from pyobserver.host.host import ObserverHost

Handler: TypeAlias = Callable[[Effect, Dispatch], Any]
_Stream = TypeVar("_Stream", EffectStream, AsyncEffectStream)


class Dispatcher:
    """Serves effects by `handler(effect, dispatch)`. Threads and tasks may share it.

    Layers see an effect in order, before the handler. `recording` gets a record of what the
    handler served, and `witness` an `effect` event for each patch, discard and outcome. `turn`
    (a handle, an index or a whole `Subject`) and `call_id` are the subject of those events.
    """

    def __init__(
        self,
        handler: Handler,
        *,
        layers: Iterable[Layer] = (),
        recording: Recording | None = None,
        witness: ObserverHost | None = None,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be a function or a Replayer, not {handler!r}")
        if recording is not None and not isinstance(recording, Recording):
            raise TypeError(f"recording must be a Recording, not {type(recording).__name__}")
        self.handler = handler
        self.layers = tuple(layers)
        self.recording = recording
        self.witness = witness
        for layer in self.layers:
            if not hasattr(layer, "name") or not hasattr(layer, "before"):
                raise TypeError(f"a layer needs `name` and `before(effect)`: {layer!r}")

    def call(
        self,
        effect: Effect,
        *,
        turn: Turn | Subject | int | None = None,
        call_id: str = "",
        adapter: Any = None,
        observe: Observe | None = None,
    ) -> Any:
        """Return the answer, or raise the handler's error."""
        dispatch = self._open(adapter, observe, streamed=False, is_async=False)
        try:
            return dispatch._returned(self._serve(effect, _subject(turn, call_id), dispatch))
        except BaseException as error:
            dispatch._stopped(error)
            raise

    async def acall(
        self,
        effect: Effect,
        *,
        turn: Turn | Subject | int | None = None,
        call_id: str = "",
        adapter: Any = None,
        observe: Observe | None = None,
    ) -> Any:
        """As `call`. The handler may be sync or async."""
        dispatch = self._open(adapter, observe, streamed=False, is_async=True)
        outer = serving.get()
        try:
            answer = self._serve(effect, _subject(turn, call_id), dispatch)
            if inspect.isawaitable(answer):
                try:
                    serving.set(dispatch._world._draft)
                    answer = await answer
                finally:
                    # `reset` would fail if a dropped coroutine is closed in another context.
                    serving.set(outer)
            return dispatch._returned(answer)
        except BaseException as error:
            dispatch._stopped(error)
            raise

    def stream(
        self,
        effect: Effect,
        *,
        turn: Turn | Subject | int | None = None,
        call_id: str = "",
        adapter: Any = None,
        observe: Observe | None = None,
    ) -> EffectStream:
        """Begin now, and pull each item when it is asked for. Iterating raises any error."""
        dispatch = self._open(adapter, observe, streamed=True, is_async=False)
        return self._start(EffectStream(dispatch), effect, _subject(turn, call_id))

    def astream(
        self,
        effect: Effect,
        *,
        turn: Turn | Subject | int | None = None,
        call_id: str = "",
        adapter: Any = None,
        observe: Observe | None = None,
    ) -> AsyncEffectStream:
        """As `stream`, for `async for`. The handler and its iterator may be sync or async."""
        dispatch = self._open(adapter, observe, streamed=True, is_async=True)
        return self._start(AsyncEffectStream(dispatch), effect, _subject(turn, call_id))

    def _open(
        self, adapter: Any, observe: Observe | None, *, streamed: bool, is_async: bool
    ) -> Dispatch:
        if isinstance(observe, WorldObserver):
            world, observe = observe, None
            if world.observed.effect is not None:
                raise ValueError("a WorldObserver watches one dispatch: make a new one for each")
        else:
            world = WorldObserver()
        world.recording = world.recording or self.recording
        world.witness = world.witness or self.witness
        if adapter is not None:
            world.adapter = adapter
        return Dispatch(world, observe, streamed, is_async)

    def _start(self, stream: _Stream, effect: Effect, subject: Subject) -> _Stream:
        """Serve into a stream that exists already, so that its finaliser can end the dispatch.

        That matters if an exception keeps the caller from getting the stream.
        """
        try:
            stream._source = self._serve(effect, subject, stream._dispatch)
        except BaseException as error:
            stream._dispatch._stopped(error)
            if not isinstance(error, Exception):
                raise
            stream._source = raising(error)
        return stream

    def _serve(self, effect: Effect, subject: Subject, dispatch: Dispatch) -> Any:
        if not isinstance(effect, Effect):
            raise TypeError(f"expected an Effect(family, request), not {type(effect).__name__}")
        dispatch._begin(effect, subject)
        served = self._through_layers(effect, dispatch)
        if isinstance(served, Decide):
            if isinstance(served.answer, BaseException):
                raise served.answer
            return served.answer
        token = serving.set(dispatch._world._draft)
        try:
            answer = self.handler(served, dispatch)
            if not dispatch.is_async:
                _refuse_async(answer, "the handler is async: use acall or astream")
        finally:
            serving.reset(token)
        return answer

    def _through_layers(self, effect: Effect, dispatch: Dispatch) -> Effect | Decide:
        for layer in self.layers:
            dispatch._world.observed.layer = layer.name
            try:
                reply = _ask(layer, effect)
            except BaseException:
                dispatch._discard(layer.name)
                raise
            if isinstance(reply, Decide):
                dispatch._discard(layer.name)
                return reply
            if reply is not None:
                effect = reply.effect
                dispatch._tell("patch", effect)
        if self.layers and (draft := dispatch._world._draft):
            draft.patch(effect)  # a layer may have changed the request in place
        return effect


def _ask(layer: Layer, effect: Effect) -> Patch | Decide | None:
    reply = layer.before(effect)
    if isinstance(reply, Patch) and isinstance(reply.effect, Effect):
        check_family(effect, reply.effect, layer.name)
    elif reply is not None and not isinstance(reply, Decide):
        _refuse_async(reply, f"`before` of layer {layer.name!r} must not be async")
        raise TypeError(
            f"layer {layer.name!r} must return None, Patch(effect) or Decide(answer), not {reply!r}"
        )
    return reply


def _refuse_async(result: Any, message: str) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(message)
    if isinstance(result, AsyncIterable) and not isinstance(result, Iterable):
        raise TypeError(message)


def _subject(turn: Turn | Subject | int | None, call_id: str) -> Subject:
    if isinstance(turn, Subject):
        return turn._replace(call_id=call_id or turn.call_id)
    if isinstance(turn, Turn):
        return Subject(turn.run.id, turn.index, call_id)
    # The run is looked up now, since a stream may end in another task.
    run = current_run()
    return Subject(run.id if run else "", turn, call_id)
