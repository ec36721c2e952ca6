"""One model call of a framework, with its attempts, as the events that `read_sse` would give."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pyobserver import (
    AttemptResetContext,
    Cancelled,
    FallbackContext,
    ResponseContext,
    StreamContext,
    StreamFailureContext,
    ToolCall,
    ToolCallReceivedContext,
    Turn,
    describe_error,
)

CANCELLED = "cancelled"
INTERRUPTED = "interrupted"
UNFINISHED = "unfinished"


class Tokens(NamedTuple):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None

    def without_zeros(self) -> Tokens:
        """For a framework that writes 0 where the provider said nothing."""
        return Tokens(*(count or None for count in self))


@dataclass
class Reply:
    text: str = ""
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    stop_reason: str | None = None
    model: str = ""
    tokens: Tokens = Tokens()  # noqa: RUF009
    cost: float | None = None
    provider: str | None = None


def is_cancellation(error: object) -> bool:
    # A program that has not loaded asyncio has no task to cancel, so we need not load it.
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", GeneratorExit)
    return isinstance(error, (cancelled, GeneratorExit))


def ms_between(began: float, ended: float) -> float:
    return round((ended - began) * 1000, 3)


class ModelCall:
    """`retry_key` is whatever tells, by `==`, that a later call tries this one again."""

    def __init__(self, turn: Turn, model: str, retry_key: object) -> None:
        self.turn = turn
        self.model = model
        self.retry_key = retry_key
        self.provider: str | None = None
        self.attempt = 1
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self.is_running = True
        self.error: str | None = None
        self.stop_reason: str | None = None
        self._began = time.perf_counter()
        self._first_token_at: float | None = None
        self._text: list[str] = []
        self._thinking: list[str] = []

    def note_token(self) -> None:
        self._first_token_at = self._first_token_at or time.perf_counter()

    def text(self, delta: str) -> None:
        if delta and self.is_running:
            self.note_token()
            self._text.append(delta)
            self.turn.text(delta)

    def thinking(self, delta: str) -> None:
        if delta and self.is_running:
            self.note_token()
            self._thinking.append(delta)
            self.turn.thinking(delta)

    def try_again(self, model: str = "") -> None:
        turn, previous, reason = self.turn, self.model, self.error or ""
        self.attempt += 1
        self.model = model or previous
        self._begin_attempt()
        turn.emit(AttemptResetContext(turn.index, attempt=self.attempt))
        if self.model != previous:
            turn.emit(FallbackContext(previous, self.model, reason=reason, turn=turn.index))

    def succeed(self, reply: Reply) -> None:
        self.is_running = False
        first = self._first_token_at
        self.turn.emit(
            StreamContext(
                self.turn.index,
                model=reply.model or self.model,
                duration_ms=ms_between(self._began, time.perf_counter()),
                first_token_ms=ms_between(self._began, first) if first else None,
            )
        )
        self._emit_reply(reply)

    def fail(self, error: BaseException | str, partial: Reply | None = None) -> None:
        self.is_running = False
        why = error if isinstance(error, str) else describe_error(error)
        if is_cancellation(error):
            self.stop_reason = CANCELLED
            why = f"{type(error).__name__}: the reader was cancelled"
        elif isinstance(error, Cancelled) and self.turn.run.cancel_token.cancelled:
            self.stop_reason, why = CANCELLED, f"Cancelled: {error}"
        else:
            self.error = why
        partial = partial or Reply()
        model = partial.model or self.model
        self.turn.emit(StreamFailureContext(self.turn.index, why, model=model))
        text = "".join(self._text) or partial.text
        thinking = "".join(self._thinking) or partial.thinking
        reason = self.stop_reason or "error"
        self._emit_reply(
            replace(partial, text=text, thinking=thinking, tool_calls=(), stop_reason=reason)
        )

    def _emit_reply(self, reply: Reply) -> None:
        turn, model = self.turn, reply.model or self.model
        turn.emit(
            ResponseContext(
                turn.index,
                reply.text,
                thinking=reply.thinking,
                tool_calls=tuple(reply.tool_calls),
                stop_reason=reply.stop_reason,
                model=model,
            )
        )
        for call in reply.tool_calls:
            turn.emit(
                ToolCallReceivedContext(turn.index, call.call_id, call.name, input=call.input)
            )
        if reply.tokens != Tokens() or reply.cost is not None:
            provider = reply.provider or self.provider
            turn.usage(**reply.tokens._asdict(), model=model, cost=reply.cost, provider=provider)
