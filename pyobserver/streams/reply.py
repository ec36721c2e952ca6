"""One reply of a model: its format is found, its events are folded, and its end is told once."""

from __future__ import annotations

import dataclasses
import time
from functools import partial
from typing import Any, NamedTuple

from pyobserver.events import contexts
from pyobserver.events.contexts import LoopEvent, ResponseContext, UsageContext
from pyobserver.events.values import ToolCall, describe_error
from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import CANCELLED, Turn, is_cancellation
from pyobserver.host.steps import Step, once, together
from pyobserver.streams.anthropic import AnthropicFold
from pyobserver.streams.billing import provider_of_usage, reported_cost
from pyobserver.streams.blame import forgive, passing_errors
from pyobserver.streams.fold import NO_USAGE, Emit, Fold, Usage, ignore
from pyobserver.streams.gemini import GeminiFold
from pyobserver.streams.openai.chat import ChatFold
from pyobserver.streams.openai.responses import ResponsesFold
from pyobserver.streams.shapes import Fields, error_message, fields, joined
from pyobserver.streams.tokens import Tokens, lose

FOLDS = {fold.format: fold for fold in (ChatFold, ResponsesFold, AnthropicFold, GeminiFold)}
BROKE_OFF = "the reply broke off before its finish reason"
_ERROR_TYPES = ("error", "response.error")


class StreamError(Exception):
    """A reply reported an error, broke off, or was no model's. `response` holds what came."""

    def __init__(self, message: str, response: ResponseContext | None = None) -> None:
        super().__init__(message)
        self.response = ResponseContext(0, "") if response is None else response


class _Undetected(Fold):
    """Stands in until an event shows the format."""

    def usage(self) -> Usage:
        return NO_USAGE


class Ending(NamedTuple):
    response: ResponseContext
    usage: UsageContext | None
    failure: str | None
    was_cancelled: bool
    tell: Step  # emits those of its events that are not out yet


class Reply:
    """Its end is first prepared and then told from C, so an exception finds it not begun or whole.

    Whoever is interrupted while ending it ends it again.
    """

    def __init__(
        self,
        turn: Turn,
        format: str | None = None,
        provider: str | None = None,
        *,
        streamed: bool = True,
    ) -> None:
        if not isinstance(turn, Turn):
            raise TypeError(f"turn must be a handle from run.turn(), not {type(turn).__name__}")
        if format is not None and format not in FOLDS:
            raise ValueError(f"format must be None or one of {', '.join(FOLDS)}, not {format!r}")
        if provider is not None and not isinstance(provider, str):
            raise TypeError(f"provider must be None or an id such as 'openai', not {provider!r}")
        self.turn = turn
        self.provider = provider
        self.sdk_cost: float | None = None  # used if the provider reports none
        self._wanted_format = format
        self._streamed = streamed
        self._began = time.perf_counter()
        self._endings: list[Ending] = []  # appending is atomic, and only the first counts
        self._usage_tellers: list[Step] = []
        self._first_stranger = ""
        self.fold: Fold = _Undetected(ignore, ignore, ignore)
        self.is_detected = False
        set_default_outcome(turn, None, None)

    @property
    def ending(self) -> Ending | None:
        return self._endings[0] if self._endings else None

    @property
    def is_complete(self) -> bool:
        return bool(self.fold.stop_reason) or self.fold.saw_last_event

    def take(self, item: object) -> bool:
        """Fold one event, parsed or an SDK's. Returns whether nothing more can follow it."""
        try:
            return self._take(item)
        except Exception as error:
            forgive(error)
            return False

    def _take(self, item: object) -> bool:
        event = item if type(item) is dict else fields(item)
        if self.is_detected or self._detect(event, item):
            if self._streamed:
                self.fold.take(event)
            else:
                self.fold.take_whole(event)
        fold = self.fold
        if error := event.get("error"):
            fold.error = error_message(error)
        elif event.get("type") in _ERROR_TYPES or event.get("object") == "error":
            fold.error = error_message(event)
        return fold.saw_last_event or fold.error != ""

    def _detect(self, event: Fields, item: object) -> bool:
        for found in FOLDS.values():
            if found.recognizes(event):
                break
        else:
            self._first_stranger = self._first_stranger or _describe(event, item)
            return False
        if self._wanted_format not in (None, found.format):
            self.fail(
                f"expected the format {self._wanted_format}, but it looks like {found.format}"
            )
        else:
            turn, is_heard = self.turn, self._streamed and not self._endings
            emitters: list[Emit] = [turn.text, turn.thinking, partial(_emit_tokens, turn)]
            if not is_heard:
                emitters = [ignore, ignore, ignore if self._streamed else _lose_tokens]
            if turn.run.host._raise_errors:
                emitters = list(map(passing_errors, emitters))
            self.fold = found(*emitters)
            self.is_detected = True
        return self.is_detected

    def fail(self, message: str) -> None:
        self.fold.error = self.fold.error or message

    def end(self) -> None:
        """The source has nothing more."""
        if self.is_complete:
            self._end(None, "error")
        elif self.is_detected or not self._first_stranger:
            self._end(f"StreamError: {BROKE_OFF}", "error")
        else:
            what = "stream: it has events" if self._streamed else "reply: it is"
            self._end(
                f"StreamError: not a model {what} of no known format, {self._first_stranger}",
                "error",
            )

    def interrupt(self, error: BaseException) -> None:
        """The source raised."""
        if is_cancellation(error) or isinstance(error, KeyboardInterrupt):
            self.cancel(f"{type(error).__name__}: the reader was stopped before the reply ended")
        elif isinstance(error, ToolCancelled) and self.turn.run.cancel_token.cancelled:
            self.cancel(f"Cancelled: {error}")
        else:
            self._end(None if self.is_complete else describe_error(error), "error")

    def cancel(self, why: str = "Cancelled: the reader left before the reply ended") -> None:
        self._end(None if self.is_complete else why, CANCELLED)

    def result(self) -> ResponseContext:
        """The response of a reply that has ended well."""
        response, _, failure, _, _ = self._endings[0]
        if failure is not None:
            raise StreamError(failure.removeprefix("StreamError: "), response)
        return response

    def tell_late_usage(self) -> None:
        """Report what was used beyond the `usage` of its end, if it was read on after that."""
        if not self._usage_tellers and (usage := _beyond(self._usage(), self._endings[0].usage)):
            self._usage_tellers.append(once(self.turn.run.host.emit, usage))
        if self._usage_tellers:
            self._usage_tellers[0]()

    def _end(self, failure: str | None, reason_if_failed: str) -> None:
        if not self._endings:
            self._endings.append(self._prepare_ending(failure, reason_if_failed))
        self._endings[0].tell()

    def _prepare_ending(self, failure: str | None, reason_if_failed: str) -> Ending:
        fold, turn = self.fold, self.turn
        if fold.error:
            failure = f"StreamError: {fold.error}"
            reason_if_failed = CANCELLED if fold.stop_reason == CANCELLED else "error"
        response = ResponseContext(
            turn.index,
            joined(fold.text),
            thinking=joined(fold.thinking),
            tool_calls=self._tool_calls(),
            stop_reason=reason_if_failed if failure else fold.stop_reason or None,
            model=fold.model,
            run_id=turn.run.id,
        )
        events = self._events_of(response, failure)
        if usage := self._usage():
            events.append(usage)
        # Straight to the host: `Turn.emit` would copy each context to fill in its run.
        emit = turn.run.host.emit
        tell = together([once(emit, event) for event in events])
        was_cancelled = failure is not None and reason_if_failed == CANCELLED
        return Ending(response, usage, failure, was_cancelled, tell)

    def _tool_calls(self) -> tuple[ToolCall, ...]:
        calls: list[ToolCall] = []
        last_with_id: dict[str, ToolCall] = {}
        for pending in self.fold.tool_calls():
            call = pending.finish()
            # Some servers send a call a second time, under another index.
            if last_with_id.get(call.call_id) != call:
                calls.append(call)
            last_with_id[call.call_id] = call
        return tuple(calls)

    def _events_of(self, response: ResponseContext, failure: str | None) -> list[LoopEvent]:
        index, run_id, model = response.turn, response.run_id, response.model
        if failure is not None:
            failed = contexts.StreamFailureContext(index, failure, model=model, run_id=run_id)
            return [failed, response]
        success = contexts.StreamContext(
            index,
            model=model,
            duration_ms=self._ms_until(time.perf_counter()),
            first_token_ms=self._ms_until(self.fold.first_token_at),
            run_id=run_id,
        )
        calls = [
            contexts.ToolCallReceivedContext(
                index, call.call_id, call.name, input=call.input, run_id=run_id
            )
            for call in response.tool_calls
        ]
        return [success, response, *calls]

    def _usage(self) -> UsageContext | None:
        fold = self.fold
        try:
            usage, cost = fold.usage(), reported_cost(fold.sent_usage)
            provider = self.provider or fold.provider or provider_of_usage(fold.sent_usage)
        except Exception as error:  # the usage is still the user's object
            forgive(error)
            return None
        if usage == NO_USAGE and cost is None:
            return None
        return UsageContext(
            self.turn.index,
            usage.input_tokens,
            usage.output_tokens,
            cached_input_tokens=usage.cached_input_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            model=fold.model,
            cost=self.sdk_cost if cost is None else cost,
            provider=provider,
            run_id=self.turn.run.id,
        )

    def _ms_until(self, moment: float | None) -> float | None:
        if moment is None or not self._streamed:
            return None
        return round((moment - self._began) * 1e6) / 1000  # round(x, 3) goes through text


def _emit_tokens(turn: Turn, delta: str, tokens: Tokens) -> None:
    ids, logprobs = tokens
    if len(ids) == 1:
        turn.token(delta, ids[0], logprobs[0] if logprobs else None)
        return
    turn.run.host.text_batch(
        [turn],
        [delta],
        token_ids=ids or None,
        logprobs=logprobs or None,
        counts=[len(ids or logprobs)],
    )


def _lose_tokens(delta: str, tokens: Tokens) -> None:
    if tokens.ids:
        lose("the token ids", "only deltas carry them, and it was not streamed")


def set_default_outcome(turn: Turn, error: str | None, stop_reason: str | None) -> None:
    """How the turn ends if whoever ends it gives neither an error nor a reason."""
    turn._set_default_outcome(error, stop_reason)


def _beyond(whole: UsageContext | None, told: UsageContext | None) -> UsageContext | None:
    if whole is None or told is None:
        return whole
    rest: dict[str, Any] = {}
    for name in (*Usage._fields, "cost"):
        amount = getattr(whole, name)
        rest[name] = amount and max(amount - (getattr(told, name) or 0), 0)
    return dataclasses.replace(whole, **rest) if any(rest.values()) else None


def _describe(event: Fields, item: object) -> str:
    if event:
        return "with the fields " + ", ".join(repr(name)[:40] for name in list(event)[:8])
    return f"of the type {type(item).__name__}"
