"""The state of a turn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pyobserver.events import contexts
from pyobserver.events.observed import ObservedEvent
from pyobserver.runs.calls import CallState
from pyobserver.runs.prices import Prices, reported_cost
from pyobserver.runs.requests import Request
from pyobserver.runs.usage import Usage, as_amount, elapsed_ms, sum_costs

Keep: TypeAlias = Callable[[Any], Any] | None
Show: TypeAlias = Callable[[ObservedEvent, str], Any]
"""Gives what a record holds of a streamed text, from its first delta and the whole."""
Deltas: TypeAlias = tuple[ObservedEvent, list[str]]
"""The first of a reply's deltas of one kind, and the texts of all."""


@dataclass(slots=True)
class Settings:
    """What the states of one tracker share. `losses` counts how often events were missed."""

    keep: Keep
    history: bool
    prices: Prices | None
    losses: int = 0


@dataclass(eq=False, slots=True)
class TurnState:
    """One turn. `failed_attempts` has the error of each reply that failed."""

    index: int
    _settings: Settings = field(repr=False)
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
    _requests: tuple[Request, ...] = field(default=(), repr=False)
    _bills: list[tuple[contexts.UsageContext, int, str]] = field(default_factory=list, repr=False)
    # Without history, a usage event is priced at once: its cost is added, or it counts as unpriced.
    _paid: float | None = field(default=None, repr=False)
    _unpriced_bills: int = field(default=0, repr=False)
    # These count its successes, good replies and usages. A model call has at most one of each.
    _successes: int = field(default=0, repr=False)
    _good_replies: int = field(default=0, repr=False)
    _usages: int = field(default=0, repr=False)
    # The model calls that streamed and then broke off, and whether the latest is one of them.
    _broken: int = field(default=0, repr=False)
    _has_just_broken: bool = field(default=False, repr=False)
    _is_streaming: bool = field(default=False, repr=False)
    _has_request: bool = field(default=False, repr=False)
    _is_over: bool = field(default=False, repr=False)
    _started_ns: int | None = field(default=None, repr=False)
    _reported_ms: float | None = field(default=None, repr=False)
    _is_first_token_taken: bool = field(default=False, repr=False)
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

    @property
    def replies(self) -> list[dict[str, Any]]:
        """Each reply's `text`, `thinking`, `stop_reason` and `model`, then the one under way."""
        return self._replies_shown(lambda first, text: text)

    def _replies_shown(self, show: Show) -> list[dict[str, Any]]:
        if not (streamed := list(self._streamed.items())):
            return list(self._responses)
        texts = {name: show(first, "".join(deltas)) for name, (first, deltas) in streamed}
        blank = {"text": "", "thinking": "", "stop_reason": None, "model": ""}
        return [*self._responses, blank | texts]

    @property
    def request(self) -> contexts.RequestContext | None:
        """What the model was last asked, whole unless a request that it builds on was missed."""
        return self._requests[-1].whole() if self._requests else None

    def _request_since(self, earlier: TurnState | None) -> contexts.RequestContext | None:
        """As `request`, but without what the request of the turn `earlier` has said already."""
        before = earlier._requests[-1] if earlier and earlier._requests else None
        return self._requests[-1].since(before) if self._requests else None

    @property
    def request_is_incomplete(self) -> bool:
        return bool(self._requests) and not self._requests[-1].is_whole

    @property
    def cost(self) -> float | None:
        """In US dollars, of the model calls that can be priced. None if none can."""
        return sum_costs([self._paid, *self._costs()])

    @property
    def unpriced_calls(self) -> int:
        """The model calls that `cost` leaves out, for want of a price or of their usage."""
        return self._costs().count(None) + self._unpriced_bills + self.calls_without_usage

    @property
    def calls_without_usage(self) -> int:
        """The model calls that replied, broke off or outlasted the turn, and reported no usage."""
        count = max(self._successes, self._good_replies) + self._broken
        if self._is_over:
            count = max(count + self._is_streaming, int(self._has_request))
        return max(count - self._usages, 0)

    def take_first_token_ms(self) -> float | None:
        """`first_token_ms` once for each time that it is measured, and else None."""
        is_taken, self._is_first_token_taken = self._is_first_token_taken, True
        return None if is_taken else self.first_token_ms

    def _costs(self) -> list[float | None]:
        prices = self._settings.prices
        return [prices.cost(*bill) for bill in self._bills] if prices else []

    def _pay(self, cost: float | None) -> None:
        if cost is not None:
            self._paid = (self._paid or 0) + cost

    def _shed(self) -> None:
        """Let go of its texts and bills, and keep their sums."""
        for cost in self._costs():
            self._unpriced_bills += cost is None
            self._pay(cost)
        self.query, self.failed_attempts, self._bills = "", [], []
        self._responses, self._streamed, self._requests = [], {}, ()

    def _absorb(self, turn: TurnState) -> None:
        """Add the sums of a turn that is let go."""
        turn._is_over = True
        self.usage.add(turn.usage)
        self._pay(turn._paid)
        self._unpriced_bills += turn._unpriced_bills
        self._broken += turn.calls_without_usage

    def _latest(self, name: str) -> str | None:
        if self._streamed:
            return "".join(self._streamed[name][1]) if name in self._streamed else None
        return self._responses[-1][name] if self._responses and not self._is_void else None

    def _begin_streaming(self, time_ns: int) -> None:
        asked, self._asked = self._asked, None
        self._is_streaming, self._has_just_broken = True, False
        # After a loss, this delta may not be the first.
        if asked is not None and asked[1] == self._settings.losses and time_ns >= asked[0]:
            self.first_token_ms, self._is_first_token_taken = (time_ns - asked[0]) / 1e6, False

    def _end_streaming(self, is_broken: bool) -> None:
        self._has_just_broken = is_broken and self._is_streaming
        self._broken += self._has_just_broken
        self._is_streaming = False

    def _await_reply(self, time_ns: int) -> None:
        self._asked, self.first_token_ms = (time_ns, self._settings.losses), None
        self._has_just_broken = False

    def _start(self, event: Any, time_ns: int) -> None:
        self.query = keep(event.query) if (keep := self._settings.keep) else ""
        if self._is_streaming:
            self._end_streaming(self._is_over)
        self._started_ns, self._is_over = time_ns, False
        self._await_reply(time_ns)

    def _ask(self, event: Any, time_ns: int) -> None:
        self.model = event.model or self.model
        self._has_request, self._has_just_broken = True, False

    def _retry(self, event: Any, time_ns: int) -> None:
        self._streamed, self._is_void = {}, True
        self._end_streaming(True)
        self._await_reply(time_ns)

    def _succeed(self, event: Any, time_ns: int) -> None:
        self.model, self._asked = event.model or self.model, None
        self._successes += 1
        self._is_streaming = self._has_just_broken = False
        if (reported := as_amount(event.first_token_ms)) is not None:
            self.first_token_ms, self._is_first_token_taken = reported, False

    def _fail(self, event: Any, time_ns: int) -> None:
        self.model, self._asked = event.model or self.model, None
        self._end_streaming(True)
        if self._settings.history:
            self.failed_attempts.append(event.error)

    def _respond(self, event: Any, time_ns: int) -> None:
        self.model, self._asked = event.model or self.model, None
        self._streamed, self._is_void = {}, False
        # A reply that follows a failure is the partial text of the call that broke off.
        is_good = event.stop_reason != "error" and not self._has_just_broken
        self._good_replies += is_good
        self._broken += self._is_streaming and not is_good
        self._is_streaming = self._has_just_broken = False
        if self._settings.history:
            keep = self._settings.keep
            text, thinking = (keep(event.text), keep(event.thinking)) if keep else ("", "")
            reply = {"text": text, "thinking": thinking, "stop_reason": event.stop_reason}
            self._responses.append(reply | {"model": event.model})

    def _bill(self, event: Any, time_ns: int) -> None:
        self.model = self.model or event.model
        self.usage.add(event)
        self._usages += 1
        if self._settings.history:
            self._bills.append((event, time_ns, self.model))
        elif (prices := self._settings.prices) is None and event.cost is None:
            self._unpriced_bills += 1
        else:
            cost = prices.cost(event, time_ns, self.model) if prices else reported_cost(event)
            self._unpriced_bills += cost is None
            self._pay(cost)

    def _end(self, event: Any, time_ns: int) -> None:
        self.success, self.error, self._end_reason = event.success, event.error, event.stop_reason
        self._asked, self._is_over = None, True
        self.duration_ms = self._reported_ms = as_amount(event.duration_ms)
        if self.duration_ms is None:
            self.duration_ms = elapsed_ms(self._started_ns, time_ns)


TURN_STEPS: dict[type, Callable[[TurnState, Any, int], None]] = {
    contexts.RequestContext: TurnState._ask,
    contexts.TurnStartContext: TurnState._start,
    contexts.AttemptResetContext: TurnState._retry,
    contexts.StreamContext: TurnState._succeed,
    contexts.StreamFailureContext: TurnState._fail,
    contexts.ResponseContext: TurnState._respond,
    contexts.UsageContext: TurnState._bill,
    contexts.TurnEndContext: TurnState._end,
}
