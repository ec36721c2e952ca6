"""OpenAI's Chat Completions, and the dialects of the many servers that imitate it."""

from __future__ import annotations

from pyobserver.events.skim import Skim
from pyobserver.streams import tokens
from pyobserver.streams.calls import PendingCall
from pyobserver.streams.failures import WITHOUT_ERROR
from pyobserver.streams.fold import NO_SKIM, NO_USAGE, Emit, Fold, Shape, Usage, openai_usage
from pyobserver.streams.openai.chat_calls import CallRouter
from pyobserver.streams.shapes import Fields, count, error_message, fields, items, string

_COUNTS = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens")
# Some send the same reasoning under two or three of these names, and the first one counts.
_REASONING_NAMES = ("reasoning_content", "reasoning", "reasoning_text")
# These are the fields that keep a chunk from being skimmed, unless they are empty.
_OF_CHUNK = dict.fromkeys(("usage", "x_groq", "sglext")) | WITHOUT_ERROR
_OF_CHOICE = dict.fromkeys(
    ("index", "finish_reason", "native_finish_reason", "logprobs", "token_ids", "usage", "error")
)
_OUTPUT = dict.fromkeys(("content", "audio", "refusal", "tool_calls", "function_call"))
_OF_DELTA = _OUTPUT | dict.fromkeys((*_REASONING_NAMES, "reasoning_details"))


def _chunk_with(delta: Shape) -> Shape:
    return {"choices": [{"delta": delta, **_OF_CHOICE}], **_OF_CHUNK}


_TEXT = _chunk_with({**_OF_DELTA, "content": str})
_THINKING = {
    name: _chunk_with({name: str, **dict.fromkeys(_REASONING_NAMES[:rank]), **_OUTPUT})
    for rank, name in enumerate(_REASONING_NAMES)
}


class ChatFold(Fold):
    format = "openai-chat"

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        super().__init__(emit_text, emit_thinking, emit_tokens)
        self._has_plain_reasoning = False
        self._has_ids = False
        self._router = CallRouter(self.calls)

    @staticmethod
    def recognizes(event: Fields) -> bool:
        if event.get("type") == "chunk":
            event = fields(event.get("chunk"))
        return isinstance(event.get("choices"), list) or string(event.get("object")).startswith(
            "chat.completion"
        )

    def take(self, event: Fields) -> None:
        if "chunk" in event:  # The SDK's helper wraps each chunk so.
            event = fields(event["chunk"])
        if model := event.get("model"):
            self.model = string(model)
        if event.get("x_groq"):
            self.provider = "groq"
        if usage := event.get("usage"):
            self._take_usage(usage)
        elif "x_groq" in event:
            groq = fields(event["x_groq"])
            self._take_usage(groq.get("usage"))
            if groq.get("error"):
                self.fail(error_message(groq["error"]))
        for choice in items(event.get("choices")):
            choice = fields(choice)
            if not choice.get("index"):
                self._take_choice(choice)
            else:
                self._judge_choice(choice)
        if not self.model:  # A later chunk may name it.
            self.skim = NO_SKIM
        if "sglext" in event and not self._has_ids:
            # SGLang sends all the ids of a chat at its end, with a list for each choice.
            for ids in items(fields(event["sglext"]).get("output_ids"))[:1]:
                self._tokens = tokens.checked(ids, ())
                self.pass_tokens()

    def _take_choice(self, choice: Fields) -> None:
        if choice.get("logprobs") or choice.get("token_ids"):
            self._tokens = found = tokens.of_choice(choice)
            self._has_ids |= bool(found and found.ids)
        if delta := choice.get("delta"):
            self._take_delta(fields(delta))
        elif message := choice.get("message"):
            # Perplexity sends the message beside its deltas, where it only repeats them.
            if not (self.text or self.thinking or self.calls):
                self._take_message(fields(message))
        else:
            self.add_text(choice.get("text"))  # the older Completions
        if self._tokens is not None:
            self.pass_tokens()
        if "usage" in choice:  # Moonshot
            self._take_usage(choice["usage"])
        if choice.get("finish_reason") or choice.get("native_finish_reason") or choice.get("error"):
            self._judge_choice(choice)
            self.stop_reason = string(choice.get("finish_reason")) or self.stop_reason

    def _judge_choice(self, choice: Fields) -> None:
        # OpenRouter and LiteLLM may call a failure a plain stop, and keep the real reason apart.
        apart = fields(choice.get("provider_specific_fields"))
        if error := choice.get("error") or apart.get("error"):
            self.fail(error_message(error))
        if native := choice.get("native_finish_reason") or apart.get("native_finish_reason"):
            self.judge(native)
        self.judge(choice.get("finish_reason"))
        # The usage follows a choice that has failed, even if its chunk reports the error too.
        self.goes_on_after_error = bool(self.failing_reason or self.error) and not self.sent_usage

    def _take_message(self, message: Fields) -> None:
        calls = enumerate(items(message.get("tool_calls")))
        self._take_delta({**message, "tool_calls": [{**fields(c), "index": i} for i, c in calls]})

    def _take_delta(self, delta: Fields) -> None:
        self.skim = NO_SKIM
        if name := next(filter(delta.get, _REASONING_NAMES), None):
            self._has_plain_reasoning = True
            self.add_thinking(delta[name])
            self.skim_thinking(_THINKING[name])
        elif "reasoning_details" in delta and not self._has_plain_reasoning:
            for detail in map(fields, items(delta["reasoning_details"])):
                self.add_thinking(detail.get("text") or detail.get("summary"))
        if content := delta.get("content"):
            if type(content) is list:
                self._take_parts(content)
            else:
                self.add_text(content)
                self.skim_text(_TEXT)
        elif audio := delta.get("audio"):
            self._take_audio(fields(audio))
        if refusal := delta.get("refusal"):
            self.add_text(refusal)
        if calls := delta.get("tool_calls"):
            if self.first_token_at is None:
                self.note_token()
            for piece in map(fields, items(calls) or (calls,)):
                self._router.take(piece)
                self._skim_arguments(count(piece.get("index")))
        elif function := delta.get("function_call"):
            self.note_token()
            self._router.take({"function": function})

    def _skim_arguments(self, index: int | None) -> None:
        self.skim = NO_SKIM
        if index is not None and (call := self._router.call_at(index)):
            piece = {"index": index, "id": None, "function": {"name": None, "arguments": str}}
            shape = _chunk_with({**_OF_DELTA, "tool_calls": [piece]})
            self.skim = Skim(shape, (call.pieces,), barred="{")

    def _take_audio(self, audio: Fields) -> None:
        self.add_text(audio.get("transcript"))
        # A spoken reply closes with the time when it expires, in place of a finish reason.
        if audio.get("expires_at") and not (audio.get("transcript") or audio.get("data")):
            self.stop_reason = self.stop_reason or "stop"

    def _take_parts(self, parts: object) -> None:
        """Typed content, as Mistral's and Databricks' reasoning models send it."""
        for part in map(fields, items(parts)):
            if part.get("type") in ("thinking", "reasoning"):
                thought = part.get("thinking") or part.get("summary") or part.get("text")
                self.add_thinking(thought)
                for piece in items(thought):
                    self.add_thinking(fields(piece).get("text"))
            else:
                self.add_text(part.get("text") or part.get("refusal"))

    def _take_usage(self, usage: object) -> None:
        sent = fields(usage)
        # Some fill the chunks around the real counts with zeros.
        if not self.sent_usage or any(map(sent.get, _COUNTS)):
            self.sent_usage = dict(sent)

    def usage(self) -> Usage:
        usage = openai_usage(self.sent_usage, self.model)
        return usage if any(usage) or self.stop_reason or self.saw_last_event else NO_USAGE

    def tool_calls(self) -> list[PendingCall]:
        return self._router.in_order()
