"""What the wire formats have in common: the reply as far as it has come."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from pyobserver.events.skim import Skim
from pyobserver.events.stop_reasons import is_failure
from pyobserver.streams.calls import PendingCall
from pyobserver.streams.shapes import Fields, count, fields, string
from pyobserver.streams.tokens import Tokens

Emit = Callable[..., object]  # It takes a delta, and the one for tokens also takes those.
Shape = dict[str, Any]  # `events/skim.py` says what one may hold.
NO_SKIM = Skim({}, ())


class Usage(NamedTuple):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


NO_USAGE = Usage()


def ignore(delta: str, tokens: Tokens | None = None) -> None:
    pass


class Fold:
    """Takes the events of one reply, passes its deltas on at once, and keeps the rest.

    Most events only carry on the delta before them. So a `take` that finds a delta sets `skim` to
    take more of the same, which costs a tenth as much. It lasts until an event does not fit it.
    """

    format: ClassVar[str]
    # Whether an error event is followed by a last event, which may hold the usage.
    goes_on_after_error = False
    # Whether the usage always comes, and only after the finish reason.
    ends_with_usage: ClassVar[bool] = False
    job_id = ""
    model = ""
    provider: str | None = None  # It is set if the reply itself shows it.
    stop_reason = ""
    failing_reason = ""  # No later finish reason undoes it.
    error = ""
    is_pending = False  # It is set for a whole reply that is not there yet.
    saw_last_event = False
    first_token_at: float | None = None
    # The tokens of the current chunk wait here, and go out with its first text.
    _tokens: Tokens | None = None

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        self._emit_text = emit_text
        self._emit_thinking = emit_thinking
        self._emit_tokens = emit_tokens
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.calls: list[PendingCall] = []
        self.answered: set[str] = set()  # The ids of calls whose result is in the reply too.
        self.sent_usage: Fields = {}  # It may also hold a cost.
        self.skim = NO_SKIM

    @staticmethod
    def recognizes(event: Fields) -> bool:
        """Whether only this format has such an event, or such a whole reply."""
        raise NotImplementedError

    def mute(self) -> None:
        self._emit_text = self._emit_thinking = self._emit_tokens = ignore
        self.skim = NO_SKIM

    def take(self, event: Fields) -> None:
        """Take one event. Keep its usage before its finish reason, as Ctrl-C may come between."""
        raise NotImplementedError

    def skim_text(self, shape: Shape, *other_lists: list[str]) -> None:
        if self.text:  # The first piece is left to `take`, which notes its time.
            self.skim = Skim(shape, (self.text, *other_lists), self._emit_text)

    def skim_thinking(self, shape: Shape, *other_lists: list[str]) -> None:
        if self.thinking:
            self.skim = Skim(shape, (self.thinking, *other_lists), self._emit_thinking)

    def take_whole(self, reply: Fields) -> None:
        """Take a reply that was not streamed."""
        self.take(reply)

    def usage(self) -> Usage:
        raise NotImplementedError

    def usage_of_other_models(self) -> dict[str, Usage]:
        """What the call is billed for beyond `usage`, by model."""
        return {}

    def fail(self, message: str) -> None:
        """The first error stands, since it is the cause of any that follow."""
        self.error = self.error or message

    def stop(self, reason: str) -> None:
        if reason:
            self.judge(reason)
            self.stop_reason = reason

    def judge(self, reason: object) -> None:
        """Take a finish reason that may fail the reply, without making it the `stop_reason`."""
        if not self.failing_reason and is_failure(reason):
            self.failing_reason = string(reason)

    def tool_calls(self) -> list[PendingCall]:
        return self.calls

    def count_pieces(self) -> int:
        of_calls = sum(1 + len(call.pieces) for call in self.calls)
        return len(self.text) + len(self.thinking) + of_calls

    def add_text(self, delta: object) -> None:
        if delta and (type(delta) is str or (delta := string(delta))):
            if not self.text:
                self.note_token()
            self.text.append(delta)
            if self._tokens is None:
                self._emit_text(delta)
            else:
                self.pass_tokens(delta)

    def pass_tokens(self, delta: str = "") -> None:
        """Emit the waiting tokens. Those of reasoning or of a tool call go in an empty delta."""
        tokens, self._tokens = self._tokens, None
        if tokens is not None:
            self._emit_tokens(delta, tokens)

    def add_thinking(self, delta: object) -> None:
        if delta and (type(delta) is str or (delta := string(delta))):
            if not self.thinking:
                self.note_token()
            self.thinking.append(delta)
            self._emit_thinking(delta)

    def add_call(self, call_id: str, name: str) -> PendingCall:
        self.note_token()
        self.calls.append(PendingCall(call_id, name))
        return self.calls[-1]

    def note_token(self) -> None:
        if self.first_token_at is None:
            self.first_token_at = time.perf_counter()


def openai_usage(sent: Fields, model: str) -> Usage:
    """The counts of either OpenAI format, under the names that its providers use."""
    get = sent.get
    of_input = fields(get("prompt_tokens_details") or get("input_tokens_details"))
    of_output = fields(get("completion_tokens_details") or get("output_tokens_details"))
    input_tokens = count(get("prompt_tokens"), get("input_tokens"))
    output_tokens = count(get("completion_tokens"), get("output_tokens"))
    reasoning = count(of_output.get("reasoning_tokens"), get("reasoning_tokens"))
    if input_tokens is not None and output_tokens is not None:
        left_out = (count(get("total_tokens")) or 0) - input_tokens - output_tokens
        # Gemini counts its thoughts only in the total. Another model's remainder may be audio.
        if left_out > 0 and not reasoning and "gemini" in model.lower():
            reasoning = left_out
        if reasoning == left_out:
            output_tokens += left_out
    cached = count(
        of_input.get("cached_tokens"),
        get("prompt_cache_hit_tokens"),  # DeepSeek
        get("cached_tokens"),  # Moonshot, Together
        get("num_cached_tokens"),  # Mistral
        get("cache_read_input_tokens"),  # gateways to Anthropic
    )
    written = count(
        of_input.get("cache_write_tokens"),
        of_input.get("cache_creation_tokens"),  # LiteLLM
        get("cache_creation_input_tokens"),
    )
    return Usage(input_tokens, output_tokens, cached, written, reasoning)
