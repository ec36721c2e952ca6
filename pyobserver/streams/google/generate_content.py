"""Google's generateContent: camelCase on the wire, snake_case in the SDK's objects."""

from __future__ import annotations

import re
from typing import Any

from pyobserver.events.stop_reasons import is_failure
from pyobserver.streams import tokens
from pyobserver.streams.calls import PendingCall
from pyobserver.streams.fold import NO_USAGE, Emit, Fold, Usage
from pyobserver.streams.shapes import Fields, count, fields, items, string, total

_MARKS = {"candidates", "usageMetadata", "usage_metadata", "promptFeedback", "prompt_feedback"}
_PATH_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['([^']*)'\]|\["([^"]*)"\]""")


class GeminiFold(Fold):
    format = "gemini"
    stopped_at_calls = False  # Whether the latest finish reason came after new calls.
    _calls_at_stop = 0

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        super().__init__(emit_text, emit_thinking, emit_tokens)
        self._usage: Fields = {}
        self._earlier_usage = NO_USAGE
        self._response_id: object = None
        self._open_call: PendingCall | None = None
        self._open_strings: dict[str, list[str]] = {}

    @staticmethod
    def recognizes(event: Fields) -> bool:
        # LangChain's messages have a `usage_metadata` too.
        return not _MARKS.isdisjoint(event) and "content" not in event

    def take(self, event: Fields) -> None:
        get = event.get
        response_id = get("responseId") or get("response_id")
        if self.stop_reason and response_id and self._response_id not in (None, response_id):
            # The SDK has run the tools itself, and carries on with another call of the model.
            self._earlier_usage, self._usage, self.stop_reason = self.usage(), {}, ""
        self._response_id = response_id
        if model := get("modelVersion") or get("model_version"):
            self.model = string(model)
        if usage := get("usageMetadata") or get("usage_metadata"):
            sent = fields(usage)
            if not self._usage or sent.get("totalTokenCount") or sent.get("total_token_count"):
                self._usage = sent
            else:
                self._usage = {**self._usage, **{k: v for k, v in sent.items() if v is not None}}
        is_taken = False
        for candidate in map(fields, items(get("candidates"))):
            if is_taken or candidate.get("index"):
                self.judge(candidate.get("finishReason") or candidate.get("finish_reason"))
            else:
                self._take_candidate(candidate)
                is_taken = True
        if feedback := fields(get("promptFeedback") or get("prompt_feedback")):
            self._stop(feedback.get("blockReason") or feedback.get("block_reason"))

    def _take_candidate(self, candidate: Fields) -> None:
        if "logprobsResult" in candidate or candidate.get("logprobs_result"):
            self._tokens = tokens.of_candidate(candidate)
        for part in map(fields, items(fields(candidate.get("content")).get("parts"))):
            if part.get("thought"):
                self.add_thinking(part.get("text"))
            else:
                self.add_text(part.get("text"))
            if (call := part.get("functionCall", part.get("function_call"))) is not None:
                self._take_call(fields(call))
        if self._tokens is not None:
            self.pass_tokens()
        if reason := candidate.get("finishReason") or candidate.get("finish_reason"):
            self._stop(reason)
            message = string(candidate.get("finishMessage") or candidate.get("finish_message"))
            if message and is_failure(reason):
                self.fail(f"{message} ({self.stop_reason})")

    def _stop(self, reason: object) -> None:
        if (name := string(reason)) and not name.endswith("_UNSPECIFIED"):
            self.stop(name)
            self.stopped_at_calls = len(self.calls) > self._calls_at_stop
            self._calls_at_stop = len(self.calls)

    def _take_call(self, sent: Fields) -> None:
        call, name = self._open_call, string(sent.get("name"))
        if name:
            self._close_strings()
            call = self.add_call(string(sent.get("id")), name)
        if call is None:
            return
        self._open_call = call
        call.add(sent.get("args"))
        for piece in map(fields, items(sent.get("partialArgs") or sent.get("partial_args"))):
            self._take_partial_argument(call, piece)
        if not (sent.get("willContinue") or sent.get("will_continue")):
            self._close_strings()
            self._open_call = None

    def _take_partial_argument(self, call: PendingCall, piece: Fields) -> None:
        """Vertex AI can stream arguments as values at JSON paths, and a string in pieces."""
        path = string(piece.get("jsonPath") or piece.get("json_path"))
        names = ("stringValue", "string_value", "numberValue", "number_value")
        values = map(piece.get, (*names, "boolValue", "bool_value"))
        value = next((value for value in values if value is not None), None)
        if isinstance(value, str):
            self._open_strings.setdefault(path, []).append(value)
        elif path in self._open_strings:
            return
        call.value = _put(call.value, path, value)

    def _close_strings(self) -> None:
        if call := self._open_call:
            for path, pieces in self._open_strings.items():
                call.value = _put(call.value, path, "".join(pieces))
        self._open_strings.clear()

    def tool_calls(self) -> list[PendingCall]:
        self._close_strings()
        return self.calls

    def usage(self) -> Usage:
        def sent(camel: str, snake: str) -> int | None:
            return count(
                self._usage.get(f"{camel}TokenCount"), self._usage.get(f"{snake}_token_count")
            )

        prompt = total(sent("prompt", "prompt"), sent("toolUsePrompt", "tool_use_prompt"))
        thoughts = sent("thoughts", "thoughts")
        output = total(sent("candidates", "candidates"), thoughts)
        if output is None and prompt is not None and self.stop_reason:
            output = 0  # Gemini leaves out a count of zero.
        latest = Usage(prompt, output, sent("cachedContent", "cached_content"), None, thoughts)
        earlier = self._earlier_usage
        return latest if earlier is NO_USAGE else Usage(*map(total, earlier, latest))


def _put(root: Any, path: str, value: object) -> Any:
    """Set `value` at a path such as `$.stops[0].city`, making what is missing on the way."""
    top = [root]
    holder: Any = top
    key: int | str = 0
    for name, position, single_quoted, double_quoted in _PATH_STEP.findall(path):
        wanted = list if position else dict
        if not isinstance(holder[key], wanted):
            holder[key] = wanted()
        holder = holder[key]
        if position:
            key = min(int(position), len(holder))
            if key == len(holder):
                holder.append(None)
        else:
            key = name or single_quoted or double_quoted
            holder.setdefault(key, None)
    holder[key] = value
    return top[0]
