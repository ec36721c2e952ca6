"""Anthropic's Messages."""

from __future__ import annotations

from pyobserver.streams.calls import PendingCall
from pyobserver.streams.fold import Emit, Fold, Usage
from pyobserver.streams.shapes import Fields, count, fields, items, string, total

_TYPES = frozenset(
    {"message", "message_start", "message_delta", "message_stop"}
    | {"content_block_start", "content_block_delta", "content_block_stop"}
)
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class AnthropicFold(Fold):
    format = "anthropic"

    def __init__(self, emit_text: Emit, emit_thinking: Emit) -> None:
        super().__init__(emit_text, emit_thinking)
        self._blocks: dict[int | None, PendingCall | None] = {}
        self._inputs: list[int | None] = [None, None, None]
        self._output: int | None = None
        self._reasoning: int | None = None
        self._output_is_final = False

    @staticmethod
    def recognizes(event: Fields) -> bool:
        kind = string(event.get("type"))
        return kind in _TYPES and (kind != "message" or isinstance(event.get("content"), list))

    def take(self, event: Fields) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = fields(event.get("delta"))
            kind = delta.get("type")
            if kind == "text_delta":
                self.add_text(delta.get("text"))
            elif kind == "thinking_delta":
                self.add_thinking(delta.get("thinking"))
            elif kind == "input_json_delta":
                self._take_arguments(count(event.get("index")), delta.get("partial_json"))
        elif kind == "content_block_start":
            self._take_block(count(event.get("index")), fields(event.get("content_block")))
        elif kind == "message_start":
            self.take_whole(fields(event.get("message")))
        elif kind == "message_delta":
            reason = fields(event.get("delta")).get("stop_reason")
            self.stop_reason = string(reason) or self.stop_reason
            self._output_is_final |= self._take_usage(fields(event.get("usage")))
        elif kind == "message_stop":
            self.saw_last_event = True

    def take_whole(self, reply: Fields) -> None:
        self.model = string(reply.get("model"))
        self.stop_reason = string(reply.get("stop_reason"))
        self._take_usage(fields(reply.get("usage")))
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
            call = self.add_call(string(block.get("id")), string(block.get("name")))
            call.add(block.get("input"))
            self._blocks[index] = call
        elif kind == "fallback":
            self.model = string(fields(block.get("to")).get("model")) or self.model

    def _take_arguments(self, index: int | None, piece: object) -> None:
        if index not in self._blocks:
            self._blocks[index] = self.calls[-1] if self.calls else self.add_call("", "")
        if call := self._blocks[index]:
            call.add(piece)

    def _take_usage(self, sent: Fields) -> bool:
        """Counts are running totals. Returns whether the output's was among them."""
        inputs = [count(sent.get(name)) for name in _INPUT_COUNTS]
        # Some gateways close with zeros for what they gave at the start.
        if any(inputs) or not any(self._inputs):
            self._inputs = [count(*pair) for pair in zip(inputs, self._inputs, strict=True)]
        details = fields(sent.get("output_tokens_details"))
        self._reasoning = count(details.get("thinking_tokens"), self._reasoning)
        self._output = count(sent.get("output_tokens"), self._output)
        return sent.get("output_tokens") is not None

    def usage(self) -> Usage:
        # The output count of `message_start` says nothing about a reply that broke off later.
        is_known = self._output_is_final or self.stop_reason or self.saw_last_event
        _, cached, written = self._inputs
        output = self._output if is_known else None
        return Usage(total(*self._inputs), output, cached, written, self._reasoning)
