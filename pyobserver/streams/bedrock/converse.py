"""Bedrock's Converse, as boto3 gives it: each event is a dict whose one key is its type."""

from __future__ import annotations

from pyobserver.events.skim import Skim
from pyobserver.streams.calls import PendingCall
from pyobserver.streams.fold import Emit, Fold, Usage
from pyobserver.streams.shapes import Fields, count, error_message, fields, items, string, total

_EVENTS = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop"}
    | {"internalServerException", "modelStreamErrorException", "validationException"}
    | {"throttlingException", "serviceUnavailableException"}
)
_CONTENT_FIELDS = {"contentBlockDelta": "delta", "contentBlockStart": "start"}
_TEXT = {"contentBlockDelta": {"delta": {"text": str}}}
_THINKING = {"contentBlockDelta": {"delta": {"reasoningContent": {"text": str}}}}


class ConverseFold(Fold):
    """No event counts as the last, since the usage and even an exception follow `messageStop`."""

    format = "bedrock-converse"
    ends_with_usage = True

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        super().__init__(emit_text, emit_thinking, emit_tokens)
        self.provider = "aws"
        self._blocks: dict[int | None, PendingCall] = {}

    @staticmethod
    def recognizes(event: Fields) -> bool:
        return not _EVENTS.isdisjoint(event) or ("stopReason" in event and "output" in event)

    def take(self, event: Fields) -> None:
        for kind, sent in event.items():
            body = fields(sent)
            if name := _CONTENT_FIELDS.get(kind):
                self._take_content(count(body.get("contentBlockIndex")), fields(body.get(name)))
            elif kind == "messageStop":
                self.stop(string(body.get("stopReason")))
            elif kind == "metadata":
                self._take_metadata(body)
            elif string(kind).endswith("Exception"):
                message = body.get("message") or body.get("originalMessage")
                self.fail(error_message({"message": message, "type": kind}))

    def take_whole(self, reply: Fields) -> None:
        self._take_metadata(reply)
        message = fields(fields(reply.get("output")).get("message"))
        for index, block in enumerate(items(message.get("content"))):
            self._take_content(index, fields(block))
        self.stop(string(reply.get("stopReason")))

    def _take_content(self, index: int | None, content: Fields) -> None:
        """Take a whole block, its start or a delta, which all use the same names."""
        if text := content.get("text"):
            self.add_text(text)
            self.skim_text(_TEXT)
        if reasoning := fields(content.get("reasoningContent")):
            self.add_thinking(fields(reasoning.get("reasoningText") or reasoning).get("text"))
            self.skim_thinking(_THINKING)
        # A whole reply moves the text that cites a source in here.
        if citing := content.get("citationsContent"):
            for cited in items(fields(citing).get("content")):
                self.add_text(fields(cited).get("text"))
        if use := fields(content.get("toolUse")):
            if use.get("name") or index not in self._blocks:
                call = self.add_call(string(use.get("toolUseId")), string(use.get("name")))
                call.is_for_client = use.get("type") != "server_tool_use"
                self._blocks[index] = call
            self._blocks[index].add(use.get("input"))
            if index is not None:
                more = {"contentBlockIndex": index, "delta": {"toolUse": {"input": str}}}
                self.skim = Skim({"contentBlockDelta": more}, (self._blocks[index].pieces,))
        if result := fields(content.get("toolResult")):
            self.answered.add(string(result.get("toolUseId")))

    def _take_metadata(self, metadata: Fields) -> None:
        self.sent_usage = dict(fields(metadata.get("usage"))) or self.sent_usage
        # Only the reply of a prompt router names its model.
        router = fields(fields(metadata.get("trace")).get("promptRouter"))
        self.model = string(router.get("invokedModelId")) or self.model

    def usage(self) -> Usage:
        get = self.sent_usage.get
        cached, written = count(get("cacheReadInputTokens")), count(get("cacheWriteInputTokens"))
        input_tokens = total(count(get("inputTokens")), cached, written)
        return Usage(input_tokens, count(get("outputTokens")), cached, written)
