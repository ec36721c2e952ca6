"""Anthropic's Messages."""

from __future__ import annotations

import itertools

from pyobserver.events.skim import Skim
from pyobserver.streams.calls import PendingCall, qualified
from pyobserver.streams.failures import WITHOUT_ERROR
from pyobserver.streams.fold import NO_USAGE, Emit, Fold, Shape, Usage
from pyobserver.streams.shapes import Fields, count, fields, items, string, total

_TYPES = frozenset(
    {"message", "message_start", "message_delta", "message_stop"}
    | {"content_block_start", "content_block_delta", "content_block_stop"}
)
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# A model that declines before any output is billed only in these categories of refusal.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


def _shape_of(kind: str) -> Shape:
    delta = {"type": kind, _DELTA_FIELDS[kind]: str}
    return {"type": "content_block_delta", "delta": delta, "replayed": None, **WITHOUT_ERROR}


_TEXT, _THINKING, _ARGUMENTS = map(_shape_of, ("text_delta", "thinking_delta", "input_json_delta"))


class AnthropicFold(Fold):
    format = "anthropic"

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        super().__init__(emit_text, emit_thinking, emit_tokens)
        self._blocks: dict[int | None, PendingCall | None] = {}
        self._inputs: list[int | None] = [None, None, None]
        self._output: int | None = None
        self._reasoning: int | None = None
        self._output_is_final = False
        self._iterations: list[Fields] = []
        self._refusals: list[object] = []  # The category of each refusal that led to a fallback.
        self._message_id: str | None = None
        self._is_resumable = False

    @staticmethod
    def recognizes(event: Fields) -> bool:
        kind = string(event.get("type"))
        return kind in _TYPES and (kind != "message" or isinstance(event.get("content"), list))

    def _take_delta(self, kind: str, piece: object, index: object) -> None:
        if kind == "text_delta":
            self.add_text(piece)
            self.skim_text(_TEXT)
        elif kind == "thinking_delta":
            self.add_thinking(piece)
            self.skim_thinking(_THINKING)
        else:
            self._take_arguments(index if type(index) is int else None, piece)

    def take(self, event: Fields) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = fields(event.get("delta"))
            name = _DELTA_FIELDS.get(string(delta.get("type")))
            if name in ("text", "thinking") and event.get("replayed"):
                # The reply that this one resumes has shown it, so only the response holds it.
                self.note_token()
                (self.text if name == "text" else self.thinking).append(string(delta.get(name)))
            elif name:
                self._take_delta(delta["type"], delta.get(name), event.get("index"))
        elif kind == "content_block_stop":
            if event.get("incomplete") and (call := self._blocks.get(count(event.get("index")))):
                call.is_for_client = False
        elif kind == "content_block_start":
            self._take_block(count(event.get("index")), fields(event.get("content_block")))
        elif kind == "message_start":
            self._take_start(fields(event.get("message")))
        elif kind == "message_delta":
            self._output_is_final |= self._take_usage(fields(event.get("usage")))
            self.stop(string(fields(event.get("delta")).get("stop_reason")))
        elif kind == "message_stop":
            self.saw_last_event = True

    def _take_start(self, message: Fields) -> None:
        message_id = string(message.get("id"))
        if self._message_id is None:
            self._message_id = message_id
            self.take_whole(message)
        elif message_id != self._message_id:
            self.fail("the reply broke off: another message began in its place")
            self._output = self._output if self._output_is_final else None
            self.saw_last_event = True

    def take_whole(self, reply: Fields) -> None:
        self._is_resumable = reply.get("incomplete_content") is not None
        self.model = string(reply.get("model"))
        self._take_usage(fields(reply.get("usage")))
        self.stop(string(reply.get("stop_reason")))
        for index, block in enumerate(items(reply.get("content"))):
            self._take_block(index, fields(block))

    def _take_block(self, index: int | None, block: Fields) -> None:
        kind = block.get("type")
        # The tools that the server runs itself stream their input too, which goes nowhere.
        self._blocks[index] = None
        if kind == "text":
            self.add_text(block.get("text"))
        elif kind == "thinking":
            self.add_thinking(block.get("thinking"))
        elif kind == "tool_use":
            name = qualified(block.get("toolset_name"), block.get("name"))
            call = self.add_call(string(block.get("id")), name)
            call.add(block.get("input"))
            self._blocks[index] = call
        elif kind == "fallback":
            self.model = string(fields(block.get("to")).get("model")) or self.model
            self._refusals.append(fields(block.get("trigger")).get("category"))
            # Under the resumption beta, the calls of the model that declined get no result.
            if self._is_resumable:
                self.calls.clear()

    def _take_arguments(self, index: int | None, piece: object) -> None:
        if index not in self._blocks:
            self._blocks[index] = self.calls[-1] if self.calls else self.add_call("", "")
        if call := self._blocks[index]:
            call.add(piece)
        if index is not None:
            self.skim = Skim({**_ARGUMENTS, "index": index}, (call.pieces,) if call else ())

    def _take_usage(self, sent: Fields) -> bool:
        """Counts are running totals. Returns whether the output's was among them."""
        self.sent_usage = sent or self.sent_usage
        inputs = _input_counts(sent)
        # Some gateways close with zeros for what they gave at the start.
        if inputs != self._inputs and (any(inputs) or not any(self._inputs)):
            self._inputs = list(map(count, inputs, self._inputs))
        if iterations := sent.get("iterations"):
            self._iterations = [dict(fields(step)) for step in items(iterations)]
        if details := sent.get("output_tokens_details"):
            self._reasoning = count(fields(details).get("thinking_tokens"), self._reasoning)
        self._output = count(sent.get("output_tokens"), self._output)
        return sent.get("output_tokens") is not None

    def usage(self) -> Usage:
        # The output count of `message_start` says nothing about a reply that broke off later.
        is_known = self._output_is_final or self.stop_reason or self.saw_last_event
        _, cached, written = self._inputs
        output = self._output if is_known else None
        usage = Usage(total(*self._inputs), output, cached, written, self._reasoning)
        if not self._iterations:
            return usage
        # A compaction is billed, but the top-level counts leave it out.
        compactions = [step for step in self._iterations if step.get("type") == "compaction"]
        return _with_steps(usage, compactions)

    def usage_of_other_models(self) -> dict[str, Usage]:
        """The top-level counts also leave out an advisor, and each model that declined."""
        if not self._iterations:
            return {}
        advice = [step for step in self._iterations if step.get("type") == "advisor_message"]
        by_model: dict[str, Usage] = {}
        for step in (*self._billed_refusals(), *advice):
            model = string(step.get("model"))
            by_model[model] = _with_steps(by_model.get(model, NO_USAGE), [step])
        return by_model

    def _billed_refusals(self) -> list[Fields]:
        """The iterations of the models that declined before a fallback model answered."""
        last = [step for step in self._iterations if step.get("type") == "fallback_message"]
        if not last:
            return []
        answering = last[-1].get("model")
        steps = [step for step in self._iterations if step.get("type") == "message"]
        billed: list[Fields] = []
        attempts = itertools.groupby(steps, lambda step: step.get("model"))
        categories = itertools.chain(self._refusals, itertools.repeat(None))
        for (model, group), category in zip(attempts, categories, strict=False):
            attempt = list(group)
            has_output = any(step.get("output_tokens") for step in attempt)
            if model != answering and (has_output or category in _BILLED_REFUSALS):
                billed += attempt
        return billed


def _with_steps(usage: Usage, steps: list[Fields]) -> Usage:
    for step in steps:
        fresh, cached, written = _input_counts(step)
        output = count(step.get("output_tokens"))
        more = Usage(total(fresh, cached, written), output, cached, written)
        usage = Usage(*map(total, usage, more))
    return usage


def _input_counts(sent: Fields) -> list[int | None]:
    return list(map(count, map(sent.get, _INPUT_COUNTS)))
