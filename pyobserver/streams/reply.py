"""One reply of a model: its format is found, its events are folded, and its end is told once."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pyobserver._log import Throttle
from pyobserver.events import contexts
from pyobserver.events.contexts import LoopEvent, ResponseContext, UsageContext
from pyobserver.events.values import ToolCall, describe_error
from pyobserver.host.cancellation import ToolCancelled
from pyobserver.host.handles import CANCELLED, Turn, is_cancellation
from pyobserver.host.steps import Step, once, together
from pyobserver.streams.anthropic import AnthropicFold
from pyobserver.streams.bedrock.converse import ConverseFold
from pyobserver.streams.billing import provider_of_usage, reported_cost
from pyobserver.streams.blame import forgive, passing_errors
from pyobserver.streams.failures import error_in, event_behind, stopped_with
from pyobserver.streams.fold import NO_SKIM, NO_USAGE, Emit, Fold, Usage, ignore
from pyobserver.streams.google.generate_content import GeminiFold
from pyobserver.streams.google.interactions import InteractionsFold
from pyobserver.streams.jobs import BackgroundJob, beyond
from pyobserver.streams.openai.chat import ChatFold
from pyobserver.streams.openai.responses import ResponsesFold
from pyobserver.streams.shapes import Fields, fields, joined
from pyobserver.streams.tokens import Tokens, lose

FOLDS = {
    fold.format: fold
    for fold in (ChatFold, ResponsesFold, AnthropicFold, GeminiFold, InteractionsFold, ConverseFold)
}
QUEUED = "queued"
BROKE_OFF = "StreamError: the reply broke off before its finish reason"
NOT_A_MODEL = "not a model"  # Every message about input of no known format begins so.
_throttle = Throttle()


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
    usages: list[UsageContext]
    failure: str | None
    was_cancelled: bool
    tell: Step  # It emits those of the closing events that are not out yet.


class Reply:
    """Folds the events of one reply, and emits its closing events exactly once.

    Those are first prepared and then emitted in one C call, so Ctrl-C cannot land between two of
    them. A caller that is interrupted while it ends the reply may safely end it again.
    """

    announces_calls = True
    sdk_cost: float | None = None  # It is used if the provider reports none.
    _first_stranger = ""

    def __init__(
        self,
        turn: Turn,
        format: str | None = None,
        provider: str | None = None,
        *,
        model: str = "",
        sent_at: float | None = None,
        streamed: bool = True,
        job: BackgroundJob | None = None,
    ) -> None:
        if not isinstance(turn, Turn):
            raise TypeError(f"turn must be a handle from run.turn(), not {type(turn).__name__}")
        if format is not None and format not in FOLDS:
            raise ValueError(f"format must be None or one of {', '.join(FOLDS)}, not {format!r}")
        if provider is not None and not isinstance(provider, str):
            raise TypeError(f"provider must be None or an id such as 'openai', not {provider!r}")
        if not isinstance(model, str):
            raise TypeError(f"model must be a string, not {type(model).__name__}")
        if job is not None and not isinstance(job, BackgroundJob):
            raise TypeError(f"job must be None or a BackgroundJob, not {type(job).__name__}")
        now = time.perf_counter()
        if sent_at is not None and not -math.inf < sent_at <= now:
            raise ValueError(f"sent_at must be an earlier time.perf_counter(), not {sent_at!r}")
        self.turn = turn
        self._job = job
        self.asked_model = model  # It is used if the reply names none.
        self.provider = provider
        self._wanted_format = format
        self._streamed = streamed
        self._began = now if sent_at is None else float(sent_at)
        self._began_at_request = sent_at is not None
        self._endings: list[Ending] = []  # Two threads may append, and the first one counts.
        self._usage_tellers: list[Step] = []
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
            self.fold.skim = NO_SKIM
            event = fields(item)
            if self.is_detected or self._detect(event, item):
                if self._streamed:
                    self.fold.take(event)
                else:
                    self.fold.take_whole(event)
            fold = self.fold
            if error := error_in(event):
                fold.error = error
                return fold.saw_last_event or not fold.goes_on_after_error
        except Exception as fault:
            forgive(fault)
            return False
        # A failure in a finish reason does not end the reading, since the usage follows it.
        return fold.saw_last_event or (not self.is_detected and fold.error != "")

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
        self.fold.fail(message)

    def take_done(self) -> None:
        """`[DONE]` completes a Chat Completions stream, even one without a finish reason."""
        self.fold.saw_last_event |= isinstance(self.fold, ChatFold)

    def end(self) -> None:
        """The source has nothing more."""
        if self.is_complete:
            self._end(None, "error")
        elif self.is_detected or not self._first_stranger:
            self._end(BROKE_OFF, "error")
        else:
            what = "stream: it has events" if self._streamed else "reply: it is"
            self._end(
                f"StreamError: {NOT_A_MODEL} {what} of no known format, {self._first_stranger}",
                "error",
            )

    def interrupt(self, error: BaseException) -> None:
        """The source raised."""
        if is_cancellation(error) or isinstance(error, KeyboardInterrupt):
            self.cancel(f"{type(error).__name__}: the reader was stopped before the reply ended")
        elif isinstance(error, ToolCancelled) and self.turn.run.cancel_token.cancelled:
            self.cancel(f"Cancelled: {error}")
        elif not self._endings and (event := event_behind(error)) is not None:
            # The provider's own report outranks a finish reason. A dropped connection does not.
            self.take({name: value for name, value in event.items() if name != "error"})
            self.fold.error = ""
            self._end(describe_error(error), "error")
        else:
            self._end(None if self.is_complete else describe_error(error), "error")

    def cancel(self, why: str = "Cancelled: the reader left before the reply ended") -> None:
        self._end(None if self.is_complete else why, CANCELLED)

    def leave_pending(self) -> ResponseContext:
        """End a whole reply that is still queued. Its usage will be in the finished one."""
        status = self.fold.stop_reason
        response = self._response(status)
        if self._job is not None:
            set_default_outcome(self.turn, None, QUEUED)
            self._job._untold(self.fold, [])
            return response
        failure = f"the reply is not there yet: its status is {status!r}"
        set_default_outcome(self.turn, failure, QUEUED)
        tell = self._teller(self._events_of(response, failure))
        self._endings.append(Ending(response, [], failure, False, tell))
        tell()
        return response

    def result(self) -> ResponseContext:
        """The response of a reply that has ended well."""
        response, _, failure, _, _ = self._endings[0]
        if failure is not None:
            raise StreamError(failure.removeprefix("StreamError: "), response)
        return response

    def tell_late_usage(self) -> None:
        """Report what was used beyond the `usage` of its end, if it was read on after that."""
        if not self._usage_tellers:
            usages = self._usages()
            if self._job is None:
                late = beyond(usages, self._endings[0].usages)
            else:
                late = self._job._untold(self.fold, usages)
            self._usage_tellers.append(self._teller(late))
        self._usage_tellers[0]()

    def _end(self, failure: str | None, reason_if_failed: str) -> None:
        if not self._endings:
            self._endings.append(self._prepare_ending(failure, reason_if_failed))
        self._endings[0].tell()

    def _prepare_ending(self, failure: str | None, reason_if_failed: str) -> Ending:
        fold = self.fold
        if failure is None and fold.failing_reason:
            fold.fail(stopped_with(fold.failing_reason))
        if fold.error:
            failure = f"StreamError: {fold.error}"
            reason_if_failed = CANCELLED if fold.stop_reason == CANCELLED else "error"
        response = self._response(reason_if_failed if failure else fold.stop_reason or None)
        usages = self._usages()
        if fold.ends_with_usage and not (usages or failure) and self._streamed:
            message = "a %s stream ended before its usage, so its tokens are not counted"
            _throttle.warning("usage", message, fold.format)
        if self._job is not None:
            usages = self._job._untold(fold, usages)
        tell = self._teller([*self._events_of(response, failure), *usages])
        was_cancelled = failure is not None and reason_if_failed == CANCELLED
        return Ending(response, usages, failure, was_cancelled, tell)

    def _teller(self, events: Sequence[LoopEvent]) -> Step:
        """A step that emits those of the events that are not out yet. It runs no Python of ours."""
        # We emit to the host, since `Turn.emit` would copy each context to fill in its run.
        emit = self.turn.run.host.emit
        return together([once(emit, event) for event in events])

    def _response(self, stop_reason: str | None) -> ResponseContext:
        fold, turn = self.fold, self.turn
        return ResponseContext(
            turn.index,
            joined(fold.text),
            thinking=joined(fold.thinking),
            tool_calls=self._tool_calls() if fold.calls else (),
            stop_reason=stop_reason,
            model=fold.model or self.asked_model,
            run_id=turn.run.id,
        )

    def _tool_calls(self) -> tuple[ToolCall, ...]:
        calls: list[ToolCall] = []
        last_with_id: dict[str, ToolCall] = {}
        for pending in self.fold.tool_calls():
            call = pending.finish()
            if not pending.is_for_client or call.call_id in self.fold.answered:
                continue
            # Some servers send a call a second time, under another index.
            if last_with_id.get(call.call_id) != call:
                calls.append(call)
            last_with_id[call.call_id] = call
        return tuple(calls)

    def _events_of(self, response: ResponseContext, failure: str | None) -> list[LoopEvent]:
        index, run_id, model = response.turn, response.run_id, response.model
        duration_ms = self._ms_until(time.perf_counter())
        since_sent_ms = duration_ms if self._began_at_request else None
        if failure is not None:
            failed = contexts.StreamFailureContext(
                index, failure, model=model, since_sent_ms=since_sent_ms, run_id=run_id
            )
            return [failed, response]
        success = contexts.StreamContext(
            index,
            model=model,
            duration_ms=duration_ms,
            first_token_ms=self._ms_until(self.fold.first_token_at),
            since_sent_ms=since_sent_ms,
            run_id=run_id,
        )
        if not (response.tool_calls and self.announces_calls):
            return [success, response]
        calls = [
            contexts.ToolCallReceivedContext(
                index, call.call_id, call.name, input=call.input, run_id=run_id
            )
            for call in response.tool_calls
        ]
        return [success, response, *calls]

    def _usages(self) -> list[UsageContext]:
        """The usage of the model that answered, and then that of any other which is billed."""
        fold = self.fold
        try:
            usage, cost = fold.usage(), reported_cost(fold.sent_usage)
            others = fold.usage_of_other_models()
            provider = self.provider or fold.provider or provider_of_usage(fold.sent_usage)
        except Exception as error:  # The usage is still the user's object, and may raise.
            forgive(error)
            return []
        if usage == NO_USAGE and cost is None:
            return []
        cost = self.sdk_cost if cost is None else cost
        usages = [self._bill(fold.model or self.asked_model, usage, cost, provider)]
        for model, used in others.items():
            # A reported cost is that of the whole call, so the other models must add nothing to it.
            usages.append(self._bill(model, used, None if cost is None else 0.0, provider))
        return usages

    def _bill(
        self, model: str, used: Usage, cost: float | None, provider: str | None
    ) -> UsageContext:
        return UsageContext(
            self.turn.index,
            used.input_tokens,
            used.output_tokens,
            cached_input_tokens=used.cached_input_tokens,
            cache_write_tokens=used.cache_write_tokens,
            reasoning_tokens=used.reasoning_tokens,
            model=model,
            cost=cost,
            provider=provider,
            run_id=self.turn.run.id,
        )

    def _ms_until(self, moment: float | None) -> float | None:
        if moment is None or not self._streamed:
            return None
        return round((moment - self._began) * 1e6) / 1000  # `round(x, 3)` is much slower.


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


def _describe(event: Fields, item: object) -> str:
    if event:
        return "with the fields " + ", ".join(repr(name)[:40] for name in list(event)[:8])
    return f"of the type {type(item).__name__}"
