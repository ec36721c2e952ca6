"""The state of a turn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pyobserver.events import contexts
from pyobserver.events.observed import ObservedEvent
from pyobserver.runs.calls import CallState
from pyobserver.runs.usage import Usage, amount

Keep: TypeAlias = Callable[[Any], Any] | None
Deltas: TypeAlias = tuple[ObservedEvent, list[str]]
"""The first of a reply's deltas of one kind, and the texts of all."""


@dataclass(eq=False, slots=True)
class TurnState:
    """One turn. `failed_attempts` has the error of each reply that failed."""

    index: int
    query: str = ""
    model: str = ""
    success: bool | None = None
    error: str | None = None
    first_token_ms: float | None = None
    duration_ms: float | None = None
    failed_attempts: list[str] = field(default_factory=list)
    calls: list[CallState] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    note: Any = field(default=None, repr=False)
    _end_reason: str | None = field(default=None, repr=False)
    _responses: list[dict[str, Any]] = field(default_factory=list, repr=False)
    _is_void: bool = field(default=False, repr=False)
    _streamed: dict[str, Deltas] = field(default_factory=dict, repr=False)
    # When the model was asked, and the tracker's count of losses at that time.
    _asked: tuple[int, int] | None = field(default=None, repr=False)

    @property
    def text(self) -> str:
        """Of the latest reply, or of as much of it as has come."""
        return self._latest("text") or ""

    @property
    def thinking(self) -> str:
        return self._latest("thinking") or ""

    @property
    def stop_reason(self) -> str | None:
        """That of the turn's end, else that of its latest reply."""
        return self._end_reason or self._latest("stop_reason")

    def _latest(self, name: str) -> str | None:
        if self._streamed:
            return "".join(self._streamed[name][1]) if name in self._streamed else None
        return self._responses[-1][name] if self._responses and not self._is_void else None

    def _time_first_token(self, time_ns: int, losses: int) -> None:
        asked, self._asked = self._asked, None
        # After a loss, this delta may not be the first.
        if asked is not None and asked[1] == losses and time_ns >= asked[0]:
            self.first_token_ms = (time_ns - asked[0]) / 1e6

    def _start(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self.query = keep(event.query) if keep else ""
        self._asked, self.first_token_ms = (time_ns, losses), None

    def _retry(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self._streamed, self._is_void = {}, True
        self._asked, self.first_token_ms = (time_ns, losses), None

    def _succeed(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self.model, self._asked = event.model or self.model, None
        if (reported := amount(event.first_token_ms)) is not None:
            self.first_token_ms = reported

    def _fail(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self.model, self._asked = event.model or self.model, None
        self.failed_attempts.append(event.error)

    def _respond(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self.model, self._asked = event.model or self.model, None
        text, thinking = (keep(event.text), keep(event.thinking)) if keep else ("", "")
        reply = {"text": text, "thinking": thinking, "stop_reason": event.stop_reason}
        self._responses.append(reply | {"model": event.model})
        self._streamed, self._is_void = {}, False

    def _bill(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self.model = self.model or event.model
        self.usage.add(event)

    def _end(self, event: Any, time_ns: int, losses: int, keep: Keep) -> None:
        self.success, self.error, self._end_reason = event.success, event.error, event.stop_reason
        self.duration_ms, self._asked = amount(event.duration_ms), None


TURN_STEPS: dict[type, Callable[[TurnState, Any, int, int, Keep], None]] = {
    contexts.TurnStartContext: TurnState._start,
    contexts.AttemptResetContext: TurnState._retry,
    contexts.StreamContext: TurnState._succeed,
    contexts.StreamFailureContext: TurnState._fail,
    contexts.ResponseContext: TurnState._respond,
    contexts.UsageContext: TurnState._bill,
    contexts.TurnEndContext: TurnState._end,
}
