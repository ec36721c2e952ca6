"""The chunks of OpenAI's Chat Completions, with vLLM's fields for reasoning and token ids."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from pyobserver.encoders.writer import (
    DONE,
    Finish,
    Part,
    Writer,
    as_text,
    head_of,
    known,
    total_tokens,
)
from pyobserver.events import jsontext
from pyobserver.events.contexts import TextDeltaContext
from pyobserver.runs import RunState

# OpenAI's stand-in for minus infinity, which JSON lacks.
_LEAST_LOGPROB = -9999.0


class OpenAiChatWriter(Writer):
    """A run is one choice. Its content is the text of all its replies, one after another."""

    def __init__(self, run: RunState, request: Mapping[str, Any]) -> None:
        super().__init__(run, request)
        self._wants_ids = bool(request.get("return_token_ids"))
        self._wants_logprobs = bool(request.get("logprobs"))
        self.wants_tokens = self._wants_ids or self._wants_logprobs
        self._chunk: dict[str, Any] = {}
        # Turns that stream at the same time would mix their words. So only the first part in this
        # queue is being sent, and the frames of the others wait here.
        self._queue: dict[Part, list[bytes]] = {}
        self._closed: set[Part] = set()

    def start(self) -> None:
        """Send nothing yet. The first chunk waits for content, when the model may be known."""

    def _greet(self) -> None:
        if not self._chunk:
            self._chunk = {
                "id": f"chatcmpl-{self.run.id}",
                "object": "chat.completion.chunk",
                "created": self.run.first_ns // 10**9,
                "model": as_text(self.request.get("model") or self.model),
            }
            self.send(self._choice({"role": "assistant", "content": ""}))

    def _choice(self, delta: dict[str, Any], **more: object) -> dict[str, Any]:
        choice = {"index": 0, "finish_reason": None, **more, "delta": delta}
        return self._chunk | {"choices": [choice]}

    def open_part(self, part: Part) -> None:
        self._greet()
        name = b"reasoning_content" if part.is_thinking else b"content"
        choice = b'[{"index":0,"finish_reason":null,"delta":{"%s":' % name
        part.head = head_of(self._chunk, "choices") + choice
        if not part.is_thinking:
            self._queue[part] = []

    def write(self, part: Part, piece: str, tokens: TextDeltaContext | None) -> None:
        if tokens is None:
            frame = b"%s%s}}]}\n\n" % (part.head, jsontext.dumps(piece))
        else:
            chunk = self._choice({"content": piece}, **self._tokens_of(tokens))
            frame = b"data: %s\n\n" % jsontext.dumps(chunk)
        is_due = part.is_thinking or part is next(iter(self._queue))
        (self.frames if is_due else self._queue[part]).append(frame)

    def _tokens_of(self, delta: TextDeltaContext) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._wants_ids and delta.token_ids:
            fields["token_ids"] = list(delta.token_ids)
        if self._wants_logprobs and delta.logprobs:
            # A delta does not say where each token's text ends, so the last token gets all of the
            # text.
            texts = [""] * (len(delta.logprobs) - 1) + [delta.delta]
            content = [
                {
                    "token": text,
                    "logprob": max(logprob, _LEAST_LOGPROB),
                    "bytes": list(text.encode(errors="replace")),
                    "top_logprobs": [],
                }
                for text, logprob in zip(texts, delta.logprobs, strict=True)
                if logprob < math.inf
            ]
            fields["logprobs"] = {"content": content}
        return fields

    def close_part(self, part: Part) -> None:
        if not part.is_thinking:
            self._closed.add(part)
        while self._queue:
            first, frames = next(iter(self._queue.items()))
            self.frames += frames
            frames.clear()
            if first not in self._closed:
                break
            self._closed.remove(first)
            del self._queue[first]

    def take_back(self, parts: list[Part]) -> bool:
        waiting = list(self._queue)[1:]
        if not all(part.is_thinking or part in waiting for part in parts):
            return False
        for part in parts:
            self._queue.pop(part, None)
        return True

    def finish(self, finish: Finish) -> None:
        self._greet()
        for index, call in enumerate(finish.requested):
            function = {"name": call.state.tool, "arguments": as_text(call.input)}
            its = {"index": index, "id": call.id, "type": "function", "function": function}
            self.send(self._choice({"tool_calls": [its]}))
        last, usage = self._choice({}, finish_reason=finish.reason), self._usage()
        options = self.request.get("stream_options")
        # Usage gets its own chunk, without choices, only if the client asked for that. Other
        # clients may well read `choices[0]`.
        if usage and isinstance(options, Mapping) and options.get("include_usage"):
            self.send(last)
            last = self._chunk | {"choices": []}
        self.send(last | known(usage=usage or None))
        self.frames.append(DONE)

    def _usage(self) -> dict[str, Any]:
        usage = self.run.usage
        return known(
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            total_tokens=total_tokens(self.run),
            prompt_tokens_details=known(cached_tokens=usage.cached_input_tokens) or None,
            completion_tokens_details=known(reasoning_tokens=usage.reasoning_tokens) or None,
        )

    def fail(self, code: str, error: str) -> None:
        self.send(
            {"error": {"message": error, "type": "server_error", "param": None, "code": code}}
        )
        self.frames.append(DONE)
