"""One dispatch in flight: what its handler may say, and the order in which watchers hear it."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

from pyobserver._log import Throttle
from pyobserver._signals import let_handlers_pass
from pyobserver.effects.observe import Observe, WorldObserver
from pyobserver.effects.values import CutShort, Effect, Failure, Origin, Subject, fold
from pyobserver.host.steps import Step, call_all, once

_throttle = Throttle()
_UNRESOLVED: Any = object()


def _make_all(steps: list[Step]) -> None:
    """Make all of the steps, or none. A step that an exception interrupts is made again."""
    try:
        while steps:
            steps[0]()
            del steps[0]
    except BaseException:
        call_all(*steps)
        raise


class Dispatch:
    """The second argument of a handler, through which it reports on the effect that it serves.

    Any thread may use it. Once the dispatch is over, its methods do nothing. `streamed` and
    `is_async` tell which method of the `Dispatcher` was called, and `adapter` is the caller's
    context for the handler.
    """

    def __init__(
        self, world: WorldObserver, other: Observe | None, streamed: bool, is_async: bool
    ) -> None:
        self.streamed = streamed
        self.is_async = is_async
        self._world = world
        self._watchers = (world,) if other is None else (world, other)
        # This is held while watchers are called, so that none is called after its `close`.
        self._lock = threading.RLock()
        self._items: list[Any] = []
        self._resolved = _UNRESOLVED
        self._answered = False
        self._has_begun = False
        self._over = False
        self.adapter = world.adapter
        if self.adapter is None:
            self.adapter = self._call(self._watchers[-1], "adapter_context")

    @property
    def id(self) -> str:
        """The `id` of the record, and the `effect_id` of the witness's events."""
        return self._world.id

    @property
    def published(self) -> Any:
        """The last output given to `publish`, or None."""
        return self._world.published

    def origin(self, provider: str, model: str) -> None:
        """Name the provider and model. After the first item, this only logs a warning."""
        with self._lock:
            if self._over:
                return
            if self._items:
                _throttle.warning("origin", "origin(%r, %r) came after an item", provider, model)
            else:
                self._tell("origin", Origin(provider, model))

    def publish(self, output: Any) -> None:
        """Share a tool's output with the caller, beside the answer. The last output counts."""
        with self._lock:
            if not self._over:
                self._tell("publish", output)

    def resolve(self, outcome: Any) -> None:
        """Give the outcome yourself, in place of the joined items. The first outcome counts.

        It is recorded in one step with the next item, or else when the dispatch ends.
        """
        with self._lock:
            if self._resolved is _UNRESOLVED and not self._over:
                self._resolved = Failure(outcome) if isinstance(outcome, Exception) else outcome

    def _begin(self, effect: Effect, subject: Subject) -> None:
        steps: list[Step] = [
            partial(setattr, self, "_has_begun", True),
            partial(self._call, self._world, "begin", effect, subject, self.streamed),
            *self._telling_other("begin", effect, subject, self.streamed),
        ]
        _make_all(steps)

    def _discard(self, layer: str) -> None:
        steps: list[Step] = [partial(self._call, self._world, "discard", layer)]
        self._close([*steps, *self._telling_other("discard", layer)], None)

    def _item(self, item: Any) -> None:
        with self._lock:
            if self._over:
                return
            self._items.append(item)
            if isinstance(item, BaseException):
                self._tell_item("stream_error", item)
            elif self._answered or self._resolved is _UNRESOLVED or self._resolved is None:
                self._tell_item("event", item)
            else:
                self._answered = True
                self._tell("stream_item", item, self._resolved)

    def _returned(self, answer: Any) -> Any:
        """End a call, and return what its caller gets."""
        with self._lock:
            world = self._world
            if world._draft and self._resolved is not _UNRESOLVED and self._resolved is not answer:
                with world._lock:
                    world._draft.returned(answer)
            self._end(answer)
        if answer is not None or self._resolved is _UNRESOLVED:
            return answer
        if isinstance(self._resolved, Failure):
            raise self._resolved.error
        return self._resolved

    def _exhausted(self) -> None:
        with self._lock:
            if not self._over:
                self._world.observed.is_fold = self._resolved is _UNRESOLVED
                self._end(fold(self._items))

    def _stopped(self, error: BaseException | None) -> None:
        """End with the handler's error. None or a cancellation means that the caller has left."""
        with self._lock:
            if self._over or not self._has_begun:
                return
            so_far = fold(self._items) if self.streamed else None
            if not isinstance(error, Exception):
                self._end(CutShort(so_far))
                return
            if self.streamed:
                self._tell_item("stream_error", error)
            self._end(Failure(error, so_far), error)

    def _end(self, outcome: Any, error: Exception | None = None) -> None:
        with self._lock:
            if self._over:
                return
            outcome = outcome if self._resolved is _UNRESOLVED else self._resolved
            steps: list[Step] = []
            if not self._world.observed.answered:
                steps.append(partial(self._call, self._world, "outcome", outcome))
            if not self._answered:
                steps += self._telling_other("outcome", outcome)
            self._close(steps, error)

    def _close(self, steps: list[Step], error: Exception | None) -> None:
        steps = [*steps, partial(self._call, self._world, "close", error)]
        steps += self._telling_other("close", error)
        _make_all([partial(vars(self).update, _over=True, _items=[]), *steps])

    def _telling_other(self, method: str, *args: Any) -> list[Step]:
        """Steps that call the caller's own watcher at most once.

        Only a `WorldObserver` can safely be called again after an interruption.
        """
        return [once(lambda one: self._call(one, method, *args), one) for one in self._watchers[1:]]

    def _tell_item(self, method: str, item: Any) -> None:
        for watcher in self._watchers:
            # The `WorldObserver` joins its own copies of the items into the outcome, so it needs
            # them even without `keep_events`.
            if watcher is self._world or self._call(watcher, "keep_events") is not False:
                self._call(watcher, method, item)

    def _tell(self, method: str, *args: Any) -> None:
        for watcher in self._watchers:
            self._call(watcher, method, *args)

    @staticmethod
    def _call(watcher: Observe, method: str, *args: Any) -> Any:
        try:
            bound = getattr(watcher, method, None)
            return None if bound is None else bound(*args)
        except Exception as error:
            let_handlers_pass(error)
            name = type(watcher).__name__
            _throttle.error((name, method), "%s.%s failed", name, method, exc_info=error)
            return None
