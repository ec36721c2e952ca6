"""What watches one dispatch, and the watcher that records it and tells a witness."""

# ruff: noqa: B027 (every method of Observe but `origin` is optional on purpose)
from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyobserver.effects.credentials import Mask
from pyobserver.effects.recording import Draft, Recording
from pyobserver.effects.values import CutShort, Effect, Failure, Origin, Subject
from pyobserver.events.contexts import EffectContext, new_id
from pyobserver.host.host import ObserverHost
from pyobserver.host.steps import Step, once

_NOBODY = Subject()


class Observe(ABC):
    """Watches one dispatch. A subclass must define only `origin`. What a method raises is logged.

    The order is `begin`, each `patch`, and then either `discard`, or `origin`, the items and one
    outcome. `close` is last. Values are the handler's own: copy what you keep.
    """

    def adapter_context(self) -> Any:
        """What the handler finds in `dispatch.adapter` if the caller gave none."""
        return None

    def keep_events(self) -> bool:
        """Whether `event` and `stream_error` are wanted."""
        return True

    @abstractmethod
    def origin(self, origin: Origin) -> None:
        """Names the provider and model. It is called before the first item."""

    def begin(self, effect: Effect, subject: Subject, streamed: bool) -> None:
        """The dispatch begins, before any layer has seen it."""

    def event(self, item: Any) -> None:
        """An item was pulled from the handler."""

    def stream_item(self, item: Any, outcome: Any) -> None:
        """An item, and with it the outcome unless that is None. `outcome` is not called again."""
        if self.keep_events():
            self.event(item)
        if outcome is not None:
            self.outcome(outcome)

    def stream_error(self, error: BaseException) -> None:
        """The handler's stream yielded or raised an error."""

    def outcome(self, outcome: Any) -> None:
        """The answer or the stream's joined items, or else a `Failure` or a `CutShort`."""

    def publish(self, output: Any) -> None:
        """The handler shared a tool's output with the caller."""

    def patch(self, effect: Effect) -> None:
        """A layer put this effect in the place of the last."""

    def discard(self, layer: str) -> None:
        """The layer of this name gave the answer itself or failed, so no handler runs."""

    def close(self, error: BaseException | None = None) -> None:
        """Nothing follows. `error` is what the handler raised."""


@dataclass(slots=True)
class Observed:
    """Where a dispatch stands, with or without a recording."""

    effect: Effect | None = None
    subject: Subject = _NOBODY
    layer: str = ""  # The last layer that saw the effect.
    origin: Origin | None = None
    items: int = 0
    answered: bool = False
    outcome: Any = None
    # Whether the outcome is just the joined items, which a record need not store twice.
    is_fold: bool = False
    closed: bool = False


class WorldObserver(Observe):
    """Writes one dispatch into `recording`, and tells `witness` of it. Both are optional.

    A `Dispatcher` makes one for each dispatch. Pass your own as `observe=` to read `published` or
    `observed` afterwards. If its `recording` or `witness` is None, the dispatcher's is used. Any
    thread may call it, and after `close` or `discard` no call changes anything.
    """

    def __init__(
        self,
        effect: Effect | None = None,
        *,
        id: str = "",
        adapter: Any = None,
        recording: Recording | None = None,
        witness: ObserverHost | None = None,
    ) -> None:
        self.id = id
        self.adapter = adapter
        self.published: Any = None
        self.recording = recording
        self.observed = Observed()
        self.witness = witness
        self._mask: Mask | None = None
        # A `Replayer` applies this to a stored request, to get what this caller would store today.
        self._remask: Callable[[Any], Any] = lambda request: request
        self._draft: Draft | None = None
        self._lock = threading.RLock()
        # Each step reports this effect's end to the witness. Threads may race to append one, and
        # only the first is run.
        self._end_reports: list[Step] = []
        self._discarded_by: str | None = None
        if effect is not None:
            self.begin(effect, _NOBODY, streamed=False)

    def adapter_context(self) -> Any:
        return self.adapter

    def keep_events(self) -> bool:
        return self.recording is not None and self.recording.keep_events

    def begin(self, effect: Effect, subject: Subject, streamed: bool) -> None:
        self.observed.subject, self.observed.effect = subject, effect
        if self.recording is None:
            self.id = self.id or new_id()
            return
        # Writers share the recording's lock with snapshots, so that no snapshot sees half a step.
        self._lock = self.recording._lock
        if self._draft is None:
            self._draft = Draft(self.recording, effect, self._mask)
        self._draft.stored.streamed = streamed
        self.recording._add(self._draft, self.id)
        self.id = self._draft.stored.id

    def origin(self, origin: Origin) -> None:
        with self._lock:
            if not self.observed.closed and not self.observed.items:
                self.observed.origin = origin = Origin(*origin)
                if self._draft:
                    self._draft.origin(origin)

    def event(self, item: Any) -> None:
        with self._lock:
            self._add(item)

    def stream_error(self, error: BaseException) -> None:
        with self._lock:
            self._add(error)

    def stream_item(self, item: Any, outcome: Any) -> None:
        with self._lock:
            self._add(item)
            if outcome is not None:
                self._answer(outcome)
        self._tell_end()

    def outcome(self, outcome: Any) -> None:
        with self._lock:
            self._answer(outcome)
        self._tell_end()

    def publish(self, output: Any) -> None:
        with self._lock:
            if not self.observed.closed:
                self.published = output
                if self._draft:
                    self._draft.publish(output)

    def patch(self, effect: Effect) -> None:
        with self._lock:
            if self.observed.closed or self.observed.answered:
                return
            check_family(self.observed.effect or effect, effect, self.observed.layer)
            self.observed.effect = effect
            if self._draft:
                self._draft.patch(effect)
        self._telling("patched", layer=self.observed.layer)()

    def discard(self, layer: str) -> None:
        with self._lock:
            if not (self.observed.closed or self.observed.answered):
                if self._draft:
                    self._draft.forget()
                self._discarded_by, self.observed.closed = layer, True
        self._tell_end()

    def close(self, error: BaseException | None = None) -> None:
        with self._lock:
            if not self.observed.closed:
                if self._draft:
                    self._draft.close(error)
                self.observed.closed = True
        self._tell_end()

    def _add(self, item: Any) -> None:
        if not self.observed.closed:
            self.observed.items += 1
            if self._draft:
                self._draft.item(item)

    def _answer(self, outcome: Any) -> None:
        if not (self.observed.closed or self.observed.answered):
            if self._draft:
                self._draft.outcome(outcome, self.observed.is_fold)
            self.observed.outcome, self.observed.answered = outcome, True

    def _tell_end(self) -> None:
        """Tell the witness of the end exactly once, even if an earlier try was interrupted."""
        if not self._end_reports:
            if self._discarded_by is not None:
                self._end_reports.append(self._telling("discarded", layer=self._discarded_by))
            elif self.observed.answered:
                self._end_reports.append(self._telling("answered", error=self._error()))
            else:
                return
        self._end_reports[0]()

    def _error(self) -> str | None:
        outcome = self.observed.outcome
        if isinstance(outcome, Failure):
            error: str = self._mask(str(outcome)) if self._mask else str(outcome)
            censor = self.recording._censor if self.recording else None
            return censor.value(error) if censor else error
        return "Cancelled: the dispatch was cut short" if isinstance(outcome, CutShort) else None

    def _telling(self, action: str, layer: str = "", error: str | None = None) -> Step:
        if self.witness is None:
            return lambda: None
        effect, (run_id, turn, call_id) = self.observed.effect, self.observed.subject
        event = EffectContext(
            self.id,
            effect.family if effect else "",
            action,
            layer=layer,
            error=error,
            turn=turn,
            call_id=call_id,
            run_id=run_id,
        )
        return once(self.witness.emit, event)


def check_family(before: Effect, after: Effect, layer: str) -> None:
    if after.family != before.family:
        raise ValueError(
            f"layer {layer!r} patched an effect of family {before.family!r} into one of family "
            f"{after.family!r}: a patch must keep the family"
        )
